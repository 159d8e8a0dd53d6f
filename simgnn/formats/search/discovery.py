"""Group files into trajectories: frame sequences, self-contained files and unused files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from simgnn.config import DataSettings
from simgnn.data.dataset import SPLITS, Dataset
from simgnn.errors import InputError
from simgnn.formats.assembly.file_sequences import (
    FileSequence,
    find_sequences,
    get_natural_sort_key,
)
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.frame_source import has_single_frame, open_frames
from simgnn.formats.hooks import Hook, call_hook
from simgnn.formats.registry import MIN_DEMOTED_PRIORITY, Reader
from simgnn.formats.search.joining import (
    Series,
    are_partitions,
    describe_surface,
    join_series,
    make_ambiguity_error,
)
from simgnn.formats.search.split_names import find_path_split
from simgnn.formats.text.truncation import TruncatedFileError

# Read by several formats from the directory of their data.
_SIDECAR_NAMES = ("metadata.json", "meta.json", "config.yaml", "force.py")
_UNLISTED_REASON = "the index does not list them (specify the frames as a pattern to read all)"


class FileOpener:
    """Opens groups of files, and records every file that they read."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings, self.read_files = settings, set[Path]()
        self._unexpanded: list[tuple[Hook, Path]] = []  # read files, with their `references`

    def open_listed_files(self, by_reader: dict[Reader, list[Path]]) -> Dataset | None:
        """Open all files, which the user listed, except those that another refers to."""
        datasets = []
        for reader in sorted(by_reader, key=lambda r: (r.priority, -len(by_reader[r]))):
            files = self.select_unread(by_reader[reader])
            datasets += self._open_with_reader(reader, files, is_explicit=True) if files else []
        siblings = self._find_unlisted_frames(by_reader)
        return _with_unused_note(_concatenate_datasets(datasets), siblings, _UNLISTED_REASON)

    def open_best_format(self, by_reader: dict[Reader, list[Path]]) -> Dataset | None:
        """Open the files of the highest-ranking format in a directory, and name the others."""
        readers = sorted(by_reader, key=lambda r: _get_rank(r, len(by_reader[r])))
        has_frames = (r for r in readers if not self._is_lone_frame(r, by_reader[r]))
        reader = next(has_frames, readers[0]) if len(readers) > 1 else readers[0]
        datasets = self._open_with_reader(reader, by_reader[reader], is_explicit=False)
        splits = set(map(find_path_split, by_reader[reader]))
        for other, files in by_reader.items() if splits - {None} else ():
            named_files = [file for file in files if find_path_split(file) not in {None, *splits}]
            if named_files:  # such as train.npy and test.csv
                datasets += self._open_with_reader(other, named_files, is_explicit=False)
        unlisted_files = self._find_unlisted_frames({reader: by_reader[reader]})
        other_files = {file for files in by_reader.values() for file in files} - {*unlisted_files}
        dataset = _with_unused_note(
            _concatenate_datasets(datasets), unlisted_files, _UNLISTED_REASON
        )
        reason = f"the {reader.name} data beside them is read"
        return _with_unused_note(dataset, self.select_unread(other_files), reason)

    def open_directory(self, reader: Reader, directory: Path) -> Dataset:
        """Open `directory` with `reader`, whose `is_directory` is set."""
        dataset = call_hook(reader.open, directory, self.settings) if reader.open else None
        read_frames = partial(reader.read_frames, directory, self.settings)
        dataset = dataset or open_frames(directory, read_frames, self.settings)
        return dataset.with_attributes(path=directory)

    def select_unread(self, files: Iterable[Path]) -> list[Path]:
        files = [file for file in files if file.resolve() not in self.read_files]
        read_files = self.list_read_files() if files else set()
        return [file for file in files if file.resolve() not in read_files]

    def list_read_files(self) -> set[Path]:
        """Return the opened files and all that they refer to, which can be slow to find."""
        while self._unexpanded:
            self.read_files.update(path.resolve() for path in call_hook(*self._unexpanded.pop()))
        return self.read_files

    def _is_lone_frame(self, reader: Reader, files: Sequence[Path]) -> bool:
        return len(files) == 1 and self._is_frame(reader, files[0])

    def _is_frame(self, reader: Reader, file: Path) -> bool:
        """Return whether `file` holds at most one frame. A damaged file counts as one."""
        if reader.frames is None:
            return False
        try:
            if reader.open and call_hook(reader.open, file, self.settings):
                return False
            return has_single_frame(reader.read_frames(file, self.settings))
        except InputError:  # raised again if the file is read
            return True

    def _find_sequences(self, reader: Reader, files: Sequence[Path]) -> list[FileSequence]:
        """Group `files` by name. In `dump.<step>.<rank>`, the last number is not the frame."""
        sequences = find_sequences(files)
        pair = list(sequences[0].files.values())[:2]
        if len(sequences) > 1 and len(pair) == 2 and all(self._is_frame(reader, f) for f in pair):
            series = [Series(f, partial(reader.read_frames, f, self.settings), [f]) for f in pair]
            with suppress(InputError):
                if are_partitions(series):
                    return find_sequences(files, is_frame_first=True)
        return sequences

    def _record_files(self, reader: Reader, files: Sequence[Path]) -> None:
        self.read_files.update(file.resolve() for file in files)
        if reader.references:
            self._unexpanded += [(reader.references, file) for file in files]
        for directory in {file.parent for file in files}:
            self.read_files.update(directory.resolve() / name for name in _SIDECAR_NAMES)

    def _find_unlisted_frames(self, by_reader: dict[Reader, list[Path]]) -> list[Path]:
        """Return the unread files named like those that an index lists, as after a restart."""
        indices = [(r.references, f) for r, files in by_reader.items() if r.is_index for f in files]
        listed_files = {path for hook, file in indices if hook for path in call_hook(hook, file)}
        templates = set(map(_get_template, listed_files))
        directories = [parent for parent in {parent for parent, _ in templates} if parent.is_dir()]
        siblings = (file for directory in directories for file in directory.iterdir())
        return self.select_unread(file for file in siblings if _get_template(file) in templates)

    def _open_with_reader(
        self, reader: Reader, files: list[Path], is_explicit: bool
    ) -> list[Dataset]:
        auxiliary_files = {
            f for f in files if reader.is_auxiliary and call_hook(reader.is_auxiliary, f)
        }
        main_files = [file for file in files if file not in auxiliary_files] or files
        sequences = self._find_sequences(reader, main_files)
        if reader.merge_sequences:
            merged = [s for s in sequences if len(s.files) > 1 or is_explicit] or sequences
            read_file = partial(reader.read_frames, settings=self.settings)
            bodies = sorted(auxiliary_files, key=get_natural_sort_key)
            if read_frames := call_hook(reader.merge_sequences, merged, bodies, read_file):
                self._record_files(
                    reader, [*bodies, *(f for s in merged for f in s.files.values())]
                )
                return [open_frames(merged[0].pattern, read_frames, self.settings)]
        opened, series = self._classify_sequences(reader, sequences, len(files) == 1)
        if not is_explicit:
            series = _drop_accessories(series, has_other_data=bool(opened))
        by_directory, notes = defaultdict(list), list[str]()
        has_splits = len({find_path_split(member.path) for member in series}) > 1
        for member in series:  # series of different splits are never one simulation
            split = find_path_split(member.path) if has_splits else None
            by_directory[member.path.parent, split].append(member)
        for members in by_directory.values():
            joined, surfaces = join_series(members, self.settings.join)
            if not is_explicit and self.settings.join is None:
                _check_distinct_runs(joined)
            notes += map(describe_surface, surfaces)
            self._record_files(reader, [file for s in surfaces for file in s.files])
            opened += [(s.files, open_frames(s.path, s.read_frames, self.settings)) for s in joined]
        ordered_files = files if is_explicit else sorted(files, key=get_natural_sort_key)
        file_indices = {file: index for index, file in enumerate(ordered_files)}
        opened.sort(key=lambda item: min(map(file_indices.__getitem__, item[0])))
        self._record_files(reader, [file for used_files, _ in opened for file in used_files])
        if unused_bodies := self.select_unread(auxiliary_files) if is_explicit else []:
            notes.append(
                f"Left out, since no fluid belongs to them: {format_names(unused_bodies)}."
            )
        return [dataset.with_notes(*notes) for _, dataset in opened]

    def _classify_sequences(
        self, reader: Reader, sequences: Sequence[FileSequence], is_single_file: bool
    ) -> tuple[list[tuple[Sequence[Path], Dataset]], list[Series]]:
        """Return the datasets that `reader` opens itself, with their files, and the series."""
        opened, series = list[tuple[Sequence[Path], Dataset]](), list[Series]()
        for sequence in sequences:
            files = list(sequence.files.values())
            # The first run of a sweep may have crashed after one frame.
            if (
                len(files) > 1
                and self._is_frame(reader, files[0])
                and (self._is_frame(reader, files[1]) or self._is_frame(reader, files[-1]))
            ):
                read_frames = partial(_read_sequence, reader, sequence, self.settings)
                series.append(Series(sequence.pattern, read_frames, files))
                continue
            for file in files:
                if reader.open and (dataset := call_hook(reader.open, file, self.settings)):
                    opened.append(([file], dataset.with_attributes(path=file)))
                elif reader.frames:
                    read_frames = partial(reader.read_frames, file, self.settings)
                    is_frame = (
                        file == files[0] and not is_single_file and has_single_frame(read_frames())
                    )
                    series.append(Series(file, read_frames, [file], is_frame))
        return opened, series


