"""Read plain NumPy arrays: positions in `.npy`, or positions and other arrays in `.npz`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.dataset import Dataset
from simgnn.data.trajectory import Declared, Trajectory
from simgnn.data.validation import validate_array
from simgnn.errors import add_error_context
from simgnn.formats import npz
from simgnn.formats.array_roles import pop_times, sort_arrays
from simgnn.formats.assembly import assemble_frames
from simgnn.formats.assembly.columns import POSITION_NAMES, build_frame, find_name
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.assembly.timeline import Timeline
from simgnn.formats.frame_source import FrameSource
from simgnn.formats.metadata import infer_split
from simgnn.formats.text.table_clock import TIME_NAMES

_POSITION_NAMES = (*POSITION_NAMES[1:], "x", "xyz", "trajectory", "arr0")


class _Archive:
    """The arrays of one file, sorted by role."""

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self.path, notes = path, []
        if path.suffix.lower() == ".npy":
            position, arrays = npz.read_npy(path), dict[str, np.ndarray]()
        else:
            arrays, pickled_names = npz.read_arrays(path)
            notes += [f"'{name}' is left out, since it is pickled." for name in pickled_names]
            position = arrays.pop(_find_position_name(path) or "")
        position = validate_array("position", position, ("frame", "node"))
        self.is_single_frame = position.ndim == 2
        position = Trajectory(position[None] if self.is_single_frame else position).position
        node_count, frame_count = position.shape[1], len(position)
        if frame_count == 1 and not self.is_single_frame:  # nodes that stand still
            lengths = (len(v) for v in arrays.values() if v.shape[1:2] == (node_count,))
            frame_count = max([1, *lengths])
        self.position = np.broadcast_to(position, (frame_count, *position.shape[1:]))
        self.times = pop_times(arrays, frame_count, settings)
        self.box: dict[str, Any] = {k: arrays.pop(k) for k in ("bounds", "periodic") if k in arrays}
        has_dt = self.times is None and not self.is_single_frame and "dt" in arrays
        self.dt: Any = arrays.pop("dt") if has_dt else None
        if arrays.pop("dt", None) is not None:
            notes.append("'dt' is left out: it may be the solver's step, not the frame time.")
        # Labels such as species are text.
        labels = {
            k: v for k, v in arrays.items() if v.dtype.kind in "SU" and v.shape == (node_count,)
        }
        arrays = {name: values for name, values in arrays.items() if name not in labels}
        self.arrays = sort_arrays(arrays, position, frame_count, settings)
        self.arrays.fields |= {name: values[None] for name, values in labels.items()}
        self.arrays.notes += notes
        # Assembly drops these, and rejects a name in `data.ignore` that is not a field.
        placeholder = np.zeros((1, node_count, 1), np.float32)
        self.arrays.fields |= {k: placeholder for k in settings.ignore or () if k in arrays}

    def iterate_frames(self) -> Iterator[RawFrame]:
        declared = Declared(notes=tuple(self.arrays.notes))
        for index, position in enumerate(self.position):
            yield build_frame(
                str(self.path) if self.is_single_frame else f"{self.path}, frame {index}",
                {name: v[index % len(v)] for name, v in self.arrays.fields.items()},
                position,
                time=None if self.times is None else float(self.times[index]),
                declared=declared,
            )

    def assemble_trajectory(self, settings: DataSettings) -> tuple[Trajectory, Timeline]:
        trajectory, timeline = assemble_frames(str(self.path), self.iterate_frames(), settings)
        # Assembly may drop frames, and keeps the last of those with equal times.
        timestamps = self.times if timeline.has_times else None
        indices = {
            t: k
            for k, t in enumerate(range(len(self.position)) if timestamps is None else timestamps)
        }
        kept_indices = [indices[timestamp] for timestamp in timeline.timestamps]
        parameters, totals = (
            {k: v[kept_indices] if v.ndim == 2 and len(v) > 1 else v for k, v in series.items()}
            for series in (self.arrays.parameters, self.arrays.totals)
        )
        box = dict(self.box)
        if trajectory.declared.flat:
            axis = trajectory.declared.flat[0]
            box = {k: np.delete(v, axis, 0) if v.shape[:1] == (3,) else v for k, v in box.items()}
        return replace(trajectory, parameters=parameters, totals=totals, **box), timeline


@dataclass(frozen=True, eq=False)
class _ArchiveSource(FrameSource):
    """A source of frames with parameters and totals, which are resampled with the frames."""

    def assemble_frames(self) -> tuple[Trajectory, Timeline]:
        with add_error_context(self.path):
            return _Archive(self.path, self.settings).assemble_trajectory(self.settings)


_OTHER_VECTOR_NAME = re.compile(r"(v|vel|velocit(y|ies)|acc|accelerations?|forces?)[\W_]?\d*", re.I)


def has_position_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy" or _find_position_name(path) is not None


def has_position_shape(path: Path) -> bool:
    """Return whether a `.npy` may hold positions, unlike types, parameters or velocities."""
    if path.suffix.lower() != ".npy":
        return True
    shape = npz.read_npy_shape(path)
    return len(shape) > 1 and shape[-1] in (2, 3) and not _OTHER_VECTOR_NAME.fullmatch(path.stem)


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    """Yield the frames of a file whose positions are [frames, nodes, dim] or [nodes, dim]."""
    with add_error_context(path):
        archive = _Archive(path, settings)
        frames = archive.iterate_frames()
        if archive.is_single_frame:
            frame = next(frames)
            if "bounds" in archive.box and "periodic" in archive.box:
                box = Trajectory(archive.position, **archive.box).box
                frame, archive.box = replace(frame, bounds=box.bounds, periodic=box.periodic), {}
            if names := ", ".join(
                [*archive.arrays.parameters, *archive.arrays.totals, *archive.box]
            ):
                note = f"Left out, since only arrays of node values are read from a frame: {names}."
                frame = frame.with_notes(note)
            frames = iter([frame])
        yield from frames


def open_file(path: Path, settings: DataSettings) -> Dataset | None:
    """Open the trajectories in `path`, or return None if it contains a single frame.

    A `.npy` of shape [trajectories, frames, nodes, dim] contains several trajectories.
    """
    with add_error_context(path):
        if path.suffix.lower() == ".npy":  # by definition, the row index identifies the particle
            position = validate_array("position", npz.read_npy(path), ("frame", "node"))
            if position.ndim == 2:
                return None
            trajectories = [Trajectory(p) for p in (position if position.ndim == 4 else [position])]
            return Dataset.from_datasets([Dataset.from_trajectory(t) for t in trajectories])
        if len(npz.read_shape(path, _find_position_name(path) or "")) == 2:
            return None
        names = npz.list_members(path)
        may_have_times = settings.time or find_name(names, (*TIME_NAMES, "t"))
        if "dt" in names and (not may_have_times or _Archive(path, settings).dt is not None):
            return Dataset.from_loaders(infer_split(path), [partial(_load_with_dt, path, settings)])
        source = _ArchiveSource(path, partial(read_frames, path, settings), settings)
        return Dataset.from_loaders(infer_split(path), [source])


def _load_with_dt(path: Path, settings: DataSettings) -> Trajectory:
    with add_error_context(path):
        archive = _Archive(path, settings)
        return replace(archive.assemble_trajectory(settings)[0], dt=archive.dt)


def _find_position_name(path: Path) -> str | None:
    """Return the member of the `.npz` file `path` that contains the positions, or None."""
    names = [name for name in npz.list_members(path) if find_name([name], _POSITION_NAMES)]
    names = [name for name in names if not npz.is_pickled(path, name)]
    # `p` and `r` are also a pressure and a radius.
    vector_names = [name for name in names if npz.read_shape(path, name)[1:][-1:] in ((2,), (3,))]
    return find_name(vector_names or names, _POSITION_NAMES)
