"""Stochastic rounding."""

import triton
import triton.language as tl


@triton.jit
def round_stochastically(
    values: tl.tensor, DTYPE: tl.constexpr, seed: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Round each fp32 value to one of its two neighbors in `DTYPE`, with probabilities that avoid bias."""
    # Along a row, the noise is a golden-ratio sequence with a random start, so each sample is uniform.
    row_noise = tl.randint(seed, rows.to(tl.int32)).to(tl.uint32, bitcast=True)
    noise = row_noise[:, None] + columns.to(tl.uint32)[None, :] * 0x9E3779B1
    # bf16 is the high 16 bits of fp32. A carry out of a NaN's payload would produce a non-NaN value.
    if DTYPE.is_bf16():
        bits = values.to(tl.uint32, bitcast=True) + (noise >> 16) & 0xFFFF0000
        rounded = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    else:
        # The fp16 spacing at a value is a power of two, at least 2⁻²⁴, so scaling by it is exact.
        exponent = tl.maximum((values.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 10, 127 - 24)
        scaled = values * (254 - exponent << 23).to(tl.float32, bitcast=True)
        integer_part, uniform = tl.floor(scaled), (noise >> 8).to(tl.float32) * (1 / 16777216)
        rounded = tl.where(uniform < scaled - integer_part, integer_part + 1, integer_part) * (
            exponent << 23
        ).to(tl.float32, bitcast=True)
    return rounded
