"""Readers that convert external file formats to `Trajectory`. See docs/formats.md."""

import glob
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from simgnn.config import DataSettings, SourceSettings
from simgnn.data.dataset import Dataset, Entry
from simgnn.data.source_record import SourceRecord
from simgnn.errors import InputError
from simgnn.formats.assembly.file_sequences import get_natural_sort_key
from simgnn.formats.registry import is_directory_marker
from simgnn.formats.search.directory_search import (
    find_unlisted_sources,
    group_by_reader,
    open_directory,
)
from simgnn.formats.search.discovery import FileOpener, format_names
from simgnn.formats.search.own_output import is_replaceable
from simgnn.formats.search.parameter_table import read_parameter_table
from simgnn.formats.search.split_names import assign_splits, find_common_parent


def open_sources(
    names: Sequence[str | os.PathLike], cases: Path | None, settings: DataSettings
) -> Dataset:
    """Open the files, directories and glob patterns in `names`. Trajectories load on access.

    Files that form a sequence of frames, as a shell glob expands them, become one trajectory.
    `cases` is a table of each source's parameters and split.
    """
    paths = [path for name in names for path in _expand_pattern(os.fspath(name))]
    inputs = [path.parent if is_directory_marker(path) else path for path in paths]
    opener = FileOpener(settings)
    if cases is None:
        dataset = _open_paths(inputs, opener)
        entries = assign_splits(dataset, inputs)
        if any(new.split != old.split for new, old in zip(entries, dataset.entries, strict=True)):
            dataset = Dataset.from_datasets([Dataset(entries)])
    else:
        dataset = _open_cases(cases, paths, opener)
    record = SourceRecord(tuple(inputs), opener.list_read_files, is_replaceable)
    root = find_common_parent(inputs)
    return Dataset(
        replace(
            e,
            record=record,
            origin=e.origin or (os.path.relpath(e.path, root) if e.path and root else ""),
        )
        for e in dataset.entries
    )


def _open_cases(table: Path, paths: Sequence[Path], opener: FileOpener) -> Dataset:
    """Open the source of each row of `table`, with its parameters and split."""
    opener.read_files.add(table.resolve())
    rows, entries, row_splits = read_parameter_table(table, paths), list[Entry](), []
    for row in rows:
        path = row.path.parent if is_directory_marker(row.path) else row.path
        dataset = _open_paths([path], opener).with_settings(
            SourceSettings(parameters=row.parameters)
        )
        entries += assign_splits(dataset, [path])
        row_splits += [row.split] * len(dataset.entries)
    entries = [
        replace(entry, split=split or entry.split)
        for entry, split in zip(assign_splits(Dataset(entries), paths), row_splits, strict=True)
    ]
    dataset = Dataset.from_datasets([Dataset(entries)])
    unlisted = find_unlisted_sources([row.path for row in rows], paths, opener)
    note = f"Left out, since {table.name} has no row for them: {format_names(unlisted)}."
    return dataset.with_notes(note) if unlisted else dataset


def _open_paths(paths: Sequence[Path], opener: FileOpener) -> Dataset:
    datasets = []
    for is_directory, group in itertools.groupby(paths, Path.is_dir):
        if is_directory:
            datasets += [open_directory(directory, opener) for directory in group]
        elif dataset := opener.open_listed_files(group_by_reader(group, is_explicit=True)):
            datasets.append(dataset)
    return datasets[0] if len(datasets) == 1 else Dataset.from_datasets(datasets)


def _expand_pattern(name: str) -> list[Path]:
    try:
        matches = [name] if os.path.exists(name) else glob.glob(name)  # noqa: PTH110, PTH207
    except ValueError:  # a null byte
        matches = []
    if not matches:
        raise InputError(f"{name or 'An empty path'} does not exist.")
    return sorted((Path(match).absolute() for match in matches), key=get_natural_sort_key)
