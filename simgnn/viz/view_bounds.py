"""Infer the view bounds, the vertical axis and the particle spacing of a trajectory."""

import numpy as np

from simgnn.data.trajectory import Trajectory
from simgnn.geometry.box import estimate_spacing
from simgnn.viz.sampling import (
    check_magnitude,
    read_positions,
    remove_outliers,
    sample_frame_indices,
)

# In units of the particles' extent. With a farther wall in view, the particles would be too small.
_MAX_WALL_DISTANCE = 20


def estimate_particle_spacing(trajectory: Trajectory) -> float:
    """Return the rest distance between neighbors, or 0 with fewer than two particles."""
    if trajectory.declared.spacing is not None:
        return trajectory.declared.spacing
    max_alive_frame = 0 if trajectory.alive is None else int(trajectory.alive.sum(1).argmax())
    points = read_positions(trajectory, max_alive_frame)
    points = points if trajectory.alive is None else points[trajectory.alive[max_alive_frame]]
    if len(points) < 2:
        return 0.0
    # On a lattice, 2 * dim neighbors are one spacing away. In a disordered packing their mean
    # distance still approximates the spacing, while the nearest neighbor is much closer.
    return estimate_spacing(
        trajectory.box.build_tree(points), min(2 * trajectory.dim, len(points) - 1)
    )


def compute_view_bounds(trajectories: list[Trajectory]) -> np.ndarray:  # [dim, 2]
    """Return bounds that contain the box and all particles except outliers.

    `trajectories` lists the ground truth first.
    """
    first, last = trajectories[0], trajectories[-1]
    box = last.box
    is_closed = box.walls | box.periodic[:, None]  # [dim, 2]
    # Multiplying bounds by this sign makes the outward direction positive on both sides.
    outward_sign = np.array([-1.0, 1.0])
    signed_bounds = _compute_extent(first, sample_frame_indices(first)) * outward_sign
    check_magnitude("The coordinates", signed_bounds)
    size = (
        signed_bounds.sum(axis=1).max() or np.where(is_closed, np.abs(box.bounds), 0).max() or 1.0
    )
    if last is not first:
        # A prediction may expand the view by a limited amount, which grows with its length relative
        # to the ground truth.
        max_expansion = 0.25 * size * max(1, last.frames / first.frames) ** 2
        predicted = _compute_extent(last, sample_frame_indices(last)) * outward_sign
        signed_bounds = np.maximum(
            signed_bounds, np.minimum(predicted, signed_bounds + max_expansion)
        )
    # Particles initially outside a wall are boundary particles; later ones have penetrated it.
    box_bounds = np.maximum(
        box.bounds * outward_sign, _compute_extent(first, np.array([0])) * outward_sign
    )
    signed_bounds = np.where(
        is_closed & (box_bounds - signed_bounds < _MAX_WALL_DISTANCE * size),
        box_bounds,
        signed_bounds,
    )
    # Collinear or coplanar particles still need a panel with nonzero height.
    min_side_length = 0.1 * (signed_bounds.sum(axis=1).max() or size)
    # Far from the origin, a smaller padding would be lost to rounding.
    min_side_length = np.maximum(min_side_length, 8 * np.spacing(np.abs(signed_bounds).max()))
    padding = np.maximum(min_side_length - signed_bounds.sum(axis=1, keepdims=True), 0) / 2
    return (signed_bounds + padding) * outward_sign


def infer_up_axis(trajectory: Trajectory, bounds: np.ndarray) -> int:  # bounds: [3, 2]
    """Return the axis along which the particles are lowest in the last frame."""
    median_position = np.median(read_positions(trajectory, trajectory.frames - 1), axis=0)
    height = (median_position - bounds[:, 0]) / (bounds[:, 1] - bounds[:, 0])
    height[trajectory.box.periodic] = 0.5
    # Break near ties, such as water in a corner, with a bias: y first, then z, then x.
    return int(np.argmin(height + np.array([0.35, 0.0, 0.12])))


def _compute_extent(trajectory: Trajectory, frames: np.ndarray) -> np.ndarray:  # [dim, 2]
    inliers = remove_outliers(np.stack([read_positions(trajectory, frame) for frame in frames]))
    return np.stack([inliers.min(axis=0), inliers.max(axis=0)], axis=1)
