"""Text generation with a language model and its tokenizer."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peerage.data.chat import ChatTemplate, Messages
from peerage.data.tokenizer import Tokenizer
from peerage.models.sampling import Sampler


class TextGenerator(nn.Module, ABC):
    """A model that maps tokens to logits and generates text with its `tokenizer`."""

    tokenizer: Tokenizer
    max_len: int
    config: Any  # Has `context`, `micro_batch_tokens`, `precision` and `text_field`.
    chat_template: ChatTemplate | None = None
    stop_token_ids: Collection[int] = ()  # Generation ends at these, and at the EOS token.

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def stream_tokens(
        self, prompt: Tensor, sampler: Sampler, seed: int | None = None, padding: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Return an infinite iterator of sampled tokens. See `LanguageModel.stream_tokens`."""

    def get_chat_template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise ValueError("the model has no chat template")
        return self.chat_template

    def complete(self, prompt: str = "", max_new_tokens: int = 200, **sampling: Any) -> str:
        """Return the generated continuation of `prompt`, which stops at the end-of-document token.

        `sampling` takes `temperature`, `top_k`, `top_p` and `seed`, as in `LanguageModel.generate`.
        """
        return "".join(text or "" for _, text in self.stream_texts([prompt], max_new_tokens, **sampling))

    def stream_texts(
        self,
        prompts: Sequence[str | Messages],
        max_new_tokens: int,
        *,
        seed: int | None = None,
        **sampling: Any,
    ) -> Iterator[tuple[int, str | None]]:
        """Generate continuations of `prompts` in one batch. A list of messages gets a reply.

        Yield `(prompt_index, text)` for each decoded text chunk, and `(prompt_index, None)` when that
        prompt's continuation ends.
        """
        if max_new_tokens < 0:
            raise ValueError(f"{max_new_tokens=} must not be negative")
        if isinstance(prompts, str) or not prompts:
            raise ValueError("prompts must be a list of one or more strings")
        tokenizer = self.tokenizer
        encoded = [
            tokenizer.encode_prompt(prompt)
            if isinstance(prompt, str)
            else self.get_chat_template().encode_prompt(prompt).ids
            for prompt in prompts
        ]
        pad_lengths = [max(map(len, encoded)) - len(ids) for ids in encoded]
        padded = [
            [tokenizer.eos_token_id] * pad_length + ids
            for pad_length, ids in zip(pad_lengths, encoded, strict=True)
        ]
        padding = torch.tensor(pad_lengths, device=self.device)[:, None] if any(pad_lengths) else None
        stream = self.stream_tokens(
            torch.tensor(padded, device=self.device), Sampler(**sampling), seed, padding
        )

        prefixes = (prompt if isinstance(prompt, str) else "" for prompt in prompts)
        active_decoders = dict(enumerate(map(tokenizer.create_stream_decoder, prefixes)))
        stop_token_ids = {tokenizer.eos_token_id, *self.stop_token_ids}
        for tokens in itertools.islice(stream, max_new_tokens):
            for index, (token,) in enumerate(tokens.tolist()):
                if index in active_decoders and token in stop_token_ids:
                    del active_decoders[index]
                    yield index, None
                elif index in active_decoders and (text := active_decoders[index](token)):
                    yield index, text
            if not active_decoders:
                break
        yield from ((index, None) for index in active_decoders)
