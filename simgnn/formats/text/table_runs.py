"""Split the rows of a particle table into runs, each a series of frames."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.dataset import SPLITS
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.formats.assembly.columns import (
    ID_NAMES,
    build_frame,
    find_name,
    normalize_label,
)
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.assembly.runs import split_runs
from simgnn.formats.search.split_names import find_split
from simgnn.formats.text.table_clock import find_clock_columns, group_frames

_RUN_NAMES = tuple(
    stem + suffix
    for stem in (
        "run", "case", "trajectory", "traj", "simulation", "sim", "episode", "experiment", "trial",
        "replica", "seed",
    )
    for suffix in ("", "id", "index", "idx", "name", "number", "no")
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class TableRun:
    """The rows of a table that form one trajectory."""

    label: str
    columns: dict[str, np.ndarray]  # of the whole table, without those that label runs
    frame_rows: list[np.ndarray]
    clock_names: dict[str, str]  # the columns of `time` and `step`; the first identifies a frame
    attributes: dict[str, Any]  # of every frame
    split: str | None = None

    def build_frame(self, index: int) -> RawFrame:
        rows, label, attributes = self.frame_rows[index], self.label, dict(self.attributes)
        arrays = {name: values[rows] for name, values in self.columns.items()}
        for attribute, name in reversed(self.clock_names.items()):
            attributes[attribute] = float(arrays.pop(name)[0])
            label = f"{self.label}, {name} {attributes[attribute]:g}"
        return build_frame(label, arrays, **attributes)

    def iterate_frames(self) -> Iterator[RawFrame]:
        return map(self.build_frame, range(len(self.frame_rows)))


def group_runs(
    template: TableRun, path: Path, position_names: list[str], settings: DataSettings
) -> list[TableRun]:
    """Split the rows of `template` by its run and split columns, and where the clock restarts."""
    columns = template.columns
    usable_names = [name for name in columns if name not in (settings.ignore or ())]
    split_name, id_name = find_name(usable_names, ["split"]), find_name(usable_names, ID_NAMES)
    split_name = split_name if split_name and columns[split_name].dtype.kind == "U" else None
    key_names = [
        name for name in usable_names if find_name([name], _RUN_NAMES) or name == split_name
    ]
    keys = {name: columns.pop(name) for name in key_names}
    groups = _group_rows(list(keys.values()), len(columns[position_names[0]]))
    sample = max(groups, key=len)
    clock_names = find_clock_columns(
        path,
        {k: v[sample] for k, v in columns.items() if v.dtype.kind == "f" and k in usable_names},
        position_names,
        columns[id_name][sample] if id_name else None,
        settings.time,
    )
    clock = columns[next(iter(clock_names.values()))] if clock_names else None
    if clock is not None and not (np.abs(clock) < 1e100).all():
        raise InputError(f"{path}: '{next(iter(clock_names.values()))}' is NaN or infinite.")
    # In particle tracking, a trajectory is the path of one particle.
    track_name = next((name for name in keys if name.lower().startswith("traj")), None)
    if (
        track_name
        and not id_name
        and clock is not None
        and len(np.unique(clock[sample])) == len(sample)
    ):
        columns[id_name := "id"] = keys.pop(track_name)
        groups = _group_rows(list(keys.values()), len(clock))
    runs = []
    for rows in groups:
        values = {name: column[rows[0]] for name, column in keys.items()}
        labels = [f"{k} {v:g}" if isinstance(v, float) else f"{k} {v}" for k, v in values.items()]
        split = find_split(values[split_name]) if split_name else None
        if split_name and not split:
            raise make_unknown_name_error(f"split in {path}", values[split_name][:60], SPLITS)
        label = ", ".join([template.label, *labels])
        run = replace(
            template, label=label, frame_rows=[rows], clock_names=clock_names, split=split
        )
        if clock is None:
            runs.append(run)
            continue
        frames = group_frames(clock[rows], columns[id_name][rows] if id_name else None)
        run = replace(run, frame_rows=[rows[frame] for frame in frames])
        clocks = [clock[frame_rows[0]] for frame_rows in run.frame_rows]
        for span in split_runs(clocks, functools.lru_cache(4)(run.build_frame)):
            runs.append(replace(run, frame_rows=run.frame_rows[span.start : span.stop]))
    return runs


def _group_rows(keys: list[np.ndarray], row_count: int) -> list[np.ndarray]:
    """Return the indices of the rows with equal `keys`, in order of first appearance."""
    first_rows = np.zeros(row_count, np.int64)
    for key in keys:
        labels, codes = np.unique(key, return_inverse=True)
        if key.dtype.kind == "U":
            codes = np.unique(list(map(normalize_label, labels)), return_inverse=True)[1][codes]
        codes = first_rows * row_count + codes
        _, indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
        first_rows = indices[inverse]
    order = np.argsort(first_rows, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(first_rows[order])) + 1)
