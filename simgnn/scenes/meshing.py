"""Unstructured meshes for the scenes: a rectangle with an optional circular hole, and a sphere."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull, Delaunay

SizingFunction = Callable[[np.ndarray], np.ndarray]  # [points, 2] -> [points] target edge length
_RELAXATION_STEP_COUNT = 40


class Ball(NamedTuple):
    center: np.ndarray  # [dim]
    radius: float

    def compute_distance(self, points: np.ndarray) -> np.ndarray:  # [points, dim] -> [points]
        return np.linalg.norm(points - self.center, axis=1) - self.radius


def mesh_rectangle(
    size: np.ndarray,  # [2]
    sizing: SizingFunction,
    rng: np.random.Generator,
    hole: Ball | None = None,
) -> tuple[np.ndarray, np.ndarray]:  # [nodes, 2], [triangles, 3]
    """Triangulate random points, relaxed by springs to `sizing` (Persson and Strang 2004)."""
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * size
    curves = [np.linspace(corners[k], corners[k + 1], 2000) for k in range(4)]
    if hole is not None:
        angle = np.linspace(0, 2 * np.pi, 2000)
        curves.append(hole.center + hole.radius * np.stack([np.cos(angle), np.sin(angle)], 1))
    boundary_points = np.concatenate([_resample_curve(curve, sizing) for curve in curves])

    def clamp_to_domain(points: np.ndarray) -> np.ndarray:
        margin = 0.55 * sizing(points)[:, None]
        points = points.clip(margin, size - margin)
        if hole is None:
            return points
        hole_distance = hole.compute_distance(points)[:, None]
        return points + (points - hole.center) * (margin - hole_distance).clip(0) / (
            hole_distance + hole.radius
        )

    def triangulate_points(points: np.ndarray) -> np.ndarray:
        cells = Delaunay(points).simplices
        return cells if hole is None else cells[hole.compute_distance(points[cells].mean(1)) > 0]

    candidates = rng.random((20 * len(boundary_points) ** 2 // 16 + 1000, 2)) * size
    density = sizing(candidates) ** -2.0 * (
        True if hole is None else hole.compute_distance(candidates) > 0
    )
    interior_count = max(
        1, round(density.mean() * size.prod() * 2 / 3**0.5 - len(boundary_points) / 2)
    )
    # Stratified sampling along vertical strips avoids clusters in the initial points.
    order = np.lexsort([candidates[:, 1], candidates[:, 0] // (2 * sizing(candidates).mean())])
    cumulative_density = density[order].cumsum()
    targets = (np.arange(interior_count) + 0.5) / interior_count * cumulative_density[-1]
    points = clamp_to_domain(candidates[order[np.searchsorted(cumulative_density, targets)]])
    for _ in range(_RELAXATION_STEP_COUNT):
        all_points = np.concatenate([boundary_points, points])
        receivers, senders = (
            triangulate_points(all_points)[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2).T
        )
        offset = all_points[receivers] - all_points[senders]
        length = np.linalg.norm(offset, axis=1)
        target_length = sizing(all_points[receivers] - offset / 2)
        target_length = (
            1.2 * target_length * np.sqrt(np.square(length).sum() / np.square(target_length).sum())
        )
        spring_force = offset * (target_length / length - 1).clip(0)[:, None]
        net_force = np.stack(
            [np.bincount(receivers, component, len(all_points)) for component in spring_force.T], 1
        )
        points = clamp_to_domain(points + 0.3 * net_force[len(boundary_points) :])
    all_points = np.concatenate([boundary_points, points])
    return all_points, triangulate_points(all_points).astype(np.int32)


def _resample_curve(
    curve: np.ndarray, sizing: SizingFunction
) -> np.ndarray:  # [samples, 2] -> [points, 2]
    """Select points on a densely sampled `curve` at the `sizing` distance, excluding its end."""
    segment_lengths = np.linalg.norm(np.diff(curve, axis=0), axis=1) / sizing(curve[1:])
    arc_length = np.append(0, segment_lengths.cumsum())
    sample_lengths = np.linspace(0, arc_length[-1], max(2, round(arc_length[-1])), endpoint=False)
    return curve[np.searchsorted(arc_length, sample_lengths)]


def extrude_mesh(
    points: np.ndarray,  # [nodes, 2], which become x and z
    triangles: np.ndarray,  # [triangles, 3]
    heights: np.ndarray,  # [levels] of y
) -> tuple[np.ndarray, np.ndarray]:  # [levels x nodes, 3], [tetrahedra, 4]
    """Extrude `triangles` to prisms and split each prism into three tetrahedra.

    Splitting by node index makes adjacent prisms share conforming faces.
    """
    nodes = np.concatenate([np.insert(points, 1, height, axis=1) for height in heights])
    bottom_faces = np.sort(triangles) + len(points) * np.arange(len(heights) - 1)[:, None, None]
    prisms = np.concatenate([bottom_faces, bottom_faces + len(points)], 2)
    cells = prisms[..., [[0, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5]]].reshape(-1, 4)
    is_inverted = np.linalg.det(nodes[cells[:, 1:]] - nodes[cells[:, :1]]) < 0
    cells[is_inverted] = cells[is_inverted][:, [1, 0, 2, 3]]
    return nodes, cells.astype(np.int32)


def mesh_sphere(
    radius: float, spacing: float
) -> tuple[np.ndarray, np.ndarray]:  # [nodes, 3], [triangles, 3]
    """Mesh a sphere centered at the origin, with nodes on a Fibonacci spiral."""
    index = np.arange(max(12, round(4 * np.pi * (radius / spacing) ** 2 * 2 / 3**0.5)))
    height, angle = (2 * index + 1) / len(index) - 1, index * np.pi * (3 - 5**0.5)
    ring_radius = np.sqrt(1 - height**2)
    points = radius * np.stack(
        [ring_radius * np.cos(angle), height, ring_radius * np.sin(angle)], 1
    )
    return points, ConvexHull(points).simplices.astype(np.int32)
