"""Decide which series of frames are one simulation: its partitions, its parts or its restarts."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from simgnn.errors import InputError
from simgnn.formats.assembly.file_sequences import RUN_NUMBER
from simgnn.formats.assembly.node_matching import sort_by_id
from simgnn.formats.assembly.parts import overlay_parts
from simgnn.formats.assembly.raw_frame import RawFrame, merge_frames, merge_parts

_WALL_NAME = re.compile("bound|wall", re.IGNORECASE)
_BODY_NAME = re.compile("obstacle|container|piston|paddle|drum|rigid|body", re.IGNORECASE)
_RANK_NAME = re.compile(r"(rank|proc|process|processor)[\W_]?\d", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")
_LEADING_NUMBER = re.compile(r"\d+(?=\D+\d)")  # any but the last number of a name
_PROBED_FRAME_COUNT = 3


@dataclass(frozen=True, eq=False)
class Series:
    """The frames of a file, or of a sequence of files."""

    path: Path  # the file, or the sequence's pattern
    read_frames: Callable[[], Iterator[RawFrame]]
    files: Sequence[Path]
    is_single_frame: bool = False

    @property
    def name(self) -> str:
        return re.sub(r"[\W_]*\*[\W_]*", "_", self.path.stem).strip("_")

    @cached_property
    def head(self) -> list[RawFrame]:
        """The first frames that have nodes."""
        frames = (frame for frame in self.read_frames() if len(frame.position))
        return list(itertools.islice(frames, _PROBED_FRAME_COUNT))


def join_series(
    series: Sequence[Series], is_forced: bool | None
) -> tuple[list[Series], list[Series]]:
    """Return a series for each simulation in `series`, and the wall surfaces that are left out.

    `is_forced` is the setting `data.join`.
    """
    if len(series) < 2 or is_forced is False or not all(s.head for s in series[:2]):
        return list(series), []
    if is_forced:
        return [_merge_series(series, are_partitions(series))], []
    series = _join_partitions(series)
    if len(series) < 2 or len({re.sub(r"\d+", "", s.name.lower()) for s in series}) == 1:
        runs = _group_series(series, RUN_NUMBER)
        groups = runs if all(len(members) > 1 for members in runs) else [list(series)]
        return [chain for members in groups for chain in _join_restarts(members)], []
    runs = _group_series(series, _NUMBER)  # the parts of one run have the same numbers
    has_same_parts = len(set(map(len, runs))) == 1
    groups = runs if has_same_parts and len(runs) < len(series) else [list(series)]
    results = [_join_parts(members) for members in groups]
    return [s for joined, _ in results for s in joined], [s for _, walls in results for s in walls]


def _group_series(series: Sequence[Series], pattern: re.Pattern[str]) -> list[list[Series]]:
    """Group `series` by the matches of `pattern` in their names."""
    groups = defaultdict(list)
    for member in series:
        groups[*pattern.findall(member.path.name.lower())].append(member)
    return list(groups.values())


def _join_partitions(series: Sequence[Series]) -> list[Series]:
    """Join the partitions of each run. Numbered runs stay apart, even with distinct identifiers."""
    for pattern in (RUN_NUMBER, _LEADING_NUMBER):
        runs = _group_series(series, pattern)
        if all(len(members) > 1 and are_partitions(members) for members in runs):
            return [_merge_series(members, is_partitioned=True) for members in runs]
        if len(runs) == len(series):
            break
    return list(series)


def _get_timestamp(frame: RawFrame) -> float | None:
    return frame.step if frame.time is None else frame.time


def are_partitions(series: Sequence[Series]) -> bool:
    """Return whether `series` have the same steps and disjoint node identifiers.

    Examples are fluid and boundary particles, or one series per process, which may start empty.
    """
    for members in (series[:2], series):  # the first two suffice to rule out a sweep
        for frames in zip(*(member.read_frames() for member in members), strict=False):
            ids = [frame.ids for frame in frames if len(frame.position)]
            if len({_get_timestamp(frame) for frame in frames}) > 1:
                return False
            if len(ids) > 1:
                if any(values is None for values in ids):
                    return all(_RANK_NAME.search(member.path.name) for member in series)
                all_ids = np.concatenate(ids)  # type: ignore[arg-type]
                if len(np.unique(all_ids)) < len(all_ids):
                    return False
                break
        else:
            if members is series:
                return False
    return True


def _join_parts(series: list[Series]) -> tuple[list[Series], list[Series]]:
    """Join fields that are written separately, and a material with its walls."""
    if not all(s.head for s in series):
        return series, []
    first_frames = [s.head[0] for s in series]
    names = [name for frame in first_frames for name in frame.fields]
    is_simultaneous = len({tuple(map(_get_timestamp, s.head)) for s in series}) == 1
    if (
        is_simultaneous
        and len(set(names)) == len(names) > 0
        and len(overlay_parts(first_frames, [s.name for s in series])) == 1
    ):
        return [_merge_series(series)], []
    if not any(_has_motion(s.head) or s.head[0].cells is None for s in series):
        return _join_restarts(series), []
    walls = [s for s in series if _is_wall(s, series)]
    materials = [s for s in series if s not in walls]
    if not materials:
        return series, []
    is_mesh = materials[0].head[0].cells is not None
    surfaces = [s for s in walls if (s.head[0].cells is not None) != is_mesh]
    has_wall_name = [bool(_WALL_NAME.search(s.name)) for s in materials]
    if len(surfaces) == len(walls) and (all(has_wall_name) or not any(has_wall_name)):
        return _join_restarts(materials), surfaces
    if len(materials) > 1 or not is_simultaneous:
        raise make_ambiguity_error(series)
    return [_merge_series([s for s in series if s not in surfaces])], surfaces


def describe_surface(surface: Series) -> str:
    return f"{surface.path.name} is left out: walls are not read from surfaces."


def make_ambiguity_error(series: Sequence[Series]) -> InputError:
    return InputError(
        f"{series[0].path.parent} contains several file sequences, which may be parts of one "
        "simulation or separate runs. Set data.join=true or data.join=false, or specify some "
        f"of: {', '.join(str(s.path) for s in series[:8])}."
    )


def _is_wall(series: Series, siblings: Sequence[Series]) -> bool:
    """Return whether `series` never moves, or is named as a wall and is unlike a run."""
    first = sort_by_id(series.head[0])
    if (
        _WALL_NAME.search(series.name)
        and all(
            first.fields.keys() != s.head[0].fields.keys()
            for s in siblings
            if not _WALL_NAME.search(s.name)
        )
        and not all(_WALL_NAME.search(s.name) for s in siblings)
    ):
        return True
    may_move = _WALL_NAME.search(series.name) or _BODY_NAME.search(series.name)

    others = (s.head[0] for s in siblings if s is not series)
    if not may_move and any(
        other.position.shape == first.position.shape and other.fields.keys() == first.fields.keys()
        for other in others
    ):
        return False  # a run of the same material that stays at rest

    def get_shape(position: np.ndarray) -> np.ndarray:
        """Return what stays constant in a wall: its positions, or the radii of a rigid body."""
        position = position.astype(np.float64)
        return np.linalg.norm(position - position.mean(0), axis=1) if may_move else position

    shape = get_shape(first.position)
    tolerance = 1e-4 * shape.max() if may_move else 0.0
    return all(
        frame.position.shape == first.position.shape
        and np.abs(get_shape(sort_by_id(frame).position) - shape).max() <= tolerance
        for frame in series.read_frames()
    )


def _has_motion(frames: Sequence[RawFrame]) -> bool:
    return any(not np.array_equal(frame.position, frames[0].position) for frame in frames)


def _merge_series(series: Sequence[Series], is_partitioned: bool = False) -> Series:
    readers = [member.read_frames for member in series]
    names = None if is_partitioned else _name_parts(series)
    files = [file for member in series for file in member.files]
    listing = ", ".join(member.path.name for member in series[:4]) + ", ..." * (len(series) > 4)
    note = f"Joined as parts of one simulation: {listing}. data.join=false keeps them apart."
    return Series(series[0].path, partial(_read_merged, readers, names, note), files)


def _name_parts(series: Sequence[Series]) -> list[str]:
    """Name each part without the words that all share, so that its name is equal in every run."""
    word_lists = [re.findall(r"[^\W\d_]+|\d+", member.name) for member in series]
    common_words = set.intersection(*map(set, word_lists))
    names = ["_".join(w for w in words if w not in common_words) for words in word_lists]
    is_usable = all(names) and len(set(names)) == len(names)
    return names if is_usable else [member.name for member in series]


def _read_merged(
    readers: Sequence[Callable[[], Iterator[RawFrame]]], names: Sequence[str] | None, join_note: str
) -> Iterator[RawFrame]:
    """Yield the merged frames of `readers`: partitions, or else the parts called `names`."""
    last_frame = None
    for frames in itertools.zip_longest(*(read_frames() for read_frames in readers)):
        present = [frame for frame in frames if frame is not None]
        if len(present) < len(frames) and last_frame:
            note = f"From {present[0].label} on, frames are left out, since another part ends."
            last_frame = last_frame.with_notes(note)
            break
        if len({_get_timestamp(frame) for frame in present}) > 1:
            labels = " and ".join(frame.label for frame in present[:4])
            raise InputError(f"{labels} are parts of one simulation, but differ in their times.")
        if last_frame:
            yield last_frame
        last_frame = merge_frames(present) if names is None else merge_parts(present, names)
    if last_frame:
        yield last_frame.with_notes(join_note)


def _join_restarts(series: Sequence[Series]) -> list[Series]:
    """Chain each series to the one that it continues. The runs of a sweep start at equal times."""
    starts = [_get_timestamp(s.head[0]) if s.head else None for s in series[:2]]
    if len(series) < 2 or None in starts or starts[0] == starts[1]:
        return list(series)
    by_start = {_get_timestamp(s.head[0]) if s.head else None: s for s in series}
    if None in by_start or len(by_start) < len(series):
        return list(series)
    chains: list[list[Series]] = []
    for start in sorted(filter(lambda start: start is not None, by_start)):  # type: ignore[type-var]
        if chains and _is_continuation(chains[-1][-1], by_start[start].head[0]):
            chains[-1].append(by_start[start])
        else:
            chains.append([by_start[start]])
    if len(chains) == len(series):
        return list(series)
    return [
        Series(
            chain[0].path,
            partial(_read_chained, [member.read_frames for member in chain]),
            [file for member in chain for file in member.files],
        )
        for chain in chains
    ]


def _is_continuation(series: Series, frame: RawFrame) -> bool:
    """Return whether `frame` repeats a frame of `series`, or is one step after one."""
    timestamp = _get_timestamp(frame)
    assert timestamp is not None
    previous: list[RawFrame] = []
    for other in series.read_frames():
        if (_get_timestamp(other) or 0.0) > timestamp + 1e-6 * abs(timestamp):
            break
        previous = [*previous[-1:], other]
    if len(previous) < 2:
        return False
    earlier_time, last_time = (_get_timestamp(other) or 0.0 for other in previous)
    step_count = (timestamp - last_time) / ((last_time - earlier_time) or np.inf)
    last_change, change = _measure_change(*previous), _measure_change(previous[1], frame)
    return step_count < 1.5 and change < np.inf and change <= (0.05 + 2 * step_count) * last_change


def _measure_change(first: RawFrame, second: RawFrame) -> float:
    """Return the median change of the common nodes' positions, or of their fields if none move."""
    first, second = sort_by_id(first), sort_by_id(second)
    rows: tuple = slice(None), slice(None)
    if first.ids is not None and second.ids is not None:
        rows = np.intersect1d(first.ids, second.ids, return_indices=True)[1:]
    pairs = [(first.position, second.position)]
    if first.cells is not None:
        pairs += [
            (v, second.fields[name]) for name, v in first.fields.items() if name in second.fields
        ]
    change = 0.0
    for a, b in ((a[rows[0]].astype(float), b[rows[1]]) for a, b in pairs):
        if a.shape != b.shape or not len(a):
            return np.inf
        difference = np.abs(a - b).sum(1)  # the quantile ignores periodic wrapping
        change += np.quantile(difference, 0.9) / (np.ptp(a) or 1.0)
    return float(change)


def _read_chained(readers: Sequence[Callable[[], Iterator[RawFrame]]]) -> Iterator[RawFrame]:
    for index, read_frames in enumerate(readers):
        for frame_index, frame in enumerate(read_frames()):
            note = f"{frame.label} continues the frames before it, so they are one trajectory."
            is_restart = index and not frame_index
            yield frame.with_notes(note) if is_restart else frame
