"""The deflection of `geometry.obstacles` on tensors, with its torch reference."""

import numpy as np
import torch
from torch import Tensor

from simgnn.geometry.box import BatchLayout, Box
from simgnn.geometry.obstacles import Obstacles, SurfaceKernel
from simgnn.kernels.dispatch import should_fuse_forward, to_numpy
from simgnn.kernels.domain import Domain
from simgnn.kernels.torch_search import find_pairs_within_radius


def compute_deflection(
    position: Tensor,  # [nodes, dim] float64, at the start of the frame
    displacement: Tensor,  # [nodes, dim] during the frame
    is_obstacle: Tensor,  # [nodes] bool
    domain: Domain,
    spacing: float,
    clearance: float,  # in spacings
    kernel: SurfaceKernel,
    fused: bool = True,
) -> Tensor:  # [nodes, dim]
    """Return what to add to `displacement`, so that the other nodes slide along the obstacles."""
    if should_fuse_forward(fused, position, displacement):
        start, motion, mask = map(to_numpy, (position, displacement, is_obstacle))
        return torch.from_numpy(
            _deflect_with_numba(start, motion, mask, domain.layout, spacing, clearance, kernel)
        )
    point_indices, query_indices = is_obstacle.nonzero()[:, 0], (~is_obstacle).nonzero()[:, 0]
    if not len(point_indices):
        return torch.zeros_like(displacement)
    position = position + displacement * is_obstacle[:, None]  # obstacles at the end of the frame
    travel = displacement.detach().norm(dim=1)
    travel = travel + travel[point_indices].max()
    cutoff = float(travel.max()) + kernel.cutoff * spacing
    nodes, points = find_pairs_within_radius(
        position.detach(), query_indices, point_indices, cutoff, domain
    )
    offsets = domain.compute_offset(position[points], position[nodes], nodes) / spacing
    distance = offsets.detach().norm(dim=1)
    min_distance = torch.full_like(travel, torch.inf).scatter_reduce(0, nodes, distance, "amin")
    is_near = min_distance < travel / spacing + kernel.contact_distance
    if not is_near.any():
        return torch.zeros_like(displacement)
    candidates = torch.where(distance == min_distance[nodes], points, len(position))
    nearest = candidates.new_full(is_near.shape, len(position))
    nearest = nearest.scatter_reduce(0, nodes, candidates, "amin")
    offsets, rows = offsets[is_near[nodes]], (is_near.cumsum(0) - 1)[nodes[is_near[nodes]]]
    obstacle_motion = displacement[nearest[is_near]] / spacing
    relative_motion = displacement[is_near] / spacing - obstacle_motion
    substep_counts = relative_motion.detach().norm(dim=1, keepdim=True) / (clearance / 2)
    substep_counts = substep_counts.clamp(max=kernel.max_substeps).floor() + 1
    correction = torch.zeros_like(relative_motion)
    for substep in range(1, int(substep_counts.max()) + 1):
        current = obstacle_motion + relative_motion * substep / substep_counts + correction
        outward = _compute_surface_offset(current[rows] - offsets, rows, len(current), kernel)
        gap = outward.norm(dim=1, keepdim=True)
        is_inside = (gap > 0) & (gap < clearance) & (substep <= substep_counts)
        correction = correction + outward * (clearance / torch.where(is_inside, gap, clearance) - 1)
    return torch.zeros_like(displacement).index_put((is_near,), correction * spacing)


def _deflect_with_numba(
    position: np.ndarray,
    displacement: np.ndarray,
    is_obstacle: np.ndarray,
    layout: BatchLayout,
    spacing: float,
    clearance: float,
    kernel: SurfaceKernel,
) -> np.ndarray:
    """Search once for each distinct period in the batch, since a k-d tree has only one."""
    deflection, graph_index = np.zeros_like(displacement), layout.graph_index
    for period in map(np.array, set(map(tuple, layout.period.tolist()))):
        in_group = (layout.period == period).all(1)[graph_index]
        points = np.flatnonzero(in_group & is_obstacle)
        if not len(points):
            continue
        nodes = np.flatnonzero(in_group & ~is_obstacle)
        box = Box(
            np.column_stack([0 * period, period]), period > 0, np.zeros((len(period), 2), bool)
        )
        is_batch = len(layout.period) > 1
        layers = (graph_index[points], graph_index[nodes]) if is_batch else (None, None)
        motion = displacement.take(points, 0)
        obstacles = Obstacles(
            position.take(points, 0) + motion, motion, spacing, box, kernel, layers[0]
        )
        deflection[nodes] = obstacles.compute_deflection(
            position.take(nodes, 0), displacement.take(nodes, 0), clearance, layers[1]
        )
    return deflection


def _compute_surface_offset(
    offset: Tensor,  # [pairs, dim] from an obstacle point to a node
    rows: Tensor,  # [pairs] the node of each pair
    row_count: int,
    kernel: SurfaceKernel,
) -> Tensor:  # [rows, dim] from the surface; 0 where a node is clear of it
    def sum_by_row(values: Tensor) -> Tensor:
        return values.new_zeros(row_count, *values.shape[1:]).index_add(0, rows, values)

    square = offset.square().sum(1, keepdim=True)
    weight = torch.exp(square * (-0.5 / kernel.width**2)) * (square < kernel.cutoff**2)
    weight = weight / sum_by_row(weight).clamp(min=1e-100)[rows]
    mean = sum_by_row(weight * offset)
    covariance = sum_by_row((weight * offset)[:, :, None] * offset[:, None])
    covariance = covariance - mean[..., None] * mean[:, None]
    identity = torch.eye(offset.shape[1], device=rows.device).double()
    inverse = torch.linalg.inv_ex(covariance + kernel.min_variance * identity)[0]
    normal = (torch.linalg.matrix_power(inverse, 4) @ mean[..., None])[..., 0]
    normal = normal / normal.norm(dim=1, keepdim=True).clamp(min=1e-100)
    normal_part = normal * (mean * normal).sum(1, keepdim=True)
    tangential = (mean - normal_part).norm(dim=1, keepdim=True)
    excess = 1 - kernel.tangential_slack / tangential.clamp(min=kernel.tangential_slack)
    is_touching = sum_by_row((square <= kernel.contact_distance**2).int()) > 0
    return (normal_part + excess * (mean - normal_part)) * is_touching
