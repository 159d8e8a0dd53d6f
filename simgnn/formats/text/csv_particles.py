"""Read particles from CSV: one file per frame, or one file with a time or frame column."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.dataset import Dataset
from simgnn.data.trajectory import Declared
from simgnn.errors import InputError
from simgnn.formats.assembly.columns import (
    ID_NAMES,
    POSITION_NAMES,
    find_name,
)
from simgnn.formats.assembly.components import group_vector_components
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.frame_source import open_frames
from simgnn.formats.text.delimited import Table, find_header, parse_number
from simgnn.formats.text.files import find_numbered_sibling, open_text, read_leading_lines
from simgnn.formats.text.table_runs import TableRun, group_runs
from simgnn.formats.text.truncation import (
    HISTORY_FRAME_COUNT,
    TruncatedFileError,
    is_last_value_cut,
)

_NO_HEADER_NOTE = "There is no header, so the columns are taken as coordinates."
# The table that `open_runs` parsed last, so that `read_frames` need not parse it again.
_unread_runs: list[tuple[tuple, list[TableRun]]] = []


def has_coordinates(names: list[str]) -> bool:
    return find_name(group_vector_components(names), POSITION_NAMES) is not None


def is_particle_table(path: Path) -> bool:
    """Return whether `path` contains particles, unlike a solver log or a parameter table."""
    lines = read_leading_lines(path, 2**16)
    return (
        find_header(lines, has_coordinates) is not None
        or _parse_headerless(lines[:-1] or lines) is not None
    )


def open_runs(path: Path, settings: DataSettings) -> Dataset | None:
    """Return one trajectory for each run in `path`, or None to read it as a series of frames."""
    runs = _read_runs(path, settings)
    is_frame = all(len(run.frame_rows) == 1 for run in runs) and find_numbered_sibling(path)
    if is_frame or (len(runs) == 1 and not runs[0].split):
        _unread_runs[:] = [(_get_cache_key(path, settings), runs)]
        return None
    datasets = [open_frames(path, run.iterate_frames, settings) for run in runs]
    return Dataset.from_datasets(
        [d.with_split(run.split) if run.split else d for d, run in zip(datasets, runs, strict=True)]
    )


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    key, runs = _unread_runs.pop() if _unread_runs else (None, [])
    run, *other_runs = runs if key == _get_cache_key(path, settings) else _read_runs(path, settings)
    if other_runs:
        raise InputError(
            f"{path} contains {len(other_runs) + 1} runs, so it cannot be a frame of a sequence. "
            "Write each run's frames to one file, or to files of their own."
        )
    yield from run.iterate_frames()


def _get_cache_key(path: Path, settings: DataSettings) -> tuple:
    return path, path.stat().st_mtime_ns, path.stat().st_size, settings


def _parse_headerless(lines: Iterable[str]) -> np.ndarray | None:  # [nodes, 2 or 3]
    """Parse 2 or 3 unnamed columns as coordinates. Return None if the first looks like an index."""
    rows = [re.sub("[,;]" if "." in line else ";", " ", line) for line in lines]
    try:
        table = (
            np.loadtxt([*rows, ""], ndmin=2)
            if any(row.strip()[:1] not in "#" for row in rows)
            else None
        )
    except ValueError:
        return None
    if table is None or table.shape[1] not in (2, 3):
        return None
    is_evenly_spaced = len(table) > 2 and np.allclose(
        np.diff(table[:, 0]), table[1, 0] - table[0, 0]
    )
    return table if (table[:, 0] % 1).any() and not is_evenly_spaced else None


def _read_runs(path: Path, settings: DataSettings) -> list[TableRun]:
    try:
        table = Table.read(path, has_coordinates, "the coordinates x, y and optionally z")
    except InputError:
        with open_text(path) as stream:
            lines = stream.readlines()
        if (position := _parse_headerless(lines)) is None:
            raise
        split_row = re.compile(r"[^\s,;]+").findall
        if not lines[-1][-1].isspace() and is_last_value_cut(path, [lines], split_row, None):
            raise _make_truncation_error(path, len(lines)) from None
        attributes: dict[str, Any] = {"declared": Declared().with_notes(_NO_HEADER_NOTE)}
        return [
            TableRun(str(path), {"position": position}, [np.arange(len(position))], {}, attributes)
        ]
    cut_line_number = table.find_incomplete_row()
    table = table.drop_last_row() if cut_line_number else table
    columns, line_numbers = table.parse_columns(settings.ignore or ())
    components = group_vector_components(table.names)
    position_names = components[find_name(components, POSITION_NAMES) or ""]
    position_names = [name for name in position_names if name in columns]
    for name in position_names:
        if columns[name].dtype.kind != "f":
            raise InputError(f"{path}: '{name}' contains text, such as '{columns[name][0][:60]}'.")
    attributes = {"time": _parse_preamble_time(table), "declared": Declared()}
    if not line_numbers or len(position_names) < 2:
        runs = [TableRun(str(path), columns, [np.arange(len(line_numbers))], {}, attributes)]
    else:
        runs = group_runs(
            TableRun(str(path), columns, [], {}, attributes), path, position_names, settings
        )
    return _drop_incomplete_frame(runs, table, line_numbers, cut_line_number)


def _drop_incomplete_frame(
    runs: list[TableRun], table: Table, line_numbers: list[int], cut_line_number: int | None
) -> list[TableRun]:
    """Remove the last frame if the file ends inside it. `cut_line_number` is a discarded row's."""
    last_row = len(line_numbers) - 1
    run = next(
        (r for r in reversed(runs) if any(last_row in rows[-1:] for rows in r.frame_rows)), runs[-1]
    )
    counts, id_name = [len(rows) for rows in run.frame_rows], find_name(run.columns, ID_NAMES)
    last_rows = run.frame_rows[-1]
    if cut_line_number:
        is_cut = len(counts) < 2 or len(set(counts)) > 1
    elif table.ends_without_newline(line_numbers) and last_row in last_rows[-1:]:
        lines = dict(zip(table.line_numbers, table.lines, strict=True))
        frames = [
            [lines[line_numbers[row]] for row in rows]
            for rows in run.frame_rows[-HISTORY_FRAME_COUNT:]
        ]
        id_index = table.names.index(id_name) if id_name in table.names else None
        is_cut = is_last_value_cut(table.path, frames, table.split_row, id_index)
    else:
        is_cut = False
    is_contiguous = last_row - len(last_rows) + 1 in last_rows[:1]
    if not is_cut and len(counts) > 2 and len(set(counts[:-1])) == 1 and counts[-1] < counts[0]:
        # The file ends between two rows if the particles that are missing were to be written next.
        ids = run.columns[id_name] if id_name else np.zeros(len(line_numbers))
        expected_ids = ids[run.frame_rows[-2][: counts[-1]]]
        is_cut = is_contiguous and np.array_equal(ids[last_rows], expected_ids)
    if not is_cut and not cut_line_number:
        return runs
    if not is_contiguous or (len(counts) < 2 and (len(runs) < 2 or not run.clock_names)):
        raise _make_truncation_error(table.path, cut_line_number or line_numbers[-1])
    note = f"{table.path.name} ends inside its last frame, which is left out."
    runs = [replace(r, frame_rows=r.frame_rows[:-1]) if r is run and is_cut else r for r in runs]
    attributes = run.attributes | {"declared": Declared().with_notes(note)}
    return [replace(r, attributes=attributes) for r in runs if r.frame_rows]


def _make_truncation_error(path: Path, line_number: int) -> InputError:
    return TruncatedFileError(
        f"{path} is incomplete: it ends inside line {line_number}. If that line is complete, add "
        "a newline after it."
    )


def _parse_preamble_time(table: Table) -> float | None:
    """Return TimeStep, in seconds, from the one-row table that DualSPHysics writes first."""
    if len(table.preamble) == 2 and table.preamble[0][0].lower().startswith("timestep [s]"):
        return parse_number(table.preamble[1][0].replace(",", "."))
    return None
