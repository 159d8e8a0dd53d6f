"""A cell list over a batch of graphs, for kernels that visit the points around each point.

Coordinates are padded in front to three axes, so that 2D is one layer of the slowest axis.
"""

from typing import NamedTuple

import numpy as np

from simgnn.geometry.box import BatchLayout
from simgnn.jit import compile_kernel


class CellList(NamedTuple):
    """Points sorted by graph, then by cell. A point's index in that order is its slot."""

    points: np.ndarray  # [slots, 3]
    order: np.ndarray  # [slots] the node in each slot
    cell_index: np.ndarray  # [slots]
    slot_offsets: np.ndarray  # [cells + 2] the first slot of each cell
    cell_offsets: np.ndarray  # [graphs + 1] the first cell of each graph
    shape: np.ndarray  # [graphs, 3] the cell count along each axis
    graph_index: np.ndarray  # [slots]
    period: np.ndarray  # [graphs, 3]; 0 on an open axis
    cutoff: float


def build_cell_list(
    position: np.ndarray,  # [nodes, dim], finite
    cutoff: float,
    layout: BatchLayout,
) -> CellList:
    period = np.zeros((len(layout.period), 3))
    period[:, 3 - position.shape[1] :] = layout.period
    position = np.ascontiguousarray(position, np.float64)
    arrays = _sort_points(position, layout.node_offsets, period, cutoff)
    return CellList._make((*arrays, layout.graph_index, period, float(cutoff)))


@compile_kernel()
def _sort_points(
    position: np.ndarray, node_offsets: np.ndarray, period: np.ndarray, cutoff: float
) -> tuple:
    """Bin the points of each graph, then sort all of them by cell with a counting sort."""
    node_count, graph_count = len(position), len(period)
    points, node_cell = np.zeros((node_count, 3)), np.zeros(node_count, np.int64)
    shape, cell_offsets = np.ones((graph_count, 3), np.int64), np.zeros(graph_count + 1, np.int64)
    for graph in range(graph_count):
        begin, end = node_offsets[graph], node_offsets[graph + 1]
        if end > begin:
            _bin_points(
                position[begin:end], period[graph], cutoff, points[begin:end], shape[graph],
                node_cell[begin:end],
            )  # fmt: skip
        for node in range(begin, end):
            node_cell[node] += cell_offsets[graph]
        cell_count = shape[graph, 0] * shape[graph, 1] * shape[graph, 2]
        cell_offsets[graph + 1] = cell_offsets[graph] + cell_count
    slot_offsets = np.zeros(cell_offsets[-1] + 2, np.int64)
    for node in range(node_count):
        slot_offsets[node_cell[node] + 2] += 1
    for index in range(2, len(slot_offsets)):
        slot_offsets[index] += slot_offsets[index - 1]
    order, cell_index = np.empty(node_count, np.int32), np.empty_like(node_cell)
    sorted_points = np.empty_like(points)
    for node in range(node_count):
        slot = slot_offsets[node_cell[node] + 1]
        slot_offsets[node_cell[node] + 1] += 1
        order[slot], cell_index[slot] = node, node_cell[node]
        for axis in range(3):
            sorted_points[slot, axis] = points[node, axis]
    return sorted_points, order, cell_index, slot_offsets, cell_offsets, shape


@compile_kernel(inner=True)
def _bin_points(
    position: np.ndarray,  # [nodes, dim] of one graph
    period: np.ndarray,  # [3]
    cutoff: float,
    points: np.ndarray,  # [nodes, 3] output: within one period of each other
    shape: np.ndarray,  # [3] output
    node_cell: np.ndarray,  # [nodes] output
) -> None:
    """Assign the points to cells that are at least `cutoff` wide.

    Open axes are folded like periodic ones until there are few cells per point. Distant points may
    then share a cell, which the distance test resolves, so outliers cost no memory.
    """
    node_count, dim = position.shape
    origin, cell_size = np.zeros(3), np.ones(3)
    for axis in range(3 - dim, 3):
        low, high = np.inf, -np.inf
        for node in range(node_count):
            coordinate = position[node, axis - 3 + dim]
            if period[axis]:
                offset = coordinate - position[0, axis - 3 + dim]
                coordinate -= period[axis] * np.floor(offset / period[axis])
            points[node, axis], low, high = coordinate, min(low, coordinate), max(high, coordinate)
        origin[axis], cell_size[axis] = low, cutoff * 1.000001
        extent = period[axis] if period[axis] else high - low + cell_size[axis]
        shape[axis] = max(1, int(min(extent / cell_size[axis], 2.0**20)))
    while shape[0] * shape[1] * shape[2] > 8 * node_count + 64:
        longest_axis = 0 if shape[0] > max(shape[1], shape[2]) else 1 if shape[1] > shape[2] else 2
        shape[longest_axis] //= 2
    for axis in range(3):
        if period[axis]:
            # A whole number of folds must fit the period, or the ends of the axis would not meet.
            fold_count = max(1.0, np.floor(period[axis] / cell_size[axis] / shape[axis]))
            cell_size[axis] = period[axis] / (fold_count * shape[axis])
    for node in range(node_count):
        for axis in range(3 - dim, 3):
            index = int(min((points[node, axis] - origin[axis]) / cell_size[axis], 2.0**60))
            index = index if index < shape[axis] else index % shape[axis]
            node_cell[node] = node_cell[node] * shape[axis] + index


