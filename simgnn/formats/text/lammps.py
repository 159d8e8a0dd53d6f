"""Read LAMMPS and LIGGGHTS text dumps of one or more frames."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.dataset import Dataset
from simgnn.data.trajectory import Declared
from simgnn.errors import InputError
from simgnn.formats.assembly.columns import build_frame
from simgnn.formats.assembly.raw_frame import RawFrame, check_header_count
from simgnn.formats.text.files import read_leading_lines
from simgnn.formats.text.frames import TextFormat, TextFrame, clean_line, parse_rows
from simgnn.formats.text.lattice import convert_cell

Sections = dict[str, tuple[list[str], list[str]]]  # by section name: heading arguments and rows
_SECTION_NAMES = ("NUMBER OF ATOMS", "BOX BOUNDS", "TIMESTEP", "ATOMS", "TIME", "UNITS")
_NON_ROW_PREFIXES = frozenset(["", "#", "\x1a", "\0"])
_BOX_FLAG = re.compile(r"[pfsm]{1,2}|[xyz]{2}|abc|origin|[xyz](lo|hi)\w*")
_COORDINATE_STYLES = ("", "u", "s", "su")  # plain, unwrapped, scaled, and scaled unwrapped
_BOOKKEEPING_COLUMNS = {"ix", "iy", "iz", "proc", "procp1"}


def is_dump(path: Path) -> bool:
    headings = (line.upper().split()[:2] for line in read_leading_lines(path, 4096))
    return any(heading in (["ITEM:", "TIMESTEP"], ["ITEM:", "ATOMS"]) for heading in headings)


def is_atom_dump(path: Path) -> bool:
    """Return whether the dump `path` is of atoms, unlike those of contacts or meshes beside it."""
    headings = (line.upper().split() for line in read_leading_lines(path, 4096))
    return all(h[3:4] in ([], ["ATOMS"]) for h in headings if h[:3] == ["ITEM:", "NUMBER", "OF"])


def open_runs(path: Path, settings: DataSettings) -> Dataset | None:
    return _FORMAT.open_runs(path, settings)


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    return _FORMAT.read_frames(path)


def _split_frames(path: Path, lines: Iterable[str]) -> Iterator[TextFrame]:
    """Split `lines` at the headings. No header count is used to allocate."""
    frame_lines, headings = list[str](), set[str]()
    header_length = 0  # set once the frame's 'ITEM: ATOMS' has been read
    for line in lines:
        if ":" in line and (start := line.upper().find("ITEM:")) >= 0 and "#" not in line[:start]:
            heading = " ".join(line[start + 5 :].upper().split())
            if header_length or heading in headings:
                if clean_line(line[:start]):  # a restart appends to the row that was being written
                    yield _build_text_frame(path, [*frame_lines, line[:start]], header_length, True)
                    line = line[start:]
                else:
                    yield _build_text_frame(path, frame_lines, header_length)
                frame_lines, headings, header_length = [], set(), 0
            headings.add(heading)
            if heading.startswith("ATOMS"):
                header_length = len(frame_lines) + 1
        frame_lines.append(line)
    if header_length and "ITEM".startswith(frame_lines[-1]):  # cut in the next frame's first word
        yield _build_text_frame(path, frame_lines[:-1], header_length)
        yield TextFrame(frame_lines[-1:], [], False)
    elif headings:
        yield _build_text_frame(path, frame_lines, header_length)


def _build_text_frame(
    path: Path, lines: list[str], header_length: int, is_interrupted: bool = False
) -> TextFrame:
    if not header_length:  # an unsupported section is not mistaken for an incomplete frame
        _parse_header(str(path), lines[:-1])
        return TextFrame(lines, [], False)
    sections = _parse_header(str(path), lines[:header_length])
    rows = [line for line in lines[header_length:] if line.lstrip()[:1] not in _NON_ROW_PREFIXES]
    count, time, step = (
        _parse_scalar(sections, name) for name in ("NUMBER OF ATOMS", "TIME", "TIMESTEP")
    )
    check_header_count(str(path), int(count or 0), "atoms")
    names = [name.lower() for name in sections.get("ATOMS", ([], []))[0]]
    is_complete = len(rows) >= (count or 0) and not is_interrupted
    return TextFrame(
        lines, rows, is_complete, time, step, names.index("id") if "id" in names else None
    )


def _parse_header(label: str, lines: Iterable[str]) -> Sections:
    """Return the sections in `lines`, up to the heading of the atoms."""
    sections: Sections = {}
    rows: list[str] = []
    for line in map(clean_line, lines):
        if line[:5].upper() == "ITEM:":
            heading = " ".join(line[5:].split())
            name = next((k for k in _SECTION_NAMES if heading.upper().startswith(k)), None)
            if name is None:
                raise InputError(
                    f"{label} has the unsupported section 'ITEM: {heading[:40]}'. "
                    "Only atom dumps can be read."
                )
            sections[name] = heading[len(name) :].split(), (rows := [])
            if name == "ATOMS":
                break
        elif line[:1] not in _NON_ROW_PREFIXES:
            rows.append(line)
    return sections


def _parse_scalar(sections: Sections, name: str) -> float | None:
    try:
        (row,) = sections[name][1]
        return float(row) if math.isfinite(float(row)) else None
    except KeyError, ValueError:
        return None


def _parse_section(
    label: str, sections: Sections, name: str, shapes: tuple[tuple[int, int], ...] = ((1, 1),)
) -> np.ndarray:
    if name not in sections:
        raise InputError(f"{label} has no 'ITEM: {name}'.")
    try:
        values = np.array([row.split() for row in sections[name][1]], np.float64)
        if values.shape in shapes and np.isfinite(values).all():
            return values
    except ValueError:
        pass
    raise InputError(
        f"{label}: 'ITEM: {name}' is followed by {' '.join(sections[name][1])[:80]!r}."
    )


def _parse_frame(label: str, text: TextFrame) -> RawFrame:
    sections = _parse_header(label, text.lines)
    step = _parse_section(label, sections, "TIMESTEP").item()
    label += f" (timestep {step:.15g})"
    time = _parse_section(label, sections, "TIME").item() if "TIME" in sections else None
    atom_count = int(_parse_section(label, sections, "NUMBER OF ATOMS").item())
    if len(text.rows) != atom_count:
        raise InputError(
            f"{label} has {len(text.rows)} rows, but its NUMBER OF ATOMS is {atom_count}."
        )
    if not text.is_complete or "ATOMS" not in sections:
        raise InputError(f"{label} is incomplete, and is not the last frame.")
    columns = _parse_columns(label, sections["ATOMS"][0], text.rows)
    origin, vectors, is_periodic = _parse_cell(label, sections)
    position, unused_names = _pop_position(label, columns, origin, vectors)
    dim = position.shape[1]
    bounds, periodic = convert_cell(label, origin[:dim], vectors[:dim, :dim], is_periodic[:dim])
    notes = [f"Left out as redundant: the columns {', '.join(unused_names)}."] * bool(unused_names)
    return build_frame(
        label,
        columns,
        position,
        time=time,
        step=step,
        bounds=bounds,
        periodic=periodic,
        declared=Declared(notes=tuple(notes)),
    )


def _parse_cell(label: str, sections: Sections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cell's origin [3], its edge vectors [3, 3] and whether each is periodic [3]."""
    box = _parse_section(label, sections, "BOX BOUNDS", ((3, 2), (3, 3), (3, 4)))
    flags = [flag.lower() for flag in sections["BOX BOUNDS"][0]]
    if unknown := [flag for flag in flags if not _BOX_FLAG.fullmatch(flag)]:
        raise InputError(f"{label}: 'ITEM: BOX BOUNDS' has the unknown flag {unknown[0][:40]!r}.")
    is_periodic = np.array([flag == "pp" for flag in ["", "", "", *flags][-3:]])
    if box.shape[1] == 4:  # general triclinic: an edge vector and one coordinate of the origin
        return box[:, 3], box[:, :3], is_periodic
    # A restricted triclinic cell is stored as its bounding box and three tilt factors.
    xy, xz, yz = box[:, 2] if box.shape[1] == 3 else (0.0, 0.0, 0.0)
    tilt = np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
    low, high = box[:, 0] - tilt.clip(None, 0).sum(0), box[:, 1] - tilt.clip(0, None).sum(0)
    if not (low < high).all():
        raise InputError(f"{label} has a box whose lower bound is not below its upper bound.")
    return low, np.diag(high - low) + tilt, is_periodic


