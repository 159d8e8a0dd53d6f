"""Group files into ordered sequences of frames by the numbers in their names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_INTEGER = re.compile(r"(\d+)")
_DECIMAL = re.compile(r"(\d+(?:\.\d+)?(?:[eE][-+]?\d{1,2})?)")
# The number of a run, as in `run2` or `case_10`. `run.2` is how per-process files are numbered.
RUN_NUMBER = re.compile(r"(?:run|case|sim|simulation|seed|trial)[_-]?(\d+)")


@dataclass(frozen=True)
class FileSequence:
    pattern: Path  # a glob pattern, with `*` for the frame number
    template: str  # the file name with every number masked
    files: dict[float, Path]  # by frame number, ascending


def get_natural_sort_key(path: Path) -> list[tuple[str, int]]:
    """Return a key that sorts 2 before 10."""
    tokens = _INTEGER.split(str(path).lower())
    return list(zip(tokens[::2], [*map(int, tokens[1::2]), -1], strict=True))


def find_sequences(files: Iterable[Path], is_frame_first: bool = False) -> list[FileSequence]:
    """Group `files` whose names differ only in a number. Any other is a sequence of length 1.

    If several numbers vary, the frame is the last, or the first if `is_frame_first`.
    """
    groups = defaultdict(list)
    for file in sorted(files, key=get_natural_sort_key):
        groups[file.parent, _DECIMAL.sub("#", file.name.lower())].append(file)
    sequences = []
    for (_, template), group in groups.items():
        for members in _separate_runs(group):
            decimal_sequences = _split_group(template, members, _DECIMAL, False)
            has_integer_layout = len({len(_INTEGER.split(file.name)) for file in members}) == 1
            is_complete = sum(len(s.files) for s in decimal_sequences) == len(members)
            is_decimal = is_complete and all(map(_is_plausible_clock, decimal_sequences))
            if has_integer_layout and (is_frame_first or not is_decimal):
                sequences += _split_group(template, members, _INTEGER, is_frame_first)
            else:
                sequences += decimal_sequences
    return sequences


def _separate_runs(files: list[Path]) -> list[list[Path]]:
    """Group `files` by their run number, unless that number counts the files."""
    runs = defaultdict(list)
    for file in files:
        runs[*RUN_NUMBER.findall(file.name.lower())].append(file)
    counts_files = any(len(members) < 3 for members in runs.values())
    has_fraction = any(
        re.search(RUN_NUMBER.pattern + r"\.\d+\.?[a-z]", f.name.lower()) for f in files[:1]
    )
    return [files] if counts_files or has_fraction else list(runs.values())


def _is_plausible_clock(sequence: FileSequence) -> bool:
    """Return whether the numbers of `sequence` are times, and not two integers around a dot."""
    numbers = list(sequence.files)
    if _is_evenly_spaced(numbers):
        return True
    names = [file.name for file in sequence.files.values()]
    fractions = [digits for name in names for digits in re.findall(r"\d\.(\d+)", name)]
    if len(numbers) < 4 or (len(set(map(len, fractions))) > 1 and "10" in fractions):
        return False
    ratios = np.diff(numbers) / np.median(np.diff(numbers))
    return bool(ratios.max() < 4.5 and np.mean((ratios > 0.4) & (ratios < 2.5)) >= 0.8)


def _split_group(
    template: str, files: list[Path], number_pattern: re.Pattern[str], is_frame_first: bool
) -> list[FileSequence]:
    """Split `files`, which share `template`, into sequences.

    The frame number is the first number that is unique to each name; other varying numbers, such as
    a particle count, are then ignored. If none is unique, it is the last varying number, and the
    other varying numbers distinguish the sequences.
    """
    token_lists = [number_pattern.split(file.name) for file in files]
    distinct_counts = {
        k: len({float(tokens[k]) for tokens in token_lists})
        for k in range(1, len(token_lists[0]), 2)
    }
    varying_indices = [k for k, count in distinct_counts.items() if count > 1]
    if not varying_indices:
        return [FileSequence(file, template, {0.0: file}) for file in files]
    unique_indices = [k for k in varying_indices if distinct_counts[k] == len(files)]
    uniform_indices = [
        k
        for k in unique_indices
        if _is_evenly_spaced(sorted(float(tokens[k]) for tokens in token_lists))
    ]
    frame_token_index = (
        uniform_indices or unique_indices or varying_indices[0 if is_frame_first else -1 :]
    )[0]
    wildcard_indices = varying_indices if unique_indices else [frame_token_index]
    groups: dict[str, dict[float, Path]] = defaultdict(dict)
    for file, tokens in zip(files, token_lists, strict=True):
        pattern = "".join("*" if k in wildcard_indices else token for k, token in enumerate(tokens))
        key = next((key for key in groups if key.lower() == pattern.lower()), pattern)
        groups[key][float(tokens[frame_token_index])] = file
    return [
        FileSequence(files[0].with_name(pattern), template, dict(sorted(members.items())))
        for pattern, members in groups.items()
    ]


def _is_evenly_spaced(numbers: list[float]) -> bool:
    gaps = np.diff(numbers)
    return len(gaps) > 0 and bool(np.ptp(gaps) <= 0.1 * gaps.min())
