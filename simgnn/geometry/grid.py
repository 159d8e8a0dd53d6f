"""Sparse grids of increasing cell size around the points, for the long-range path."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from simgnn.jit import compile_kernel


@dataclass(frozen=True, eq=False)
class GridLevel:
    """A grid over the points of the level below: the nodes at first, then the finer grid's."""

    corners: np.ndarray  # [points, 2**dim] the grid nodes around each point, first axis slowest
    weights: np.ndarray  # [points, 2**dim] linear; where one is 0, its corner is arbitrary
    neighbors: np.ndarray  # [grid nodes, 3**dim], first axis slowest; -1 where there is none


def compute_cell_size(period: Any, target_size: float, level_count: int) -> Any:
    """Return `target_size`, or on periodic axes the nearest size that tiles `period` on all levels.

    `period` is an array or a tensor, [..., dim], and the result is like it.
    """
    coarsest = 2 ** (level_count - 1)
    cell_counts = (period / (target_size * coarsest) + 1e-6).round().clip(min=1) * coarsest
    cell_size = period / cell_counts
    cell_size[period == 0] = target_size
    return cell_size


def build_grid(
    coordinates: np.ndarray,  # [points, dim] in cells
    cell_counts: np.ndarray,  # [graphs, dim] int64, along each periodic axis; 0 on the others
    graph_index: np.ndarray,  # [points] int64, ascending
) -> tuple[GridLevel, np.ndarray, np.ndarray]:
    """Return one grid per graph, and its nodes' integer coordinates and graph indices."""
    *arrays, keys = _build_grid(np.ascontiguousarray(coordinates), cell_counts, graph_index)
    return GridLevel(*arrays), keys[:, : coordinates.shape[1]], keys[:, 3].copy()


@compile_kernel()
def _build_grid(coordinates: np.ndarray, cell_counts: np.ndarray, graph_index: np.ndarray) -> tuple:
    point_count, dim = coordinates.shape
    corners, weights = np.empty((point_count, 2**dim), np.int32), np.empty((point_count, 2**dim))
    # Three coordinates and the graph, sized for isolated points. Unwritten pages cost no memory.
    keys = np.empty((point_count * 2**dim, 4), np.int64)
    table, node_count = np.full(1024, -1, np.int32), 0
    base, fraction, key = np.zeros(3, np.int64), np.zeros(3), np.zeros(3, np.int64)
    for point in range(point_count):
        graph = graph_index[point]
        if 4 * (node_count + 8) > len(table):
            table = np.full(4 * len(table), -1, np.int32)
            for node in range(node_count):
                x, y, z = keys[node, 0], keys[node, 1], keys[node, 2]
                table[_find_slot(table, keys, x, y, z, keys[node, 3])] = node
        for axis in range(dim):
            floor, count = np.floor(coordinates[point, axis]), cell_counts[graph, axis]
            base[axis], fraction[axis] = floor, coordinates[point, axis] - floor
            if count and not 0 <= base[axis] < count:
                base[axis] %= count
        for corner in range(2**dim):
            weight = 1.0
            for axis in range(dim):
                is_upper, count = (corner >> (dim - 1 - axis)) & 1, cell_counts[graph, axis]
                weight *= fraction[axis] if is_upper else 1 - fraction[axis]
                key[axis] = 0 if count and base[axis] + is_upper == count else base[axis] + is_upper
            weights[point, corner], corners[point, corner] = weight, -1
            if weight > 0:
                slot = _find_slot(table, keys, key[0], key[1], key[2], graph)
                if table[slot] < 0:
                    table[slot], keys[node_count, 3] = node_count, graph
                    for axis in range(3):
                        keys[node_count, axis] = key[axis]
                    node_count += 1
                corners[point, corner] = table[slot]
        for corner in range(2**dim):
            if corners[point, corner] < 0:  # a node of the same graph, so that NaN cannot spread
                corners[point, corner] = max(0, node_count - 1)
    neighbors = np.empty((node_count, 3**dim), np.int32)
    for node in range(node_count):
        graph = keys[node, 3]
        for tap in range(3**dim):
            digits = tap
            for axis in range(dim - 1, -1, -1):
                key[axis], count = keys[node, axis] + digits % 3 - 1, cell_counts[graph, axis]
                digits //= 3
                if count and not 0 <= key[axis] < count:
                    key[axis] %= count
            neighbors[node, tap] = table[_find_slot(table, keys, key[0], key[1], key[2], graph)]
    return corners, weights, neighbors, keys[:node_count]


@compile_kernel(_nrt=False)
def _find_slot(table: np.ndarray, keys: np.ndarray, x: int, y: int, z: int, graph: int) -> int:
    """Return the slot of the hash table that holds this grid node, or that would hold it."""
    digest = x * 0x1E3779B97F4A7C15 + y * 0x42B2AE3D27D4EB4F + z * 0x165667B19E3779F9
    slot = ((digest + graph * 0x27D4EB2F165667C5) >> 32) & (len(table) - 1)
    while table[slot] >= 0:
        node = table[slot]
        if keys[node, 0] == x and keys[node, 1] == y and keys[node, 2] == z:  # noqa: SIM102
            if keys[node, 3] == graph:
                break
        slot = (slot + 1) & (len(table) - 1)
    return slot