def _parse_columns(label: str, names: list[str], rows: list[str]) -> dict[str, np.ndarray]:
    if not names:
        raise InputError(f"{label} must name its columns after 'ITEM: ATOMS'.")
    is_text = [name.lower() in ("element", "typelabel") for name in names]
    if rows and "type" in names:  # `dump_modify types labels` writes words
        first_type = rows[0].split()[names.index("type") :][:1]
        is_text[names.index("type")] = "".join(first_type)[:1].isalpha()
    columns: dict[str, np.ndarray] = {}
    arrays = parse_rows(f"{label}, columns '{' '.join(names)}'", rows, is_text)
    for name, values in zip(names, arrays, strict=True):
        # LIGGGHTS's tutorials list `type` twice.
        if name in columns and columns[name].tobytes() != values.tobytes():
            raise InputError(f"{label} has two columns named '{name}' with different values.")
        columns[name] = values
    return columns


def _pop_position(
    label: str, columns: dict[str, np.ndarray], origin: np.ndarray, vectors: np.ndarray
) -> tuple[np.ndarray, list[str]]:  # [atoms, 2 or 3]
    """Remove all coordinate, image and process columns. Return the positions and unused names."""
    names = {name.lower(): name for name in columns}
    style = next((s for s in _COORDINATE_STYLES if {f"x{s}", f"y{s}"} <= names.keys()), None)
    if style is None:
        raise InputError(f"{label} has no coordinates: x y z, xs ys zs or xu yu zu.")
    keys = [f"x{style}", f"y{style}"]
    # A slab may be written as `xu yu z`.
    z_styles = (style, style.removesuffix("u"), f"{style}u")
    keys += [f"z{z_style}" for z_style in z_styles if f"z{z_style}" in names][:1]
    position, dim = np.column_stack([columns.pop(names.pop(key)) for key in keys]), len(keys)
    if dim == 2 and any(f"z{other_style}" in names for other_style in _COORDINATE_STYLES):
        raise InputError(f"{label} mixes scaled and unscaled coordinates.")
    redundant_keys = {axis + s for axis in "xyz" for s in _COORDINATE_STYLES} | _BOOKKEEPING_COLUMNS
    unused_names = [name for key, name in names.items() if key in redundant_keys]
    for name in unused_names:
        del columns[name]
    return origin[:dim] + position @ vectors[:dim, :dim] if "s" in style else position, unused_names


_FORMAT = TextFormat(_split_frames, _parse_frame)
