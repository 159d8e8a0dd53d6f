"""Read an LS-DYNA d3plot family with lasso-python. Parts become node types."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyvista
from pyvista import CellType

from simgnn.config import DataSettings
from simgnn.errors import InputError, require_package
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.meshes.d3plot_files import find_family_files, is_state_file
from simgnn.formats.meshes.mesh_parts import (
    Part,
    build_mesh_frame,
    describe_omitted,
    select_part_names,
)
from simgnn.formats.vtk.files import catch_vtk_errors

_END_MARKER = -999999.0
_RIGID_MATERIAL = 20
_MAX_UNLISTED_PART_COUNT = 10**5  # in a file without a table of part identifiers
_MAX_PADDING_BYTES = 2**14
# LS-DYNA stores other shapes as a hexahedron or quad with repeated nodes. Each row has a cell type,
# its corners, and the pairs of corners that are equal. The last matching row applies.
_SOLID_SHAPES = (
    (CellType.HEXAHEDRON, range(8), ()),
    (CellType.WEDGE, (0, 1, 4, 3, 2, 6), ((4, 5), (6, 7))),
    (CellType.WEDGE, (0, 2, 1, 4, 6, 5), ((2, 3), (6, 7))),
    (CellType.PYRAMID, range(5), ((4, 5), (4, 6), (4, 7))),
    (CellType.TETRA, (0, 1, 2, 4), ((2, 3), (4, 5), (4, 6), (4, 7))),
    (CellType.TETRA, range(4), ((3, 4), (4, 5), (4, 6), (4, 7))),
)
_SHAPES: dict[str, Any] = {
    "solid": _SOLID_SHAPES,
    "tshell": _SOLID_SHAPES,
    "shell": ((CellType.QUAD, range(4), ()), (CellType.TRIANGLE, range(3), ((2, 3),))),
    "beam": ((CellType.LINE, range(2), ()),),
    "sph": ((CellType.VERTEX, range(1), ()),),
}
_SHARED_RESULTS = ("stress", "effective_plastic_strain", "strain")  # one field for all elements
_BEAM_POINT_RESULTS = ("axial_stress", "plastic_strain", "axial_strain")
_NODE_RESULTS = (
    "velocity", "acceleration", "temperature", "heat_flux", "mass_scaling", "temperature_gradient",
    "residual_forces", "residual_moments",
)  # fmt: skip
_UNREAD_PREFIXES = ("global_", "part_", "rigid_", "airbag")
_PART_TABLES = ("part_ids", "part_titles", "part_material_type")


@dataclass(frozen=True, eq=False)
class _Elements:
    """The selected elements of one kind, such as the shells."""

    corners: np.ndarray  # [elements, max corners] padded with -1
    cell_types: np.ndarray  # [elements]
    part_indices: np.ndarray  # [elements]
    is_alive: np.ndarray  # [states, elements]
    results: dict[str, np.ndarray]  # each [states, elements, ...]


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    arrays, notes = _read_arrays(path)
    part_names = _get_part_names(arrays)
    selected_names = select_part_names(part_names, settings)
    is_selected = np.isin(part_names, selected_names)
    notes += describe_omitted(
        "since data.part selects other parts", itertools.compress(part_names, ~is_selected)
    )
    groups = [e for kind in _SHAPES if (e := _read_elements(path, arrays, kind, is_selected))]
    if not groups:
        raise InputError(f"{path} has no elements in: {', '.join(selected_names)}.")
    nodes = np.unique(np.concatenate([e.corners[e.corners >= 0] for e in groups]))
    if settings.part is None and (unused_count := len(arrays["node_coordinates"]) - len(nodes)):
        notes.append(f"Left out, since they are corners of no element: {unused_count} nodes.")
    if any(v.ndim > 3 and v.shape[2] > 1 for k, v in arrays.items() if k.startswith("element")):
        notes.append("Element results are averaged over integration points and layers.")
    has_cells = any((e.cell_types != CellType.VERTEX).any() for e in groups)
    part_nodes = _group_nodes_by_part(groups)
    for state, time in enumerate(arrays["timesteps"].tolist()):
        if state == 0 or not has_cells:  # a mesh keeps the nodes of its eroded elements
            nodes = nodes if has_cells else np.sort(groups[0].corners[groups[0].is_alive[state], 0])
            node_sets = [
                (part_names[index], np.searchsorted(nodes, members[np.isin(members, nodes)]))
                for index, members in part_nodes.items()
                if len(part_nodes) > 1
            ]
        label = f"{path}, state {state + 1}"
        if not len(nodes):
            yield RawFrame(label, np.zeros((0, 3)), time=time)
            continue
        with catch_vtk_errors(path):
            parts = [_build_part(arrays, elements, nodes, state) for elements in groups]
            ids = arrays["node_ids"][nodes].astype(np.int64)
            frame = build_mesh_frame(label, parts, node_sets, notes, ids=ids, time=time)
        for elements in groups:  # results stay fields after their last element erodes
            for name, values in () if elements.is_alive[state].any() else elements.results.items():
                frame.fields.setdefault(
                    name, np.zeros((len(nodes), values[0, 0].size), values.dtype)
                )
        yield frame


def _raise_logged_failure(record: logging.LogRecord) -> bool:
    """Stop at a failure that lasso would only log, and then continue from with wrong offsets."""
    if "failure" in record.msg or "might be wrong" in record.msg:
        raise InputError(f"lasso-python found inconsistent sizes in {record.funcName}.")
    return False


def _read_arrays(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return lasso's arrays by name, and notes on those that are not read."""
    if is_state_file(path):
        raise InputError(f"{path} has no mesh. Specify {path.name.rstrip('0123456789')} instead.")
    with require_package("Reading LS-DYNA d3plot files", "simgnn[lsdyna]"):
        from lasso.dyna import D3plot, D3plotHeader
    logger = logging.getLogger("lasso.dyna.d3plot")
    logger.addFilter(_raise_logged_failure)
    try:
        header = D3plotHeader().load_file(str(path))
        if header.has_femzip_indicator:
            raise InputError("It is compressed with FEMZIP. Decompress it first.")
        counts = [header.n_nodes, header.n_solids, header.n_shells, header.n_thick_shells]
        counts += [header.n_beams, header.n_sph_nodes, header.n_parts]
        if min(counts) < 0 or max(counts) * header.wordsize > path.stat().st_size:
            raise InputError("It is too short for the counts in its header.")
        arrays = D3plot(str(path)).arrays
    except (RuntimeError, ValueError, LookupError, ArithmeticError, TypeError) as error:
        raise InputError(f"{path} cannot be read as a d3plot file: {error}") from None
    finally:
        logger.removeFilter(_raise_logged_failure)
    if not len(arrays.get("timesteps", ())):
        raise InputError(
            f"{path} has no states. They are in {path.name}01 and the following files."
        )
    notes = describe_omitted(
        "as they are not values on the mesh",
        (k for k in arrays if k.startswith(_UNREAD_PREFIXES) and not k.startswith(_PART_TABLES)),
    )
    notes += describe_omitted(
        "as remeshed continuations", (f.name for f in find_family_files(path, "[a-z]{2}"))
    )
    for file in find_family_files(path):
        with file.open("rb") as stream:
            stream.seek(max(file.stat().st_size - _MAX_PADDING_BYTES, 0))
            if not stream.read().rstrip(b"\0").endswith(header.ftype(_END_MARKER).tobytes()):
                notes.append(f"{file.name} has no end marker. An incomplete state is left out.")
    return arrays, notes


