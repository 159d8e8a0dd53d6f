"""Build one frame from the named parts of a mesh: element blocks, zones and boundaries."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyvista
from vtkmodules.vtkFiltersCore import vtkAppendFilter

from simgnn.config import DataSettings
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.formats.assembly.columns import hash_type_name
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.meshes.shared_nodes import average_by_node
from simgnn.formats.vtk.cells import convert_to_frame

_INDEX_ARRAY = "simgnn source row"


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    grid: Any  # a pyvista.UnstructuredGrid
    nodes: np.ndarray  # [grid points] the index of each point in the whole mesh


def select_part_names(names: Iterable[str], settings: DataSettings) -> list[str]:
    """Return the `names` that `data.part` lists, comma-separated, or all if it is unset."""
    names = list(dict.fromkeys(names))
    if settings.part is None or settings.part in names:
        return names if settings.part is None else [settings.part]
    selected_names = [name.strip() for name in settings.part.split(",")]
    for name in selected_names:
        if name not in names:
            raise make_unknown_name_error("data.part", name, names)
    return selected_names


def describe_omitted(description: str, names: Iterable[str]) -> list[str]:
    """Return a note that lists the left-out `names`, or no note if there are none."""
    names = list(dict.fromkeys(names))
    return [f"Left out, {description}: {', '.join(names)}."] if names else []


def check_connectivity(label: str, grid: Any) -> None:
    for nodes in _get_node_index_arrays(grid):
        if len(nodes) and not 0 <= nodes.min() <= nodes.max() < grid.n_points:
            raise InputError(
                f"{label} has a cell with a node index outside 0 to {grid.n_points - 1}."
            )


def get_node_sets(parts: Sequence[Part]) -> list[tuple[str, np.ndarray]]:
    """Return the name and nodes of each of `parts`, or nothing if they all have one name."""
    is_named = len({part.name for part in parts}) > 1
    return [(part.name, part.nodes) for part in parts if is_named]


def assign_node_types(
    node_count: int, node_sets: Iterable[tuple[str, np.ndarray]]
) -> tuple[np.ndarray, dict[int, str]]:
    """Return each node's type, and the type names. Each combination of set names is one type."""
    nodes_by_name = defaultdict(list)
    for name, nodes in node_sets:
        nodes_by_name[name].append(nodes)
    codes, labels = np.zeros(node_count, int), [""]
    for name in sorted(nodes_by_name):
        nodes = np.concatenate(nodes_by_name[name])
        previous_codes, inverse = np.unique(codes[nodes], return_inverse=True)
        codes[nodes] = len(labels) + inverse
        labels += [f"{labels[code]} + {name}" if code else name for code in previous_codes]
    type_ids = np.array([0, *map(hash_type_name, labels[1:])])
    return type_ids[codes], {int(type_ids[k]): labels[k] or "interior" for k in np.unique(codes)}


