"""Which nodes are connected: radius and contact edges, and the long-range path's grids."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from simgnn.features.config import FeatureConfig
from simgnn.features.state import State
from simgnn.geometry.grid import GridLevel, compute_cell_size
from simgnn.geometry.mesh import Mesh
from simgnn.geometry.mesh_coarsening import build_mesh_levels
from simgnn.geometry.neighbors import ABSENT
from simgnn.kernels.domain import Domain
from simgnn.kernels.edges import Edges
from simgnn.kernels.grid import Level
from simgnn.kernels.grid_levels import build_grid_levels
from simgnn.kernels.mesh_batch import MeshBatch
from simgnn.kernels.neighbors import filter_contacts, find_radius_edges
from simgnn.kernels.verlet_list import VerletList


@dataclass(eq=False)
class NeighborCache:
    """What one step of a rollout reuses from the last. It changes results only by rounding."""

    verlet_list: VerletList = field(default_factory=VerletList)
    spatial_order: Tensor | None = None  # [nodes]
    step_count: int = 0
    last_search: tuple[Edges, Tensor] | None = None  # and the moving nodes, [nodes] bool


def assign_roles(config: FeatureConfig, state: State) -> Tensor:  # [nodes] int8
    """Mark as active the nodes on which anything is predicted. See `geometry.neighbors`."""
    is_active = state.free if config.settings.graph.prune else torch.ones_like(state.free)
    for mask in state.free_fields.values():
        is_active = is_active | mask
    role = is_active.to(torch.int8)
    return role if state.alive is None else torch.where(state.alive, role, ABSENT)


def find_nearby_pairs(
    config: FeatureConfig,
    state: State,
    position: Tensor,  # [nodes, dim]
    role: Tensor,  # [nodes]
    max_degree: float,
    cache: NeighborCache | None,
) -> Edges:
    """Find the pairs within the radius. On a mesh, these are its contacts."""
    radius, domain, settings = config.metadata.radius, state.domain, config.settings.graph

    def search_within(cutoff: float) -> Edges:
        if state.mesh is None:
            return find_radius_edges(
                position, cutoff, domain, role, settings.self_loops, max_degree, settings.backend
            )
        candidates = find_radius_edges(position, cutoff, domain, role, False, max_degree)
        # Nodes that are close at rest are not a fold. The published model keeps them.
        return filter_contacts(candidates, state.mesh, 2 * radius * config.is_relative)

    if cache is None:
        return search_within(radius)
    edges = cache.verlet_list.find_edges(position, radius, domain, role, search_within)
    cache.last_search = edges, state.moving
    return edges


def build_particle_grids(
    config: FeatureConfig,
    position: Tensor,  # [nodes, dim]
    origin: Tensor,  # [graphs, dim]
    domain: Domain,
    dtype: torch.dtype,
) -> list[Level]:
    model = config.settings.model
    coordinates = position - domain.expand_to_nodes(origin)
    target_size = model.grid_cell * config.metadata.radius
    if domain.is_periodic:
        cell_size = compute_cell_size(domain.period, target_size, model.grid_levels)
        coordinates = coordinates / domain.expand_to_nodes(cell_size)
        cell_counts = (domain.period / cell_size).round().long()
    else:
        coordinates, cell_counts = coordinates / target_size, domain.period.long()
    return build_grid_levels(coordinates, cell_counts, domain.graph_index, model.grid_levels, dtype)


def get_mesh_grids(config: FeatureConfig, mesh: MeshBatch, dtype: torch.dtype) -> list[Level]:
    """Return grids over the rest shape, which stay fixed however the mesh moves."""
    model, constants = config.settings.model, config.constants
    target_size = model.grid_cell * constants.mesh_grid_radius * config.metadata.spacing
    arguments = target_size, constants.mesh_grid_offset, model.grid_levels, dtype.itemsize
    return mesh.gather_levels(_build_mesh_grids, *arguments)


def _build_mesh_grids(
    mesh: Mesh, target_size: float, offset: float, level_count: int, item_size: int
) -> list[GridLevel]:
    cell_size = compute_cell_size(mesh.box.period, target_size, level_count)
    coordinates = (mesh.rest - mesh.rest.min(0)) / cell_size + offset
    levels = build_mesh_levels(coordinates, mesh.edges, mesh.box.period / cell_size, level_count)
    dtype = np.dtype(f"f{item_size}")
    return [GridLevel(g.corners, g.weights.astype(dtype), g.neighbors) for g in levels]
