"""The free bodies of `geometry.free_bodies` on tensors, with their torch reference."""

import torch
from torch import Tensor

from simgnn.geometry.free_bodies import mask_supported_bodies
from simgnn.kernels.dispatch import has_cpu_kernel, to_numpy
from simgnn.kernels.domain import Domain
from simgnn.kernels.edges import Edges
from simgnn.kernels.neighbors import label_components


def label_free_bodies(
    edges: Edges,
    position: Tensor,  # [nodes, dim]
    velocity: Tensor,  # [nodes, dim] per frame
    is_free: Tensor,  # [nodes] bool
    domain: Domain,
    wall_distance: float,
) -> Tensor:  # [nodes] each node's connected component, or -1 if that touches anything
    component = label_components(edges)
    if has_cpu_kernel(position):
        tensors = component, position, velocity, is_free, domain.graph_index, domain.wall_planes
        return torch.from_numpy(mask_supported_bodies(*map(to_numpy, tensors), wall_distance))
    low, high = domain.expand_to_nodes(domain.wall_planes).unbind(2)
    distance = torch.minimum(position - low, high - position)
    touches = ~is_free | (distance < wall_distance + velocity.abs()).any(1)
    is_supported = torch.zeros_like(component).index_add(0, component, touches.long()) > 0
    return torch.where(is_supported[component], -1, component)