def build_mesh_frame(
    label: str,
    parts: Sequence[Part],
    node_sets: Sequence[tuple[str, np.ndarray]],
    notes: Iterable[str],
    boundaries: Sequence[Part] = (),
    ids: np.ndarray | None = None,  # [nodes]
    time: float | None = None,
) -> RawFrame:
    """Join `parts` at their shared nodes. `node_sets` become the node types.

    A node has the mean of its cells' values, or of its faces' values if it is on `boundaries`.
    """
    notes, node_count = list(notes), 1 + max(int(part.nodes.max()) for part in parts)
    grid = _join_structures(parts, node_count)
    has_particles = pyvista.CellType.VERTEX in grid.celltypes
    point_rows = _collect_rows(parts, "point_data")
    face_rows, cell_rows = (_collect_rows(group, "cell_data") for group in (boundaries, parts))
    cell_rows = {f"cell {k}" if k in point_rows else k: rows for k, rows in cell_rows.items()}
    for name, rows in (cell_rows | point_rows).items():
        boundary_rows = face_rows.get(name)
        is_complete = sum(part.grid.n_cells for part in parts) == sum(len(v) for _, v in rows)
        if name not in point_rows and is_complete and not (boundary_rows or has_particles):
            grid.cell_data[name] = _concatenate_values(label, name, rows)
            continue
        nodes, values = _average_rows(label, name, rows, name in point_rows, node_count)
        if not np.bincount(nodes, minlength=node_count).all() and len(rows) < len(parts):
            notes.append(f"'{name}' is 0 on the parts that lack it.")
        if boundary_rows and name not in point_rows:
            nodes, boundary_values = _average_rows(label, name, boundary_rows, False, node_count)
            values[nodes] = boundary_values[nodes]
        grid.point_data[name] = values
    # `convert_to_frame` merges the nodes of discontinuous elements, so their indices are tracked.
    grid.point_data[_INDEX_ARRAY] = np.arange(node_count)
    attributes: dict[str, Any] = {"node_type": None} if node_sets else {}
    if ids is not None:  # an array named like an identifier or a type then remains a field
        attributes["ids"] = None
    frame = convert_to_frame(label, grid, time=time, **attributes).with_notes(*notes)
    nodes = frame.fields.pop(_INDEX_ARRAY)[:, 0]
    if node_sets:
        node_type, type_names = assign_node_types(node_count, node_sets)
        declared = frame.declared.model_copy(update={"type_names": type_names})
        frame = replace(frame, node_type=node_type[nodes], declared=declared)
    return frame if ids is None else replace(frame, ids=ids[nodes])


def _get_node_index_arrays(grid: Any) -> list[np.ndarray]:
    """Return writable views of the connectivity of `grid` and of its polyhedra's faces."""
    cell_arrays = (grid.GetCells(), grid.GetPolyhedronFaces())
    return [np.asarray(cells.GetConnectivityArray()) for cells in cell_arrays if cells]


def _join_structures(parts: Sequence[Part], node_count: int) -> Any:
    """Return the points and cells of `parts` as one grid, in the numbering of `Part.nodes`."""
    append = vtkAppendFilter()
    for part in parts:
        structure = pyvista.UnstructuredGrid()
        structure.CopyStructure(part.grid)
        append.AddInputData(structure)
    append.Update()
    grid = pyvista.wrap(append.GetOutput()).copy()  # a lone input's arrays are shared
    nodes = np.concatenate([part.nodes for part in parts])
    for connectivity in _get_node_index_arrays(grid):
        connectivity[:] = nodes[connectivity]
    points = np.concatenate([part.grid.points for part in parts])
    position = np.zeros((node_count, 3), points.dtype)
    position[nodes[::-1]] = points[::-1]
    grid.SetPoints(pyvista.vtk_points(position))
    return grid


type _Rows = list[tuple[Part, np.ndarray]]  # the values of one array, on each part that has it


def _collect_rows(parts: Sequence[Part], location: str) -> dict[str, _Rows]:
    rows: dict[str, _Rows] = defaultdict(list)
    for part in parts:
        for name, values in getattr(part.grid, location).items():
            if len(values):
                rows[name].append((part, np.asarray(values).reshape(len(values), -1)))
    return rows


def _concatenate_values(label: str, name: str, rows: _Rows) -> np.ndarray:
    if len({values.shape[1] for _, values in rows}) > 1:
        raise InputError(f"The parts of {label} have different channel counts for '{name}'.")
    return np.concatenate([values for _, values in rows])


def _average_rows(
    label: str, name: str, rows: _Rows, is_nodal: bool, node_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes that `rows` cover, with repeats, and the mean at every node."""
    nodes, node_rows = [], []
    for part, values in rows:
        if len(values) != (part.grid.n_points if is_nodal else part.grid.n_cells):
            raise InputError(f"In {label}, '{name}' has the wrong size on the part '{part.name}'.")
        if is_nodal:
            nodes.append(part.nodes)
        else:
            nodes.append(part.nodes[part.grid.cell_connectivity])
            values = values.repeat(np.diff(np.asarray(part.grid.GetCells().GetOffsetsArray())), 0)
        node_rows.append((part, values))
    indices = np.concatenate(nodes)
    return indices, average_by_node(
        indices, _concatenate_values(label, name, node_rows), node_count
    )
