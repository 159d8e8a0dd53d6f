"""Inference of gravity from the acceleration of bodies without contact.

Sampled frames propose a value. It is kept only if no frame of any trajectory contradicts it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.statistics import Moments, RunningMoments
from simgnn.data.trajectory import Trajectory
from simgnn.geometry.box import BatchLayout, Box
from simgnn.geometry.free_bodies import compute_body_means, label_free_bodies
from simgnn.geometry.neighbors import ACTIVE, find_radius_edges, label_components
from simgnn.metadata.length_scales import FrameSample

# Between bodies that do not interact, even in a solver with a longer cutoff: in radii, and as a
# lower limit in spacings.
_BODY_SEPARATION = 3
_MIN_BODY_COUNT = 3
_MAX_CELL_COUNT = 4096  # per axis; a longer axis is folded, which only merges bodies
# A deviation in this fraction of a frame's free nodes is a force, and not a near collision.
_MAX_DEVIATING_FRACTION = 0.05
_MAX_COLLISION_FRAME_COUNT = 2  # consecutive frames in which a small body may deviate
_MAX_INTERACTION = 0.25  # between bodies that are not isolated, relative to a typical acceleration


class _Estimate(NamedTuple):
    gravity: np.ndarray  # [dim] per frame squared
    tolerance: float  # for isolated bodies
    separate_tolerance: float  # for bodies that are close enough to interact in the solver


class _Bodies(NamedTuple):
    frame: np.ndarray  # [bodies]
    size: np.ndarray  # [bodies] node counts
    acceleration: np.ndarray  # [bodies, dim] of the center of mass


@dataclass(frozen=True, eq=False)
class _Frames:
    """Frames of one trajectory that have both a previous and a following frame."""

    position: np.ndarray  # [frames, nodes, dim]
    velocity: np.ndarray  # the same shape, per frame
    acceleration: np.ndarray
    free: np.ndarray  # [nodes] bool
    mass: np.ndarray  # [nodes]
    box: Box

    @classmethod
    def from_window(cls, window: Trajectory, free: np.ndarray, box: Box) -> _Frames:
        position = read_frames_clamped(window.position, range(window.frames)).astype(np.float64)
        velocity = box.compute_displacements(position)
        mass = np.ones(window.nodes) if window.mass is None else window.mass.astype(np.float64)
        return cls(position[1:-1], velocity[:-1], np.diff(velocity, axis=0), free, mass, box)

    def find_bodies(
        self, min_gap: float, wall_cutoff: float, frames: np.ndarray | slice = slice(None)
    ) -> _Bodies:
        """Find the bodies that are `min_gap` from other nodes and `wall_cutoff` from the walls."""
        position = self.position[frames]
        frame_count, node_count, dim = position.shape
        labels = label_free_bodies(
            _label_clusters(position, min_gap, self.box), position.reshape(-1, dim),
            self.velocity[frames].reshape(-1, dim), np.tile(self.free, frame_count), self.box,
            wall_cutoff,
        )  # fmt: skip
        rows = np.flatnonzero(labels >= 0)
        _, first_row, size = np.unique(labels[rows], return_index=True, return_counts=True)
        acceleration = self.acceleration[frames].reshape(-1, dim).take(rows, 0)
        means = compute_body_means(acceleration, labels[rows], self.mass[rows % node_count])
        frame_indices = np.arange(len(self.position))[frames]
        return _Bodies(frame_indices[rows[first_row] // node_count], size, means[first_row])


def infer_gravity(
    samples: Sequence[FrameSample],
    trajectories: Iterable[Trajectory],
    get_free_mask: Callable[[Trajectory], np.ndarray],
    get_box: Callable[[Trajectory], Box],
    parameters: Mapping[str, Moments],
    spacing: float,
    radius: float,
    acceleration_scale: float,  # the typical acceleration of a particle
) -> list[float] | None:
    """Return the common acceleration of the free bodies, per frame squared, or None.

    Drag, a force that depends on position, time or trajectory, or one between bodies, makes the
    accelerations differ.
    """
    # Each is a gap between bodies, and a distance from the walls.
    isolated = _BODY_SEPARATION * radius, 2 * radius
    separate = max(radius, _BODY_SEPARATION * spacing), radius
    estimate = _estimate_gravity(samples, isolated, separate, acceleration_scale)
    if estimate is None:
        return None
    # The values of each parameter at which a free body was observed.
    observed = {name: RunningMoments(len(moments.mean)) for name, moments in parameters.items()}
    for trajectory in trajectories:
        free, box = get_free_mask(trajectory), get_box(trajectory)
        trajectory, deviations = _skip_repeated_start(trajectory), [np.zeros((0, 2))]
        for chunk in trajectory.iterate_chunks() if trajectory.frames > 2 else ():
            frames = _Frames.from_window(chunk, free, box)
            bodies = frames.find_bodies(*separate)
            for name, moments in observed.items():
                values = np.atleast_2d(chunk.parameters[name])
                moments.add_values(values.take(np.unique(bodies.frame) + 1, 0, mode="clip"))
            deviations.append(_measure_deviations(frames, bodies, estimate, isolated))
        isolated_fraction, separate_fraction = np.concatenate(deviations).T
        if (
            (isolated_fraction >= _MAX_DEVIATING_FRACTION).any()
            or _is_sustained(isolated_fraction > 0)
            or _is_sustained(separate_fraction >= _MAX_DEVIATING_FRACTION)
        ):
            return None
    # A parameter may set the force, unless the bodies were observed at several of its values.
    for name, moments in observed.items():
        is_varying = np.less(parameters[name].low, parameters[name].high)
        if (is_varying & (moments.low >= moments.high)).any():
            return None
    return estimate.gravity.tolist()


def _measure_deviations(
    frames: _Frames, bodies: _Bodies, estimate: _Estimate, isolated: tuple[float, float]
) -> np.ndarray:  # [frames, 2]
    """Return the fraction of free nodes that deviate: in isolated bodies, and in `bodies`."""

    def compute_fraction(found: _Bodies, tolerance: float) -> np.ndarray:  # [frames]
        deviates = np.abs(found.acceleration - estimate.gravity).max(1) > tolerance
        counts = np.bincount(found.frame, found.size * deviates, len(frames.position))
        return counts / max(1, frames.free.sum())

    fractions = np.zeros((len(frames.position), 2))
    fractions[:, 1] = compute_fraction(bodies, estimate.separate_tolerance)
    if len(suspect_frames := np.flatnonzero(compute_fraction(bodies, estimate.tolerance))):
        isolated_bodies = frames.find_bodies(*isolated, suspect_frames)
        fractions[:, 0] = compute_fraction(isolated_bodies, estimate.tolerance)
    return fractions


def _is_sustained(deviates: np.ndarray) -> bool:  # [frames] bool
    """Test for more consecutive deviating frames than a collision within a frame explains."""
    indices, lag = np.flatnonzero(deviates), _MAX_COLLISION_FRAME_COUNT
    return bool((indices[lag:] - indices[:-lag] == lag).any())


def _estimate_gravity(
    samples: Sequence[FrameSample],
    isolated: tuple[float, float],
    separate: tuple[float, float],
    acceleration_scale: float,
) -> _Estimate | None:
    """Return the acceleration that nearly all sampled bodies share, if there is one."""
    windows = [(_skip_repeated_start(sample.window), sample) for sample in samples]
    frames = [_Frames.from_window(w, s.free, s.box) for w, s in windows if w.frames > 2]
    bodies, tolerance_factor = [frame.find_bodies(*isolated) for frame in frames], 1
    if sum(len(found.size) for found in bodies) < _MIN_BODY_COUNT:
        # A narrow box has no body that isolated. Closer bodies may interact weakly with the walls.
        bodies, tolerance_factor = [frame.find_bodies(*separate) for frame in frames], 10
    if sum(len(found.size) for found in bodies) < _MIN_BODY_COUNT:
        return None
    _, size, acceleration = map(np.concatenate, zip(*bodies, strict=True))
    rounding_error = max(float(np.spacing(np.abs(s.window.position).max())) for s in samples)
    tolerance = 1e-3 * acceleration_scale + 2 * rounding_error
    median = np.quantile(acceleration, 0.5, axis=0, weights=size, method="inverted_cdf")
    residual = np.abs(acceleration - median).max(1)
    inlier_fraction = size[residual <= tolerance_factor * tolerance].sum() / size.sum()
    inliers = residual <= tolerance
    # Low-precision positions would make any force appear constant.
    is_imprecise = rounding_error > 0.02 * max(acceleration_scale, *np.abs(median))
    if inlier_fraction < 0.995 or is_imprecise or not inliers.any():
        return None
    gravity = np.average(acceleration[inliers], axis=0, weights=size[inliers])
    gravity = np.where(np.abs(gravity) > tolerance / 4, gravity, 0.0)
    force_scale = min(acceleration_scale, np.abs(gravity).max() or np.inf)
    tolerance = max(3, tolerance_factor) * tolerance
    # Without isolated bodies, the others are the only evidence.
    interaction = _MAX_INTERACTION * force_scale * (tolerance_factor == 1)
    return _Estimate(gravity, tolerance, max(tolerance, interaction))


def _skip_repeated_start(trajectory: Trajectory) -> Trajectory:
    """Drop frame 0 if frame 1 repeats it, since the initial velocity would appear as a force."""
    first_frames = read_frames_clamped(trajectory.position, range(3))
    is_repeated = (first_frames[0] == first_frames[1]).all()
    return trajectory.window(1) if is_repeated and trajectory.frames > 1 else trajectory


def _label_clusters(position: np.ndarray, min_gap: float, box: Box) -> np.ndarray:
    """Label `position`, [frames, nodes, dim], so that clusters are at least `min_gap` apart.

    A cluster is a connected set of occupied grid cells in one frame. The result is flat.
    """
    frame_count, _, dim = position.shape
    cell_counts = np.where(
        box.periodic, (box.period // min_gap).clip(1, _MAX_CELL_COUNT), _MAX_CELL_COUNT
    )
    cell_size = np.where(box.periodic, box.period / cell_counts, min_gap)
    shape, origin = (frame_count, *cell_counts.astype(int).tolist()), position[0].min(0)
    cells = [
        np.floor((position[..., a] - origin[a]) / cell_size[a]).astype(int) for a in range(dim)
    ]
    keys = np.ravel_multi_index((np.arange(frame_count)[:, None], *cells), shape, mode="wrap")
    keys, cell_index = np.unique(keys.ravel(), return_inverse=True)
    frame, *coordinates = np.unravel_index(keys, shape)
    layout = BatchLayout(
        np.ascontiguousarray(frame),
        np.searchsorted(frame, np.arange(frame_count + 1)),
        np.tile(cell_counts, (frame_count, 1)),
    )
    role, diagonal = np.full(len(keys), ACTIVE, np.int8), 1.01 * dim**0.5
    points = np.stack(coordinates, 1).astype(np.float64)
    edges = find_radius_edges(points, diagonal, layout, role, False, np.inf)
    return label_components(edges.senders, edges.receivers, len(keys))[cell_index]