@compile_kernel(inner=True)
def allocate_workspace(cells: CellList) -> tuple:
    """Allocate one thread's buffers for `find_neighbors`. Unwritten pages cost no memory."""
    capacity = len(cells.order) + 1
    cached_cell = np.full(2, -1)  # the cell whose candidates are in the buffers, and their count
    candidate_slots = np.empty(capacity, np.uint32)
    candidates = np.empty((4, capacity))  # three coordinates and the squared distance
    return np.empty(capacity, np.uint32), cached_cell, candidate_slots, candidates


@compile_kernel(inner=True, _nrt=False)
def find_neighbors(cells: CellList, slot: int, workspace: tuple) -> np.uint64:
    """Write the slots within the cutoff of `slot`, itself included, to `workspace[0]`.

    Returns their count.
    """
    neighbor_slots, cached_cell, candidate_slots, candidates = workspace
    graph, cell = cells.graph_index[slot], cells.cell_index[slot]
    if cached_cell[0] != cell:
        cached_cell[0] = cell
        cached_cell[1] = _gather_candidates(cells, graph, cell, candidate_slots, candidates)
    x, y, z = cells.points[slot, 0], cells.points[slot, 1], cells.points[slot, 2]
    period_x = cells.period[graph, 0] if cells.period[graph, 0] else np.inf
    period_y = cells.period[graph, 1] if cells.period[graph, 1] else np.inf
    period_z = cells.period[graph, 2] if cells.period[graph, 2] else np.inf
    xs, ys, zs, squared_distances = candidates[0], candidates[1], candidates[2], candidates[3]
    candidate_count = cached_cell[1]
    for index in range(candidate_count):  # a separate loop without branches, so that it vectorizes
        dx, dy, dz = abs(xs[index] - x), abs(ys[index] - y), abs(zs[index] - z)
        dx, dy, dz = min(dx, period_x - dx), min(dy, period_y - dy), min(dz, period_z - dz)
        squared_distances[index] = dx * dx + dy * dy + dz * dz
    neighbor_count, squared_cutoff = np.uint64(0), cells.cutoff**2
    for index in range(candidate_count):
        neighbor_slots[neighbor_count] = candidate_slots[index]
        neighbor_count += np.uint64(squared_distances[index] <= squared_cutoff)
    return neighbor_count


@compile_kernel(inner=True, _nrt=False)
def _gather_candidates(
    cells: CellList, graph: int, cell: int, slots: np.ndarray, candidates: np.ndarray
) -> np.uint64:
    """Copy the points of `cell` and of the adjacent cells to the buffers. Returns their count."""
    size_x, size_y, size_z = cells.shape[graph, 0], cells.shape[graph, 1], cells.shape[graph, 2]
    first_cell, count = cells.cell_offsets[graph], np.uint64(0)
    x, remainder = divmod(cell - first_cell, size_y * size_z)
    y, z = divmod(remainder, size_z)
    for i in range(min(3, size_x)):
        for j in range(min(3, size_y)):
            row = (_shift_index(x, i, size_x) * size_y + _shift_index(y, j, size_y)) * size_z
            # Away from the ends of the last axis, its three cells are one run of slots.
            run_count, run_length = (1, 3) if 0 < z < size_z - 1 else (min(3, size_z), 1)
            for k in range(run_count):
                index = (
                    first_cell + row + (z - 1 if run_length == 3 else _shift_index(z, k, size_z))
                )
                begin = np.uint64(cells.slot_offsets[index])
                for slot in range(begin, np.uint64(cells.slot_offsets[index + run_length])):
                    slots[count] = slot
                    for axis in range(3):
                        candidates[axis, count] = cells.points[slot, axis]
                    count += np.uint64(1)
    return count


@compile_kernel(inner=True)
def _shift_index(index: int, direction: int, size: int) -> int:
    """Return `index` for `direction` 0, the next for 1 and the previous for 2, modulo `size`."""
    if direction == 1:
        return index + 1 if index + 1 < size else 0
    if direction == 2:
        return index - 1 if index else size - 1
    return index
