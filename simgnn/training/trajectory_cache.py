"""The training trajectories, unpacked once into a temporary file.

Any window of frames is then one read, whatever the source's format or compression. The operating
system caches the file, so the process holds no more memory for a larger data set.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from simgnn.data.lazy_array import LazyArray, iterate_chunks, slice_frames
from simgnn.data.pairs import Pairs
from simgnn.data.trajectory import STATIC_ARRAYS, Trajectory
from simgnn.geometry.mesh import Mesh

# Arrays stay in memory up to this total. For small graphs, a read costs more than their step.
_MAX_RESIDENT_BYTES = 2**24


@dataclass(frozen=True)
class _CachedPairs:
    row_offsets: np.ndarray  # [frames + 1] the first row of each frame
    index: LazyArray
    values: LazyArray

    def window(self, start: int, stop: int | None) -> Pairs:
        end = self.row_offsets[: None if stop is None else stop + 1][-1]
        rows = slice(self.row_offsets[start], end)
        return Pairs(self.index[rows] - [start, 0, 0], self.values[rows], True)


class CachedTrajectory(Trajectory):
    """A trajectory whose large arrays may be read from the cache's file when indexed."""

    def __post_init__(self) -> None:
        """Skip validation, which the trajectory passed before it was cached."""

    def window(self, start: int, stop: int | None = None) -> Trajectory:
        def select_frames(series: np.ndarray) -> np.ndarray:
            return series[:] if len(series) == 1 else slice_frames(series, start, stop)

        values = dict(vars(self))
        values |= {name: values[name][:] for name in STATIC_ARRAYS if values[name] is not None}
        for name in ("position", "alive"):
            values[name] = None if values[name] is None else select_frames(values[name])
        for group in ("fields", "totals"):
            values[group] = {name: select_frames(series) for name, series in values[group].items()}
        values["pairs"] = {name: pairs.window(start, stop) for name, pairs in self.pairs.items()}
        values["parameters"] = {
            name: select_frames(series) if series.ndim == 2 else series
            for name, series in self.parameters.items()
        }
        return Trajectory(**values)

    def build_mesh(self) -> Mesh:
        return self.window(0, 1).build_mesh()


class TrajectoryCache(Sequence[Trajectory]):
    """Indexing gives an ordinary Trajectory. `entries` has them without reading anything."""

    def __init__(self, trajectories: Iterable[Trajectory], file: IO[bytes]) -> None:
        self._file, self._resident_bytes = file, 0
        self.entries = [self._write_trajectory(trajectory) for trajectory in trajectories]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        return self.entries[index].window(0)

    def _write_trajectory(self, trajectory: Trajectory) -> CachedTrajectory:
        values = dict(vars(trajectory.window(0)))
        for name in ("position", "alive", *STATIC_ARRAYS):
            values[name] = None if values[name] is None else self._write_array(values[name])
        values["fields"] = {name: self._write_array(v) for name, v in values["fields"].items()}
        values["pairs"] = {
            name: _CachedPairs(
                np.searchsorted(pairs.index[:, 0], range(trajectory.frames + 1)),
                self._write_array(pairs.index),
                self._write_array(pairs.values),
            )
            for name, pairs in values["pairs"].items()
        }
        return CachedTrajectory(**values)

    def _write_array(self, values: np.ndarray) -> Any:
        """Return a LazyArray of `values`, or a copy while the budget for those lasts."""
        if self._resident_bytes + values.nbytes <= _MAX_RESIDENT_BYTES:
            self._resident_bytes += values.nbytes
            return np.array(values)
        file, row_shape, dtype = self._file, values.shape[1:], values.dtype
        offset, row_bytes = file.seek(0, 2), math.prod(row_shape) * dtype.itemsize
        file.writelines(np.ascontiguousarray(chunk).data for chunk in iterate_chunks(values))

        def read_rows(start: int, stop: int) -> np.ndarray:
            rows = np.empty((stop - start, *row_shape), dtype)
            file.seek(offset + start * row_bytes)
            file.readinto(rows)  # type: ignore[attr-defined]
            return rows

        return LazyArray(read_rows, values.shape, dtype)
