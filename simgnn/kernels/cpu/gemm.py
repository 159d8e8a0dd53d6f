"""Dense matrix products and LayerNorm on cache-resident tiles of rows, for use in numba kernels.

A BLAS call has too much overhead for so few rows, and cannot fuse a bias or a ReLU.
A layer is one matrix, [inputs + 1, outputs], whose last row is the bias. Every output width is a
multiple of LANES.
"""

from typing import Any

import numpy as np

from simgnn.jit import compile_kernel
from simgnn.kernels.cpu.simd import (
    LANES,
    WIDE_LANES,
    accumulate_vector,
    broadcast_element,
    broadcast_scalar,
    create_wide_zeros,
    load_like,
    load_vector,
    make_opaque,
    store_vector,
    sum_lanes,
    where_positive,
)

TILE_ROWS = 96  # a multiple of the six rows that `matmul` holds in registers
CACHE_LINE_BYTES = 64
NORM_EPSILON = 1e-5

# Flags for the `mode` of `matmul`. Combine them with `|`.
SET = 0
ADD = 1  # accumulate into `out`
BIAS = 2  # `right` has an extra last row, the bias
RELU = 4
RELU_GRADIENT = 8  # store 0 wherever the previous value of `out` is not positive


@compile_kernel(inner=True)
def allocate_aligned(
    like: np.ndarray, row_count: int, column_count: int
) -> np.ndarray:  # [rows, columns]
    """Return an uninitialized array aligned to a cache line, which numba does not guarantee."""
    buffer = np.empty(row_count * column_count + LANES, like.dtype)
    padding = -np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES // like.itemsize
    return buffer[padding : padding + row_count * column_count].reshape(row_count, column_count)


@compile_kernel(inner=True, forceinline=True, _nrt=False)
def apply_epilogue(product: Any, out: np.ndarray, row: int, column: int, mode: int) -> Any:
    """Return the value that `mode` stores at `out[row, column]` for the vector `product`."""
    if mode & ADD:
        product += load_like(out, row, column, product)
    if mode & RELU_GRADIENT:
        return where_positive(load_like(out, row, column, product), product)
    return where_positive(product, product) if mode & RELU else product


@compile_kernel(any_layout=True, _nrt=False)
def matmul(out: np.ndarray, left: np.ndarray, right: np.ndarray, mode: int) -> None:
    """Compute `out = left @ right` under the flags in `mode`. Only `left` may be transposed."""
    column_count = out.shape[1]
    for column in range(0, column_count - WIDE_LANES + 1, WIDE_LANES):
        _multiply_strip(out, left, right, mode, column, create_wide_zeros(out))
    if column_count % WIDE_LANES:
        _multiply_strip(out, left, right, mode, column_count - LANES, broadcast_scalar(out, 0))


@compile_kernel(inner=True, _nrt=False)
def _multiply_strip(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, mode: int, column: int, zero: Any
) -> None:
    """Compute the product's columns from `column` on, one for each lane of `zero`."""
    row_count, depth = left.shape
    column_stride = left.strides[1] // left.itemsize
    initial = load_like(right, depth, column, zero) if mode & BIAS else zero
    for i0 in range(0, row_count, 6):
        # Indices past the end are clamped, which recomputes the last row.
        i1 = min(i0 + 1, row_count - 1)
        i2 = min(i0 + 2, row_count - 1)
        i3 = min(i0 + 3, row_count - 1)
        i4 = min(i0 + 4, row_count - 1)
        i5 = min(i0 + 5, row_count - 1)
        row_indices = (i0, i1, i2, i3, i4, i5)
        sums = (initial, initial, initial, initial, initial, initial)
        offset = 0  # made opaque, or the compiler keeps all 24 addresses and spills registers
        for k in range(0, depth - 3, 4):
            for step in range(4):
                sums = _accumulate_terms(
                    sums, left, row_indices, offset, load_like(right, k + step, column, zero)
                )
                offset = make_opaque(offset + column_stride)
        for k in range(depth & ~3, depth):
            sums = _accumulate_terms(
                sums, left, row_indices, k * column_stride, load_like(right, k, column, zero)
            )
        s0, s1, s2, s3, s4, s5 = sums
        s0 = apply_epilogue(s0, out, i0, column, mode)
        s1 = apply_epilogue(s1, out, i1, column, mode)
        s2 = apply_epilogue(s2, out, i2, column, mode)
        s3 = apply_epilogue(s3, out, i3, column, mode)
        s4 = apply_epilogue(s4, out, i4, column, mode)
        s5 = apply_epilogue(s5, out, i5, column, mode)
        store_vector(out, i0, column, s0)
        store_vector(out, i1, column, s1)
        store_vector(out, i2, column, s2)
        store_vector(out, i3, column, s3)
        store_vector(out, i4, column, s4)
        store_vector(out, i5, column, s5)


