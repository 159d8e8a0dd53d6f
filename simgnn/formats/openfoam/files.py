"""The parts of OpenFOAM's files that VTK does not expose or understand."""

import gzip
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from simgnn.errors import InputError

_COMMENT = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_CONSTRAINT_INCLUDE = re.compile(rb'#includeEtc\s+"caseDicts/setConstraintTypes"')
_BOUNDARY_FIELD = re.compile(rb"\bboundaryField\s*\{")
# OpenFOAM derives the condition on these patches from the mesh, so a field need not list them.
_CONSTRAINT_TYPES = ("cyclic", "empty", "processor", "symmetry", "wedge", "nonConformal")


def read_patch_entries(mesh_directory: Path) -> dict[str, dict[str, str]]:
    """Return the single-word entries of each patch in the `boundary` file, such as its type."""
    text = _COMMENT.sub(b" ", _read_bytes(mesh_directory / "boundary")).decode(errors="replace")
    tokens, depth = ["", "", *re.findall(r"[{};]|[^\s{};()]+", text)], 0
    patches: dict[str, dict[str, str]] = {}
    entries: dict[str, str] = {}
    for key, value, token in zip(tokens, tokens[1:], tokens[2:], strict=False):
        depth += (token == "{") - (token == "}")
        if token == "{" and depth == 1:
            entries = patches[value.strip('"')] = {}
        elif token == ";" and depth == 1:
            entries[key] = value.strip('"')
    patches.pop("FoamFile", None)
    return patches


def read_labels(path: Path) -> np.ndarray:  # [labels]
    """Return the `labelList` in `path`. It is empty if the file is absent or has no `N(...)`."""
    if not path.exists() and not path.with_name(f"{path.name}.gz").exists():
        return np.empty(0, np.int64)
    header, _, body = _read_bytes(path).partition(b"}")
    match = re.search(rb"^\s?(\d{1,12})\s*\(", body, re.M)
    if not match:
        return np.empty(0, np.int64)
    data, width = body[match.end() :], 8 if b"label=64" in header else 4
    try:
        if re.search(rb"format\s+binary", header):
            return np.frombuffer(data, f"<i{width}", int(match[1])).astype(np.int64)
        return np.fromstring(_COMMENT.sub(b" ", data).partition(b")")[0].strip(), np.int64, sep=" ")
    except ValueError:
        raise InputError(f"{path} is not a list of integers.") from None


def check_cell_labels(mesh_directory: Path) -> None:
    """Reject impossible cell labels, since VTK allocates every cell up to the largest."""
    owner, neighbour = (read_labels(mesh_directory / name) for name in ("owner", "neighbour"))
    largest = max(owner.max(initial=0), neighbour.max(initial=0))
    if largest >= len(owner) > 0:
        raise InputError(f"{mesh_directory} refers to cell {largest}, but has {len(owner)} faces.")


def link_initial_case(
    source: Path, target: Path, fields: Iterable[Path], mesh_directory: Path
) -> None:
    """Mirror the case `source` in `target`, and add the implicit patch entries to `fields`.

    `fields` are relative to `source`, in one directory. Everything else is a symbolic link.
    """
    entries = "".join(
        f"\n{name} {{type {patch['type']};}}"
        for name, patch in read_patch_entries(mesh_directory).items()
        if patch.get("type", "").startswith(_CONSTRAINT_TYPES)
    ).encode()
    directories = {Path()}
    for field in fields:
        text = _CONSTRAINT_INCLUDE.sub(b"", _read_bytes(source / field))
        (target / field).parent.mkdir(parents=True, exist_ok=True)
        (target / field).write_bytes(_BOUNDARY_FIELD.sub(lambda match: match[0] + entries, text))
        directories.update(field.parents)
    target.mkdir(exist_ok=True)
    for directory in directories:
        for child in (source / directory).iterdir():
            if not (target / directory / child.name.removesuffix(".gz")).exists():
                (target / directory / child.name).symlink_to(child)


def _read_bytes(path: Path) -> bytes:
    try:
        if path.exists():
            return path.read_bytes()
        return gzip.decompress(path.with_name(f"{path.name}.gz").read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
