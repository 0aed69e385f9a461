"""Reference implementation of `hash_ngrams`."""

import torch
from torch import Tensor

# The hash is part of the stored format. With this modulus, no intermediate value overflows int64.
HASH_PRIME = 2**31 - 1


def hash_ngrams(
    out: Tensor,
    windows: Tensor,
    orders: list[int],
    initial_values: list[int],
    multipliers: list[int],
    num_rows: int,
) -> None:
    digits, hashes = (windows + 1).unbind(), []
    for order, initial_value, multiplier in zip(orders, initial_values, multipliers, strict=True):
        value = torch.full_like(digits[0], initial_value)
        for digit in digits[:order]:
            value = (value + digit) * multiplier % HASH_PRIME
            value = value ^ (value >> 15)  # A linear hash would collide in patterns on adjacent IDs.
        hashes.append(value)
    torch.remainder(torch.stack(hashes, dim=-1), num_rows, out=out)