def _get_part_names(arrays: dict[str, np.ndarray]) -> list[str]:
    """Return the title of each part, or else "part ID", by the index that elements refer to."""
    titles = dict(
        zip(arrays.get("part_titles_ids", ()), arrays.get("part_titles", ()), strict=False)
    )
    indices = [v for k, v in arrays.items() if k.endswith(("part_indexes", "material_index"))]
    count = min(max(int(v.max(initial=-1)) for v in indices) + 1, _MAX_UNLISTED_PART_COUNT)
    return [
        titles.get(part_id, b"").decode("latin-1").strip("\0 ") or f"part {part_id}"
        for part_id in arrays.get("part_ids", range(1, count + 1))
    ]


def _read_elements(
    path: Path, arrays: dict[str, np.ndarray], kind: str, is_part_selected: np.ndarray
) -> _Elements | None:
    prefix = "sph_" if kind == "sph" else f"element_{kind}_"
    entries = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
    if not len(entries.get("node_indexes", ())):
        return None
    part_indices = entries.pop("node_material_index" if kind == "sph" else "part_indexes")
    corners, cell_types = _convert_shapes(kind, entries)
    if not (
        (corners[:, 0] >= 0).all()
        and -1 <= corners.min() <= corners.max() < len(arrays["node_coordinates"])
        and 0 <= part_indices.min() <= part_indices.max() < len(is_part_selected)
    ):
        raise InputError(f"{path} has a {kind} element with an invalid node or part index.")
    is_selected = is_part_selected[part_indices]
    if not is_selected.any():
        return None
    is_alive = np.ones((len(arrays["timesteps"]), len(corners)), bool)
    is_alive &= (entries.pop("is_alive", 1) != 0) & ~np.asarray(entries.pop("deletion", False))
    if "node_is_alive" in arrays:
        is_alive &= ((arrays["node_is_alive"] != 0)[:, corners] | (corners < 0)).all(2)
    results = {}
    for name, values in entries.items():
        if values.dtype.kind != "f" or not values.size:  # identifiers and extra nodes
            continue
        has_points = values.ndim > 3 or name in ("effective_plastic_strain", *_BEAM_POINT_RESULTS)
        values = values.mean(2) if has_points and values.ndim > 2 else values
        if values.shape[1] < len(corners):  # rigid shells have no results
            has_results = arrays["part_material_type"][part_indices] != _RIGID_MATERIAL
            stored_values = values
            values = np.zeros((len(values), len(corners), *values.shape[2:]), values.dtype)
            values[:, has_results] = stored_values
        results[name if name in _SHARED_RESULTS else f"{kind}_{name}"] = values[:, is_selected]
    selection = (values[is_selected] for values in (corners, cell_types, part_indices))
    return _Elements(*selection, is_alive=is_alive[:, is_selected], results=results)  # type: ignore[misc]


