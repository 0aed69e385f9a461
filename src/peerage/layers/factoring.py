"""Factoring the number of experts into the sizes of the sub-key sets."""

import functools
import math

from peerage.utils.arguments import ArgumentError

# The routing cost is proportional to the sum of the sizes. At this ratio between two sizes, it is 25%
# higher than with equal sizes.
_MAX_RATIO = 4
_MAX_FACTORS = 256
_MAX_ROOT = 1 << 24  # Trial division takes about `count ** (1 / factor_count)` steps.

# Limits on the search for the counts that an error message suggests.
_MAX_SEARCH_DISTANCE = 1 << 13
_MAX_SEARCH_STEPS = 1 << 20


def factorize_evenly(count: int, factor_count: int) -> list[int]:
    """Return `factor_count` near-equal sizes whose product is `count`."""
    if factor_count > _MAX_FACTORS:
        raise ArgumentError(f"{{product_keys}} must be at most {_MAX_FACTORS}", product_keys=factor_count)
    root = count if factor_count == 1 else round(count ** (1 / factor_count))
    if root**factor_count == count:
        return [root] * factor_count
    if root > _MAX_ROOT:
        raise ArgumentError(
            f"{{num_experts}} must be at most {_MAX_ROOT**factor_count} for {factor_count} product keys",
            num_experts=count,
        )
    if sizes := _find_factors(count, factor_count):
        return sizes

    distances = range(1, min(_MAX_SEARCH_DISTANCE, _MAX_SEARCH_STEPS // (root + factor_count**2)))
    below = next(
        (count - distance for distance in distances if _find_factors(count - distance, factor_count)), None
    )
    above = next(
        (count + distance for distance in distances if _find_factors(count + distance, factor_count)), None
    )
    description = "the nearest counts" if below and above else "nearby counts"
    # A product of sizes that differ by at most one is always a valid count.
    base = root if root**factor_count < count else root - 1
    products = [base ** (factor_count - power) * (base + 1) ** power for power in range(factor_count + 1)]
    below = below or max(product for product in products if product < count)
    above = above or min(product for product in products if product > count)
    raise ArgumentError(
        f"{{num_experts}} does not split into {factor_count} near-equal factors; "
        f"{description} that do are {below} and {above}",
        num_experts=count,
    )


def _find_factors(count: int, factor_count: int) -> list[int] | None:
    """Return ascending factors of `count` whose ratios are at most `_MAX_RATIO`, or None if there are none.

    The first factor is as large as possible.
    """
    root = count ** (1 / factor_count)
    # The last size is a quotient, so `divisors` need not contain it. Any other size is largest if it equals
    # the last and all remaining sizes are minimal.
    max_divisor = math.ceil(root * _MAX_RATIO ** (1 - 2 / factor_count))
    divisors = [size for size in range(max_divisor, int(root / _MAX_RATIO), -1) if count % size == 0]

    @functools.cache
    def find_sizes(product: int, size_count: int, min_size: int, max_size: int) -> list[int] | None:
        if not min_size**size_count <= product <= max_size**size_count:
            return None
        if size_count == 1:
            return [product]
        for size in divisors:
            if min_size <= size <= max_size and product % size == 0:
                remaining_sizes = find_sizes(
                    product // size, size_count - 1, size, min(max_size, size * _MAX_RATIO)
                )
                if remaining_sizes:
                    return [size, *remaining_sizes]
        return None

    return find_sizes(count, factor_count, 1, count)
