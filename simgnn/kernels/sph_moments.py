"""The moments of `geometry.sph_moments` on tensors, with their torch reference."""

import torch
from torch import Tensor

from simgnn.geometry import sph_moments
from simgnn.kernels.dispatch import should_fuse_forward, to_numpy
from simgnn.kernels.domain import Domain
from simgnn.kernels.neighbors import find_radius_edges


def compute_sph_moments(
    position: Tensor,  # [nodes, dim] float64
    velocity: Tensor,  # [nodes, dim] float64
    cutoff: float,
    domain: Domain,
    mask: Tensor,  # [nodes] bool
    fused: bool = True,
) -> Tensor:  # [nodes, 2 + 2 dim, powers]; 0 outside `mask`
    if should_fuse_forward(fused, position, velocity):
        return torch.from_numpy(
            sph_moments.compute_sph_moments(
                to_numpy(position), to_numpy(velocity), cutoff, domain.layout, to_numpy(mask)
            )
        )
    pairs = find_radius_edges(position, cutoff, domain, self_loops=True)
    is_needed = mask[pairs.receivers]
    senders, receivers = pairs.senders[is_needed].long(), pairs.receivers[is_needed].long()
    offset = domain.compute_offset(position[senders], position[receivers], receivers) / cutoff
    relative_velocity = velocity[senders] - velocity[receivers]
    base = 1 - offset.square().sum(1, keepdim=True)
    divergence = (offset * relative_velocity).sum(1, keepdim=True)
    values = torch.cat([torch.ones_like(base), divergence, offset, relative_velocity], 1)
    weights = torch.stack([base**power for power in sph_moments.POWERS], 2)
    terms = values[:, :, None] * weights
    return terms.new_zeros(len(position), *terms.shape[1:]).index_add(0, receivers, terms)
