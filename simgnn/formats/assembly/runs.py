"""Find the runs in a file whose clock goes back."""

import bisect
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from simgnn.formats.assembly.raw_frame import RawFrame

_MAX_RESTART_ERROR = 0.5  # relative to the motion between two frames


def split_runs(clocks: Sequence[float], get_frame: Callable[[int], RawFrame]) -> list[range]:
    """Return the frame indices of each run. `clocks` are the times or steps in file order.

    Where the clock goes back, a new run starts, unless the frame continues the state that the
    current run had at that time. Such a restart remains in its run.
    """
    if is_shuffled(np.array(clocks)):
        return [range(len(clocks))]
    starts, timeline = [0], list[int]()  # the current run's frames that no restart has replaced
    for index, clock in enumerate(clocks):
        if len(timeline) > 1 and clock <= clocks[timeline[-1]]:
            upper = bisect.bisect_left(timeline, clock, key=clocks.__getitem__)
            before, after = timeline[max(upper, 1) - 1], timeline[max(upper, 1)]
            fraction = (clock - clocks[before]) / (clocks[after] - clocks[before])
            if not upper or not _is_between(
                get_frame(index), get_frame(before), get_frame(after), fraction
            ):
                starts.append(index)
                upper = 0
            del timeline[upper:]
        elif timeline and clock <= clocks[timeline[-1]]:
            timeline.clear()  # a lone frame is an initial state that was written again
        timeline.append(index)
    return [range(*span) for span in itertools.pairwise([*starts, len(clocks)])]


def is_shuffled(clocks: np.ndarray) -> bool:
    """Return whether `clocks` are those of one run in another order, such as sorted as text."""
    gaps, sorted_gaps = np.diff(clocks), np.diff(np.sort(clocks))
    if not len(gaps) or not sorted_gaps.all():
        return False
    # Two runs at offset times have shorter steps once they are sorted.
    is_interleaved = sorted_gaps.min() < 0.9 * gaps[gaps > 0].min(initial=np.inf)
    is_even = sorted_gaps.max() < 1.5 * sorted_gaps.min()
    return bool((gaps < 0).mean() > 0.25 or (is_even and not is_interleaved))


def _is_between(frame: RawFrame, before: RawFrame, after: RawFrame, fraction: float) -> bool:
    """Return whether `frame` is near the state `fraction` of the way from `before` to `after`."""
    frames = (frame, before, after)
    ids = [np.arange(len(f.position)) if f.ids is None else f.ids for f in frames]
    common_ids = np.intersect1d(np.intersect1d(ids[0], ids[1]), ids[2])
    if len({f.position.shape[1] for f in frames}) > 1:
        return False
    if not len(common_ids):
        return not (len(ids[1]) and len(ids[0]))  # before the first insertion, any run is the same
    rows = [np.intersect1d(common_ids, i, return_indices=True)[2] for i in ids]
    actual, start, end = (f.position[r] for f, r in zip(frames, rows, strict=True))
    motion, offset = _wrap_offset(end - start, frame), _wrap_offset(actual - start, frame)
    comparisons = [(_wrap_offset(offset - fraction * motion, frame), motion)]
    if not motion.any():  # the state of fixed nodes is in their fields
        for name in frame.fields:
            if len({f.fields[name].shape[1] if name in f.fields else 0 for f in frames}) == 1:
                actual, start, end = (f.fields[name][r] for f, r in zip(frames, rows, strict=True))
                comparisons.append((actual - start - fraction * (end - start), end - start))
    return all(
        np.linalg.norm(error) <= _MAX_RESTART_ERROR * np.linalg.norm(change)
        for error, change in comparisons
    )


def _wrap_offset(offset: np.ndarray, frame: RawFrame) -> np.ndarray:  # [nodes, dim]
    if frame.bounds is None or frame.periodic is None:
        return offset
    period = np.where(frame.periodic, np.diff(frame.bounds)[:, 0], 1.0)
    return offset - frame.periodic * period * np.round(offset / period)
