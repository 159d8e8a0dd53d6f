"""Detection of periodic axes in one trajectory, from particles that wrap around them.

The result is recorded in `declared.wrapped_axes`, which distinguishes it from a declared box.
`metadata.periodicity` reconciles the results of a data set's trajectories.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from simgnn.data.lazy_array import iterate_chunks, split_frame_range
from simgnn.data.rounding import round_within_tolerance
from simgnn.data.trajectory import Trajectory

_MIN_FRAME_COUNT = 4  # in three frames, the apex of a throw is indistinguishable from a crossing
_MAX_STEP = 0.4  # as a fraction of the extent; at 0.5 the direction of a step is ambiguous
_MAX_DIFFUSIVE_RMS_STEP = 0.15  # as a fraction of the extent
_MIN_CONTINUOUS_FRACTION = 0.9  # of the jumps


@dataclass
class _Jumps:
    """The steps of more than half the extent along one axis."""

    count: int = 0
    continuous_count: int = 0  # those that are ordinary steps once they are unwrapped
    # For each jump that also continues its adjacent steps: the period, and the velocity's change.
    periods: list[np.ndarray] = field(default_factory=list)
    velocity_changes: list[np.ndarray] = field(default_factory=list)
    max_rms_step: float = 0.0  # of the other steps, over the chunks


def infer_periodic_axes(trajectory: Trajectory) -> Trajectory:
    """Mark the axes that particles wrap around as periodic, unless the source declares them."""
    if trajectory.periodic is not None or trajectory.cells is not None:
        return trajectory
    has_no_wall = ~trajectory.box.walls.any(1)
    if len(trajectory.position) < _MIN_FRAME_COUNT or not has_no_wall.any():
        return trajectory
    limits, max_step = _measure_motion(trajectory.position)
    extent = limits[:, 1] - limits[:, 0]
    axes = np.flatnonzero(has_no_wall & (max_step > extent / 2)).tolist()
    bounds, wrapped_axes = trajectory.box.bounds.copy(), {}
    for axis, jumps in _find_jumps(trajectory, extent, axes).items():
        if estimate := _estimate_bounds(jumps, *limits[axis].tolist()):
            if np.abs(bounds[axis] - estimate[:2]).max() <= estimate[2]:
                estimate = float(bounds[axis, 0]), float(bounds[axis, 1]), 0.0
            wrapped_axes[axis], bounds[axis] = estimate, estimate[:2]
    if not wrapped_axes:
        return trajectory
    notes = (
        f"Particles wrap around {'xyz'[axis]}, so it is periodic from {low:g} to {high:g}. See "
        "data.bounds."
        for axis, (low, high, _) in wrapped_axes.items()
    )
    return replace(
        trajectory,
        bounds=bounds,
        periodic=np.isin(range(trajectory.dim), list(wrapped_axes)),
        declared=trajectory.declared.with_notes(*notes).model_copy(
            update={"wrapped_axes": wrapped_axes}
        ),
    )


def get_wrapped_axes(trajectory: Trajectory) -> dict[int, tuple[float, float, float]]:
    """Return `declared.wrapped_axes`, or nothing if the box has been replaced since."""
    wrapped_axes, box = trajectory.declared.wrapped_axes, trajectory.box
    is_current = np.flatnonzero(box.periodic).tolist() == sorted(wrapped_axes) and all(
        box.bounds[axis].tolist() == [low, high] for axis, (low, high, _) in wrapped_axes.items()
    )
    return wrapped_axes if is_current else {}


def remove_inferred_box(trajectory: Trajectory) -> Trajectory:
    """Invert `infer_periodic_axes`, except for its notes."""
    if not (wrapped_axes := get_wrapped_axes(trajectory)):
        return trajectory
    bounds = trajectory.box.bounds.copy()
    bounds[[axis for axis, (*_, tolerance) in wrapped_axes.items() if tolerance]] = -np.inf, np.inf
    return replace(
        trajectory,
        bounds=bounds if np.isfinite(bounds).any() else None,
        periodic=None,
        declared=trajectory.declared.model_copy(update={"wrapped_axes": {}}),
    )


def _measure_motion(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [dim, 2], [dim]
    """Return the coordinate range of the nodes that move, and their largest step."""
    low, high, max_step = position[0], position[0], np.zeros(position.shape[1:])
    for chunk in iterate_chunks(position, overlap=1):
        low, high = np.minimum(low, chunk.min(0)), np.maximum(high, chunk.max(0))
        max_step = np.maximum(max_step, np.abs(np.diff(chunk, axis=0)).max(0))
    is_moving = max_step.any(1) | ~max_step.any()
    limits = np.stack([low[is_moving].min(0), high[is_moving].max(0)], 1)
    return limits.astype(np.float64), max_step.max(0)


def _iterate_steps(trajectory: Trajectory) -> Iterator[np.ndarray]:  # [steps + 2, nodes, dim]
    """Yield chunks of displacements with one adjacent step at each end, NaN where none exists."""
    position, alive = trajectory.position, trajectory.alive
    step_count = len(position) - 1
    for start, stop in split_frame_range(step_count, trajectory.nodes * trajectory.dim):
        frames = slice(max(0, start - 1), stop + 2)
        steps = np.diff(position[frames].astype(np.float64), axis=0)
        if alive is not None:
            steps[~(alive[frames][1:] & alive[frames][:-1])] = np.nan
        padding = (int(start == 0), int(stop == step_count)), (0, 0), (0, 0)
        yield np.pad(steps, padding, constant_values=np.nan)


def _find_jumps(trajectory: Trajectory, extent: np.ndarray, axes: list[int]) -> dict[int, _Jumps]:
    jumps_by_axis, period = {axis: _Jumps() for axis in axes}, np.where(extent > 0, extent, 1.0)
    for steps in _iterate_steps(trajectory) if axes else ():
        unwrapped = steps - period * np.round(steps / period)
        rows = (steps * (unwrapped == steps)).reshape(-1, trajectory.dim)
        rows = rows.compress(np.isfinite(rows[:, 0]), 0)
        rms_step = np.sqrt(np.einsum("na,na->a", rows, rows) / max(1, len(rows)))
        for axis, jumps in jumps_by_axis.items():
            frame, node = np.nonzero(np.abs(steps[1:-1, :, axis]) > extent[axis] / 2)
            before, during, after = (unwrapped[frame + lag, node] for lag in range(3))
            # A particle that is recycled from an outlet to an inlet also jumps on other axes.
            speed = np.fmax(np.abs(before), np.abs(after))
            is_continuous = (np.abs(during) <= 3 * np.fmax(speed, rms_step) + 1e-6 * extent).all(1)
            is_continuous &= np.fmax(speed, np.abs(during))[:, axis] < _MAX_STEP * extent[axis]
            jump, adjacent = steps[frame + 1, node, axis], np.stack([before, after])[..., axis]
            before, after = np.where(np.isnan(adjacent), adjacent[::-1], adjacent) * -np.sign(jump)
            is_ballistic = is_continuous & (np.minimum(before, after) >= 0) & (before + after > 0)
            # With a single adjacent step, the velocity's change is unknown.
            change = np.where(np.isnan(adjacent).any(0), before / 4, np.abs(after - before))
            jumps.count += len(jump)
            jumps.continuous_count += int(is_continuous.sum())
            jumps.periods.append((np.abs(jump) + (before + after) / 2)[is_ballistic])
            jumps.velocity_changes.append(change[is_ballistic])
            jumps.max_rms_step = max(jumps.max_rms_step, rms_step[axis])
    return jumps_by_axis


def _estimate_bounds(jumps: _Jumps, low: float, high: float) -> tuple[float, float, float] | None:
    """Return the roundest bounds around `low` and `high` that fit `jumps`, and their tolerance."""
    periods, extent = np.concatenate(jumps.periods), high - low
    is_slow = jumps.max_rms_step < _MAX_DIFFUSIVE_RMS_STEP * extent
    # Between frames that are far apart a velocity decorrelates, so few crossings are ballistic.
    min_ballistic_count = max(1, (0.1 if is_slow else _MIN_CONTINUOUS_FRACTION) * jumps.count)
    if (
        len(periods) < min_ballistic_count
        or jumps.continuous_count < _MIN_CONTINUOUS_FRACTION * jumps.count
    ):
        return None
    period = float(np.median(periods))
    spread = float(np.quantile(np.abs(periods - period), 0.8))
    spread = max(spread, float(np.median(np.concatenate(jumps.velocity_changes))) / len(periods))
    rounding_error = 1e-6 * period
    min_period = max(period - spread / 2, extent) - rounding_error
    max_period = max(period + spread / 2, extent) + rounding_error
    period = round_within_tolerance((min_period + max_period) / 2, (max_period - min_period) / 2)
    slack = abs(period - extent) + 2 * rounding_error
    start = round_within_tolerance((low + high - period) / 2, slack / 2)
    return start, start + period, 3 * spread + slack
