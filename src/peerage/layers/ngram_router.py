"""Selecting experts by hashing the most recent tokens."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from peerage import ops
from peerage.layers.inputs import to_boolean_mask
from peerage.layers.router import BaseRouter, Route
from peerage.layers.settings import Settings
from peerage.layers.token_windows import gather_token_windows
from peerage.ops.reference.hashing import HASH_PRIME
from peerage.utils.arguments import ArgumentError, check_counts

MAX_ORDER = 64


class NgramRouter(BaseRouter):
    """Selects one expert per head by hashing the last few token IDs. It has no parameters.

    A head of order `n` reads the current token and the `n - 1` before it. It never reads across a negative
    ID, so set padding and document separators to -1. The hash is the same on every device and in every
    release: for each ID from the newest to the oldest, `h = (h + id + 1) * multiplier % (2**31 - 1)` and then
    `h ^= h >> 15`. The expert is `h % num_experts`. Every score is 1, and every gate is `heads ** -0.5`.

    ```python
    route = NgramRouter(num_experts=65_536)(token_ids)      # token_ids: [batch, length]
    route.experts                                           # [batch, length, 3]
    ```

    Args:
        num_experts: The number of experts, which all heads share.
        orders: The n-gram length of each head. Heads of equal order use different hashes.
        seed: Selects the hashes. With different seeds, different n-grams collide.

    Shape:
        token_ids: `[..., past + length]`, int64 or int32.
        mask: `[..., length]`.
        output: A named tuple `(experts, scores, gates)`, all `[..., length, len(orders)]`.
    """

    def __init__(
        self, *, num_experts: int = 1_000_000, orders: Sequence[int] = (1, 2, 3), seed: int = 0
    ) -> None:
        super().__init__()
        check_counts(num_experts=num_experts)
        if num_experts > HASH_PRIME:
            raise ArgumentError(
                f"{{num_experts}} exceeds the hash's range, {HASH_PRIME}", num_experts=num_experts
            )
        if (
            not isinstance(orders, Sequence)
            or not orders
            or any(n not in range(1, MAX_ORDER + 1) for n in orders)
        ):
            raise ArgumentError(
                f"{{orders}} must be one or more integers from 1 to {MAX_ORDER}", orders=orders
            )
        self.orders, self.seed = tuple(map(int, orders)), int(seed)
        self.heads, self.k = len(self.orders), 1
        self.num_experts = self.num_rows = num_experts
        self._hash_constants = [_derive_hash_constants(self.seed, head) for head in range(self.heads)]

    def get_settings(self) -> Settings:
        return {"num_experts": self.num_experts, "orders": str(self.orders), "seed": self.seed}

    def reset_parameters(self) -> None:
        """Do nothing, because the router has no parameters."""

    def forward(self, token_ids: Tensor, mask: Tensor | None = None, *, length: int | None = None) -> Route:
        """Route the last `length` tokens (default: all). Masked tokens get expert -1 and gate 0."""
        if token_ids.dim() == 0 or not 0 <= (length or 0) <= token_ids.shape[-1]:
            raise ValueError(
                f"token_ids has shape {list(token_ids.shape)}, expected [..., at least {length=}]"
            )
        length = token_ids.shape[-1] if length is None else length
        mask = to_boolean_mask("mask", mask, (*token_ids.shape[:-1], length), token_ids.device)
        windows = torch.stack(gather_token_windows(token_ids, max(self.orders), length, mask))
        initial_values = [initial_value for initial_value, _ in self._hash_constants]
        multipliers = [multiplier for _, multiplier in self._hash_constants]
        experts = ops.hash_ngrams(windows, list(self.orders), initial_values, multipliers, self.num_experts)
        scores = torch.ones_like(experts, dtype=torch.float32)
        if mask is not None:
            experts, scores = experts.where(mask[..., None], -1), scores * mask[..., None]
        return Route(experts, scores, scores * self.heads**-0.5)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, orders={self.orders}, seed={self.seed}"


def _derive_hash_constants(seed: int, head: int) -> tuple[int, int]:
    """Return a head's initial hash value and its multiplier, both from 1 to `HASH_PRIME - 1`."""
    digest = hashlib.sha256(f"{seed} {head}".encode()).digest()
    value_count = HASH_PRIME - 1
    return int.from_bytes(digest[:8]) % value_count + 1, int.from_bytes(digest[8:16]) % value_count + 1
