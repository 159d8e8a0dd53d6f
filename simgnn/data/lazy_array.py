"""Time series of shape [frames, ...], in memory or file-backed, and chunked access to both."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# Values processed per chunk. A series of at most this size is loaded as an ndarray.
CHUNK_VALUE_COUNT = 2**21

FrameReader = Callable[[int, int], np.ndarray]  # (start, stop) -> frames[start:stop]


class LazyArray:
    """A time series whose frames are read on indexing."""

    def __init__(self, read: FrameReader, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.read, self.shape, self.dtype = read, shape, dtype
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        """Read frames. The first index of `key` must be an integer or a slice without a step."""
        frames, *trailing_key = key if isinstance(key, tuple) else (key,)
        indices: Any = range(len(self))[frames]
        if isinstance(indices, int):
            return self.read(indices, indices + 1)[0][(*trailing_key,)]
        return self.read(indices.start, indices.stop)[:, *trailing_key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple:
        return np.asarray, (self[:],)


def make_lazy_array(read: FrameReader, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Return a LazyArray, or an ndarray if `shape` has one frame or fits in one chunk."""
    is_small = shape[0] == 1 or math.prod(shape) <= CHUNK_VALUE_COUNT
    return read(0, shape[0]) if is_small else LazyArray(read, shape, dtype)


def slice_frames(series: np.ndarray, start: int, stop: int | None) -> np.ndarray:
    """Return `series[start:stop]`, lazily if large. A single-frame series is returned unchanged."""
    if len(series) == 1 or not isinstance(series, LazyArray):
        return series if len(series) == 1 else series[start:stop]
    frames = range(len(series))[start:stop]
    shape = (len(frames), *series.shape[1:])
    return make_lazy_array(
        lambda begin, end: series[frames.start + begin : frames.start + end], shape, series.dtype
    )


def select_nodes(series: np.ndarray, node_mask: np.ndarray) -> np.ndarray:  # [nodes] bool
    if not isinstance(series, LazyArray):
        return series.compress(node_mask, 1)
    shape = (len(series), int(node_mask.sum()), *series.shape[2:])

    def read_frames(start: int, stop: int) -> np.ndarray:
        return np.concatenate(
            [
                chunk.compress(node_mask, 1)
                for chunk in iterate_chunks(slice_frames(series, start, stop))
            ]
        )

    return make_lazy_array(read_frames, shape, series.dtype)


def read_frames_clamped(series: np.ndarray, frames: int | range) -> np.ndarray:
    """Read `frames` from `series`, clamping indices past the end to the last frame."""
    if isinstance(series, LazyArray):
        indices = np.minimum(frames, len(series) - 1)
        return series[indices.min() : indices.max() + 1].take(indices - indices.min(), axis=0)
    return series.take(frames, axis=0, mode="clip")


def split_frame_range(
    frame_count: int, values_per_frame: int, overlap: int = 0, min_stride: int = 1
) -> list[tuple[int, int]]:
    """Split `frame_count` frames of `values_per_frame` values into (start, stop) chunks.

    Consecutive chunks share `overlap` frames, and start at least `min_stride` frames apart.
    """
    stride = max(min_stride, CHUNK_VALUE_COUNT // max(values_per_frame, 1))
    starts = range(0, max(1, frame_count - overlap), stride)
    return [(start, min(start + stride + overlap, frame_count)) for start in starts]


def iterate_chunks(series: np.ndarray, overlap: int = 0) -> Iterator[np.ndarray]:
    for start, stop in split_frame_range(len(series), math.prod(series.shape[1:]), overlap):
        yield series[start:stop]


def find_changing_nodes(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # each [nodes] bool
    """Return masks of the nodes whose values change in any step, and in every step."""
    changes_in_any_step = np.zeros(series.shape[1], bool)
    changes_in_every_step = np.ones(series.shape[1], bool)
    for chunk in iterate_chunks(series, overlap=1):
        differs = chunk[1:] != chunk[:-1]
        changed = np.logical_or.reduce(
            [differs[..., channel] for channel in range(series.shape[2])]
        )
        changes_in_any_step |= changed.any(0)
        changes_in_every_step &= changed.all(0)
    return changes_in_any_step, changes_in_every_step


def is_constant(series: np.ndarray) -> bool:
    first_frame = series[0]
    return all((chunk == first_frame).all() for chunk in iterate_chunks(series))
