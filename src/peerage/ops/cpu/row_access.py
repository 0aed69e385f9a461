"""SIMD loads, stores and prefetches of `NUM_LANES` columns of a row, so that one kernel handles any dtype."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from peerage.ops.cpu.simd import NUM_LANES, SimdVector, emit_address, emit_broadcast, emit_call
from peerage.ops.packing import INT4, INT8, SCALE_BYTES, Packing

_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_I32_VECTOR, _F32_VECTOR = ir.VectorType(_I32, NUM_LANES), ir.VectorType(ir.FloatType(), NUM_LANES)
_CACHE_LINE_BYTES = 64
_PACKINGS = {types.int8: INT8, types.uint8: INT4}


def _splat_i32(value: int) -> Any:
    return _I32_VECTOR([value] * NUM_LANES)


def _emit_row_access(
    context: Any,
    builder: Any,
    array_type: Any,
    args: Any,
    emit_unmasked: Callable[..., Any],
    emit_masked: Callable[..., Any],
) -> None:
    """Emit `emit_unmasked(pointer)`, or `emit_masked(pointer, in_bounds_mask)` at the end of a row."""
    array, row, column = args[:3]
    vector_type = context.get_value_type(SimdVector(array_type.dtype))
    pointer = builder.bitcast(
        emit_address(context, builder, array_type, array, [row, column]), vector_type.as_pointer()
    )
    width = builder.extract_value(context.make_array(array_type)(context, builder, array).shape, 1)
    remaining = builder.sub(width, column)
    with builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(NUM_LANES)), likely=True) as (
        full,
        tail,
    ):
        with full:
            emit_unmasked(pointer)
        with tail:
            remaining_vector = emit_broadcast(builder, builder.trunc(remaining, _I32))
            emit_masked(
                pointer, builder.icmp_signed("<", _I32_VECTOR(list(range(NUM_LANES))), remaining_vector)
            )


def _get_masked_intrinsic(operation: str, array_type: Any) -> str:
    return f"llvm.masked.{operation}.v{NUM_LANES}{'f32' if array_type.dtype == types.float32 else 'i16'}.p0"


@intrinsic
def load_columns(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Load `array[row, column : column + NUM_LANES]` as fp32, with zeros past the end of the row."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype in _PACKINGS:
            return _emit_dequantize(context, builder, array, args, _PACKINGS[array.dtype])
        vector_type = context.get_value_type(SimdVector(array.dtype))
        stack_slot = cgutils.alloca_once(builder, vector_type)

        def emit_unmasked(pointer: Any) -> None:
            builder.store(builder.load(pointer, align=2, typ=vector_type), stack_slot)

        def emit_masked(pointer: Any, mask: Any) -> None:
            builder.store(
                emit_call(
                    builder,
                    _get_masked_intrinsic("load", array),
                    vector_type,
                    pointer,
                    _I32(2),
                    mask,
                    vector_type(None),
                ),
                stack_slot,
            )

        _emit_row_access(context, builder, array, args, emit_unmasked, emit_masked)
        value = builder.load(stack_slot)
        if array.dtype == types.float32:
            return value
        return builder.bitcast(builder.shl(builder.zext(value, _I32_VECTOR), _splat_i32(16)), _F32_VECTOR)

    return SimdVector(types.float32)(array, types.intp, types.intp), codegen


def _emit_dequantize(context: Any, builder: Any, array_type: Any, args: Any, packing: Packing) -> Any:
    """Emit a load from a packed row. Its width is a multiple of `NUM_LANES`, so no mask is needed."""
    array, row, column = args
    index_type = column.type

    def emit_load(offset: Any, value_type: Any) -> Any:
        pointer = emit_address(context, builder, array_type, array, [row, offset])
        return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1, typ=value_type)

    row_bytes = builder.extract_value(context.make_array(array_type)(context, builder, array).shape, 1)
    group_bytes, group = (
        packing.get_row_bytes(packing.group_size),
        builder.udiv(column, index_type(packing.group_size)),
    )
    num_groups = builder.udiv(builder.add(row_bytes, index_type(group_bytes - 1)), index_type(group_bytes))
    scale = emit_load(
        builder.sub(row_bytes, builder.mul(builder.sub(num_groups, group), index_type(SCALE_BYTES))), _I16
    )
    scales = builder.bitcast(
        builder.shl(emit_broadcast(builder, builder.zext(scale, _I32)), _splat_i32(16)), _F32_VECTOR
    )

    if packing is INT8:
        codes = builder.sext(emit_load(column, ir.VectorType(_I8, NUM_LANES)), _I32_VECTOR)
    else:
        nibble_pairs = emit_load(builder.mul(group, index_type(16)), ir.VectorType(_I8, 16))
        nibble_pairs = builder.sext(nibble_pairs, ir.VectorType(_I32, 16))
        nibble_pairs = builder.shuffle_vector(
            nibble_pairs, nibble_pairs, _I32_VECTOR([lane % 16 for lane in range(NUM_LANES)])
        )
        # Each lane sign-extends its nibble: a left shift to the top bits, then an arithmetic right shift.
        shifts = _I32_VECTOR([28 - lane // 16 * 4 for lane in range(NUM_LANES)])
        if NUM_LANES == 16:
            high_nibble_offset = builder.lshr(builder.and_(builder.trunc(column, _I32), _I32(16)), _I32(2))
            shifts = builder.sub(shifts, emit_broadcast(builder, high_nibble_offset))
        codes = builder.ashr(builder.shl(nibble_pairs, shifts), _splat_i32(28))
    return builder.fmul(builder.sitofp(codes, _F32_VECTOR), scales)


@intrinsic
def store_columns(typing_context: Any, array: Any, row: Any, column: Any, values: Any, noise_key: Any) -> Any:
    """Store `values` to `array[row, column : column + NUM_LANES]`, up to the end of the row.

    bf16 is rounded stochastically, with noise derived from `noise_key` and the column.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[3] if array.dtype == types.float32 else _emit_stochastic_round(builder, *args[2:])

        def emit_unmasked(pointer: Any) -> None:
            builder.store(value, pointer, align=2)

        def emit_masked(pointer: Any, mask: Any) -> None:
            emit_call(
                builder, _get_masked_intrinsic("store", array), ir.VoidType(), value, pointer, _I32(2), mask
            )

        _emit_row_access(context, builder, array, args, emit_unmasked, emit_masked)

    return types.void(array, types.intp, types.intp, SimdVector(types.float32), types.uint32), codegen


