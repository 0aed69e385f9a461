"""Explicit SIMD intrinsics for Numba, for loops that LLVM does not auto-vectorize.

A `SimdVector` is `NUM_LANES` values in registers. It occupies two AVX-512 or two AVX2 registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

# As in Numba's code generator, "" means no features. NUMBA_CPU_NAME=generic sets that value.
CPU_FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
NUM_LANES = 32 if "+avx512f" in CPU_FEATURES else 16
_I32 = ir.IntType(32)


class SimdVector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        super().__init__(
            manager, vector_type, ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), NUM_LANES)
        )


def emit_address(context: Any, builder: Any, array_type: Any, array: Any, index: list[Any]) -> Any:
    """Emit the address of `array[index]`, without a bounds check."""
    struct = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, struct, index)


def emit_call(builder: Any, name: str, return_type: Any, *args: Any, **options: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    undefined = ir.VectorType(scalar.type, NUM_LANES)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, _I32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(_I32, NUM_LANES)([0] * NUM_LANES))


def _emit_row_pointer(context: Any, builder: Any, array_type: Any, array: Any, row: Any) -> tuple[Any, Any]:
    vector_type = context.get_value_type(SimdVector(array_type.dtype))
    row_address = emit_address(context, builder, array_type, array, [row, row.type(0)])
    return builder.bitcast(row_address, vector_type.as_pointer()), vector_type


@intrinsic
def load_vector(typing_context: Any, array: Any, row: Any) -> Any:
    """Load `array[row]` from a `[n, NUM_LANES]` array."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, vector_type = _emit_row_pointer(context, builder, array, *args)
        return builder.load(pointer, align=4, typ=vector_type)

    return SimdVector(array.dtype)(array, types.intp), codegen


@intrinsic
def store_vector(typing_context: Any, array: Any, row: Any, value: Any) -> Any:
    """Store `value` to `array[row]` of a `[n, NUM_LANES]` array."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_row_pointer(context, builder, array, *args[:2])[0], align=4)

    return types.void(array, types.intp, SimdVector(array.dtype)), codegen


@intrinsic
def splat_scalar(typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(builder, args[0])

    return SimdVector(scalar)(scalar), codegen


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(a.dtype, types.Integer):
            return builder.add(builder.mul(args[0], args[1]), args[2])
        return emit_call(builder, f"llvm.fmuladd.v{NUM_LANES}f32", args[0].type, *args)

    return a(a, a, a), codegen


@intrinsic
def accumulate_products(typing_context: Any, a: Any, b: Any, sums: Any) -> Any:
    """Return `a * b + sums`. An integer lane of `a` or `b` holds two int16 values; add both products."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not isinstance(a.dtype, types.Integer):
            return emit_call(builder, f"llvm.fmuladd.v{NUM_LANES}f32", args[0].type, *args)
        # LLVM lowers this pattern to one instruction.
        int16_type, int32_type = (
            ir.VectorType(ir.IntType(16), 2 * NUM_LANES),
            ir.VectorType(_I32, 2 * NUM_LANES),
        )
        products = builder.mul(
            *(builder.sext(builder.bitcast(arg, int16_type), int32_type) for arg in args[:2])
        )
        even, odd = (
            builder.shuffle_vector(products, products, args[0].type(list(range(offset, 2 * NUM_LANES, 2))))
            for offset in (0, 1)
        )
        return builder.add(builder.add(even, odd), args[2])

    return a(a, a, a), codegen


@intrinsic
def convert_to_float(typing_context: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        float_type = ir.VectorType(ir.FloatType(), NUM_LANES)
        return builder.sitofp(args[0], float_type) if isinstance(vector.dtype, types.Integer) else args[0]

    return SimdVector(types.float32)(vector), codegen


@intrinsic
def multiply_vectors(typing_context: Any, a: Any, b: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(*args)

    return a(a, a), codegen


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name, identity = f"llvm.vector.reduce.fadd.v{NUM_LANES}f32", ir.FloatType()(-0.0)
        return emit_call(builder, name, identity.type, identity, args[0], fastmath=["reassoc"])

    return types.float32(vector), codegen


@intrinsic
def select_if_greater(typing_context: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in lanes where `a > b` and `if_false` elsewhere, including where `a` or `b` is NaN."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return if_true(a, a, if_true, if_true), codegen


@intrinsic
def compare_greater_equal(typing_context: Any, a: Any, b: Any) -> Any:
    """Return a bitmask of the lanes where `a >= b`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">=", *args), ir.IntType(NUM_LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, a), codegen


@intrinsic
def count_trailing_zeros(typing_context: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), codegen
