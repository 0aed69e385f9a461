"""The range check of row indices. It is part of the kernels that read them, so it adds no launch."""

import triton
import triton.language as tl

# Triton compiles assertions only in debug mode, which by default also checks all integer arithmetic.
ASSERT_OPTIONS = {"debug": True, "sanitize_overflow": False}


@triton.jit
def load_row_indices(
    pointers: tl.tensor, mask: tl.tensor, num_rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the indices and whether each is valid. A masked or invalid index becomes -1."""
    rows = tl.load(pointers, mask, other=-1)
    is_valid = (rows >= -1) & (rows < num_rows)
    return tl.where(is_valid, rows, -1), is_valid


@triton.jit
def assert_valid_rows(is_valid: tl.tensor) -> None:
    """Trigger a device-side assert unless all are valid. The launch must pass `ASSERT_OPTIONS`."""
    tl.device_assert(is_valid, "a row index is out of range")
