"""Keep the identity of a mesh's nodes while its cells erode, appear or are renumbered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads its subpackages on first use

from simgnn.formats.assembly.raw_frame import MAX_COORDINATE, RawFrame


@dataclass(frozen=True, eq=False)
class TrackedMesh:
    """Frames whose nodes have persistent identifiers, and one set of cells for all of them."""

    frames: list[RawFrame]  # without cells
    cells: np.ndarray  # [cells, max corners] indices into the sorted identifiers of all frames
    cell_types: np.ndarray | None  # [cells]
    notes: list[str]


def have_same_cells(first: RawFrame, second: RawFrame) -> bool:
    if first.cells is None or second.cells is None:
        return first.cells is second.cells
    if first.position.shape != second.position.shape or first.cells.shape != second.cells.shape:
        return False
    if not np.array_equal(first.ids, second.ids):  # type: ignore[arg-type]
        return False
    rows = np.arange(len(first.position))
    return np.array_equal(first.cells, second.cells) or np.array_equal(
        np.sort(_hash_cells(first, rows)), np.sort(_hash_cells(second, rows))
    )


def track_nodes(frames: Sequence[RawFrame]) -> TrackedMesh | None:
    """Match the nodes of consecutive `frames`, or return None if the mesh is remeshed.

    A match counts if the cells of one frame are among those of the other, or if no node is new and
    most cells remain.
    """
    if any(
        frame.cells is None or not (np.abs(frame.position) < MAX_COORDINATE).all()
        for frame in frames
    ):
        return None
    first = frames[0]
    ids = [np.arange(len(first.position)) if first.ids is None else first.ids]
    keys, is_nested = [_hash_cells(first, ids[0])], True
    next_id, step = len(first.position), None  # the previous frame's motion, [nodes, dim]
    for index, frame in enumerate(frames[1:]):
        previous = frames[index]
        for candidate in _propose_ids(previous, ids[-1], step, frame, next_id):
            candidate_keys = _hash_cells(frame, candidate)
            shared_count = int(np.isin(candidate_keys, keys[-1]).sum())
            is_subset = shared_count >= min(len(candidate_keys), len(keys[-1]))
            if is_subset or (
                2 * shared_count > len(keys[-1]) and np.isin(candidate, ids[-1]).all()
            ):
                break
        else:
            return None
        _, rows, previous_rows = np.intersect1d(candidate, ids[-1], return_indices=True)
        step = np.zeros(frame.position.shape)
        step[rows] = frame.position[rows] - previous.position[previous_rows]
        if not is_subset and step.any(1).mean() < 0.5:
            return None  # local remeshing, which may have renumbered some nodes
        next_id, is_nested = max(next_id, candidate.max() + 1), is_nested and is_subset
        ids.append(candidate)
        keys.append(candidate_keys)

    # Using every cell from the start keeps the frames at which they fail out of the first frame.
    sources = range(len(frames)) if is_nested else range(1)
    all_ids, all_keys = np.unique(np.concatenate(ids)), np.concatenate(keys[: len(sources)])
    is_first = np.zeros(len(all_keys), bool)
    is_first[np.unique(all_keys, return_index=True)[1]] = True
    masks = np.split(is_first, np.cumsum([len(keys[k]) for k in sources])[:-1])
    width = max(frame.cells.shape[1] for frame in frames if frame.cells is not None)
    cells, types = [], []
    for frame, frame_ids, mask in zip(frames, ids, masks, strict=False):
        assert frame.cells is not None
        corners = np.append(np.searchsorted(all_ids, frame_ids), -1)[frame.cells[mask]]
        cells.append(np.pad(corners, ((0, 0), (0, width - corners.shape[1])), constant_values=-1))
        types += [] if frame.cell_types is None else [frame.cell_types[mask]]
    notes, lost_count = [], is_first.sum() - min(map(len, keys))
    if not is_nested:
        notes.append("The mesh's cells change while its nodes remain. The first cells are kept.")
    elif lost_count:
        notes.append(
            f"The mesh changes: up to {lost_count} of its {is_first.sum()} cells are absent from a "
            "frame. They are kept in all frames."
        )
    return TrackedMesh(
        [replace(f, ids=k, cells=None, cell_types=None) for f, k in zip(frames, ids, strict=True)],
        np.concatenate(cells),
        np.concatenate(types) if len(types) == len(cells) else None,
        notes,
    )


def carry_absent_nodes(position: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """Move each absent node with the nearest present one, since a mesh has no inactive nodes.

    `position`, [frames, nodes, dim], is valid where `alive`, [frames, nodes].
    """
    position, is_known = position.copy(), alive.copy()
    forward = [(frame - 1, frame) for frame in range(1, len(position))]
    for steps in (forward, [pair[::-1] for pair in forward[::-1]]):
        leaders = np.arange(alive.shape[1])
        for source, frame in steps:
            is_absent, is_present = (
                is_known[source] & ~is_known[frame],
                alive[source] & alive[frame],
            )
            orphans, candidates = is_absent & ~is_present[leaders], np.flatnonzero(is_present)
            if orphans.any():
                tree = scipy.spatial.cKDTree(position[source, candidates])
                leaders[orphans] = candidates[tree.query(position[source, orphans])[1]]
            motion = position[frame, leaders[is_absent]] - position[source, leaders[is_absent]]
            position[frame, is_absent] = position[source, is_absent] + motion
            is_known[frame] |= is_absent
    return position


def _hash_cells(frame: RawFrame, ids: np.ndarray) -> np.ndarray:  # [cells]
    """Return a 64-bit hash of the set of `ids`, [nodes], of each cell (SplitMix64's mixing)."""
    keys = ids.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return np.append(keys, np.uint64(0))[frame.cells].sum(1)


def _propose_ids(
    previous: RawFrame,
    previous_ids: np.ndarray,  # [previous nodes]
    step: np.ndarray | None,  # [previous nodes, dim]
    frame: RawFrame,
    next_id: int,
) -> Iterator[np.ndarray]:  # each [nodes]
    """Yield guesses of the identifiers of `frame`: its own, by row, and by predicted position."""
    if frame.ids is not None:
        yield frame.ids
        return
    is_same_size = len(frame.position) == len(previous.position)
    if is_same_size and np.array_equal(frame.cells, previous.cells):  # type: ignore[arg-type]
        yield previous_ids
    shift = frame.position.mean(0) - previous.position.mean(0)
    for motion in (0.0, shift if step is None else step):
        distances, nearest = scipy.spatial.cKDTree(previous.position + motion).query(frame.position)
        order = np.lexsort((distances, nearest))
        is_new = np.ones(len(nearest), bool)  # unless it is the closest of those with its match
        is_new[order[np.diff(nearest[order], prepend=-1) > 0]] = False
        if is_same_size and distances.any():
            yield previous_ids  # rows are better evidence than an inexact position
        yield np.where(is_new, next_id + np.cumsum(is_new) - 1, previous_ids[nearest])
    if is_same_size:
        yield previous_ids
