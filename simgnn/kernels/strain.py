"""The strain limiting of `geometry.strain` on tensors, with its torch reference."""

import torch
from torch import Tensor

from simgnn.geometry import strain as strain_kernels
from simgnn.kernels.dispatch import should_fuse_forward, to_numpy
from simgnn.kernels.domain import Domain
from simgnn.kernels.mesh_batch import MeshBatch


def solve_strain_limit(
    position: Tensor,  # [nodes, dim] float64
    is_free: Tensor,  # [nodes] bool
    mesh: MeshBatch,
    domain: Domain,
    strain_range: tuple[float, float],
    tolerance: float,  # of the strain
    max_iterations: int,
    min_excess: float,
    fused: bool = True,
) -> Tensor:  # [nodes, dim]
    """Return displacements of the free nodes that bring each edge towards `strain_range`."""
    if should_fuse_forward(fused, position):
        array = strain_kernels.solve_strain_limit(
            to_numpy(position), to_numpy(is_free), mesh.edges.arrays, to_numpy(mesh.rest_lengths),
            domain.layout, strain_range, tolerance, max_iterations, min_excess,
        )  # fmt: skip
        return torch.from_numpy(array)
    is_movable, correction = is_free[mesh.edges.receivers], torch.zeros_like(position)
    senders = mesh.edges.senders[is_movable].long()
    receivers = mesh.edges.receivers[is_movable].long()
    rest_lengths, weights = mesh.rest_lengths[is_movable, None], 1 - is_free[senders, None] / 2
    is_unconverged = is_free.new_ones(domain.graph_count, 1)

    def sum_by_receiver(values: Tensor) -> Tensor:
        return values.new_zeros(len(position), values.shape[1]).index_add(0, receivers, values)

    for _ in range(max_iterations):
        corrected = position + correction
        offset = domain.compute_offset(corrected[senders], corrected[receivers], receivers)
        strain = offset.norm(dim=1, keepdim=True) / rest_lengths - 1
        excess = strain - strain.clamp(*strain_range)
        update = sum_by_receiver(weights * excess / (strain + 1).clamp(min=1e-12) * offset)
        update = update / (sum_by_receiver((excess.abs() > min_excess).double()) / 2).clamp(min=1)
        correction = correction + update * domain.expand_to_nodes(is_unconverged)
        violation_counts = domain.sum_by_graph(sum_by_receiver((excess.abs() > tolerance).long()))
        is_unconverged = is_unconverged & (violation_counts > 0)
        if not is_unconverged.any():
            break
    return correction