def _get_rank(reader: Reader, file_count: int) -> tuple[bool, int]:
    """Return the sort key of `reader` among the formats in a directory. The lowest is selected."""
    return reader.priority >= MIN_DEMOTED_PRIORITY and file_count == 1, reader.priority


def _get_template(file: Path) -> tuple[Path, str]:
    return file.parent, re.sub(r"\d+", "#", file.name.lower())


def _drop_accessories(series: list[Series], has_other_data: bool) -> list[Series]:
    """Drop lone frames beside longer series, and lone files beside sequences of frames."""
    if any(len(s.files) > 1 for s in series):
        return [
            s
            for s in series
            if len(s.files) > 1 or (find_path_split(s.path) and not s.is_single_frame)
        ]
    longer_series = [s for s in series if not s.is_single_frame]
    return longer_series if longer_series or has_other_data else series


def _check_distinct_runs(series: Sequence[Series]) -> None:
    """Raise if differently named sequences of frames may be views of one simulation."""
    sequences = [s for s in series if s.is_single_frame or "*" in s.path.name]
    templates = {re.sub(r"[\d*]+", "", s.path.name.lower()) for s in sequences}
    if len(templates) > 1 and not all(find_path_split(s.path) for s in sequences):
        raise make_ambiguity_error(sequences)


