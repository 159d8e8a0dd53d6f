"""Splits that the names of files and directories declare."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from simgnn.data.dataset import Dataset, Entry

SPLIT_BY_WORD = {
    word: split
    for split, words in {
        "train": "train training trn",
        "valid": "valid val validation validate validating dev",
        "test": "test testing tests tst holdout heldout",
    }.items()
    for word in words.split()
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_FILLER = re.compile(r"(data|dataset|set|split|run|case)s?$")


def find_split(name: str, allows_other_words: bool = False) -> str | None:
    """Return the split that a `name` such as `val`, `TestSet` or `test_3` declares, or None.

    With `allows_other_words`, a name such as `water_test` also declares one.
    """
    words = [word for text in _WORD.findall(name) if (word := _FILLER.sub("", text.lower()))]
    splits = {SPLIT_BY_WORD[word] for word in words if word in SPLIT_BY_WORD}
    return splits.pop() if len(splits) == 1 and (allows_other_words or len(words) == 1) else None


def get_base_name(path: Path) -> str:
    """Return the name of `path` without suffixes, but keep a split's name, as in `dump.test`."""
    first, *parts = path.name.split(".")
    is_suffix = re.compile(r"[a-z][a-z0-9]*", re.IGNORECASE).fullmatch
    return ".".join([first, *(p for p in parts if not is_suffix(p) or p.lower() in SPLIT_BY_WORD)])


def find_path_split(path: Path) -> str | None:
    """Return the split that the name of the file or directory `path` may declare."""
    return find_split(get_base_name(path), allows_other_words=True)


def find_common_parent(paths: Sequence[Path]) -> Path | None:
    try:
        return Path(os.path.commonpath(path.parent for path in paths))
    except ValueError:  # on different drives
        return None


def assign_splits(data: Dataset, inputs: Sequence[Path]) -> list[Entry]:
    """Return the entries of `data`, in order, each in the split that its path names.

    Names count below the common directory of `inputs`, and the outermost decides. A file's own
    splits yield only to a directory named as `valid` or `test`.
    """
    is_one_directory = len(inputs) == 1 and inputs[0].is_dir()
    depth = len((inputs[0] if is_one_directory else find_common_parent(inputs) or Path()).parts)
    paths = [entry.path or Path() for entry in data.entries]
    split_counts = Counter(path for path, _ in {(e.path, e.split) for e in data.entries})

    def find_outermost_split(path: Path, allows_other_words: bool) -> str | None:
        names, has_own_splits = list(path.parts[depth:]), split_counts[path] > 1
        if names and not path.is_dir():
            names[-1] = "" if has_own_splits else get_base_name(path)
        split = next(filter(None, (find_split(name, allows_other_words) for name in names)), None)
        return None if has_own_splits and split == "train" else split

    splits = [find_outermost_split(path, False) for path in paths]
    # `impact_test` is a split only next to another split's name, such as `impact_train`.
    loose_splits = [s or find_outermost_split(p, True) for s, p in zip(splits, paths, strict=True)]
    splits = loose_splits if len(set(loose_splits) - {None}) > 1 else splits
    top_names = {path.parts[depth : depth + 1] for path in paths}
    is_named_subdirectory = (
        is_one_directory and len(top_names) == 1 and len(paths[0].parts) > depth + 1
    )
    if len(set(splits)) == 1 and not is_named_subdirectory:  # such as test1.npy and test2.npy
        return list(data.entries)
    return [replace(e, split=s or e.split) for e, s in zip(data.entries, splits, strict=True)]
