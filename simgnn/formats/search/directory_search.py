"""Find the trajectories in a directory and its subdirectories."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import h5py

from simgnn.data.dataset import Dataset, Entry
from simgnn.data.hdf5_check import are_intact
from simgnn.errors import InputError
from simgnn.formats.assembly.file_sequences import get_natural_sort_key
from simgnn.formats.frame_source import FrameSource, has_single_frame, open_frames
from simgnn.formats.registry import (
    REJECTING_PRIORITY,
    Reader,
    find_directory_reader,
    find_file_reader,
)
from simgnn.formats.search.discovery import FileOpener, format_names
from simgnn.formats.search.joining import Series, describe_surface, join_series
from simgnn.formats.search.own_output import find_derived_paths
from simgnn.formats.search.split_names import find_path_split, find_split
from simgnn.formats.text.files import is_compressed, strip_compression_suffix

_MAX_SEARCH_DEPTH = 3  # levels of subdirectories
# A file with one of these suffixes is named in a note even if no reader recognizes it.
_DATA_SUFFIXES = (".npy", ".npz", ".pkl", ".h5", ".hdf5", ".csv", ".xyz", ".stl", ".dump")
_RANK_DIRECTORY = re.compile(r"(rank|proc|process|processor|cpu)[\W_]?\d+", re.IGNORECASE)
_WALL_DIRECTORY = re.compile(r"(walls?|bound|boundary|boundaries)[\W_]?\d*", re.IGNORECASE)


def group_by_reader(files: Iterable[Path], is_explicit: bool) -> dict[Reader, list[Path]]:
    by_reader, files = defaultdict(list), list(files)
    are_intact(filter(h5py.is_hdf5, files))  # fills the cache with one fork, not one for each file
    for file in files:
        if reader := find_file_reader(file, is_explicit):
            by_reader[reader].append(file)
    return dict(by_reader)


def open_directory(directory: Path, opener: FileOpener) -> Dataset:
    """Open the data in `directory`. simgnn's own output there counts only if it is alone."""
    search = _Search(opener, directory)
    dataset = search.open_tree(directory, _MAX_SEARCH_DEPTH)
    if not dataset and search.derived_paths:
        search = _Search(opener, None)
        dataset = search.open_tree(directory, _MAX_SEARCH_DEPTH)
    if dataset:
        dataset, lone_frames = _drop_lone_frames(dataset)
        omissions = {
            "as simgnn's own output": search.derived_paths,
            "for having one frame, unlike the other data": lone_frames,
            "as copies": search.copies,
            "for holding no particles or mesh that can be read": opener.select_unread(
                search.unrecognized_files
            ),
        }
        notes = (f"Left out {k}: {format_names(v)}." for k, v in omissions.items() if v)
        return dataset.with_notes(*notes)
    names = sorted(child.name for child in directory.iterdir())
    listing = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    has_metadata = any(file.name.lower().count("meta") for file in directory.glob("**/*.json"))
    reason = "only metadata and no records" if has_metadata else "no data in a supported format"
    raise InputError(f"{directory} contains {reason}. Found: {listing or 'nothing'}.")


def find_unlisted_sources(
    listed_paths: Sequence[Path], directories: Sequence[Path], opener: FileOpener
) -> list[Path]:
    """Return the data in `directories` that lies next to `listed_paths`, and is not among them."""
    covered = {ancestor for path in listed_paths for ancestor in (path, *path.parents)}
    parents = {p.parent for p in covered if any(p.parent.is_relative_to(d) for d in directories)}
    unlisted: list[Path] = []
    for parent in sorted(parents - {*listed_paths}):
        search = _Search(opener, parent)
        files, subdirectories = search.list_children(parent, 1)
        unlisted += [f for f in opener.select_unread(files) if find_file_reader(f, False)]
        unlisted += [d for d in subdirectories if d not in covered and search.has_unread_data(d, 2)]
    return unlisted


