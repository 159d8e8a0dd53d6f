"""Find a particle table's time column, and group its rows into frames."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from simgnn.errors import InputError, make_unknown_name_error
from simgnn.formats.assembly.columns import find_name
from simgnn.formats.assembly.runs import is_shuffled
from simgnn.geometry.box import Box, estimate_spacing

TIME_NAMES = ("time", "times", "timevalue", "simtime", "simulationtime", "timestamp")
STEP_NAMES = (
    "frame", "step", "timestep", "frameid", "framenumber", "frameindex", "iteration", "iter",
)  # fmt: skip


def find_clock_columns(
    path: Path,
    columns: Mapping[str, np.ndarray],  # the numeric ones, for the rows of one run
    position_names: list[str],
    ids: np.ndarray | None,  # [rows]
    time_setting: str | None,
) -> dict[str, str]:
    """Return the column names of `time` and `step`, if any. The first one identifies the frame."""
    step_name = find_name(columns.keys() - {time_setting}, STEP_NAMES)
    if time_setting is None:
        time_name = find_name(columns, TIME_NAMES)
    elif time_setting in columns:
        time_name = time_setting
    elif time_setting.lower() == "none":
        time_name = None
    elif not (time_name := find_name(columns, [time_setting.lower()])):
        raise make_unknown_name_error("column for data.time", time_setting, columns)
    if step_name and time_name and (columns[step_name] % 1).any():
        step_name = None  # such as `time_step`, the length of the solver's step
    has_steps = step_name is not None and len(np.unique(columns[step_name])) > 1
    for name in ("t", "T") if time_setting is None else ():
        if not time_name and name in columns:
            is_time = (
                name == "t" or _is_left_of(columns, name, position_names)
                if has_steps
                else _is_time_column(path, columns, name, position_names, ids)
            )
            time_name = name if is_time else None
    if not has_steps:
        return {key: name for key, name in (("time", time_name), ("step", step_name)) if name}
    assert step_name is not None
    if time_name and time_setting is None:
        # A value that differs between the adjacent rows of one step, such as an age, is a field.
        is_same_step = np.diff(columns[step_name]) == 0
        if 2 * np.count_nonzero(np.diff(columns[time_name])[is_same_step]) > is_same_step.sum():
            time_name = None
    return {key: name for key, name in (("step", step_name), ("time", time_name)) if name}


def _is_left_of(columns: Mapping[str, np.ndarray], name: str, other_names: list[str]) -> bool:
    return next(key for key in columns if key == name or key in other_names) == name


def _is_time_column(
    path: Path,
    columns: Mapping[str, np.ndarray],
    name: str,
    position_names: list[str],
    ids: np.ndarray | None,
) -> bool:
    """Return whether the column `t` or `T` is the time, and not a temperature."""
    values = columns[name]
    counts = np.unique(values, return_counts=True)[1]
    if len(counts) < 2:
        return name == "t"
    if ids is not None:  # a particle has one temperature, but appears at many times
        return len(np.unique(ids)) < len(ids) and (name == "t" or 2 * len(counts) <= len(ids))
    is_sorted = bool((np.diff(values) >= 0).all())
    is_first = _is_left_of(columns, name, position_names)
    if name == "t" and (is_first or counts.min() == 1 or np.ptp(counts) or not is_sorted):
        return 2 * len(counts) <= len(values) or (is_sorted and is_first)
    if np.ptp(counts) or counts[0] == 1:
        return False
    # Equal groups of rows are frames or layers. Layers are further apart than frames usually are,
    # and solvers write the time before the coordinates.
    position = np.column_stack([columns[key] for key in position_names])
    groups = position[np.argsort(values, kind="stable")].reshape(len(counts), counts[0], -1)
    if not (np.abs(groups) < 1e100).all():
        return False
    spacing = estimate_spacing(Box.open(groups.shape[2]).build_tree(groups[0]))
    is_close = np.median(np.linalg.norm(np.diff(groups, axis=0), axis=2)) < 0.5 * spacing
    is_named_as_time = name == "t" or is_first
    low, high = groups.min(1), groups.max(1)
    is_layered = ((low[1:] >= high[:-1]) & (high[1:] > high[:-1])).all(0) | (
        (high[1:] <= low[:-1]) & (low[1:] < low[:-1])
    ).all(0)
    if is_named_as_time and (is_close or not is_layered.any()):
        return True
    if not is_named_as_time and not is_close:
        return False
    raise InputError(
        f"{path}: the column '{name}' may be the time of {len(counts)} frames, or a field such as "
        f"the temperature of {len(counts)} layers. Set data.time={name} or data.time=none."
    )


def group_frames(clock: np.ndarray, ids: np.ndarray | None) -> list[np.ndarray]:
    """Return the row indices of each frame, in the order in which the frames were written.

    Rows with equal `clock` are one frame, unless the clock restarts between them.
    """
    passes = _split_passes(clock, ids)
    frames = []
    for rows in passes:
        rows = rows[np.argsort(clock[rows], kind="stable")]
        for frame_rows in np.split(rows, np.flatnonzero(np.diff(clock[rows])) + 1):
            half = len(frame_rows) // 2
            # A restart may write the last frame again.
            is_repeated = (
                ids is not None
                and len(frame_rows) < len(clock)
                and ids[frame_rows[0]] in ids[frame_rows[1:]]
                and np.array_equal(
                    np.unique(ids[frame_rows[:half]]), np.sort(ids[frame_rows[half:]])
                )
            )
            frames += np.split(frame_rows, [half] * is_repeated)
    return frames


def _split_passes(clock: np.ndarray, ids: np.ndarray | None) -> list[np.ndarray]:
    """Split the rows where `clock` goes back and the same particles are listed again."""
    rows, changes = np.arange(len(clock)), np.diff(clock)
    if not (changes < 0).any():
        return [rows]
    block_starts = np.append(0, np.flatnonzero(changes) + 1)
    segments = np.split(rows, np.flatnonzero(changes < 0) + 1)
    if ids is None:
        is_particle_major = 2 * len(block_starts) > len(clock)
        return [rows] if is_particle_major or is_shuffled(clock[block_starts]) else segments
    ids = np.unique(ids, return_inverse=True)[1]
    order = np.lexsort((clock, ids))
    has_duplicates = ((np.diff(ids[order]) == 0) & (np.diff(clock[order]) == 0)).any()
    first_clocks = clock[ids == np.bincount(ids).argmax()]
    if not has_duplicates and ((np.diff(first_clocks) > 0).all() or is_shuffled(first_clocks)):
        return [rows]
    if has_duplicates and (np.diff(ids) >= 0).all():  # sorted by particle, then by run
        is_same_particle = np.diff(ids) == 0
        restart_counts = np.append(0, np.cumsum(is_same_particle & (changes <= 0)))
        run = restart_counts - restart_counts[np.searchsorted(ids, ids)]
        order = np.argsort(run, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(run[order])) + 1)
    starts, last_pass = [0], np.full(ids.max() + 1, -1)  # by particle
    for segment in segments:
        if (last_pass[ids[segment]] == len(starts)).any():
            starts.append(segment[0])
        last_pass[ids[segment]] = len(starts)
    # In shuffled rows, a repeated one is an error and not a new run.
    is_shuffled_run = 2 * np.median(np.diff(starts, append=len(rows))) < len(last_pass)
    return [rows] if is_shuffled_run and len(starts) > 8 else np.split(rows, starts[1:])
