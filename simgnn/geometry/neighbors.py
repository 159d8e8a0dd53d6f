"""Radius graphs. No neighbor is ever dropped: above a stated limit the search raises an error."""

import numpy as np
from numba import prange

from simgnn.geometry.box import BatchLayout, Box
from simgnn.geometry.cell_list import CellList, allocate_workspace, build_cell_list, find_neighbors
from simgnn.geometry.edges import EdgeArrays
from simgnn.geometry.periodic import wrap_offset
from simgnn.jit import compile_kernel, get_thread_count

# Multiplies the radius, so that a pair at exactly the radius is connected however it was rounded.
RADIUS_TOLERANCE = 1 + 1e-9
# Node roles. Two nodes are connected only if the sum of their roles is at least ACTIVE.
ABSENT, PASSIVE, ACTIVE = -3, 0, 1
MAX_EDGE_COUNT = 2**31 - 1  # indices are int32
_INITIAL_CAPACITY = 48  # edges per node


class TooManyEdgesError(RuntimeError):
    """The graph `graph_index` of a batch would exceed the caller's limit on edges."""

    def __init__(self, max_edge_count: float, graph_index: int = 0) -> None:
        super().__init__(f"the graph has more than {int(max_edge_count):,} edges")
        self.graph_index = graph_index


def build_radius_graph(
    position: np.ndarray,  # [nodes, dim], finite
    radius: float,
    box: Box,
    max_degree: float = np.inf,
) -> EdgeArrays:
    """Connect the points of one graph. See `find_radius_edges`."""
    role = np.full(len(position), ACTIVE, np.int8)
    layout = box.get_layout(len(position))
    return find_radius_edges(position, radius, layout, role, False, max_degree)


def find_radius_edges(
    position: np.ndarray,  # [nodes, dim], finite
    radius: float,
    layout: BatchLayout,
    role: np.ndarray,  # [nodes] int8
    self_loops: bool,
    max_degree: float,
) -> EdgeArrays:
    """Connect each pair of one graph within `radius`, in both directions.

    Raises TooManyEdgesError if a graph's mean degree would exceed `max_degree`.
    """
    node_count, thread_count = len(position), get_thread_count()
    max_edge_count = int(min(MAX_EDGE_COUNT, max_degree * max(1, node_count)))
    cells = build_cell_list(position, radius * RADIUS_TOLERANCE, layout)
    degrees = np.zeros(node_count, np.int64)
    capacity = _INITIAL_CAPACITY * node_count // thread_count
    while True:  # twice if the initial capacity is too small
        senders = np.empty((thread_count, capacity + node_count), np.int32)
        totals = _search_cells(
            cells, role[cells.order], self_loops, max_edge_count, degrees, senders
        )
        if totals.sum() > max_edge_count or len(layout.period) > 1:
            cumulative = np.append(0, degrees.cumsum())[layout.node_offsets]
            check_edge_counts(np.diff(cumulative), np.diff(layout.node_offsets), max_degree)
        if totals.max() <= capacity:
            return EdgeArrays(*_sort_by_receiver(cells.order, degrees, senders))
        capacity = totals.max()


def check_edge_counts(edge_counts: np.ndarray, node_counts: np.ndarray, max_degree: float) -> None:
    """Raise TooManyEdgesError for the first graph above `max_degree`. The counts are [graphs]."""
    limits = max_degree * np.maximum(node_counts, 1)
    for graph_index in np.flatnonzero(edge_counts > limits).tolist():
        raise TooManyEdgesError(limits[graph_index], graph_index)
    if edge_counts.sum() > MAX_EDGE_COUNT:
        raise TooManyEdgesError(MAX_EDGE_COUNT, int(edge_counts.argmax()))


