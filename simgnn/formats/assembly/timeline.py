"""Select and order the frames of one run: restarts, repeated frames and changes of output rate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame

STEP_TOLERANCE = 0.05  # as a fraction of a step; times are often written with few digits
MAX_INTERPOLATED_GAP = 4  # in steps of the result
_MAX_ROUNDING_UNIT = 0.45  # in steps; a missing frame must still stand out
_MIN_RATE_GAP_COUNT = 3  # consecutive equal gaps that are an output rate, not missing frames


@dataclass(frozen=True, eq=False)
class Timeline:
    timestamps: np.ndarray  # [frames] ascending times if `has_times`, otherwise step numbers
    has_times: bool

    @property
    def mean_step(self) -> float:
        return float(np.ptp(self.timestamps) / max(1, len(self.timestamps) - 1))

    @property
    def max_deviation(self) -> float:
        """The largest distance of a timestamp from the evenly spaced one."""
        grid = np.linspace(self.timestamps[0], self.timestamps[-1], len(self.timestamps))
        return float(np.abs(self.timestamps - grid).max())

    @property
    def is_even(self) -> bool:
        """Whether the timestamps are evenly spaced, up to the digits that they are written with."""
        last_values = self.timestamps[-20:, None]
        units = 10.0 ** (np.floor(np.log10(self.mean_step or 1.0)) - np.arange(2))
        is_unit = (np.abs(last_values / units - (last_values / units).round()) < 1e-3).all(0)
        unit = units[is_unit].max(initial=0.0)
        rounding_error = 1.001 * unit if unit <= _MAX_ROUNDING_UNIT * self.mean_step else 0.0
        return self.max_deviation <= max(STEP_TOLERANCE * self.mean_step, rounding_error)

    @classmethod
    def from_frames(cls, frames: Sequence[RawFrame]) -> Timeline:
        """Return the timestamps of `frames` in their given order."""
        times, steps = ([getattr(f, name) for f in frames] for name in ("time", "step"))
        has_times = None not in times and len(set(times)) > 1
        has_steps = None not in steps and len(set(steps)) > 1
        timestamps = np.array(
            times if has_times else steps if has_steps else range(len(frames)), float
        )
        is_valid = np.abs(timestamps) < 1e100
        if not is_valid.all():
            raise InputError(f"{frames[int(np.argmin(is_valid))].label} has no valid time.")
        return cls(timestamps, has_times)


def select_frames(frames: Sequence[RawFrame]) -> tuple[list[RawFrame], Timeline, list[str]]:
    """Return the frames of the last run in `frames`, which are in written order, and notes."""
    timeline, notes = Timeline.from_frames(frames), list[str]()
    if (timeline.timestamps % 1).any() and not timeline.is_even:  # times in the file names
        timeline = Timeline(timeline.timestamps, has_times=True)
    timestamps, labels = timeline.timestamps, [frame.label for frame in frames]
    indices = _drop_superseded(timestamps, labels, notes)
    indices = indices[
        _select_regular(
            timestamps[indices], [labels[k] for k in indices], timeline.has_times, notes
        )
    ]
    return [frames[k] for k in indices], Timeline(timestamps[indices], timeline.has_times), notes


def _drop_superseded(timestamps: np.ndarray, labels: list[str], notes: list[str]) -> np.ndarray:
    """Return ascending indices. Where the clock goes back, the later run replaces what follows."""
    gaps, order = np.diff(timestamps), np.argsort(timestamps, kind="stable")
    if (gaps > 0).all():
        return order
    sorted_gaps, forward_gaps = np.diff(timestamps[order]), gaps[gaps > 0]
    typical_gap = np.median(forward_gaps) if len(forward_gaps) else 0.0
    # An unsorted index lists one run. Two interleaved runs would have shorter steps once sorted.
    if sorted_gaps.min() > 1e-3 * np.median(sorted_gaps) and (
        (gaps < 0).mean() > 0.25 or sorted_gaps.min() > 0.9 * typical_gap
    ):
        return order
    indices, repeat_count = list[int](), 0
    for index, timestamp in enumerate(timestamps.tolist()):
        dropped = []
        while indices and timestamps[indices[-1]] >= timestamp - 1e-3 * typical_gap:
            dropped.append(indices.pop())
        if len(dropped) > 1 and len(indices) == 1:  # a new run need not write its initial state
            dropped.append(indices.pop())
        if len(dropped) == 1:
            repeat_count += 1
        elif dropped:
            notes.append(
                f"The clock goes back at {labels[index]}, so the {len(dropped)} earlier frames "
                f"from {labels[dropped[-1]]} to {labels[dropped[0]]} are left out."
            )
        indices.append(index)
    if repeat_count:
        notes.append(f"{repeat_count} frames were repeated; the later ones are kept.")
    return np.array(indices)


def _select_regular(
    timestamps: np.ndarray, labels: list[str], has_times: bool, notes: list[str]
) -> np.ndarray:
    """Return the indices of frames that are evenly spaced, or that can be resampled."""
    indices, gaps = np.arange(len(timestamps)), np.diff(timestamps)
    median_gap = np.quantile(gaps, 0.5, method="lower") if len(gaps) else 1.0
    ratios = gaps / median_gap
    is_irregular = np.abs(ratios - 1) > 2 * STEP_TOLERANCE
    if not is_irregular.any() or Timeline(timestamps, has_times).is_even:
        return indices
    if len(gaps) > 3 and not is_irregular[1:-1].any():
        dropped = indices[[0, -1]][is_irregular[[0, -1]]]
        notes += [f"{labels[index]} is off the regular step, and is left out." for index in dropped]
        return np.setdiff1d(indices, dropped)
    if (on_grid := _select_output_rate(timestamps)) is not None:
        step = timestamps[on_grid[1]] - timestamps[on_grid[0]]
        notes.append(
            f"The output rate varies. The {len(on_grid)} frames that are {step:g} apart are kept, "
            f"from {labels[on_grid[0]]} to {labels[on_grid[-1]]}; the other "
            f"{len(indices) - len(on_grid)} are left out."
        )
        return on_grid
    is_multiple = (np.abs(ratios - ratios.round()) < 2 * STEP_TOLERANCE) & (ratios > 0.5)
    lacks_frames = is_multiple.all() and is_irregular.mean() <= 0.25
    if lacks_frames or not has_times or gaps.max() > MAX_INTERPOLATED_GAP * gaps.mean():
        index = int(np.abs(gaps - median_gap).argmax())
        raise InputError(
            f"The frames are not evenly spaced: the step from {labels[index]} to "
            f"{labels[index + 1]} is {gaps[index]:g}, and the median step is {median_gap:g}. "
            "If a frame is missing, move those after it to another directory, as a second source."
        )
    return indices


def _select_output_rate(timestamps: np.ndarray) -> np.ndarray | None:
    """Return the indices of frames on one even grid, if all but a few frames are accounted for.

    That is so if a run changes its output rate, or also writes frames between the regular ones.
    The longest step is preferred, as it covers more of the run, unless it halves the frame count.
    """
    gaps = np.diff(timestamps)
    starts = np.flatnonzero(np.abs(np.diff(gaps, prepend=-np.inf)) > 0.01 * gaps)
    lengths = np.diff(starts, append=len(gaps))
    rates = np.flatnonzero(lengths >= _MIN_RATE_GAP_COUNT)
    if not len(rates) or lengths[rates].sum() < 0.75 * len(gaps):
        return None
    grids = []
    for rate in rates[np.argsort(-lengths[rates], kind="stable")[:4]]:
        start, step = starts[rate], gaps[starts[rate] : starts[rate] + lengths[rate]].mean()
        ticks = (timestamps - timestamps[start]) / step
        on_grid = np.flatnonzero(np.abs(ticks - ticks.round()) < STEP_TOLERANCE / 5)
        on_grid = on_grid[np.unique(ticks[on_grid].round(), return_index=True)[1]]
        stretches = np.split(on_grid, np.flatnonzero(np.diff(ticks[on_grid].round()) > 1) + 1)
        grids.append((step, max(stretches, key=len)))
    max_count = max(len(grid) for _, grid in grids)
    step, grid = max((g for g in grids if 2 * len(g[1]) >= max_count), key=lambda g: g[0])
    has_other_rate = any(not 1 / 1.5 < other / step < 1.5 for other, _ in grids)
    covers_run = np.ptp(timestamps[grid]) > np.ptp(timestamps) - 2 * step and 2 * len(grid) > 3
    is_complete = covers_run and gaps.max() < (1 + STEP_TOLERANCE) * step
    return grid if len(grid) > 1 and (has_other_rate or is_complete) else None
