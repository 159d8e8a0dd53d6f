"""Matrix products that skip the zeros of the left operand, about half of a ReLU's output.

Each multiplication then needs its own load, so the right operand is processed one panel at a time.
A panel stays in the L1 cache if its row stride is an odd number of cache lines.
"""

from typing import Any

import numpy as np

from simgnn.jit import compile_kernel
from simgnn.kernels.cpu.gemm import (
    ADD,
    BIAS,
    RELU_GRADIENT,
    allocate_aligned,
    apply_epilogue,
    matmul,
)
from simgnn.kernels.cpu.prefetch import dequeue_addresses, prefetch_address
from simgnn.kernels.cpu.simd import (
    LANES,
    WIDE_LANES,
    broadcast_element,
    broadcast_scalar,
    compute_nonzero_mask,
    count_set_bits,
    count_trailing_zeros,
    load_like,
    load_vector,
    make_zeros_intrinsic,
    store_vector,
    where_positive,
)

PANEL_COLUMNS = 4 * WIDE_LANES
_create_panel_zeros = make_zeros_intrinsic(PANEL_COLUMNS)
_MAX_PANEL_ROWS = 64  # one per bit of a mask


@compile_kernel(inner=True)
def _compute_masks(left: np.ndarray, panel_height: int) -> np.ndarray:  # [panels, rows]
    """Return a bit mask of each row's nonzero values, per block of `panel_height` columns."""
    row_count, depth = left.shape
    masks = np.zeros((-(-depth // panel_height), row_count), np.uint64)
    if left.strides[1] == left.itemsize and not depth % LANES:
        for panel_index in range(len(masks)):
            start = panel_index * panel_height
            for row in range(row_count):
                bits = np.uint64(0)
                for k in range(0, _MAX_PANEL_ROWS, LANES):
                    if k < min(panel_height, depth - start):
                        bits |= compute_nonzero_mask(
                            load_vector(left, row, start + k)
                        ) << np.uint64(k)
                masks[panel_index, row] = bits
        return masks
    # `left` is transposed. Accumulate 16 mask bits per SIMD lane as a float, which is exact.
    source, sums = left.T, np.empty((1, row_count), left.dtype)
    for start in range(0, depth, LANES):
        for row in range(0, row_count, LANES):
            total, bit = broadcast_scalar(sums, 0), broadcast_scalar(sums, 1)
            for k in range(start, min(start + LANES, depth)):
                value = load_vector(source, k, row)
                total += where_positive(value * value, bit)
                bit += bit
            store_vector(sums, 0, row, total)
        panel_masks, shift = masks[start // panel_height], np.uint64(start % panel_height)
        for row in range(row_count):
            panel_masks[row] |= np.uint64(np.int32(sums[0, row])) << shift
    return masks


@compile_kernel(any_layout=True)
def sparse_matmul(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, mode: int, queue: np.ndarray
) -> None:
    """Multiply as `matmul` does, and prefetch the addresses in `queue` meanwhile.

    The length of the contiguous axis of `left` must be a multiple of LANES.
    """
    row_count, depth = left.shape
    if out.shape[1] % PANEL_COLUMNS or not depth:
        matmul(out, left, right, mode)
        return
    panel_count = -(-depth // _MAX_PANEL_ROWS)
    panel_height = -(-depth // (panel_count * LANES)) * LANES
    masks, column_stride = _compute_masks(left, panel_height), left.strides[1] // left.itemsize
    scratch = allocate_aligned(out, row_count, PANEL_COLUMNS)
    zero = _create_panel_zeros(out)
    for column in range(0, out.shape[1], PANEL_COLUMNS):
        partial_sums = scratch if mode & (ADD | RELU_GRADIENT) else out[:, column:]
        for panel_index in range(panel_count):
            left_block = left[:, panel_index * panel_height :]
            addresses = dequeue_addresses(queue, row_count)
            panel = right[panel_index * panel_height :, column:]
            for row in range(row_count):
                if row < len(addresses):
                    prefetch_address(addresses[row])
                total = zero
                if panel_index:
                    total = load_like(partial_sums, row, 0, zero)
                elif mode & BIAS:
                    total = load_like(right, depth, column, zero)
                if column_stride == 1:  # a compile-time stride saves a multiplication
                    total = _accumulate_terms(
                        total, left_block, row, 1, panel, masks[panel_index, row]
                    )
                else:
                    total = _accumulate_terms(
                        total, left_block, row, column_stride, panel, masks[panel_index, row]
                    )
                if panel_index + 1 == panel_count:
                    store_vector(out, row, column, apply_epilogue(total, out, row, column, mode))
                else:
                    store_vector(partial_sums, row, 0, total)


@compile_kernel(inner=True, forceinline=True, _nrt=False)
def _accumulate_terms(
    total: Any, left: np.ndarray, row: int, column_stride: int, panel: np.ndarray, bits: np.uint64
) -> Any:
    """Add each row `k` of `panel` that is set in `bits`, times `left[row, k]`, to `total`."""
    term_count = count_set_bits(bits)
    for _ in range(term_count >> 2):
        for _ in range(4):  # unrolled, which is 10% faster
            total, bits = _accumulate_term(total, left, row, column_stride, panel, bits)
    for _ in range(term_count & 3):
        total, bits = _accumulate_term(total, left, row, column_stride, panel, bits)
    return total


@compile_kernel(inner=True, forceinline=True, _nrt=False)
def _accumulate_term(
    total: Any, left: np.ndarray, row: int, column_stride: int, panel: np.ndarray, bits: np.uint64
) -> tuple:
    k = count_trailing_zeros(bits)
    total += broadcast_element(left, row, k * column_stride, total) * load_like(panel, k, 0, total)
    return total, bits & (bits - np.uint64(1))
