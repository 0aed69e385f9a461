"""The `gather_dot` and `gather_sum` kernels.

A program loads one tile of rows at a time. The width is a compile-time constant, so that Triton can prove
that rows are aligned and emit 16-byte loads.
"""

import triton
import triton.language as tl
from torch import Tensor

from peerage.ops.packing import PACKINGS, get_table_width
from peerage.ops.triton.bounds import ASSERT_OPTIONS, assert_valid_rows, load_row_indices
from peerage.ops.triton.launch import get_block_size, launch_kernel

# With four warps, this keeps four 16-byte loads in flight per thread.
_TILE_BYTES = 8192
_WARP_LOAD_BYTES = 512  # One 16-byte load by each thread of a warp.


def gather_dot(out: Tensor, table: Tensor, rows: Tensor, vectors: Tensor, tag: Tensor | None) -> None:
    config = _get_tile_config(table, rows)
    num_programs = rows.shape[:-1].numel() * triton.cdiv(config["NUM_PAIRS"], config["BLOCK_PAIRS"])
    launch_kernel(
        _gather_dot_kernel,
        num_programs,
        out,
        table,
        rows.contiguous(),
        vectors.contiguous(),
        len(table),
        **config,
    )


def gather_sum(out: Tensor, table: Tensor, rows: Tensor, coefs: Tensor, tag: Tensor | None) -> None:
    config = _get_tile_config(table, rows)
    num_programs = rows.shape[:-1].numel() * triton.cdiv(config["WIDTH"], config["BLOCK_WIDTH"])
    launch_kernel(
        _gather_sum_kernel,
        num_programs,
        out,
        table,
        rows.contiguous(),
        coefs.contiguous(),
        len(table),
        **config,
    )


def _get_tile_config(table: Tensor, rows: Tensor) -> dict[str, int]:
    # Packed tables use the tile sizes of 16-bit tables, because registers are the limit for both.
    num_pairs, width, itemsize = rows.shape[-1], get_table_width(table), max(table.element_size(), 2)
    block_width = get_block_size(width, 1, _WARP_LOAD_BYTES // itemsize)
    block_pairs = get_block_size(num_pairs, 1, min(_TILE_BYTES // (block_width * itemsize), 128))
    num_warps = max(4 * block_pairs * block_width * itemsize // _TILE_BYTES, 1)
    return {
        "NUM_PAIRS": num_pairs,
        "WIDTH": width,
        "STRIDE": table.shape[1],
        "GROUP_SIZE": PACKINGS[table.dtype].group_size if table.dtype in PACKINGS else 0,
        "BLOCK_PAIRS": block_pairs,
        "BLOCK_WIDTH": block_width,
        "num_warps": num_warps,
        **ASSERT_OPTIONS,
    }


@triton.jit
def load_rows(
    table: tl.tensor, rows: tl.tensor, mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load `table[rows, columns]` as fp32, with zeros where `mask` is false and past the last column."""
    pointers = table + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    values = tl.load(pointers, mask[:, None] & (columns < WIDTH)[None, :], other=0.0)
    return values.to(tl.float32)


@triton.jit
def _load_table_tile(
    table: tl.tensor,
    rows: tl.tensor,
    start_column: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load `BLOCK_WIDTH` columns of `rows`, as `load_rows` does. A packed table has `GROUP_SIZE > 0`."""
    columns = start_column + tl.arange(0, BLOCK_WIDTH)
    if GROUP_SIZE == 0:
        values = load_rows(table, rows, rows >= 0, columns, WIDTH)
    else:
        is_int4: tl.constexpr = table.dtype.element_ty == tl.uint8
        row_starts, mask = table + rows[:, None] * STRIDE, rows[:, None] >= 0
        byte_offsets = columns // 32 * 16 + columns % 16 if is_int4 else columns
        codes = tl.load(row_starts + byte_offsets[None, :], mask & (columns < WIDTH)[None, :], other=0).to(
            tl.int32
        )
        if is_int4:
            codes = codes << (28 - (columns & 16) // 4)[None, :] >> 28

        columns_per_scale: tl.constexpr = GROUP_SIZE if GROUP_SIZE < BLOCK_WIDTH else BLOCK_WIDTH
        groups = start_column // GROUP_SIZE + tl.arange(0, BLOCK_WIDTH // columns_per_scale)[None, :]
        scale_pointers = (row_starts + WIDTH // (1 + is_int4)).to(tl.pointer_type(tl.bfloat16)) + groups
        scales = tl.load(scale_pointers, mask & (groups * GROUP_SIZE < WIDTH), other=0.0).to(tl.float32)
        grouped = codes.to(tl.float32).reshape(
            rows.shape[0], BLOCK_WIDTH // columns_per_scale, columns_per_scale
        )
        values = (grouped * scales[:, :, None]).reshape(rows.shape[0], BLOCK_WIDTH)
    return values


@triton.jit(do_not_specialize=["num_rows"])
def _gather_dot_kernel(
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    num_rows: tl.tensor,
    NUM_PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    blocks_per_token: tl.constexpr = (NUM_PAIRS + BLOCK_PAIRS - 1) // BLOCK_PAIRS
    token = (tl.program_id(0) // blocks_per_token).to(tl.int64)
    pairs = tl.program_id(0) % blocks_per_token * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    row, is_valid = load_row_indices(rows + token * NUM_PAIRS + pairs, pairs < NUM_PAIRS, num_rows)
    products = tl.zeros((BLOCK_PAIRS, BLOCK_WIDTH), tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        columns = start + tl.arange(0, BLOCK_WIDTH)
        # Reloading the vector from L1 for each row avoids a barrier and a copy through shared memory.
        vector = load_rows(vectors, tl.broadcast_to(token, row.shape), row >= 0, columns, WIDTH)
        products += _load_table_tile(table, row, start, WIDTH, STRIDE, GROUP_SIZE, BLOCK_WIDTH) * vector
    tl.store(out + token * NUM_PAIRS + pairs, tl.sum(products, 1), pairs < NUM_PAIRS)
    assert_valid_rows(is_valid)


@triton.jit(do_not_specialize=["num_rows"])
def _gather_sum_kernel(
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    coefs: tl.tensor,
    num_rows: tl.tensor,
    NUM_PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    blocks_per_token: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    token = (tl.program_id(0) // blocks_per_token).to(tl.int64)
    start_column = tl.program_id(0) % blocks_per_token * BLOCK_WIDTH
    columns = start_column + tl.arange(0, BLOCK_WIDTH)
    terms, all_valid = (
        tl.zeros((BLOCK_PAIRS, BLOCK_WIDTH), tl.float32),
        tl.full((BLOCK_PAIRS,), True, tl.int1),
    )
    for start in range(0, NUM_PAIRS, BLOCK_PAIRS):
        pairs = start + tl.arange(0, BLOCK_PAIRS)
        row, is_valid = load_row_indices(rows + token * NUM_PAIRS + pairs, pairs < NUM_PAIRS, num_rows)
        coef = tl.load(coefs + token * NUM_PAIRS + pairs, pairs < NUM_PAIRS, other=0.0).to(tl.float32)
        values = _load_table_tile(table, row, start_column, WIDTH, STRIDE, GROUP_SIZE, BLOCK_WIDTH)
        terms += values * tl.where(row >= 0, coef, 0.0)[:, None]
        all_valid &= is_valid
    tl.store(out + token * WIDTH + columns, tl.sum(terms, 0), columns < WIDTH)
    assert_valid_rows(all_valid)  # In the loop, the assertion's barrier would delay the loads.
