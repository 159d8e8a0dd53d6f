"""Read XYZ and extended XYZ files: each frame is a count, a comment line and a row per atom."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.dataset import Dataset
from simgnn.data.trajectory import Declared
from simgnn.errors import InputError
from simgnn.formats.assembly.columns import POSITION_NAMES, build_frame, find_name
from simgnn.formats.assembly.raw_frame import RawFrame, check_header_count
from simgnn.formats.text.files import read_leading_lines
from simgnn.formats.text.frames import TextFormat, TextFrame, clean_line, parse_rows
from simgnn.formats.text.lattice import convert_cell

_MAX_COMMENT_LENGTH = 10_000
_TIME_KEYS = ("time", "t")
_STEP_KEYS = ("step", "timestep", "i", "frame")
_COUNT = re.compile(r"([0-9]{1,18})(\s+(atoms|#.*))?", re.IGNORECASE)
# Extended XYZ writes `key=value`, CP2K `key = value,` and LAMMPS `Key: value`.
_KEY_VALUE = re.compile(
    r"""\b(\w+)"?\s*[=:]\s*("[^"]*"|'[^']*'|\{[^}]*\}|\[\[.*?\]\]|\[[^]]*\]|[^\s,;]+)"""
)
_BARE_CLOCK = re.compile(r"\b(time|step|timestep|frame)\s+(?=\d)", re.IGNORECASE)
_PROPERTY = re.compile(r"([^:]+):([SRIL]):([1-9][0-9]{0,2})(?::|$)", re.IGNORECASE)
_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


def is_xyz(path: Path) -> bool:
    """Return whether `path` starts with an atom count, unlike a point cloud named `.xyz`."""
    lines = (clean_line(line) for line in read_leading_lines(path, 4096))
    return bool(_COUNT.fullmatch(next((line for line in lines if line[:1] not in "#"), "")))


def open_runs(path: Path, settings: DataSettings) -> Dataset | None:
    return _FORMAT.open_runs(path, settings)


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    return _FORMAT.read_frames(path)


def _split_frames(path: Path, lines: Iterable[str]) -> Iterator[TextFrame]:
    iterator, header, index = iter(lines), list[str](), 0
    for line in iterator:
        header.append(line)
        if clean_line(line)[:1] in "#\0":
            continue
        match = _COUNT.fullmatch(clean_line(line))
        if match is None:
            raise InputError(
                f"{path}, frame {index} must start with its number of atoms, but starts with "
                f"{clean_line(line)[:60]!r}. Check the number of rows in the frame before it."
            )
        check_header_count(f"{path}, frame {index}", count := int(match[1]), "atoms")
        comment, rows = next(iterator, ""), list(itertools.islice(iterator, count))
        info = _parse_comment(comment)
        time, step = (_find_number(info, keys) for keys in (_TIME_KEYS, _STEP_KEYS))
        is_complete = bool(comment) and len(rows) == count and bool(clean_line([line, *rows][-1]))
        if not is_complete and any(_COUNT.fullmatch(clean_line(row)) for row in rows[:-1]):
            raise InputError(f"{path}, frame {index} has fewer rows than its count of {count}.")
        yield TextFrame([*header, comment, *rows], rows, is_complete, time, step)
        header, index = [], index + 1


def _parse_comment(comment: str) -> dict[str, str]:
    """Return the values in `comment` by lowercased key. They remain text."""
    comment = _BARE_CLOCK.sub(r"\1=", clean_line(comment[:_MAX_COMMENT_LENGTH]))
    # `T` is a temperature, and `t` a time.
    return {
        key if key == "T" else key.lower(): value.strip("\"'")
        for key, value in _KEY_VALUE.findall(comment)
    }


def _find_number(info: dict[str, str], keys: Iterable[str]) -> float | None:
    """Remove the first of `keys` whose value starts with a number from `info`, and return that."""
    for key in keys:
        match = re.match(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?![\d:-])", info.get(key, ""))
        if match and math.isfinite(float(match[0])):
            del info[key]
            return float(match[0])
    return None