class _Search:
    def __init__(self, opener: FileOpener, root: Path | None) -> None:
        """Search without the files that simgnn derived from `root`, unless it is None."""
        self.opener, self.root = opener, root
        self.derived_paths, self.copies, self.unrecognized_files = (set[Path]() for _ in range(3))

    def open_tree(self, directory: Path, max_depth: int) -> Dataset | None:
        if reader := find_directory_reader(directory):
            return self.opener.open_directory(reader, directory)
        files, subdirectories = self.list_children(directory, max_depth)
        by_reader = group_by_reader(files, False)
        if (
            subdirectories
            and any(r.priority >= REJECTING_PRIORITY for r in by_reader)
            and any(self.has_unread_data(child, max_depth - 1) for child in subdirectories)
        ):
            by_reader = {r: v for r, v in by_reader.items() if r.priority < REJECTING_PRIORITY}
        recognized_files = {file for files in by_reader.values() for file in files}
        self.unrecognized_files.update(
            file
            for file in files
            if file.suffix.lower() in _DATA_SUFFIXES and file not in recognized_files
        )
        own_data = self.opener.open_best_format(by_reader) if by_reader else None
        if not own_data:
            children = self._open_children(subdirectories, max_depth)
            return self._combine_children(children) if children else None
        subdirectories = [d for d in subdirectories if self.has_unread_data(d, max_depth - 1)]
        splits = _select_split_directories(own_data, subdirectories)
        others = [d for d in subdirectories if d not in splits]
        if others and not splits and _may_accompany_runs(own_data):
            runs = self._open_children(others, max_depth, ignores_errors=True)
            if _yields_to_runs(own_data, runs):
                names = format_names(recognized_files)
                failed = self._open_children([d for d in others if d not in runs], max_depth)
                result = self._combine_children(runs | failed)
                return result.with_notes(f"Left out, since the subdirectories hold runs: {names}.")
        datasets = [own_data, *self._open_children(splits, max_depth).values()]
        result = Dataset.from_datasets(datasets) if splits else own_data
        names = format_names(others)
        note = f"Left out, since {directory.name} has data of its own: the subdirectories {names}."
        return result.with_notes(note) if others else result

    def list_children(self, directory: Path, max_depth: int) -> tuple[list[Path], list[Path]]:
        """Return the files and subdirectories, without links to siblings and compressed copies."""
        children = {path for path in directory.iterdir() if not path.name.startswith(".")}
        if self.root:
            are_intact(filter(h5py.is_hdf5, children))
            self.derived_paths.update(find_derived_paths(list(children), self.root))
        targets = {path.resolve() for path in children if not path.is_symlink()}
        self.copies.update(
            path
            for path in children
            if (path.is_symlink() and path.resolve() in targets)
            or (is_compressed(path) and strip_compression_suffix(path) in children)
        )
        paths = sorted(children - self.derived_paths - self.copies, key=get_natural_sort_key)
        return [p for p in paths if p.is_file()], [p for p in paths if max_depth and p.is_dir()]

    def has_unread_data(self, directory: Path, max_depth: int) -> bool:
        with suppress(OSError, InputError):  # an unreadable subdirectory is not the source
            files, subdirectories = self.list_children(directory, max_depth)
            unread_files = self.opener.select_unread(files)
            return len(unread_files) == len(files) and (
                find_directory_reader(directory) is not None
                or any(find_file_reader(file, False) for file in unread_files)
                or any(self.has_unread_data(child, max_depth - 1) for child in subdirectories)
            )
        return False

    def _open_children(
        self, directories: Sequence[Path], max_depth: int, ignores_errors: bool = False
    ) -> dict[Path, Dataset]:
        children = {}
        for directory in directories:
            with suppress(InputError) if ignores_errors else nullcontext():
                if dataset := self.open_tree(directory, max_depth - 1):
                    children[directory] = dataset
        return children

    def _combine_children(self, children: dict[Path, Dataset]) -> Dataset:
        """Concatenate `children`, or join them if they are named as ranks or include a wall."""
        is_rank, is_wall = (
            [bool(pattern.fullmatch(directory.name)) for directory in children]
            for pattern in (_RANK_DIRECTORY, _WALL_DIRECTORY)
        )
        combined = Dataset.from_datasets(list(children.values()))
        sources = [e.load for e in combined.entries if isinstance(e.load, FrameSource)]
        if not (all(is_rank) or any(is_wall)) or not len(combined.entries) == len(sources) == len(
            children
        ):
            return combined
        series = [Series(d, s.read_frames, [d]) for d, s in zip(children, sources, strict=True)]
        joined, surfaces = join_series(series, self.opener.settings.join)
        notes = [note for entry in combined.entries for note in entry.notes]
        datasets = [open_frames(s.path, s.read_frames, self.opener.settings) for s in joined]
        return Dataset.from_datasets(datasets).with_notes(*notes, *map(describe_surface, surfaces))


