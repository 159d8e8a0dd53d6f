"""Lazily loaded trajectories, grouped by split. A dataset has no open files, so it is picklable."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, overload

import numpy as np

from simgnn.config import READER_KEYS, SourceSettings
from simgnn.console import log
from simgnn.data.periodicity import infer_periodic_axes, remove_inferred_box
from simgnn.data.source_record import SourceRecord
from simgnn.data.trajectory import Declared, Trajectory
from simgnn.errors import InputError, make_unknown_name_error

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True, eq=False)
class Entry:
    """The split, name and loader of one trajectory."""

    split: str
    name: str
    load: Callable[[], Trajectory]
    overrides: tuple[SourceSettings, ...] = ()  # later items take precedence
    load_lazy: Callable[[], Trajectory] | None = None  # like `load`; large series are LazyArrays
    path: Path | None = None  # the file, directory or pattern that it is read from
    origin: str = ""  # the solver's file or directory, for messages and scores
    record: SourceRecord | None = None
    notes: tuple[str, ...] = ()  # from the search for files
    on_read: Callable[[Trajectory], None] | None = None

    def read(self) -> Trajectory:
        return self.apply_overrides(self.load())

    def apply_overrides(self, trajectory: Trajectory) -> Trajectory:
        trajectory = infer_periodic_axes(reduce(apply_settings, self.overrides, trajectory))
        if self.notes:
            trajectory = trajectory.with_notes(*self.notes)
        if self.on_read:
            self.on_read(trajectory)
        return trajectory

    def __str__(self) -> str:
        return f"{self.split}/{self.name}"


class Split(Sequence[Trajectory]):
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = tuple(entries)

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> Trajectory: ...
    @overload
    def __getitem__(self, index: slice) -> Split: ...
    def __getitem__(self, index: int | slice) -> Trajectory | Split:
        return (
            Split(self.entries[index]) if isinstance(index, slice) else self.entries[index].read()
        )


class Dataset(Mapping[str, Split]):
    """`data["test"][0]` is a Trajectory. A split with no trajectories is absent."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = tuple(entries)
        if not self.entries:
            raise InputError("The dataset contains no trajectories.")
        for entry in self.entries:
            if entry.split not in SPLITS:
                raise make_unknown_name_error("split", entry.split, SPLITS)

    @classmethod
    def from_trajectory(cls, trajectory: Trajectory) -> Dataset:
        """Wrap an in-memory `trajectory` as a train split."""
        return cls.from_loaders("train", [partial(_return_trajectory, trajectory)])

    @classmethod
    def from_loaders(cls, split: str, loaders: Iterable[Callable[[], Trajectory]]) -> Dataset:
        return cls(Entry(split, f"{index:05d}", load) for index, load in enumerate(loaders))

    @classmethod
    def from_datasets(cls, datasets: Sequence[Dataset]) -> Dataset:
        """Concatenate `datasets` split by split, and renumber the entries."""
        return cls(
            replace(entry, name=f"{index:05d}")
            for split in SPLITS
            for index, entry in enumerate(
                entry for dataset in datasets for entry in dataset.entries if entry.split == split
            )
        )

    def __getitem__(self, split: str) -> Split:
        if split not in self:
            raise _MissingSplitError(*make_unknown_name_error("split", split, self).args)
        return Split(entry for entry in self.entries if entry.split == split)

    def __contains__(self, split: object) -> bool:
        return any(entry.split == split for entry in self.entries)

    def __iter__(self) -> Iterator[str]:
        return (split for split in SPLITS if split in self)

    def __len__(self) -> int:
        return len({entry.split for entry in self.entries})

    def __repr__(self) -> str:
        return f"Dataset({', '.join(f'{name}: {len(split)}' for name, split in self.items())})"

    def with_lazy_arrays(self) -> Dataset:
        """Return a copy whose trajectories load large series as `LazyArray` where supported."""
        return Dataset(replace(entry, load=entry.load_lazy or entry.load) for entry in self.entries)

    def with_split(self, split: str) -> Dataset:
        return self.with_attributes(split=split)

    def with_attributes(self, **attributes: Any) -> Dataset:
        """Return a copy in which every entry has `attributes`."""
        return Dataset(replace(entry, **attributes) for entry in self.entries)

    def with_notes(self, *notes: str) -> Dataset:
        return Dataset(replace(entry, notes=entry.notes + notes) for entry in self.entries)

    def with_note_logging(self) -> Dataset:
        """Return a copy that logs each distinct note of its trajectories when it is first read."""
        return self.with_attributes(on_read=partial(_log_new_notes, set()))

    def check_output(self, path: Path, is_import: bool = False) -> None:
        """Raise InputError if writing `path` would replace a file of this dataset's sources."""
        for record in {entry.record for entry in self.entries if entry.record}:
            record.check_output(path, is_import)

    def ensure_train_split(self) -> Dataset:
        """Return this dataset, with all entries moved to `train` if it has no train split."""
        return self if "train" in self else Dataset.from_datasets([self.with_split("train")])

    def with_settings(self, settings: SourceSettings) -> Dataset:
        """Return a copy in which `settings` override the source's metadata and earlier settings."""
        return Dataset(replace(e, overrides=(*e.overrides, settings)) for e in self.entries)


class _MissingSplitError(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError.__str__ would quote the message


def apply_settings(trajectory: Trajectory, settings: SourceSettings) -> Trajectory:
    """Apply `data.*` and `parameters.*` settings."""
    changes: dict[str, Any] = settings.data.model_dump(exclude=set(READER_KEYS), exclude_none=True)
    if changes.keys() & {"bounds", "walls"}:
        trajectory = remove_inferred_box(trajectory)
    if "dt" in changes:
        changes["timed"] = True
    if declared := {key: changes.pop(key) for key in Declared.model_fields if key in changes}:
        changes["declared"] = trajectory.declared.with_changes(declared)
    if ignored := sorted({*(settings.data.ignore or ())} & trajectory.fields.keys()):
        changes["fields"] = {k: v for k, v in trajectory.fields.items() if k not in ignored}
        declared = changes.get("declared", trajectory.declared)
        changes["declared"] = declared.with_notes(f"Left out, as set: {', '.join(ignored)}.")
    if settings.parameters:
        changes["parameters"] = trajectory.parameters | settings.parameters
        notes = [
            f"parameters.{name} is changed, so the source's frames are for another value."
            for name, value in settings.parameters.items()
            if not np.array_equal(np.ravel(trajectory.parameters.get(name, value)), np.ravel(value))
        ]
        changes["declared"] = changes.get("declared", trajectory.declared).with_notes(*notes)
    return replace(trajectory, **changes) if changes else trajectory


def _log_new_notes(logged_notes: set[str], trajectory: Trajectory) -> None:
    for note in trajectory.declared.notes:
        if note not in logged_notes:
            logged_notes.add(note)
            log.info("Note: %s", note)


def _return_trajectory(trajectory: Trajectory) -> Trajectory:
    return trajectory
