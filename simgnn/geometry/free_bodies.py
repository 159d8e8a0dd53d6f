"""Free bodies: connected components of particles that touch no wall and no prescribed node.

The forces inside a body cancel, so its center of mass accelerates by gravity alone.
"""

import numpy as np

from simgnn.geometry.box import Box
from simgnn.jit import compile_kernel


def label_free_bodies(
    component: np.ndarray,
    position: np.ndarray,
    velocity: np.ndarray,
    is_free: np.ndarray,
    box: Box,
    wall_distance: float,
) -> np.ndarray:
    """Apply `mask_supported_bodies` to one graph."""
    graph_index, planes = np.zeros(len(component), np.int64), box.wall_planes[None]
    return mask_supported_bodies(
        component, position, velocity, is_free, graph_index, planes, wall_distance
    )


@compile_kernel()
def mask_supported_bodies(
    component: np.ndarray,  # [nodes] labels, each the index of a node
    position: np.ndarray,  # [nodes, dim]
    velocity: np.ndarray,  # [nodes, dim] per frame
    is_free: np.ndarray,  # [nodes] bool
    graph_index: np.ndarray,  # [nodes]
    wall_planes: np.ndarray,  # [graphs, dim, 2]
    wall_distance: float,  # a node touches a wall within this distance, after a frame's travel
) -> np.ndarray:  # [nodes] `component`, with -1 for components that touch something
    is_supported = np.zeros(len(component), np.bool_)
    for node in range(len(component)):
        touches, graph = not is_free[node], graph_index[node]
        for axis in range(position.shape[1]):
            low, high = wall_planes[graph, axis, 0], wall_planes[graph, axis, 1]
            distance = min(position[node, axis] - low, high - position[node, axis])
            touches |= distance < wall_distance + abs(velocity[node, axis])
        is_supported[component[node]] |= touches
    body = np.empty(len(component), np.int64)
    for node in range(len(component)):
        body[node] = -1 if is_supported[component[node]] else component[node]
    return body


def compute_body_means(
    values: np.ndarray,  # [nodes, channels]
    body: np.ndarray,  # [nodes]
    mass: np.ndarray | None,  # [nodes]
) -> np.ndarray:  # [nodes, channels]
    """Return the mass-weighted mean of `values` over each node's body."""
    index = body + 1
    weight = np.ones(len(body)) if mass is None else mass.astype(np.float64)
    weight = weight / np.bincount(index, weight)[index]
    return np.stack([np.bincount(index, channel * weight)[index] for channel in values.T], 1)
