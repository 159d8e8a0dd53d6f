"""The kernels of `kernels.grid`: scatter, interpolation and sparse convolution."""

import numpy as np
from numba import prange

from simgnn.jit import compile_kernel
from simgnn.kernels.cpu.gemm import ADD, SET, allocate_aligned, matmul
from simgnn.kernels.cpu.simd import (
    LANES,
    accumulate_vector,
    broadcast_scalar,
    load_vector,
    store_vector,
    where_positive,
)

_PATCH_TILE_ROWS = 24


@compile_kernel()
def scatter_to_grid(
    values: np.ndarray, corners: np.ndarray, weights: np.ndarray, grid_node_count: int
) -> np.ndarray:
    grid = np.zeros((grid_node_count, values.shape[1]), values.dtype)
    for point in range(len(corners)):
        for corner in range(corners.shape[1]):
            node, weight = corners[point, corner], broadcast_scalar(weights, weights[point, corner])
            for column in range(0, values.shape[1], LANES):
                accumulate_vector(grid, node, column, weight * load_vector(values, point, column))
    return grid


@compile_kernel()
def interpolate_from_grid(grid: np.ndarray, corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    values = np.empty((len(corners), grid.shape[1]), grid.dtype)
    for point in range(len(corners)):
        for column in range(0, grid.shape[1], LANES):
            total = broadcast_scalar(grid, 0)
            for corner in range(corners.shape[1]):
                node = corners[point, corner]
                total += broadcast_scalar(weights, weights[point, corner]) * load_vector(
                    grid, node, column
                )
            store_vector(values, point, column, total)
    return values


@compile_kernel(inner=True)
def _gather_patches(patches: np.ndarray, values: np.ndarray, neighbors: np.ndarray) -> None:
    channel_count = values.shape[1]
    for row in range(len(neighbors)):
        for tap in range(neighbors.shape[1]):
            node = neighbors[row, tap]
            for column in range(0, channel_count, LANES):
                value = (
                    load_vector(values, node, column) if node >= 0 else broadcast_scalar(values, 0)
                )
                store_vector(patches, row, tap * channel_count + column, value)


@compile_kernel(parallel=True)
def convolve_forward(thread_count: int, neighbors: np.ndarray, arrays: tuple) -> None:
    for thread_index in prange(thread_count):
        _convolve_partition(np.int64(thread_index), thread_count, neighbors, arrays)


@compile_kernel(inner=True)
def _convolve_partition(
    thread_index: int, thread_count: int, neighbors: np.ndarray, arrays: tuple
) -> None:
    values, taps, occupancy, pre_activation, out = arrays
    patches = allocate_aligned(values, _PATCH_TILE_ROWS, len(taps))
    partition_stop = len(values) * (thread_index + 1) // thread_count
    for start in range(
        len(values) * thread_index // thread_count, partition_stop, _PATCH_TILE_ROWS
    ):
        stop = min(start + _PATCH_TILE_ROWS, partition_stop)
        _gather_patches(patches, values, neighbors[start:stop])
        matmul(pre_activation[start:stop], patches[: stop - start], taps, SET)
        for node in range(start, stop):
            for column in range(0, values.shape[1], LANES):
                value = load_vector(pre_activation, node, column)
                increment = broadcast_scalar(occupancy, occupancy[node, 0]) * where_positive(
                    value, value
                )
                store_vector(out, node, column, load_vector(values, node, column) + increment)


@compile_kernel(parallel=True)
def convolve_backward(neighbors: np.ndarray, arrays: tuple, d_taps: np.ndarray) -> None:
    for thread_index in prange(len(d_taps)):
        _convolve_backward_partition(np.int64(thread_index), neighbors, arrays, d_taps)


@compile_kernel(inner=True)
def _convolve_backward_partition(
    thread_index: int,
    neighbors: np.ndarray,
    arrays: tuple,
    d_taps: np.ndarray,  # [threads, taps * channels, channels], flipped
) -> None:
    """Compute the input and filter gradients from the same patches of the output gradient."""
    gradient, flipped_taps, values, d_values = arrays
    patches = allocate_aligned(values, _PATCH_TILE_ROWS, len(flipped_taps))
    partition_stop = len(values) * (thread_index + 1) // len(d_taps)
    for start in range(len(values) * thread_index // len(d_taps), partition_stop, _PATCH_TILE_ROWS):
        stop = min(start + _PATCH_TILE_ROWS, partition_stop)
        _gather_patches(patches, gradient, neighbors[start:stop])
        matmul(d_values[start:stop], patches[: stop - start], flipped_taps, ADD)
        matmul(d_taps[thread_index], patches[: stop - start].T, values[start:stop], ADD)