@compile_kernel(inner=True, forceinline=True, _nrt=False)
def _accumulate_terms(
    sums: tuple, left: np.ndarray, row_indices: tuple, offset: int, weights: Any
) -> tuple:
    return (
        sums[0] + broadcast_element(left, row_indices[0], offset, weights) * weights,
        sums[1] + broadcast_element(left, row_indices[1], offset, weights) * weights,
        sums[2] + broadcast_element(left, row_indices[2], offset, weights) * weights,
        sums[3] + broadcast_element(left, row_indices[3], offset, weights) * weights,
        sums[4] + broadcast_element(left, row_indices[4], offset, weights) * weights,
        sums[5] + broadcast_element(left, row_indices[5], offset, weights) * weights,
    )


@compile_kernel(any_layout=True, _nrt=False)
def copy_rows(out: np.ndarray, source: np.ndarray) -> None:
    for row in range(out.shape[0]):
        for column in range(0, out.shape[1], LANES):
            store_vector(out, row, column, load_vector(source, row, column))


@compile_kernel(any_layout=True, _nrt=False)
def set_zero(out: np.ndarray) -> None:
    for row in range(out.shape[0]):
        for column in range(0, out.shape[1], LANES):
            store_vector(out, row, column, broadcast_scalar(out, 0))


@compile_kernel(any_layout=True, _nrt=False)
def add_bias_gradient(d_layer: np.ndarray, d_outputs: np.ndarray) -> None:
    for column in range(0, d_layer.shape[1], LANES):
        total = broadcast_scalar(d_layer, 0)
        for row in range(len(d_outputs)):
            total += load_vector(d_outputs, row, column)
        accumulate_vector(d_layer, len(d_layer) - 1, column, total)


@compile_kernel(any_layout=True, _nrt=False)
def add_layer_gradient(d_layer: np.ndarray, inputs: np.ndarray, d_outputs: np.ndarray) -> None:
    """Add one tile's contribution to `d_layer`, including the bias row."""
    matmul(d_layer, inputs.T, d_outputs, ADD)
    add_bias_gradient(d_layer, d_outputs)


@compile_kernel(any_layout=True, _nrt=False)
def center_rows(out: np.ndarray, scale: np.ndarray, source: np.ndarray) -> None:
    """Subtract each row's mean, and write its inverse standard deviation to `scale`, [rows, 1]."""
    row_count, width = source.shape
    for row in range(row_count):
        total = squared_total = broadcast_scalar(out, 0)
        for column in range(0, width, LANES):
            total += load_vector(source, row, column)
        mean = broadcast_scalar(out, sum_lanes(total) * (1 / width))
        for column in range(0, width, LANES):
            centered = load_vector(source, row, column) - mean
            squared_total += centered * centered
            store_vector(out, row, column, centered)
        scale[row, 0] = sum_lanes(squared_total) * (1 / width) + NORM_EPSILON
    for row in range(row_count):  # a separate loop, so that the square roots are pipelined
        scale[row, 0] = np.reciprocal(np.sqrt(scale[row, 0]))


@compile_kernel(any_layout=True, _nrt=False)
def normalize_rows(out: np.ndarray, scale: np.ndarray, source: np.ndarray) -> None:
    """Apply `center_rows`, then multiply each row by its `scale`."""
    center_rows(out, scale, source)
    for row in range(len(source)):
        factor = broadcast_scalar(out, scale[row, 0])
        for column in range(0, source.shape[1], LANES):
            store_vector(out, row, column, load_vector(out, row, column) * factor)


@compile_kernel(any_layout=True, _nrt=False)
def normalize_rows_backward(
    gradient: np.ndarray, scale: np.ndarray, normalized: np.ndarray
) -> None:
    """Backpropagate `gradient` in place through `normalize_rows`, whose output is `normalized`."""
    row_count, width = gradient.shape
    for row in range(row_count):
        total = dot_product = broadcast_scalar(gradient, 0)
        for column in range(0, width, LANES):
            total += load_vector(gradient, row, column)
            dot_product += load_vector(gradient, row, column) * load_vector(normalized, row, column)
        mean = broadcast_scalar(gradient, sum_lanes(total) * (1 / width))
        projection = broadcast_scalar(gradient, sum_lanes(dot_product) * (1 / width))
        factor = broadcast_scalar(gradient, scale[row, 0])
        for column in range(0, width, LANES):
            orthogonal = (
                load_vector(gradient, row, column)
                - mean
                - projection * load_vector(normalized, row, column)
            )
            store_vector(gradient, row, column, orthogonal * factor)
