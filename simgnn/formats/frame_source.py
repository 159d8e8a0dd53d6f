"""Lazily assembled trajectories, and the frame time that those of one data set share."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

from simgnn.config import DataSettings
from simgnn.console import show_progress
from simgnn.data.dataset import Dataset, Entry
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError, add_error_context
from simgnn.formats.assembly import assemble_frames
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.assembly.timeline import STEP_TOLERANCE, Timeline, select_frames
from simgnn.formats.assembly.times import TimeStep, apply_time_step, find_time_step, fit_time_step

_PROBED_FRAME_COUNT = 6
_MAX_UPSAMPLING = 1.5  # of a source's frame rate; beyond it, the other sources are subsampled


@dataclass(frozen=True, eq=False)
class FrameSource:
    """A loader with a cache of one trajectory, shared by all instances.

    Frames are slow to read, and a command requests the same trajectory several times.
    """

    path: Path
    read_frames: Callable[[], Iterator[RawFrame]]
    settings: DataSettings
    time_axis: TimeAxis | None = None

    _cache: ClassVar[WeakKeyDictionary[FrameSource, Trajectory]] = WeakKeyDictionary()

    def __call__(self) -> Trajectory:
        trajectory = self._cache.get(self)
        if trajectory is None:
            self._cache.clear()
            trajectory, timeline = self.assemble_frames()
            axis = self.time_axis
            target = axis.get_step(self, trajectory, timeline) if axis else None
            with add_error_context(self.path, self.path.parent):
                trajectory = apply_time_step(trajectory, timeline, target)
            # Notes are stored, and a data file should not reveal the directories above its source.
            prefix = f"{self.path.parent}{os.sep}"
            notes = tuple(note.replace(prefix, "") for note in trajectory.declared.notes)
            self._cache[self] = trajectory = trajectory.with_declared(notes=notes)
        return trajectory

    def assemble_frames(self) -> tuple[Trajectory, Timeline]:
        with add_error_context(self.path, self.path.parent):
            return assemble_frames(str(self.path), self._read_with_progress(), self.settings)

    def probe_step(self) -> float | None:
        """Return the time between the first frames, if they have evenly spaced times."""
        try:
            frames = list(itertools.islice(self.read_frames(), _PROBED_FRAME_COUNT))
            timeline = select_frames(frames)[1]
        except InputError:  # raised again when this source is loaded
            return None
        return find_time_step(timeline) if timeline.has_times and timeline.is_even else None

    def probe_fitted_step(self, other_step: float, other_dt: float) -> float:
        """Return the frame time that fits the first frames, given another source's.

        That source writes a frame every `other_step` steps, which takes `other_dt`.
        """
        with suppress(InputError):  # raised again when this source is loaded
            frames = list(itertools.islice(self.read_frames(), _PROBED_FRAME_COUNT))
            trajectory, timeline = assemble_frames(str(self.path), frames, self.settings)
            if timeline.mean_step != other_step and (fit := fit_time_step(trajectory)):
                scaled_dt = other_dt * timeline.mean_step / other_step  # at the same solver step
                return scaled_dt if math.isclose(fit[1], scaled_dt, rel_tol=0.2) else fit[1]
        return other_dt

    def _read_with_progress(self) -> Iterator[RawFrame]:
        with show_progress(f"Reading {self.path.name}", transient=True) as report_progress:
            for count, frame in enumerate(self.read_frames(), 1):
                yield frame
                report_progress(None, f"{count} frames")


@dataclass(eq=False)
class TimeAxis:
    """The frame time of `sources`: that of the first, unless another's is much longer."""

    sources: Sequence[FrameSource]
    preferred_dt: float | None  # used unless all sources have the same even step
    is_explicit: bool  # whether the user set `preferred_dt`
    _step: TimeStep | None = field(default=None, init=False)

    def get_step(
        self, source: FrameSource, trajectory: Trajectory, timeline: Timeline
    ) -> TimeStep | None:
        """Return the common step. The arguments save reading the first source twice."""
        if self._step is None:
            if source.read_frames is not self.sources[0].read_frames:
                trajectory, timeline = self.sources[0].assemble_frames()
            self._step = self._choose_step(trajectory, timeline)
        return self._step if self._step.dt else None

    def _choose_step(self, first: Trajectory, timeline: Timeline) -> TimeStep:
        if len(timeline.timestamps) < 2:
            return TimeStep(self.preferred_dt or 0.0, False)
        if not timeline.has_times:
            dt, step = apply_time_step(first, timeline).dt, timeline.mean_step
            others = self.sources[1:] if fit_time_step(first) else []
            fitted_steps = [source.probe_fitted_step(step, dt) for source in others]
            if any(
                not 1 / _MAX_UPSAMPLING < other / dt < _MAX_UPSAMPLING for other in fitted_steps
            ):
                return TimeStep(max(dt, *fitted_steps), True)
            return TimeStep(self.preferred_dt or dt, False)
        dt = find_time_step(timeline)
        steps = [source.probe_step() for source in self.sources[1:]]
        if timeline.is_even and all(
            s and math.isclose(s, dt, rel_tol=STEP_TOLERANCE / 5) for s in steps
        ):
            # The times may be rounded differently from those of the training data.
            is_equal = math.isclose(self.preferred_dt or 0, dt, rel_tol=1e-5)
            return TimeStep(self.preferred_dt if self.preferred_dt and is_equal else dt, True)
        longest = max(filter(None, steps), default=dt)
        return TimeStep(
            self.preferred_dt or (longest if longest > _MAX_UPSAMPLING * dt else dt), True
        )


def has_single_frame(frames: Iterator[RawFrame]) -> bool:
    """Return whether `frames` yields at most one frame, reading no more than two."""
    return len(list(itertools.islice(frames, 2))) < 2


def open_frames(
    path: Path, read_frames: Callable[[], Iterator[RawFrame]], settings: DataSettings
) -> Dataset:
    """Return a dataset of the one trajectory that `read_frames`, which must pickle, yields."""
    return Dataset([Entry("train", "00000", FrameSource(path, read_frames, settings), path=path)])


def share_time_axis(data: Dataset, dt: float | None, default_dt: float | None = None) -> Dataset:
    """Give the frame sources of `data` one frame time.

    Where they must be resampled, it is `dt`, an earlier call's `dt`, or else `default_dt`.
    """
    sources = [entry.load for entry in data.entries if isinstance(entry.load, FrameSource)]
    axes = {source.time_axis for source in sources}
    if not sources or (len(axes) == 1 and None not in axes and not (dt or default_dt)):
        return data
    dt = dt or next((axis.preferred_dt for axis in axes if axis and axis.is_explicit), None)
    axis = TimeAxis([replace(s, time_axis=None) for s in sources], dt or default_dt, bool(dt))
    return Dataset(
        replace(entry, load=replace(entry.load, time_axis=axis))
        if isinstance(entry.load, FrameSource)
        else entry
        for entry in data.entries
    )
