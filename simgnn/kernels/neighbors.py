"""Neighbor search on tensors: numba kernels on the CPU, and `torch_search` on other devices."""

import itertools
import math

import torch
from torch import Tensor

from simgnn.config import Backend
from simgnn.errors import require_package
from simgnn.geometry import contacts, neighbors
from simgnn.geometry.cell_list import build_cell_list
from simgnn.geometry.neighbors import ABSENT, ACTIVE, RADIUS_TOLERANCE
from simgnn.kernels import torch_search
from simgnn.kernels.dispatch import has_cpu_kernel, to_numpy
from simgnn.kernels.domain import Domain
from simgnn.kernels.edges import Edges
from simgnn.kernels.mesh_batch import MeshBatch

# Of the points in the cells around a point, a sixth or more are within its radius.
_MAX_CANDIDATES_PER_EDGE = 10


def find_radius_edges(
    position: Tensor,  # [nodes, dim] float64, finite
    radius: float,
    domain: Domain,
    role: Tensor | None = None,  # [nodes] int8; see `geometry.neighbors`
    self_loops: bool = False,
    max_degree: float = math.inf,
    backend: Backend = "cells",
) -> Edges:
    """Connect each pair of one graph within `radius`, in both directions.

    Raises TooManyEdgesError if a graph's mean degree would exceed `max_degree`.
    """
    if role is None:
        role = torch.full_like(domain.graph_index, ACTIVE, dtype=torch.int8)
    if has_cpu_kernel(position) and backend == "cells":
        return Edges.from_arrays(
            neighbors.find_radius_edges(
                to_numpy(position), radius, domain.layout, to_numpy(role), self_loops, max_degree
            )
        )
    position, cutoff = position.detach(), radius * RADIUS_TOLERANCE
    present = (role > ABSENT).nonzero()[:, 0]

    def check_candidates(counts: Tensor) -> None:
        node_counts = torch.zeros_like(domain.graph_index).index_copy(0, present, counts)
        _check_degrees(node_counts // _MAX_CANDIDATES_PER_EDGE, domain, max_degree)

    if position.is_cpu and backend == "torch-cluster":
        receivers, senders = _search_with_torch_cluster(position, cutoff, domain)
    else:
        receivers, senders = torch_search.find_pairs_within_radius(
            position, present, present, cutoff, domain, check_candidates
        )
    is_edge = (role[senders] + role[receivers] >= ACTIVE) & ((senders != receivers) | self_loops)
    edges = Edges.from_pairs(senders[is_edge], receivers[is_edge], len(position))
    _check_degrees(edges.row_offsets.diff(), domain, max_degree)
    return edges


def filter_by_distance(edges: Edges, position: Tensor, radius: float, domain: Domain) -> Edges:
    """Keep the edges that are no longer than `radius`."""
    if has_cpu_kernel(position):
        return Edges.from_arrays(
            neighbors.filter_by_distance(edges.arrays, to_numpy(position), radius, domain.layout)
        )
    squared_lengths = _compute_squared_lengths(edges, position.detach(), domain)
    return edges.select_edges(squared_lengths <= (radius * RADIUS_TOLERANCE) ** 2)


def filter_contacts(candidates: Edges, mesh: MeshBatch, min_rest_distance: float) -> Edges:
    """Drop mesh edges, and the pairs of one component within `min_rest_distance` at rest."""
    if has_cpu_kernel(mesh.rest_position):
        arrays = contacts.filter_contacts(
            candidates.arrays, mesh.edges.arrays, to_numpy(mesh.components),
            to_numpy(mesh.rest_position), mesh.rest_domain.layout, min_rest_distance,
        )  # fmt: skip
        return Edges.from_arrays(arrays)
    keys, mesh_keys = (
        edges.receivers.long() * edges.node_count + edges.senders
        for edges in (candidates, mesh.edges)
    )
    nearest = torch.searchsorted(mesh_keys, keys).clamp(max=len(mesh_keys) - 1)
    is_contact = mesh_keys[nearest] != keys
    if min_rest_distance:
        squared_lengths = _compute_squared_lengths(candidates, mesh.rest_position, mesh.rest_domain)
        is_separate = mesh.components[candidates.senders] != mesh.components[candidates.receivers]
        is_contact &= is_separate | (squared_lengths > min_rest_distance**2)
    return candidates.select_edges(is_contact)


def label_components(edges: Edges) -> Tensor:  # [nodes]
    """Label each node with the lowest index in its connected component."""
    if has_cpu_kernel(edges.senders):
        arrays = edges.arrays
        labels = neighbors.label_components(arrays.senders, arrays.receivers, arrays.node_count)
        return torch.from_numpy(labels)
    return torch_search.label_components(edges.senders, edges.receivers, edges.node_count)


def sort_spatially(position: Tensor, cell_size: float, domain: Domain) -> Tensor:  # [nodes]
    """Return an order of each graph's nodes that keeps neighbors close in memory. CPU only."""
    cells = build_cell_list(to_numpy(position), cell_size, domain.layout)
    return torch.from_numpy(cells.order).long()


def _compute_squared_lengths(edges: Edges, position: Tensor, domain: Domain) -> Tensor:  # [edges]
    senders, receivers = edges.senders, edges.receivers
    return domain.compute_offset(position[senders], position[receivers], receivers).square().sum(1)


def _check_degrees(degrees: Tensor, domain: Domain, max_degree: float) -> None:  # [nodes]
    edge_counts, node_counts = domain.sum_by_graph(degrees), domain.node_offsets.diff()
    is_over_limit = (edge_counts > max_degree * node_counts).any()
    if is_over_limit | (edge_counts.sum() > neighbors.MAX_EDGE_COUNT):
        neighbors.check_edge_counts(to_numpy(edge_counts), to_numpy(node_counts), max_degree)


def _search_with_torch_cluster(
    position: Tensor, cutoff: float, domain: Domain
) -> tuple[Tensor, Tensor]:
    """Return receivers and senders. torch-cluster has no periodic box, and caps the degree."""
    with require_package("graph.backend=torch-cluster", "--no-build-isolation torch-cluster"):
        import torch_cluster
    position, node_count = domain.wrap_position(position), len(position)
    steps = [(0, -1, 1) if is_periodic else (0,) for is_periodic in domain.periodic.tolist()]
    shifts = torch.tensor(list(itertools.product(*steps)))
    images = (position[:, None] + shifts * domain.expand_to_nodes(domain.period)[:, None]).flatten(
        0, 1
    )
    image_graphs, max_neighbors = domain.graph_index.repeat_interleave(len(shifts)), 32
    while True:
        receivers, senders = torch_cluster.radius(
            images, position, cutoff * 1.001, image_graphs, domain.graph_index, max_neighbors
        )
        if receivers.bincount().max() < max_neighbors:
            break
        max_neighbors *= 4
    keys = (receivers * node_count + senders // len(shifts)).unique()
    receivers, senders = keys // node_count, keys % node_count
    offset = domain.compute_offset(position[senders], position[receivers], receivers)
    is_near = offset.square().sum(1) <= cutoff**2
    return receivers[is_near], senders[is_near]
