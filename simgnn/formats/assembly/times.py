"""Give a trajectory its frame time: from its times, from its velocities, or from its data set."""

import math
from dataclasses import dataclass, replace

import numpy as np

from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.rounding import round_within_tolerance
from simgnn.data.trajectory import Trajectory
from simgnn.formats.assembly.columns import VELOCITY_NAMES, find_name
from simgnn.formats.assembly.resampling import resample_trajectory
from simgnn.formats.assembly.timeline import Timeline

_FIT_TOLERANCE = 0.1  # relative difference of two fitted frame times that count as equal


@dataclass(frozen=True)
class TimeStep:
    """The frame time of a data set."""

    dt: float
    resamples_even_frames: bool  # if false, evenly spaced frames keep their own step


def apply_time_step(
    trajectory: Trajectory, timeline: Timeline, target: TimeStep | None = None
) -> Trajectory:
    """Set `trajectory.dt`, and resample the frames if they are not `target` apart."""
    if len(timeline.timestamps) < 2:
        return trajectory.with_declared(timed=False)
    if not timeline.has_times:
        return _apply_inferred_step(trajectory, timeline, target)
    dt = find_time_step(timeline)
    if timeline.is_even:
        if target and math.isclose(dt, target.dt, rel_tol=_get_step_tolerance(timeline) / dt):
            return replace(trajectory, dt=target.dt)
        if not (target and target.resamples_even_frames):
            return replace(trajectory, dt=dt)
    reason = f"frames are {dt:g} apart" if timeline.is_even else "solver's steps vary"
    dt = target.dt if target else dt
    note = f"The {reason}, so the trajectory is resampled to one frame every {dt:g}."
    return resample_trajectory(trajectory, timeline.timestamps, dt).with_notes(note)


def find_time_step(timeline: Timeline) -> float:
    """Return the roundest step that the timestamps allow."""
    step = timeline.mean_step
    return round_within_tolerance(
        step, _get_step_tolerance(timeline) if timeline.is_even else 0.1 * step
    )


def _get_step_tolerance(timeline: Timeline) -> float:
    return 2 * timeline.max_deviation / (len(timeline.timestamps) - 1) + 1e-7 * timeline.mean_step


def _apply_inferred_step(
    trajectory: Trajectory, timeline: Timeline, target: TimeStep | None
) -> Trajectory:
    """Set `dt` from the velocities, or else to the step between the frames' numbers."""
    step = round_within_tolerance(timeline.mean_step, 1e-7 * timeline.mean_step)
    if not (fit := fit_time_step(trajectory)):
        note = f"The files give no times, so a frame counts as {step:g}, as they do. See data.dt."
        return replace(trajectory, dt=step).with_notes(note)
    name, dt = fit
    stride = max(1, round(target.dt / dt)) if target and target.resamples_even_frames else 1
    if target and math.isclose(stride * dt, target.dt, rel_tol=_FIT_TOLERANCE):
        dt = target.dt / stride
    note = f"The files give no times. A frame time of {dt:g} fits '{name}' to the motion."
    trajectory = replace(trajectory, dt=dt).with_notes(note)
    even_timeline = Timeline(dt * np.arange(trajectory.frames), has_times=True)
    return apply_time_step(trajectory, even_timeline, target) if target else trajectory


def fit_time_step(trajectory: Trajectory) -> tuple[str, float] | None:
    """Return the velocity field's name and the roundest frame time that fits it, or None."""
    names = (name for name, v in trajectory.fields.items() if v.shape[2] == trajectory.dim)
    name = find_name(names, VELOCITY_NAMES)
    if not (
        name and len(trajectory.position) > 1 and (bounds := _bound_time_step(trajectory, name))
    ):
        return None
    low, high = 0.98 * bounds[0], 1.02 * bounds[1]
    return name, round_within_tolerance((low + high) / 2, (high - low) / 2)


def _bound_time_step(trajectory: Trajectory, name: str) -> tuple[float, float] | None:
    """Return bounds on the frame time from the velocity field `name`, or None if it does not fit.

    On curved paths, a step is shorter than its speed implies, and longer than the mean of the
    velocities at its ends implies.
    """
    frame_count = trajectory.frames
    step_square = velocity_square = mean_square = dot_product = 0.0
    for frame in range(0, frame_count - 1, 1 + frame_count // 32):
        step = trajectory.box.compute_displacements(trajectory.position[frame : frame + 2])[0]
        velocity = read_frames_clamped(trajectory.fields[name], range(frame, frame + 2))
        is_moving = step.any(1)  # a stationary wall may have a nonzero velocity
        if trajectory.alive is not None:
            is_moving &= trajectory.alive[frame : frame + 2].all(0)
        step, velocity = step[is_moving], velocity[:, is_moving].astype(float)
        step_square += np.square(step).sum()
        velocity_square += np.square(velocity).sum() / 2
        mean_square += np.square(velocity.mean(0)).sum()
        dot_product += (step * velocity.mean(0)).sum()
    if not 0.9 * (step_square * mean_square) ** 0.5 < dot_product < np.inf:
        return None
    high = dot_product / mean_square
    return float(np.clip((step_square / velocity_square) ** 0.5, 0.9 * high, high)), float(high)