def _concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset | None:
    entries = [e for split in SPLITS for d in datasets for e in d.entries if e.split == split]
    if len(set(map(str, entries))) < len(entries):
        return Dataset.from_datasets(datasets)
    return Dataset(entries) if entries else None  # one file per split keeps its entry names


def _with_unused_note(data: Dataset | None, files: Sequence[Path], reason: str) -> Dataset | None:
    return (
        data.with_notes(f"Left out, since {reason}: {format_names(files)}.")
        if data and files
        else data
    )


def format_names(paths: Iterable[Path]) -> str:
    """List the names of `paths`, with each sequence of files as its first and last."""
    names = []
    for sequence in find_sequences(set(paths)):
        first, *others = (file.name for file in sequence.files.values())
        names.append(
            f"{first} to {others[-1]} ({len(others) + 1})"
            if len(others) > 1
            else ", ".join([first, *others])
        )
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _read_sequence(
    reader: Reader, sequence: FileSequence, settings: DataSettings
) -> Iterator[RawFrame]:
    last_frame, last_number = None, max(sequence.files)
    for frame_number, file in sequence.files.items():
        try:
            for frame in reader.read_frames(file, settings):
                if last_frame:
                    yield last_frame
                last_frame = replace(frame, step=frame_number) if frame.step is None else frame
        except TruncatedFileError:  # the solver was stopped while it wrote its last file
            if last_frame is None or frame_number != last_number:
                raise
            last_frame = last_frame.with_notes(f"{file.name} is incomplete, and is left out.")
    if last_frame:
        yield last_frame
