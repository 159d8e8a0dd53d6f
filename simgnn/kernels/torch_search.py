"""Spatial searches in plain torch: the references for the numba ones, and what other devices run.

Only sizes and loop conditions are read back from the device.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from simgnn.kernels.domain import Domain


def find_pairs_within_radius(
    position: Tensor,  # [nodes, dim]
    query_indices: Tensor,  # [queries] nodes, ascending
    point_indices: Tensor,  # [points] nodes
    radius: float,
    domain: Domain,
    check_candidates: Callable[[Tensor], None] | None = None,
) -> tuple[Tensor, Tensor]:  # each [pairs] nodes
    """Pair each query, in order, with each point of its graph within `radius`.

    `check_candidates` gets each query's candidate count, before memory is allocated for them.
    """
    dim, min_size = position.shape[1], radius * 1.000001
    key_base = _get_key_base(domain.graph_count, dim)
    periodic_counts = (domain.period / min_size).floor().clamp(1, key_base)
    cell_counts = torch.where(domain.periodic, periodic_counts, key_base).long()
    cell_size = torch.where(domain.periodic, domain.period / cell_counts, min_size)
    cells = ((position - position[:1]) / domain.expand_to_nodes(cell_size)).floor().long()
    counts = domain.expand_to_nodes(cell_counts).expand_as(cells)
    point_keys = _encode_cells(cells % counts, domain.graph_index, key_base)[point_indices]
    point_keys, order = point_keys.sort(stable=True)

    shifts, counts = _list_shifts((0, 1, -1), dim, position.device), counts[query_indices, None]
    adjacent = (cells[query_indices, None] + shifts) % counts
    keys = _encode_cells(adjacent, domain.graph_index[query_indices, None], key_base).flatten()
    run_starts = torch.searchsorted(point_keys, keys)
    # An axis of fewer than three cells would visit one of them twice.
    is_distinct = (shifts % 3 < counts).all(2).flatten()
    run_lengths = (torch.searchsorted(point_keys, keys, right=True) - run_starts) * is_distinct
    if check_candidates is not None:
        check_candidates(run_lengths.view(-1, len(shifts)).sum(1))
    candidate_count = int(run_lengths.sum())
    run = torch.repeat_interleave(run_lengths, output_size=candidate_count)
    slot = torch.arange(candidate_count, device=run.device)
    slot += (run_starts - run_lengths.cumsum(0) + run_lengths)[run]
    queries, points = query_indices[run // len(shifts)], point_indices[order[slot]]
    offset = domain.compute_offset(position[points], position[queries], queries)
    is_near = offset.square().sum(1) <= radius**2
    return queries[is_near], points[is_near]


def label_components(senders: Tensor, receivers: Tensor, node_count: int) -> Tensor:  # [nodes]
    """Label each node with the lowest index in its connected component, by pointer jumping."""
    label = torch.arange(node_count, device=senders.device)
    while True:
        updated = label.scatter_reduce(0, label[receivers], label[senders], "amin")
        updated = updated[updated[updated]]
        if torch.equal(updated, label):
            return label
        label = updated


def compute_linear_weights(coordinates: Tensor) -> Tensor:  # [points, dim] -> [points, 2**dim]
    """Return the differentiable interpolation weights of the grid nodes around each point."""
    fraction = (coordinates - coordinates.floor())[:, None]
    is_upper = _list_shifts((0, 1), coordinates.shape[1], coordinates.device) > 0
    return torch.where(is_upper, fraction, 1 - fraction).prod(2)


def build_grid(
    coordinates: Tensor, cell_counts: Tensor, graph_index: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return what `geometry.grid.build_grid` does, with the level's three arrays first."""
    dim, device = coordinates.shape[1], coordinates.device
    key_base = _get_key_base(len(cell_counts), dim)

    def shift_cells(cells: Tensor, graphs: Tensor, steps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        counts = cell_counts[graphs, None]
        shifted = cells[:, None] + _list_shifts(steps, dim, device)
        shifted = torch.where(counts > 0, shifted % counts.clamp(min=1), shifted)
        return shifted, _encode_cells(shifted % key_base, graphs[:, None], key_base)

    weights = compute_linear_weights(coordinates)
    cells, corner_keys = shift_cells(coordinates.floor().long(), graph_index, (0, 1))
    is_used = weights > 0
    keys, node_index = corner_keys[is_used].unique(return_inverse=True)
    corners = torch.zeros_like(corner_keys).masked_scatter(is_used, node_index)
    corners = torch.where(is_used, corners, corners.amax(1, keepdim=True))  # of the same graph
    node_cells = cells.new_zeros(len(keys), dim).index_put((node_index,), cells[is_used])
    node_graphs = keys // key_base**dim
    neighbor_keys = shift_cells(node_cells, node_graphs, (-1, 0, 1))[1]
    neighbors = torch.searchsorted(keys, neighbor_keys).clamp(max=len(keys) - 1)
    neighbors = torch.where(keys[neighbors] == neighbor_keys, neighbors, -1)
    return corners.int(), weights, neighbors.int(), node_cells, node_graphs


@functools.cache
def _list_shifts(steps: tuple[int, ...], dim: int, device: torch.device) -> Tensor:
    """Return all combinations of `steps`, [steps**dim, dim], with the first axis slowest."""
    return torch.tensor(list(itertools.product(steps, repeat=dim))).to(device)


def _get_key_base(graph_count: int, dim: int) -> int:
    """Return the cell count per axis at which keys repeat, so that a key fits in 62 bits."""
    return 2 ** min(20, (62 - graph_count.bit_length()) // dim)


def _encode_cells(cells: Tensor, graph_index: Tensor, key_base: int) -> Tensor:
    """Pack `cells`, [..., dim], and `graph_index` into one integer each."""
    keys = graph_index
    for axis in reversed(range(cells.shape[-1])):
        keys = keys * key_base + cells[..., axis]
    return keys
