"""The files of an Exodus II database. This module does not import VTK."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import h5py

from simgnn.errors import InputError
from simgnn.formats.probes import probe_hdf5

# `out.e`, then `-s002` for each change of mesh, then `.4.0` for rank 0 of 4.
_FILE_NAME = re.compile(
    r"(?P<base>.+\.(?:e|exo|ex2|exii|g|gen|par|nem))(?:-s\.?(?P<segment>\d+))?"
    r"(?:\.(?P<rank_count>\d+)\.(?P<rank>\d+))?",
    re.IGNORECASE,
)
_VARIABLE_DIMENSIONS = ("num_nod_var", "num_elem_var")
_MAX_DIMENSION_LIST_BYTES = 2**20


def is_exodus(path: Path) -> bool:
    if not _FILE_NAME.fullmatch(path.name):
        return False
    with path.open("rb") as file:
        return file.read(3) == b"CDF" or h5py.is_hdf5(path)


def has_results(path: Path) -> bool:
    """Return whether `path` has variables. Without any it is usually the solver's input mesh."""
    if h5py.is_hdf5(path):
        return probe_hdf5(path, lambda root: any(name in root for name in _VARIABLE_DIMENSIONS))
    with path.open("rb") as file:
        header = file.read(_MAX_DIMENSION_LIST_BYTES)
    return any(name.encode() in header for name in _VARIABLE_DIMENSIONS)


def is_secondary_file(path: Path) -> bool:
    """Return whether `path` is read together with another file, which stands for the database."""
    match = _FILE_NAME.fullmatch(path.name)
    if match is None or not (match["segment"] or match["rank"]):
        return False
    # An undivided file beside the pieces is the result of joining them.
    undivided_name = path.name[: match.start("rank_count") - 1] if match["rank"] else match["base"]
    return bool(match["segment"] or int(match["rank"]) or path.with_name(undivided_name).is_file())


def find_segments(path: Path) -> list[list[Path]]:
    """Return the pieces of `path`, followed by those of each continuation if it is the first."""
    match = _FILE_NAME.fullmatch(path.name)
    assert match is not None
    segments: dict[int, dict[int, Path]] = defaultdict(dict)
    for file in path.parent.iterdir():
        other = file.name.startswith(match["base"]) and _FILE_NAME.fullmatch(file.name)
        if (
            other
            and all(other[key] == match[key] for key in ("base", "rank_count"))
            and match["segment"] in (None, other["segment"])
        ):
            segments[int(other["segment"] or -1)][int(other["rank"] or 0)] = file
    rank_count = int(match["rank_count"] or 1)
    for pieces in segments.values():
        if len(pieces) != rank_count:
            raise InputError(
                f"{min(pieces.values())} is one of {rank_count} pieces, but {len(pieces)} exist."
            )
    return [sorted(segments[number].values()) for number in sorted(segments)]


def find_references(path: Path) -> Iterator[Path]:
    return (file for pieces in find_segments(path) for file in pieces if file != path)
