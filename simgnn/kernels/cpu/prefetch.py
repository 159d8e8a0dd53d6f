"""Incremental software prefetch of the next tile's rows while the current tile is multiplied.

A queue is an int64 array: the read index, the write index, and then addresses. A prefetch is only
a hint, so no result depends on it, and addresses beyond the queue's capacity are dropped.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from simgnn.jit import compile_kernel
from simgnn.kernels.cpu.gemm import CACHE_LINE_BYTES, TILE_ROWS

_PREFETCH_BYTES = 8 * CACHE_LINE_BYTES  # per queued address
_READ_INDEX, _WRITE_INDEX, _FIRST_ENTRY = range(3)


@compile_kernel(inner=True)
def create_queue() -> np.ndarray:
    return np.full(_FIRST_ENTRY + 16 * TILE_ROWS, _FIRST_ENTRY, np.int64)


@compile_kernel(inner=True, _nrt=False)
def clear_queue(queue: np.ndarray) -> None:
    queue[_READ_INDEX] = queue[_WRITE_INDEX] = _FIRST_ENTRY


@compile_kernel(inner=True, forceinline=True, _nrt=False)
def _enqueue_range(queue: np.ndarray, address: int, byte_count: int) -> None:
    index = queue[_WRITE_INDEX]
    for offset in range(
        0, min(byte_count, (len(queue) - index) * _PREFETCH_BYTES), _PREFETCH_BYTES
    ):
        queue[index] = address + offset
        index += 1
    queue[_WRITE_INDEX] = index


@compile_kernel(inner=True, _nrt=False)
def enqueue_rows(queue: np.ndarray, values: np.ndarray, start: int, stop: int) -> None:
    """Enqueue `values[start:stop]`. `values` must be contiguous."""
    row_stride = values.strides[0]
    _enqueue_range(
        queue,
        np.int64(values.ctypes.data) + start * row_stride,
        (min(stop, len(values)) - start) * row_stride,
    )


@compile_kernel(inner=True, _nrt=False)
def enqueue_half_rows(
    queue: np.ndarray, values: np.ndarray, row_indices: np.ndarray, half: int
) -> None:
    """Enqueue the left (`half` = 0) or right (1) half of each row in `row_indices`."""
    byte_count, previous_row = values.strides[0] // 2, -1
    for row in row_indices:
        if row != previous_row:
            _enqueue_range(
                queue,
                np.int64(values.ctypes.data) + (2 * np.int64(row) + half) * byte_count,
                byte_count,
            )
        previous_row = row


@compile_kernel(inner=True)
def dequeue_addresses(queue: np.ndarray, max_count: int) -> np.ndarray:
    """Remove and return up to `max_count` addresses, for `prefetch_address`."""
    start = queue[_READ_INDEX]
    queue[_READ_INDEX] = min(start + max_count, queue[_WRITE_INDEX])
    return queue[start : queue[_READ_INDEX]]


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32, pointer = ir.IntType(32), builder.inttoptr(args[0], cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for offset in range(0, _PREFETCH_BYTES, CACHE_LINE_BYTES):  # read access, L2 cache, data
            builder.call(
                function, [builder.gep(pointer, [int32(offset)]), int32(0), int32(2), int32(1)]
            )

    return types.void(types.int64), generate_code