def _convert_shapes(kind: str, entries: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners, [elements, 10] padded with -1, and the VTK cell types, [elements]."""
    nodes = entries["node_indexes"].reshape(len(entries["node_indexes"]), -1)
    corners, cell_types = np.full((len(nodes), 10), -1), np.zeros(len(nodes), np.uint8)
    for cell_type, order, equal_pairs in _SHAPES[kind]:
        is_match = np.ones(len(nodes), bool)
        for first, second in equal_pairs:
            is_match &= nodes[:, first] == nodes[:, second]
        corners[is_match], cell_types[is_match] = -1, cell_type
        corners[is_match, : len(order)] = nodes[is_match][:, order]
    if "extra_nodes" in entries:  # the last two nodes of 10-node tetrahedra, counted from 1
        is_match = (entries["extra_nodes"] > 0).all(1) & (cell_types == CellType.HEXAHEDRON)
        corners[is_match, 8:] = entries["extra_nodes"][is_match] - 1
        cell_types[is_match] = CellType.QUADRATIC_TETRA
    return corners, cell_types


def _group_nodes_by_part(groups: list[_Elements]) -> dict[int, np.ndarray]:
    corners = np.concatenate([elements.corners for elements in groups])
    part_indices = np.concatenate([elements.part_indices for elements in groups])
    order = np.argsort(part_indices)
    indices, starts = np.unique(part_indices[order], return_index=True)
    blocks = np.split(corners[order], starts[1:])
    return {int(k): np.unique(rows[rows >= 0]) for k, rows in zip(indices, blocks, strict=True)}


def _build_part(
    arrays: dict[str, np.ndarray], elements: _Elements, nodes: np.ndarray, state: int
) -> Part:
    """Return the intact `elements` at `state`, on all of `nodes`."""
    # Despite its name, `node_displacement` holds the current coordinates.
    moves = "node_displacement" in arrays
    points = (arrays["node_displacement"][state] if moves else arrays["node_coordinates"])[nodes]
    is_alive = elements.is_alive[state]
    corners = elements.corners[is_alive]
    rows = np.column_stack([(corners >= 0).sum(1), np.searchsorted(nodes, corners)])
    cells = rows[np.column_stack([np.ones(len(corners), bool), corners >= 0])]
    points = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    grid = pyvista.UnstructuredGrid(cells, elements.cell_types[is_alive], points)
    for name in _NODE_RESULTS:
        if f"node_{name}" in arrays:
            grid.point_data[name] = arrays[f"node_{name}"][state][nodes]
    for name, values in elements.results.items() if is_alive.any() else ():
        grid.cell_data[name] = values[state][is_alive]
    return Part("", grid, np.arange(len(nodes)))
