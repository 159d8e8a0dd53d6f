"""A numba type for 16 floats in SIMD registers, so hot loops do not rely on auto-vectorization.

LLVM splits the vector to fit the processor's registers. Arrays are two-dimensional, and the last
axis must be contiguous wherever a vector is loaded or stored. Bounds are not checked.
Matrix products use vectors of WIDE_LANES floats: 32 with AVX-512, and otherwise 16.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
WIDE_LANES = 2 * LANES if binding.get_host_cpu_features().get("avx512f") else LANES
_FAST_MATH_FLAGS = ("contract", "nsz")  # allows fused multiply-add


class Vector(types.Type):
    def __init__(self, dtype: Any, lane_count: int = LANES) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


def _compute_address(
    context: Any, builder: Any, signature: Any, args: Any, lane_count: int = 0
) -> Any:
    """Return a pointer to `array[row, column]` (`args[:3]`), as a vector if `lane_count` > 0."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    row, column = (context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2))
    row_offset = builder.mul(row, builder.extract_value(array.strides, 0))
    row_address = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [row_offset])
    element = context.get_value_type(signature.args[0].dtype)
    address = builder.gep(builder.bitcast(row_address, element.as_pointer()), [column])
    target = ir.VectorType(element, lane_count) if lane_count else element
    return builder.bitcast(address, target.as_pointer())


def _shuffle_lanes(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lane_indices)), lane_indices)
    return builder.shuffle_vector(vector, vector, mask)


def _splat_scalar(builder: Any, scalar: Any, lane_count: int = LANES) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, lane_count), ir.Undefined)
    return _shuffle_lanes(
        builder, builder.insert_element(undefined, scalar, ir.IntType(32)(0)), [0] * lane_count
    )


def _generate_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address = _compute_address(context, builder, signature, args, signature.return_type.lane_count)
    return builder.load(address, align=4)


@intrinsic
def load_vector(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Return `array[row, column : column + LANES]`."""
    return Vector(array.dtype)(array, row, column), _generate_load


@intrinsic
def load_like(_: Any, array: Any, row: Any, column: Any, like: Any) -> Any:
    """Load as `load_vector` does, with the lane count of the vector `like`."""
    return like(array, row, column, like), _generate_load


@intrinsic
def store_vector(_: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """Set `array[row, column : column + LANES] = value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(
            args[3], _compute_address(context, builder, signature, args, value.lane_count), align=4
        )

    return types.void(array, row, column, value), generate_code


@intrinsic
def accumulate_vector(_: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """Add `value` to `array[row, column : column + LANES]`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _compute_address(context, builder, signature, args, value.lane_count)
        total = builder.fadd(builder.load(address, align=4), args[3], flags=_FAST_MATH_FLAGS)
        builder.store(total, address, align=4)

    return types.void(array, row, column, value), generate_code


@intrinsic
def broadcast_element(_: Any, array: Any, row: Any, offset: Any, like: Any) -> Any:
    """Broadcast the element `offset` elements after `array[row, 0]` to the lanes of `like`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_compute_address(context, builder, signature, args))
        return _splat_scalar(builder, value, like.lane_count)

    return like(array, row, offset, like), generate_code


def make_zeros_intrinsic(lane_count: int) -> Any:
    """Return an intrinsic that creates a vector of `lane_count` zeros in an array's dtype."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    @intrinsic
    def create_zeros(_: Any, like: Any) -> Any:
        return Vector(like.dtype, lane_count)(like), generate_code

    return create_zeros


create_wide_zeros = make_zeros_intrinsic(WIDE_LANES)


@intrinsic
def broadcast_scalar(_: Any, like: Any, value: Any) -> Any:
    """Broadcast `value` to every lane, in the dtype of the array `like`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _splat_scalar(builder, context.cast(builder, args[1], value, like.dtype))

    return Vector(like.dtype)(like, value), generate_code


@intrinsic
def where_positive(_: Any, condition: Any, value: Any) -> Any:
    """Select `value` where `condition` is positive or NaN, else 0. With equal arguments, ReLU."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_unordered(">", args[0], zero), args[1], zero)

    return value(condition, value), generate_code


@intrinsic
def compute_nonzero_mask(_: Any, vector: Any) -> Any:
    """Return a bit mask of the nonzero lanes, with lane 0 in the least significant bit."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_unordered("!=", args[0], ir.Constant(args[0].type, None))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    return types.uint64(vector), generate_code


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit. `bits` must not be 0."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.uint64), generate_code


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate_code


@intrinsic
def make_opaque(_: Any, value: Any) -> Any:
    """Return `value` through an optimization barrier, which emits no instruction."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(args[0].type, [args[0].type]), "", "=r,0", args, False)

    return types.int64(types.int64), generate_code


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the horizontal sum of `vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, lane_indices = args[0], list(range(LANES))
        while len(lane_indices) > 1:
            lane_indices, upper_indices = (
                lane_indices[: len(lane_indices) // 2],
                lane_indices[len(lane_indices) // 2 :],
            )
            value = builder.fadd(
                _shuffle_lanes(builder, value, lane_indices),
                _shuffle_lanes(builder, value, upper_indices),
            )
        return builder.extract_element(value, ir.IntType(32)(0))

    return vector.dtype(vector), generate_code


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    @type_callable(operation)
    def infer_result_type(_: Any) -> Callable[[Any, Any], Any]:
        return lambda left, right: left if isinstance(left, Vector) and left == right else None

    @lower_builtin(operation, Vector, Vector)
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=_FAST_MATH_FLAGS)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
