"""A causal language model: token IDs to next-token logits."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from peerage.layers.modules import reset_children
from peerage.layers.settings import ModuleWithSettings, Settings
from peerage.layers.token_windows import NO_TOKEN
from peerage.models.cache import BlockCache, compute_positions
from peerage.models.capture import find_capture_obstacle
from peerage.models.graphed_decoding import GraphedDecoder, LogitFunction
from peerage.models.initialization import Embedding
from peerage.models.sampling import Sampler, count_left_padding, sample_tokens
from peerage.models.transformer import Transformer
from peerage.utils.arguments import check_counts


class LanguageModel(ModuleWithSettings):
    """A causal language model that consists of embeddings, a `Transformer` and an output projection.

    ```python
    model = LanguageModel(transformer, vocab_size=8192, max_len=256, pad_token=0)
    logits = model(tokens)                                        # [batch, length, 8192]
    sequences = model.generate(tokens, 100, top_p=0.9, seed=0)    # [batch, length + 100]
    ```

    Args:
        transformer: The `Transformer`. The other parameters are created with its device and dtype.
        vocab_size: The number of token IDs.
        max_len: The maximum sequence length.
        pad_token: The ID of the padding token, which is masked in attention and never sampled, or None.
        eos_token: The ID that separates documents, or None. Token-routed layers do not read across it.

    Shape:
        tokens: `[batch, length]`, int64 or int32.
        output: `[batch, length, vocab_size]`.
    """

    def __init__(
        self,
        transformer: Transformer,
        *,
        vocab_size: int,
        max_len: int,
        pad_token: int | None = None,
        eos_token: int | None = None,
    ) -> None:
        super().__init__()
        check_counts(vocab_size=vocab_size, max_len=max_len)
        if pad_token is not None and not 0 <= pad_token < vocab_size:
            raise ValueError(f"{pad_token=} must be from 0 to {vocab_size - 1} for {vocab_size=}")
        self.vocab_size, self.max_len, self.pad_token = vocab_size, max_len, pad_token
        self.eos_token = eos_token
        norm_weight, dim = transformer.norm.weight, transformer.model_size
        factory_kwargs: dict[str, Any] = {"device": norm_weight.device, "dtype": norm_weight.dtype}
        self.embedding = Embedding(vocab_size, dim, **factory_kwargs)
        self.positions = None if transformer.rotary else Embedding(max_len, dim, **factory_kwargs)
        self.transformer = transformer
        self.head = transformer.backbone.build_head(dim, vocab_size, **factory_kwargs)

    def get_settings(self) -> Settings:
        return {
            "pad_token": self.pad_token,
            "eos_token": self.eos_token if self.transformer.reads_tokens else None,
        }

    def get_output_embeddings(self) -> nn.Module:
        """Return the output projection, under the method name that transformers uses."""
        return self.head

    def reset_parameters(self) -> None:
        reset_children(self)

    def forward(
        self, tokens: Tensor, *, cache: list[BlockCache] | None = None, targets: Tensor | None = None
    ) -> Tensor:
        """Return the next-token logits, `[batch, length, vocab_size]`, for `[batch, length]` tokens.

        With `targets`, the `[batch, length]` IDs of the next tokens, return their summed cross-entropy
        instead. It is computed in chunks, so the logits of the whole batch are never in memory.
        """
        if targets is None:
            return self.head(self.compute_hidden_states(tokens, cache=cache))
        self._check_tokens(targets, "targets")
        if targets.shape != tokens.shape:
            raise ValueError(f"targets has shape {list(targets.shape)}, expected {list(tokens.shape)}")
        return self.head(self.compute_hidden_states(tokens, cache=cache), targets)

    def compute_hidden_states(
        self,
        tokens: Tensor,
        *,
        cache: list[BlockCache] | None = None,
        padding: Tensor | None = None,
    ) -> Tensor:
        """Return the final hidden states, `[batch, length, model_size]`.

        `padding`, `[batch, 1]`, is the number of left padding tokens in each row. Position 0 follows them.
        """
        self._check_tokens(tokens)
        stop = (len(cache[0]) if cache else 0) + tokens.shape[1]
        if stop > self.max_len:
            raise ValueError(f"{stop} tokens exceed max_len={self.max_len}")
        x, mask = self.embedding(tokens), None if self.pad_token is None else tokens != self.pad_token
        positions = compute_positions(cache, tokens.shape[1], tokens.device)
        if padding is not None:
            mask = positions >= padding if mask is None else mask
            positions = (positions - padding).clamp_min(0)
        if self.positions is not None:
            x = x + self.positions(positions)
        if self.transformer.reads_tokens and self.eos_token is not None:
            tokens = tokens.masked_fill(tokens == self.eos_token, NO_TOKEN)
        return self.transformer(x, mask, cache=cache, token_ids=tokens)

    def generate(
        self,
        prompt: Tensor,
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Tensor:
        """Return `prompt` followed by `max_new_tokens` sampled tokens.

        Args:
            prompt: Token IDs, `[batch, length]`, padded on the left.
            max_new_tokens: The number of tokens to sample.
            temperature: The divisor of the logits. 0 selects greedy decoding.
            top_k: If set, sample only from the `top_k` most probable tokens.
            top_p: Sample only from the most probable tokens whose cumulative probability reaches `top_p`.
            seed: The sampling seed. If None, the global random number generator is used.
        """
        if max_new_tokens < 0:
            raise ValueError(f"{max_new_tokens=} must not be negative")
        stream = self.stream_tokens(prompt, Sampler(temperature, top_k, top_p), seed)
        return torch.cat([prompt, *itertools.islice(stream, max_new_tokens)], dim=1)

    def stream_tokens(
        self, prompt: Tensor, sampler: Sampler, seed: int | None = None, padding: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Return an infinite iterator of sampled tokens, each `[batch, 1]`.

        `padding`, `[batch, 1]`, is the number of left padding tokens in each row. If the model has a
        `pad_token`, it is computed from `prompt` instead.
        """
        self._check_tokens(prompt)
        if prompt.shape[1] == 0:
            raise ValueError(f"prompt has shape {list(prompt.shape)}, but must have at least one token")
        if self.pad_token is not None:
            padding = count_left_padding(prompt == self.pad_token)
        compute_next_logits: LogitFunction = self._compute_next_logits
        if find_capture_obstacle(self) is None:
            token_context = self.transformer.token_context
            compute_next_logits = GraphedDecoder(compute_next_logits, token_context, self.max_len)
        return sample_tokens(
            compute_next_logits, self.transformer.create_cache, self.max_len, prompt, padding, sampler, seed
        )

    @torch.inference_mode()
    def _compute_next_logits(self, tokens: Tensor, cache: list[BlockCache], padding: Tensor | None) -> Tensor:
        training_modules = [module for module in self.modules() if module.training] if self.training else []
        try:
            for module in training_modules:
                module.training = False
            logits = self.head(self.compute_hidden_states(tokens, cache=cache, padding=padding)[:, -1])
        finally:
            for module in training_modules:
                module.training = True
        if self.pad_token is not None:
            logits[:, self.pad_token].fill_(-torch.inf)
        return logits

    def _check_tokens(self, tokens: Tensor, name: str = "tokens") -> None:
        if tokens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must have dtype torch.int64 or torch.int32, not {tokens.dtype}")
        if tokens.dim() != 2:
            raise ValueError(f"{name} has shape {list(tokens.shape)}, expected [batch, length]")
        if tokens.is_cpu and tokens.numel() and not torch.compiler.is_compiling():
            min_token, max_token = tokens.aminmax()
            if (token := int(min_token)) < 0 or (token := int(max_token)) >= self.vocab_size:
                raise IndexError(f"token {token} is out of range for vocab_size={self.vocab_size}")