def _emit_stochastic_round(builder: Any, column: Any, values: Any, noise_key: Any) -> Any:
    # Along a row, the noise is a golden-ratio sequence with a random start, so each sample is uniform.
    golden_ratio = 0x9E3779B1
    first_noise = builder.add(noise_key, builder.mul(builder.trunc(column, _I32), _I32(golden_ratio)))
    noise = builder.add(
        emit_broadcast(builder, first_noise),
        _I32_VECTOR([lane * golden_ratio % 2**32 for lane in range(NUM_LANES)]),
    )
    bits = builder.add(builder.bitcast(values, _I32_VECTOR), builder.lshr(noise, _splat_i32(16)))
    # A carry out of a NaN's payload would produce a non-NaN value.
    bits = builder.select(builder.fcmp_ordered("ord", values, values), bits, _splat_i32(0x7FC00000))
    return builder.trunc(builder.lshr(bits, _splat_i32(16)), ir.VectorType(_I16, NUM_LANES))


@intrinsic
def prefetch_columns(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Prefetch the memory that `load_columns` would load. An out-of-range index never faults."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        table, row, column = args
        if _PACKINGS.get(array.dtype) is INT4:
            column = builder.lshr(column, column.type(1))
        start_address = builder.bitcast(
            emit_address(context, builder, array, table, [row, column]), cgutils.voidptr_t
        )
        read_access, l1_locality, data_cache = _I32(0), _I32(3), _I32(1)
        for offset in range(0, NUM_LANES * array.dtype.bitwidth // 8, _CACHE_LINE_BYTES):
            cache_line = builder.gep(start_address, [_I32(offset)])
            emit_call(
                builder, "llvm.prefetch.p0", ir.VoidType(), cache_line, read_access, l1_locality, data_cache
            )

    return types.void(array, types.intp, types.intp), codegen
