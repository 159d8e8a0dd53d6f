"""The walls of the domain: declared by the source, or inferred from particle contact."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from simgnn.data.lazy_array import iterate_chunks
from simgnn.data.trajectory import Trajectory
from simgnn.metadata.schema import DomainMetadata

_INWARD_SIGN = np.array([1.0, -1.0])  # at the lower and the upper side


def infer_domain(
    trajectories: Sequence[Trajectory],
    get_free_mask: Callable[[Trajectory], np.ndarray],  # returns [nodes] bool
    spacing: float,
) -> DomainMetadata:
    first_trajectory = trajectories[0]
    box, dim = first_trajectory.box, first_trajectory.dim
    has_bound = np.isfinite(box.bounds)
    default_bounds = np.where(has_bound, box.bounds, 0.0)

    def iterate_depths(
        trajectory: Trajectory, mask: np.ndarray, axis: int, side: int
    ) -> Iterator[np.ndarray]:
        """Yield [frames, nodes] chunks of inward distance from the bound, or else the origin."""
        bound = trajectory.box.bounds[axis, side]
        origin = bound if np.isfinite(bound) else default_bounds[axis, side]
        for chunk in iterate_chunks(trajectory.position) if mask.any() else ():
            coordinate = chunk[..., axis].compress(mask, 1).astype(np.float64)
            yield (coordinate - origin) * _INWARD_SIGN[side]

    faces = [(int(axis), side) for axis in np.flatnonzero(~box.periodic) for side in (0, 1)]
    min_free_depth, min_prescribed_depth = np.full((2, dim, 2), np.inf)
    declared_walls = box.walls.copy()
    for trajectory in trajectories if faces else ():
        free = get_free_mask(trajectory)
        declared_walls = declared_walls | trajectory.box.walls
        for face in faces:
            for mask, min_depth in ((free, min_free_depth), (~free, min_prescribed_depth)):
                for depths in iterate_depths(trajectory, mask, *face):
                    min_depth[face] = depths.min(initial=min_depth[face])
    inferred_walls = np.zeros_like(declared_walls)
    if first_trajectory.walls is None and first_trajectory.cells is None and faces:
        evidence = np.zeros((dim, 2, 3))
        for trajectory in trajectories:
            free = get_free_mask(trajectory)
            for face in faces if free.any() and trajectory.frames > 2 else ():
                read_depths = partial(iterate_depths, trajectory, free, *face)
                evidence[face] += _measure_wall_evidence(
                    read_depths, min_free_depth[face], spacing, dim
                )
        impact_count, reversal_count, settled_count = np.moveaxis(evidence, 2, 0)
        inferred_walls = (impact_count >= 1) & (impact_count >= reversal_count / 2)
        inferred_walls |= settled_count > len(trajectories) / 2
        # A side lined with prescribed particles needs no wall: the graph contains those particles.
        inferred_walls &= min_prescribed_depth > min_free_depth - spacing / 4
    # A declared bound near the wall is the wall: particles stop a radius short or penetrate it.
    is_shifted = inferred_walls & ~(has_bound & (np.abs(min_free_depth) < 2 * spacing))
    shift = np.where(is_shifted, min_free_depth, 0.0) * _INWARD_SIGN
    walls = declared_walls | inferred_walls
    return DomainMetadata(
        bounds=np.where(has_bound | is_shifted, default_bounds + shift, np.array(None)).tolist(),
        periodic=box.periodic.tolist(),
        walls=walls.tolist(),
        inset=np.where(has_bound, shift, 0.0).tolist(),
        overshoot=np.where(walls & ~is_shifted, np.maximum(-min_free_depth, 0.0), 0.0).tolist(),
    )


def _measure_wall_evidence(
    read_depths: Callable[[], Iterator[np.ndarray]], min_depth: float, spacing: float, dim: int
) -> tuple[float, float, float]:
    """Measure the evidence for a wall at `min_depth`, the outermost depth of any particle.

    Return the count of particles that approached that plane and stopped abruptly at it, the count
    that reversed just short of it, and whether the material settled onto it. At an open side the
    particle density decays instead. Counts are in units of half a particle layer.
    """
    is_near, min_gaps, mean_gaps = np.array(False), [], []
    for depths in read_depths():
        gap = (depths - min_depth) / spacing
        is_near = is_near | (gap.min(0) < 1)
        min_gaps += gap.min(1).tolist()
        mean_gaps += gap.mean(1).tolist()
    gap = (np.concatenate([depths[:, is_near] for depths in read_depths()]) - min_depth) / spacing
    closest_gap, closest_frame = gap.min(0), gap.argmin(0)
    is_before_closest = np.arange(len(gap))[:, None] <= closest_frame
    has_approached = np.where(is_before_closest, gap, 0).max(0) > closest_gap + 1.5
    path = gap[:, has_approached]
    acceleration = np.diff(path, 2, axis=0)
    in_contact = np.minimum(path[1:-1], np.minimum(path[:-2], path[2:])) < 1
    # A ballistic or oscillating body also reverses at its extremum, but with no acceleration peak.
    median_acceleration = np.median(np.abs(acceleration), axis=0) if path.size else 0.0
    is_abrupt = np.where(in_contact, acceleration, 0).max(0) > 3 * median_acceleration + 1e-3
    is_at_plane = closest_gap[has_approached] < 0.5
    half_layer_count = max(1.0, len(is_near) ** (1 - 1 / dim) / 2)
    has_settled = np.less(min_gaps, 0.5).mean() > 0.9 and mean_gaps[0] - mean_gaps[-1] > 1
    return (
        (is_abrupt & is_at_plane).sum() / half_layer_count,
        (~is_at_plane).sum() / half_layer_count,
        float(has_settled),
    )