@compile_kernel(parallel=True)
def _search_cells(
    cells: CellList,
    role: np.ndarray,  # [slots]
    self_loops: bool,
    max_edge_count: int,
    degrees: np.ndarray,  # [nodes] output
    senders: np.ndarray,  # [threads, capacity + nodes] output, in slot order
) -> np.ndarray:  # [threads] the edge count of each thread
    thread_count = len(senders)
    totals = np.empty(thread_count, np.int64)
    for thread in prange(thread_count):
        begin = np.int64(len(role) * thread // thread_count)
        end = np.int64(len(role) * (thread + 1) // thread_count)
        totals[thread] = _search_slots(
            cells, role, self_loops, begin, end, max_edge_count, degrees, senders[thread]
        )
    return totals


@compile_kernel(inner=True)
def _search_slots(
    cells: CellList,
    role: np.ndarray,
    self_loops: bool,
    begin: int,
    end: int,
    max_edge_count: int,
    degrees: np.ndarray,
    senders: np.ndarray,
) -> int:
    workspace, total, capacity = allocate_workspace(cells), 0, len(senders) - len(role)
    for slot in range(begin, end):
        excluded_slot, min_role, degree = -1 if self_loops else slot, ACTIVE - role[slot], 0
        for index in range(find_neighbors(cells, slot, workspace)):
            neighbor = workspace[0][index]
            senders[np.uint64(min(total, capacity) + degree)] = cells.order[neighbor]
            degree += (role[neighbor] >= min_role) & (neighbor != excluded_slot)
        degrees[cells.order[slot]] = degree
        total += degree
        if total > max_edge_count:
            break
    return total


@compile_kernel()
def _sort_by_receiver(order: np.ndarray, degrees: np.ndarray, thread_senders: np.ndarray) -> tuple:
    """Convert the output of `_search_cells` to senders, receivers and row offsets."""
    node_count, thread_count = len(order), len(thread_senders)
    row_offsets = np.zeros(node_count + 1, np.int64)
    for node in range(node_count):
        row_offsets[node + 1] = row_offsets[node] + degrees[node]
    senders, receivers = np.empty(row_offsets[-1], np.int32), np.empty(row_offsets[-1], np.int32)
    for thread in range(thread_count):
        cursor, end = np.uint64(0), node_count * (thread + 1) // thread_count
        for slot in range(node_count * thread // thread_count, end):
            node = order[slot]
            for edge in range(np.uint64(row_offsets[node]), np.uint64(row_offsets[node + 1])):
                senders[edge], receivers[edge] = thread_senders[thread, cursor], node
                cursor += np.uint64(1)
    return senders, receivers, row_offsets


def filter_by_distance(
    edges: EdgeArrays, position: np.ndarray, radius: float, layout: BatchLayout
) -> EdgeArrays:
    """Keep the edges that are no longer than `radius`."""
    cutoff = radius * RADIUS_TOLERANCE
    return EdgeArrays(
        *_filter_rows(
            position, edges.senders, edges.row_offsets, layout.graph_index, layout.period, cutoff
        )
    )


@compile_kernel()
def _filter_rows(
    position: np.ndarray,
    senders: np.ndarray,
    row_offsets: np.ndarray,
    graph_index: np.ndarray,
    period: np.ndarray,
    cutoff: float,
) -> tuple:
    new_senders, new_receivers = np.empty_like(senders), np.empty_like(senders)
    new_offsets, count = np.zeros_like(row_offsets), np.uint64(0)
    for node in range(len(position)):
        graph = np.uint64(graph_index[node])
        for edge in range(np.uint64(row_offsets[node]), np.uint64(row_offsets[node + 1])):
            sender, squared_length = np.uint32(senders[edge]), 0.0
            for axis in range(position.shape[1]):
                offset = position[sender, axis] - position[node, axis]
                squared_length += wrap_offset(offset, period[graph, axis]) ** 2
            new_senders[count], new_receivers[count] = sender, node
            count += np.uint64(squared_length <= cutoff * cutoff)
        new_offsets[node + 1] = count
    return new_senders[:count], new_receivers[:count], new_offsets


@compile_kernel()
def label_components(senders: np.ndarray, receivers: np.ndarray, node_count: int) -> np.ndarray:
    """Label each node, [nodes], with the lowest index in its connected component (union-find)."""
    label = np.arange(node_count)
    for edge in range(len(senders)):
        first, second = np.int64(senders[edge]), np.int64(receivers[edge])
        if first < second:  # the reverse edge adds nothing
            while label[first] != first:
                label[first] = label[label[first]]
                first = label[first]
            while label[second] != second:
                label[second] = label[label[second]]
                second = label[second]
            label[max(first, second)] = min(first, second)
    for node in range(node_count):
        label[node] = label[label[node]]
    return label