def _is_lone_frame(entry: Entry) -> bool:
    if not isinstance(entry.load, FrameSource) or "*" in entry.load.path.name:
        return False
    with suppress(InputError):  # raised again when the entry is read
        return has_single_frame(entry.load.read_frames())
    return False


def _drop_lone_frames(data: Dataset) -> tuple[Dataset, list[Path]]:
    """Drop the files of one frame, such as a geometry, if other data has more. Return them too."""
    # The runs of a sweep are named alike, so one entry of each name stands for the others.
    templates = [
        re.sub(r"\d+", "", entry.path.name) if entry.path else "" for entry in data.entries
    ]
    entries_by_template = dict(zip(templates, data.entries, strict=True))
    if len(entries_by_template) == 1:
        return data, []
    suspects = {template for template, e in entries_by_template.items() if _is_lone_frame(e)}
    lone = {
        e
        for t, e in zip(templates, data.entries, strict=True)
        if t in suspects and _is_lone_frame(e)
    }
    if not 0 < len(lone) < len(data.entries):
        return data, []
    remaining = Dataset(entry for entry in data.entries if entry not in lone)
    return Dataset.from_datasets([remaining]), [entry.path for entry in lone if entry.path]


def _select_split_directories(own_data: Dataset, subdirectories: list[Path]) -> list[Path]:
    """Return the `subdirectories` that hold the splits that `own_data` lacks."""
    own_splits = {
        e.split if len(own_data) > 1 else find_path_split(e.path or Path())
        for e in own_data.entries
    }
    splits = {directory: find_split(directory.name) for directory in subdirectories}
    if own_splits == {None} and "train" in splits.values():
        return []
    if own_splits <= {"valid", "test"} and "train" not in splits.values():
        return [directory for directory, split in splits.items() if split not in own_splits]
    return [directory for directory, split in splits.items() if split and split not in own_splits]


def _may_accompany_runs(data: Dataset) -> bool:
    """Return whether `data` is neither a sequence of frames nor a data set with splits."""
    return len(data) == 1 and not any(e.path and "*" in e.path.name for e in data.entries)


def _yields_to_runs(data: Dataset, children: dict[Path, Dataset]) -> bool:
    """Return whether `data` only accompanies the runs among `children`. Raise if unclear."""
    if all(map(_is_lone_frame, data.entries)):
        return bool(children)
    runs = [d for d, child in children.items() if not all(map(_is_lone_frame, child.entries))]
    if len(runs) < 2 and not any(find_split(directory.name) == "train" for directory in runs):
        return False
    paths = {entry.path for entry in data.entries if entry.path}
    if all(path.suffix.lower() in (".csv", ".tsv", ".txt", ".dat") for path in paths):
        return True  # probes or a summary
    raise InputError(
        f"{runs[0].parent} has data both in {format_names(paths)} and in the subdirectories "
        f'{format_names(runs)}. Specify the files, or the subdirectories as "{runs[0].parent}/*/".'
    )
