"""Obstacles: boxes with rounded edges, which include discs, spheres and ramps.

Their signed distance is a numba kernel, shared by the solver and the initial conditions.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from simgnn.jit import compile_kernel


class Obstacles(NamedTuple):
    """All points within `radius` of a box, the core. In 2D the third coordinate is zero."""

    center: np.ndarray  # [obstacles, 3]
    axes: np.ndarray  # [obstacles, 3, 3] each row is one of the core's unit axes
    half_extents: np.ndarray  # [obstacles, 3] of the core; zero for a sphere
    radius: np.ndarray  # [obstacles]

    @classmethod
    def make_empty(cls) -> Obstacles:
        return cls(np.zeros((0, 3)), np.zeros((0, 3, 3)), np.zeros((0, 3)), np.zeros(0))

    def concatenate_with(self, other: Obstacles) -> Obstacles:
        return Obstacles(*(np.concatenate(arrays) for arrays in zip(self, other, strict=True)))

    def compute_half_bounds(self) -> np.ndarray:  # [obstacles, 3]
        """Return the half extents of each obstacle's axis-aligned bounding box."""
        return np.einsum("oa,oab->ob", self.half_extents, np.abs(self.axes)) + self.radius[:, None]


def pad_to_3d(vectors: np.ndarray) -> np.ndarray:  # [..., dim] -> [..., 3]
    """Pad `vectors` with zeros to three coordinates, which the kernels require in 2D too."""
    result = np.zeros((*vectors.shape[:-1], 3))
    result[..., : vectors.shape[-1]] = vectors
    return result


def make_lattice(lattice_shape: np.ndarray) -> np.ndarray:  # [dim] -> [points, dim]
    """Return the centers of unit cells that start at the origin, in row-major order."""
    return np.indices(tuple(lattice_shape)).reshape(len(lattice_shape), -1).T + 0.5


@compile_kernel()
def find_nearest_surface(
    obstacles: Obstacles,
    points: np.ndarray,  # [points, 3]
) -> np.ndarray:  # [points, 4]
    """Return the nearest surface's outward normal and signed distance (negative inside)."""
    center, axes, half_extents, radius = obstacles
    result = np.empty((len(points), 4))
    for point in range(len(points)):
        result[point, 3] = math.inf
        for index in range(len(radius)):
            x = y = z = 0.0  # offset from the nearest point of the core
            for axis in range(3):
                local_coordinate = 0.0
                for a in range(3):
                    local_coordinate += (points[point, a] - center[index, a]) * axes[index, axis, a]
                excess = local_coordinate - min(
                    max(local_coordinate, -half_extents[index, axis]), half_extents[index, axis]
                )
                x += excess * axes[index, axis, 0]
                y += excess * axes[index, axis, 1]
                z += excess * axes[index, axis, 2]
            length = max(math.sqrt(x * x + y * y + z * z), 1e-100)
            if length - radius[index] < result[point, 3]:
                result[point, 0], result[point, 1] = x / length, y / length
                result[point, 2], result[point, 3] = z / length, length - radius[index]
    return result


def get_sampling_step(spacing: float, dim: int) -> float:
    """Return the point distance for the dense sampling of a surface, before thinning."""
    return spacing / (16 if dim == 2 else 4)


def sample_surface(obstacle: Obstacles, spacing: float, dim: int) -> np.ndarray:  # [points, dim]
    """Sample points about `spacing` apart on the surface of a single obstacle."""
    sampling_step = get_sampling_step(spacing, dim)
    size = 2 * (obstacle.half_extents[0, :dim] + obstacle.radius[0])
    lattice_shape = np.ceil(size / sampling_step).astype(int) + 1
    local = pad_to_3d((make_lattice(lattice_shape) - lattice_shape / 2) * sampling_step)
    if dim == 2:  # sorting by angle makes the thinned points evenly spaced
        local = local[np.argsort(np.arctan2(local[:, 1], local[:, 0]))]
    points = obstacle.center[0] + np.einsum("pa,ab->pb", local, obstacle.axes[0])
    surface = find_nearest_surface(obstacle, points)
    is_near_surface = np.abs(surface[:, 3]) < sampling_step / 2
    points = (points - surface[:, 3:] * surface[:, :3])[is_near_surface, :dim]
    return thin_points(points, spacing - sampling_step / 2)


def thin_points(points: np.ndarray, min_distance: float) -> np.ndarray:  # [points, dim], in and out
    """Select `points` greedily in order, skipping any within `min_distance` of a selected one."""
    tree, keep_mask = KDTree(points), np.ones(len(points), bool)
    for index in range(len(points)):
        if keep_mask[index]:
            keep_mask[tree.query_ball_point(points[index], min_distance)] = False
            keep_mask[index] = True
    return points[keep_mask]
