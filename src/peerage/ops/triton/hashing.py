"""The `hash_ngrams` kernel, which replaces five elementwise launches for each token of each n-gram."""

import triton
import triton.language as tl
from torch import Tensor

from peerage.ops.reference.hashing import HASH_PRIME
from peerage.ops.triton.launch import launch_kernel

_BLOCK_SIZE = 128
_PRIME = tl.constexpr(HASH_PRIME)


def hash_ngrams(
    out: Tensor,
    windows: Tensor,
    orders: list[int],
    initial_values: list[int],
    multipliers: list[int],
    num_rows: int,
) -> None:
    num_tokens = windows.shape[1:].numel()
    launch_kernel(
        _hash_ngrams_kernel,
        triton.cdiv(num_tokens, _BLOCK_SIZE),
        out,
        windows.contiguous(),
        num_tokens,
        ORDERS=tuple(orders),
        INITIAL_VALUES=tuple(initial_values),
        MULTIPLIERS=tuple(multipliers),
        NUM_ROWS=num_rows,
        BLOCK_SIZE=_BLOCK_SIZE,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _hash_ngrams_kernel(
    out: tl.tensor,
    windows: tl.tensor,
    num_tokens: tl.tensor,
    ORDERS: tl.constexpr,
    INITIAL_VALUES: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    for head in tl.static_range(len(ORDERS)):
        value, pointers = tl.full((BLOCK_SIZE,), INITIAL_VALUES[head], tl.int64), windows + tokens
        for _ in range(ORDERS[head]):
            value = (value + tl.load(pointers, tokens < num_tokens, other=0) + 1) * MULTIPLIERS[head] % _PRIME
            # The product of a huge ID wraps around, and Triton's remainder has the sign of the dividend.
            value = tl.where(value < 0, value + _PRIME, value)
            value ^= value >> 15
            pointers += num_tokens
        tl.store(out + tokens * len(ORDERS) + head, value % NUM_ROWS, tokens < num_tokens)
