"""Interpolation of a trajectory to evenly spaced times, without overshoot."""

from dataclasses import replace

import numpy as np

from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError

_MAX_CURVATURE_CHANGE = 0.25  # between frames, relative, of a path that counts as smooth


def resample_trajectory(trajectory: Trajectory, times: np.ndarray, dt: float) -> Trajectory:
    """Interpolate the frames at `times` to one every `dt`, by cubics through the nearest four.

    A value stays between those of the frames around it. Only a smooth path, such as the top of a
    parabola, may leave that range. Fields of whole numbers take the nearest frame's value.
    """
    frame_count = int((times[-1] - times[0]) / dt + 1e-3) + 1
    if not 2 <= frame_count <= 100 * len(times):
        raise InputError(
            f"The frame time {dt:g} does not suit {len(times)} frames from {times[0]:g} to "
            f"{times[-1]:g}. Check data.dt, and that all sources have the same unit of time."
        )
    new_times = times[0] + dt * np.arange(frame_count)
    lower = np.clip(np.searchsorted(times, new_times) - 1, 0, len(times) - 2)
    nearest = lower + (new_times - times[lower] > times[lower + 1] - new_times)
    is_exact = np.abs(times[nearest] - new_times) <= 1e-3 * min(dt, np.diff(times).min())
    box = trajectory.box

    def resample_series(series: np.ndarray, is_position: bool = False) -> np.ndarray:
        if len(series) == 1:
            return series
        result = series[nearest]
        if series.dtype.kind != "f" or (not is_position and not (series % 1).any()):
            return result
        for frame in np.flatnonzero(~is_exact):
            start, index = max(0, min(lower[frame] - 2, len(times) - 6)), lower[frame]
            window = series[start : start + 6].astype(np.float64)
            # Offsets from the lower frame keep constant values exact.
            if is_position:
                path = np.concatenate([0 * window[:1], box.compute_displacements(window).cumsum(0)])
            offsets = path - path[index - start] if is_position else window - series[index]
            local_times = times[start : start + 6] - new_times[frame]
            value = series[index] + _interpolate_cubic(
                offsets, local_times, index - start, is_position
            )
            result[frame] = box.wrap_position(value) if is_position else value
        return result

    alive = trajectory.alive
    if alive is not None:
        alive = np.where(is_exact[:, None], alive[nearest], alive[lower] & alive[lower + 1])
    return replace(
        trajectory,
        dt=dt,
        position=resample_series(trajectory.position, is_position=True),
        fields={name: resample_series(values) for name, values in trajectory.fields.items()},
        totals={name: resample_series(values) for name, values in trajectory.totals.items()},
        parameters={
            name: resample_series(values) if values.ndim == 2 else values
            for name, values in trajectory.parameters.items()
        },
        alive=alive,
    )


def _interpolate_cubic(
    values: np.ndarray,  # [up to 6 frames, ...]
    times: np.ndarray,  # [frames]
    lower: int,  # the last frame before time 0
    allows_smooth_extrema: bool,
) -> np.ndarray:  # [...] at time 0
    start = max(0, min(lower - 1, len(times) - 4))
    knots = times[start : start + 4] / (times[lower + 1] - times[lower])
    weights = [np.prod([b / (b - a) for b in knots if b != a]) for a in knots]
    cubic = np.tensordot(weights, values[start : start + 4], 1)
    clipped = np.clip(cubic, values[lower : lower + 2].min(0), values[lower : lower + 2].max(0))
    if not allows_smooth_extrema or len(times) < 5:
        return clipped
    column = times.reshape(-1, 1, 1)
    curvature = np.diff(np.diff(values, axis=0) / np.diff(column, axis=0), axis=0)
    curvature /= column[2:] - column[:-2]
    change = np.abs(np.diff(curvature, axis=0)).max(0)
    return np.where(change < _MAX_CURVATURE_CHANGE * np.abs(curvature).max(0), cubic, clipped)