def _parse_frame(label: str, text: TextFrame) -> RawFrame:
    if not text.is_complete:
        raise InputError(f"{label} has fewer rows than its number of atoms.")
    info = _parse_comment(text.lines[-len(text.rows) - 1])
    time, step = (_find_number(info, keys) for keys in (_TIME_KEYS, _STEP_KEYS))
    if not text.rows:
        return RawFrame(label, np.zeros((0, 3)), time=time, step=step)
    first_row = text.rows[0].partition("#")[0].split()
    arrays = _parse_arrays(label, text.rows, _parse_properties(label, info, first_row))
    vector_names = (k for k, v in arrays.items() if v.shape[1] in (2, 3) and v.dtype.kind == "f")
    position_name = find_name(vector_names, POSITION_NAMES)
    if position_name is None:
        raise InputError(f"{label} has no property 'pos' among: {', '.join(arrays)}.")
    position = arrays.pop(position_name)
    bounds, periodic = _parse_box(label, info, position)
    notes = [f"Left out: the comment line's values of {', '.join(info)}."] * bool(info)
    return build_frame(
        label,
        arrays,
        position,
        time=time,
        step=step,
        bounds=bounds,
        periodic=periodic,
        declared=Declared(notes=tuple(notes)),
    )


def _parse_properties(
    label: str, info: dict[str, str], first_row: list[str]
) -> list[tuple[str, str, int]]:
    """Return the name, type code and width of each array, and remove their entry from `info`."""
    if "properties" not in info:
        has_species = len(first_row) > 3 or "".join(first_row)[:1].isalpha()
        dim = min(3, len(first_row) - has_species)
        if dim < 2:
            raise InputError(f"{label} has no coordinates in its first row: {first_row!r}.")
        properties = [("species", "S", 1)] * has_species + [("pos", "R", dim)]
        return properties + [
            (f"column{k + 1}", "S" if first_row[k][0].isalpha() else "R", 1)
            for k in range(has_species + dim, len(first_row))
        ]
    text = info.pop("properties")
    properties = [(name, code.upper(), int(width)) for name, code, width in _PROPERTY.findall(text)]
    names, column_count = {name for name, *_ in properties}, sum(p[2] for p in properties)
    if _PROPERTY.sub("", text) or len(names) < len(properties) or column_count != len(first_row):
        raise InputError(
            f"{label}: Properties={text[:200]} must list distinct name:type:width triples for the "
            f"{len(first_row)} columns of the first row."
        )
    return properties


def _parse_arrays(
    label: str, rows: list[str], properties: list[tuple[str, str, int]]
) -> dict[str, np.ndarray]:  # each [atoms, width]
    is_text = [code in "SL" for _, code, width in properties for _ in range(width)]
    columns, arrays = iter(parse_rows(label, rows, is_text)), {}
    for name, code, width in properties:
        values = np.column_stack(list(itertools.islice(columns, width)))
        if code == "L":
            values = np.isin(np.strings.lower(values), [k for k, v in _BOOLEANS.items() if v])
        elif code == "S" and all(re.fullmatch("[0-9]{1,9}", v) for v in set(values.flat)):
            values = values.astype(np.int64)  # LAMMPS writes type numbers as species
        arrays[name] = values
    return arrays


def _parse_box(
    label: str, info: dict[str, str], position: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray | None]:  # bounds [dim, 2] and periodic [dim]
    """Return the box, and remove its entries from `info`. A lattice is periodic by default."""
    has_lattice, has_flags, dim = "lattice" in info, "pbc" in info, position.shape[1]
    defaults = {"lattice": "0 " * 9, "origin": "0 0 0", "pbc": "T T T" if has_lattice else "F F F"}
    words = {k: re.findall(r"[^\s,[\]{}]+", info.pop(k, v).lower()) for k, v in defaults.items()}
    try:
        vectors, origin = (np.array(words[key], np.float64) for key in ("lattice", "origin"))
        vectors = np.diag(vectors) if len(vectors) == 3 else vectors.reshape(3, 3)
        is_periodic = np.broadcast_to([_BOOLEANS[word] for word in words["pbc"]], 3)
        is_valid = origin.shape == (3,) and np.isfinite([origin, *vectors]).all()
    except KeyError, ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{label} must have 9 numbers in Lattice, 3 in Origin and 3 flags in pbc.")
    if not has_lattice and (not has_flags or is_periodic.any()):
        return None, None
    bounds, periodic = convert_cell(label, origin[:dim], vectors[:dim, :dim], is_periodic[:dim])
    # Along an open axis the lattice is arbitrary, and need not contain the atoms.
    is_outside = (position.min(0) < bounds[:, 0]) | (position.max(0) > bounds[:, 1])
    bounds[~periodic & (is_outside | (bounds[:, 0] == bounds[:, 1]))] = -np.inf, np.inf
    return bounds, periodic


_FORMAT = TextFormat(_split_frames, _parse_frame)
