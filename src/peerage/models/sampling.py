"""Next-token sampling."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampler:
    """Samples with temperature, top-k and top-p (nucleus) filtering. Temperature 0 is greedy decoding."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < torch.inf:
            raise ValueError(f"temperature={self.temperature} must be finite and not negative")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k={self.top_k} must be at least 1")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p={self.top_p} must be above 0 and at most 1")

    def __call__(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        """Sample one token per row of `logits`, `[batch, vocab_size]`, and return `[batch, 1]`."""
        if self.temperature < torch.finfo(torch.float32).tiny:
            return logits.argmax(dim=1, keepdim=True)
        tokens = None
        if self.top_k is not None or self.top_p < 1:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        # Subtracting the maximum first prevents overflow at a very small temperature.
        scaled_logits = (logits.float() - logits.amax(dim=1, keepdim=True)) / self.temperature
        probabilities = scaled_logits.softmax(dim=1)
        if self.top_p < 1:
            probabilities = probabilities.masked_fill(
                probabilities.cumsum(dim=1) - probabilities >= self.top_p, 0
            )
        indices = _sample_categorical(probabilities, generator)
        return indices if tokens is None else tokens.gather(1, indices)


def _sample_categorical(probabilities: Tensor, generator: torch.Generator | None) -> Tensor:
    if not probabilities.is_cpu:
        return probabilities.multinomial(1, generator=generator)
    # On the CPU, `multinomial` draws one random number per vocabulary entry. Inverse transform sampling
    # needs only one per row.
    cumulative = probabilities.cumsum(dim=1)
    uniform = torch.rand(len(probabilities), 1, generator=generator, device="cpu", dtype=cumulative.dtype)
    threshold = (1 - uniform) * cumulative[:, -1:]
    if threshold.isnan().any():
        raise FloatingPointError("the model's logits are not finite")
    return torch.searchsorted(cumulative, threshold)


def count_left_padding(is_padding: Tensor) -> Tensor:
    """Return the number of leading padding tokens in each row, as `[batch, 1]`."""
    return is_padding.cumprod(dim=1).sum(dim=1, keepdim=True)


def sample_tokens(
    compute_next_logits: Callable[[Tensor, Any, Tensor | None], Tensor],
    create_cache: Callable[[], Any],
    max_len: int,
    prompt: Tensor,
    padding: Tensor | None,
    sampler: Sampler,
    seed: int | None,
) -> Iterator[Tensor]:
    """Yield sampled tokens indefinitely, each `[batch, 1]`.

    The logits come from `compute_next_logits(uncached_tokens, cache, padding)`, where `padding` is the number
    of left padding tokens in each row.
    """
    generator = None if seed is None else torch.Generator(prompt.device).manual_seed(seed)
    window, retained_length = prompt, max_len
    while True:
        if padding is not None:
            padding = (padding - max(window.shape[1] - retained_length, 0)).clamp_min(0)
        cache = create_cache()
        window = uncached_tokens = window[:, -retained_length:]
        while window.shape[1] <= max_len:
            uncached_tokens = sampler(compute_next_logits(uncached_tokens, cache, padding), generator)
            yield uncached_tokens
            window = torch.cat([window, uncached_tokens], dim=1)
        # Dropping a quarter of the context at once amortizes the cost of prefilling the rest again.
        retained_length = max(max_len * 3 // 4, 1)
