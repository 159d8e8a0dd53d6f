"""Read Nek5000 and nekRS field files. The nodes of the spectral elements become one linear mesh.

VTK's reader is not used: it misreads 2D files in double precision, files without a velocity and
moving meshes, and passes the index's `filetemplate` to printf.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from glob import escape
from itertools import chain, count, takewhile
from pathlib import Path

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.trajectory import Declared
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.geometry.cell_types import HEXAHEDRON, QUAD

_FILE_NAME = re.compile(r"(?P<stem>.*\d)\.f(?P<number>\d{5,})")
_HEADER_BYTES = 132
_HEADER = re.compile(
    r"#std +(?P<word_size>[48]) +(?P<nx>\d+) +(?P<ny>\d+) +(?P<nz>\d+) +(?P<element_count>\d+) +"
    r"(?P<total_count>\d+) +(?P<time>[-+]?\d*\.?\d+(?:[Ee][-+]?\d+)?) +\d+ +(?P<piece>\d+) +"
    r"(?P<piece_count>[1-9]\d*) *(?P<codes>X?U?P?T?)(?:S(?P<scalar_count>\d\d))?"
    r"(?: +\S+ +(?P<has_pressure_mesh>T))?(?![A-Z])",
    re.ASCII,
)
_BYTE_ORDER_TAG = 6.54321
_FIELD_NAMES = {"X": "position", "U": "velocity", "P": "pressure", "T": "temperature"}
_CONVERSION = re.compile(r"%0?(\d?)d")


@dataclass(frozen=True, eq=False)
class _Step:
    time: float
    element_ids: np.ndarray  # [elements], ascending
    arrays: dict[str, np.ndarray]  # each [elements, nz, ny, nx, channels]
    notes: tuple[str, ...]


def is_field_file(path: Path) -> bool:
    if not _FILE_NAME.fullmatch(path.name):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"#std"


def is_secondary_piece(path: Path) -> bool:
    return int(_read_header(path)["piece"]) > 0


def find_field_references(path: Path) -> list[Path]:
    return [*_find_pieces(path), *_find_pieces(_find_mesh_file(path))]


def find_index_references(path: Path) -> Iterator[Path]:
    return chain.from_iterable(map(find_field_references, _read_index(path)[0]))


def read_indexed_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    files, notes = _read_index(path)
    return (_read_frame(file, notes) for file in files)


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    yield _read_frame(path, [])


def _read_index(path: Path) -> tuple[list[Path], list[str]]:
    """Return the first piece of each step that the `.nek5000` file lists, and notes."""
    entries = dict(re.findall(r"(?m)^\s*(\w+):[ \t]*(\S+)", path.read_text(errors="replace")))
    entries = {key.lower(): value for key, value in entries.items()}
    try:
        first_number, step_count = int(entries["firsttimestep"]), int(entries["numtimesteps"])
        *_, last_conversion = _CONVERSION.finditer(entries["filetemplate"])
    except KeyError, ValueError:
        raise InputError(
            f"{path} requires filetemplate (with %d), firsttimestep and numtimesteps."
        ) from None

    def get_file(number: int) -> Path:
        def format_number(match: re.Match[str]) -> str:  # the other conversions are the piece
            return str(number * (match.span() == last_conversion.span())).zfill(int(match[1] or 0))

        return path.parent / _CONVERSION.sub(format_number, entries["filetemplate"])

    files = list(takewhile(Path.is_file, map(get_file, count(first_number))))
    if not files or step_count < 1:
        raise InputError(f"{path} lists no step, or {get_file(first_number)} does not exist.")
    notes = []
    if len(files) < step_count:
        missing_name = get_file(first_number + len(files)).name
        notes.append(f"{path.name} lists {step_count} steps, but they end before {missing_name}.")
    elif len(files) > step_count:
        notes.append(
            f"Left out, since {path.name} does not list them: {files[step_count].name} to "
            f"{files[-1].name}."
        )
    return files[:step_count], notes


def _read_header(path: Path) -> re.Match[str]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    with path.open("rb") as file:
        header = _HEADER.match(file.read(_HEADER_BYTES).decode("latin-1"))
    if header is None or not _FILE_NAME.fullmatch(path.name):
        raise InputError(f"{path} does not have the name and #std header of a Nek5000 field file.")
    return header


def _find_pieces(path: Path) -> list[Path]:
    """Return the files of the step of `path`. The last digits of the stem number the pieces."""
    piece_count = int(_read_header(path)["piece_count"])
    if piece_count == 1:
        return [path]
    width = len(str(piece_count))
    names = (f"{path.stem[:-width]}{piece:0{width}}{path.suffix}" for piece in range(piece_count))
    pieces = list(takewhile(Path.is_file, map(path.with_name, names)))
    if len(pieces) < piece_count:
        raise InputError(
            f"{path} is one of {piece_count} pieces, but piece {len(pieces)} is missing."
        )
    return pieces


def _find_mesh_file(path: Path) -> Path:
    """Return `path` if it has coordinates. Usually only the first file of a run has them."""

    def iterate_candidates() -> Iterator[Path]:
        yield from (path, path.with_suffix(".f00001"), path.with_suffix(".f00000"))
        yield from sorted(path.parent.glob(f"{escape(path.stem)}.f[0-9]*"))

    for file in iterate_candidates():
        if file.is_file() and is_field_file(file) and "X" in _read_header(file)["codes"]:
            return file
    raise InputError(f"Neither {path} nor another {path.stem}.f* file contains coordinates.")


def _read_piece(path: Path) -> _Step:
    header = _read_header(path)
    element_count, *shape = (int(header[key]) for key in ("element_count", "nz", "ny", "nx"))
    dim, scalar_count = 2 + (shape[0] > 1), int(header["scalar_count"] or 0)
    widths = {_FIELD_NAMES[code]: dim if code in "XU" else 1 for code in header["codes"]}
    widths |= {f"s{index + 1:02}": 1 for index in range(scalar_count)}
    if min(shape[1:]) < 2 or not (shape[0] and element_count and widths):
        raise InputError(f"{path} declares no elements or no fields.")
    channel_size, offset = element_count * math.prod(shape), _HEADER_BYTES + 4 + 4 * element_count
    size = offset + channel_size * sum(widths.values()) * int(header["word_size"])
    if path.stat().st_size < size:
        raise InputError(f"{path} is truncated: its header requires {size:,} bytes.")
    content = path.read_bytes()
    tags = {order: np.frombuffer(content, f"{order}f4", 1, _HEADER_BYTES)[0] for order in "<>"}
    order = next((order for order, tag in tags.items() if abs(tag - _BYTE_ORDER_TAG) < 1e-4), None)
    if order is None:
        raise InputError(f"{path} lacks the byte order tag {_BYTE_ORDER_TAG} after its header.")
    arrays = {}
    for name, width in widths.items():
        values = np.frombuffer(
            content, f"{order}f{header['word_size']}", channel_size * width, offset
        )
        offset += values.nbytes
        values = values.astype(values.dtype.newbyteorder("="))
        arrays[name] = np.moveaxis(values.reshape(element_count, width, *shape), 1, -1)
    notes = []
    if header["has_pressure_mesh"] and arrays.pop("pressure", None) is not None:
        notes.append("'pressure' is left out, since it is stored on the separate pressure mesh.")
    element_ids = np.frombuffer(content, f"{order}i4", element_count, _HEADER_BYTES + 4)
    return _Step(float(header["time"]), element_ids, arrays, tuple(notes))


def _read_step(path: Path) -> _Step:
    """Join the pieces and sort the elements, whose order depends on the number of processes."""
    pieces = [_read_piece(piece) for piece in _find_pieces(path)]
    ids = np.concatenate([piece.element_ids for piece in pieces])
    layouts = {(p.time, *((k, v.shape[1:]) for k, v in p.arrays.items())) for p in pieces}
    total_count = int(_read_header(path)["total_count"])
    if len(layouts) > 1 or not len(ids) == len(np.unique(ids)) == total_count:
        raise InputError(
            f"{path} and its pieces do not hold the same fields on {total_count} distinct elements."
        )
    order = np.argsort(ids)
    arrays = {k: np.concatenate([p.arrays[k] for p in pieces])[order] for k in pieces[0].arrays}
    return _Step(pieces[0].time, ids[order], arrays, pieces[0].notes)


@lru_cache(maxsize=1)
def _build_cells(shape: tuple[int, ...], coordinates: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the node of each point, [points], and the cells between them, [cells, 4 or 8]."""
    from simgnn.formats.meshes.shared_nodes import number_shared_nodes  # deferred: imports SciPy

    points, dim = np.frombuffer(coordinates).reshape(shape), shape[-1]
    edge_lengths = [np.linalg.norm(np.diff(points, axis=-2 - k), axis=-1) for k in range(dim)]
    spacing = np.min([lengths.min((1, 2, 3)) for lengths in edge_lengths], 0)
    nodes = number_shared_nodes(points.reshape(-1, dim), spacing.repeat(math.prod(shape[1:-1])))
    lower, upper, grid = slice(-1), slice(1, None), nodes.reshape(shape[:-1])
    corners = [
        grid[:, z, y, x].ravel()
        for z in ((lower, upper) if dim == 3 else (slice(None),))
        for x, y in ((lower, lower), (upper, lower), (upper, upper), (lower, upper))
    ]
    return nodes, np.stack(corners, 1)


def _read_frame(path: Path, notes: list[str]) -> RawFrame:
    from simgnn.formats.meshes.shared_nodes import average_by_node, check_coordinates

    step, mesh_file = _read_step(path), _find_mesh_file(path)
    mesh = step if mesh_file == path else _read_step(mesh_file)
    points = mesh.arrays["position"]
    if not np.array_equal(step.element_ids, mesh.element_ids) or any(
        values.shape[:-1] != points.shape[:-1] for values in step.arrays.values()
    ):
        raise InputError(f"{path} does not have the elements of the mesh in {mesh_file}.")
    check_coordinates(str(mesh_file), points)
    nodes, cells = _build_cells(points.shape, points.astype(np.float64).tobytes())
    fields = {
        name: average_by_node(nodes, values.reshape(len(nodes), -1), nodes.max() + 1)
        for name, values in ({"position": points} | step.arrays).items()
    }
    return RawFrame(
        str(path),
        fields.pop("position"),
        fields,
        cells=cells,
        cell_types=np.full(len(cells), QUAD if cells.shape[1] == 4 else HEXAHEDRON, np.uint8),
        time=step.time,
        declared=Declared(notes=(*notes, *step.notes)),
    )
