"""Particle shifting: a numba kernel that separates particles from each other and from boundaries.

The grid does not resolve motion within a cell, so MPM particles cluster in lines where the flow
stretches. Small shifts correct this. They change no velocity, and a pair's two shifts cancel.
"""

import math

import numpy as np

from simgnn.jit import compile_kernel
from simgnn.scenes.obstacles import Obstacles, find_nearest_surface

_CONTACT_DISTANCE = 0.9  # in spacings; closer particles are shifted apart
_CLEARANCE = 0.25  # in spacings; the minimum distance to a wall or an obstacle


@compile_kernel()
def shift_particles(
    position: np.ndarray,  # [particles, 3], updated in place
    obstacles: Obstacles,
    size: np.ndarray,  # [dim]
    spacing: float,
    elapsed: float,  # seconds since the last call
    gravity: float,
) -> None:
    """Remove a fraction of each overlap, at a rate set by the free-fall time over one `spacing`."""
    fraction = min(2 * elapsed * math.sqrt(gravity / spacing), 0.25)
    contact_distance, clearance = _CONTACT_DISTANCE * spacing, _CLEARANCE * spacing
    shift = _sum_overlaps(position, size, contact_distance)
    for p in range(len(position)):
        for a in range(len(size)):
            x = position[p, a]
            wall_overlap = max(spacing / 2 - x, 0.0) - max(x + spacing / 2 - size[a], 0.0)
            x += fraction * (shift[p, a] / 2 + wall_overlap)
            position[p, a] = min(max(x, clearance), size[a] - clearance)
    surface = find_nearest_surface(obstacles, position)
    for p in range(len(position)):
        distance = surface[p, 3]
        if distance < spacing / 2:
            correction = max(fraction * (spacing / 2 - distance), clearance - distance)
            for a in range(len(size)):
                position[p, a] += correction * surface[p, a]


@compile_kernel()
def _sum_overlaps(
    position: np.ndarray, size: np.ndarray, contact_distance: float
) -> np.ndarray:  # [particles, 3]
    """Sum each particle's overlaps, as vectors that point away from its neighbors."""
    dim, particle_count = len(size), len(position)
    # Bins are `contact_distance` wide, with one layer of empty bins as padding.
    strides = np.zeros(4, np.int64)
    strides[0] = 1
    for a in range(dim):
        strides[a + 1] = strides[a] * (int(size[a] / contact_distance) + 3)
    # Each bin is a linked list of 1-based particle indices; 0 ends the list.
    bin_head = np.zeros(strides[dim], np.int32)
    next_in_bin = np.zeros(particle_count, np.int32)  # 1-based
    overlap = np.zeros((particle_count, 3))
    z_radius = 1 if dim == 3 else 0
    for p in range(particle_count):
        bin_index = 0
        for a in range(dim):
            bin_index += strides[a] * (
                int(min(max(position[p, a], 0.0), size[a]) / contact_distance) + 1
            )
        # The bins contain only preceding particles, so each pair is visited once.
        for k in range(-z_radius, z_radius + 1):
            for j in range(-1, 2):
                for i in range(-1, 2):
                    neighbor = bin_head[bin_index + i + j * strides[1] + k * strides[2]] - 1
                    while neighbor >= 0:
                        squared_distance = 0.0
                        for a in range(3):
                            squared_distance += (position[p, a] - position[neighbor, a]) ** 2
                        if 0 < squared_distance < contact_distance**2:
                            scale = contact_distance / math.sqrt(squared_distance) - 1
                            for a in range(3):
                                component = scale * (position[p, a] - position[neighbor, a])
                                overlap[p, a] += component
                                overlap[neighbor, a] -= component
                        neighbor = next_in_bin[neighbor] - 1
        next_in_bin[p], bin_head[bin_index] = bin_head[bin_index], p + 1
    return overlap
