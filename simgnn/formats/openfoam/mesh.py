"""Join the pieces of an OpenFOAM mesh, and average its cell and patch values onto nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyvista
from scipy import sparse
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkFiltersCore import vtkAppendFilter

from simgnn.data.trajectory import Declared
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.meshes.mesh_parts import assign_node_types
from simgnn.formats.openfoam.files import read_patch_entries
from simgnn.formats.openfoam.seams import Patch, join_cyclic_patches, join_processors, locate_nodes
from simgnn.formats.vtk.topology import extract_cells, unpack_cell_array

_NON_PHYSICAL_TYPES = ("empty", "wedge", "processor")
# Prefixes of the types that mark their nodes, but must not alter the values on an adjacent wall.
_VALUELESS_TYPES = ("cyclic", "symmetry")


class Piece(NamedTuple):
    grid: Any  # a vtkUnstructuredGrid
    patches: dict[str, Any]  # a vtkPolyData for each patch with faces


@dataclass(frozen=True, eq=False)
class NodeMesh:
    """What depends only on the cells. The points of all pieces are numbered consecutively."""

    point_indices: np.ndarray  # [nodes] the point that gives each node its position
    cells: np.ndarray  # [cells, max corners]
    cell_types: np.ndarray  # [cells]
    node_type: np.ndarray  # [nodes]
    patches: list[Patch]  # those that impose values
    weights: Any  # [nodes, source cells + faces of `patches`] sparse
    empty_axis: int | None
    bounds: np.ndarray | None  # [3, 2]
    periodic: np.ndarray | None  # [3]
    declared: Declared

    def convert_frame(self, label: str, pieces: Sequence[Piece]) -> RawFrame:
        """Return the node values of `pieces`, which have the cells that this was built from."""
        blocks = [piece.grid for piece in pieces]
        blocks += [pieces[patch.piece].patches[patch.block_name] for patch in self.patches]
        cell_values = _concatenate_arrays(
            [block.GetCellData() for block in blocks], self.weights.shape[1]
        )
        fields = {
            name: (self.weights @ values).astype(values.dtype)
            for name, values in cell_values.items()
        }
        if partial_names := read_arrays(blocks[0].GetCellData()).keys() - fields.keys():
            raise InputError(
                f"In {label}, '{min(partial_names)}' lacks values on a patch or processor."
            )
        position = _concatenate_points(pieces)
        point_values = _concatenate_arrays([p.grid.GetPointData() for p in pieces], len(position))
        fields |= {name: values[self.point_indices] for name, values in point_values.items()}
        position = position[self.point_indices]
        if self.empty_axis is not None:
            position[:, self.empty_axis] = position[:, self.empty_axis].min()
        return RawFrame(
            label, position, fields, node_type=self.node_type, cells=self.cells,
            cell_types=self.cell_types, bounds=self.bounds, periodic=self.periodic,
            declared=self.declared,
        )  # fmt: skip


def read_arrays(data: Any) -> dict[str, np.ndarray]:  # each [rows, channels]
    """Return views of the arrays in the vtkFieldData `data`."""
    arrays = map(data.GetArray, range(data.GetNumberOfArrays()))
    return {a.GetName(): vtk_to_numpy(a).reshape(-1, a.GetNumberOfComponents()) for a in arrays}


def build_node_mesh(label: str, pieces: Sequence[Piece], directories: Sequence[Path]) -> NodeMesh:
    """Build the mesh of `pieces`, whose `polyMesh` directories are `directories`."""
    points = _concatenate_points(pieces).astype(np.float64)
    if not np.isfinite(points).all():
        raise InputError(f"In {label}, a coordinate is NaN or infinite.")
    point_offsets = np.cumsum([0, *(piece.grid.GetNumberOfPoints() for piece in pieces)])
    incidences = [
        _build_incidence(*unpack_cell_array(p.grid.GetCells()), p.grid.GetNumberOfPoints())
        for p in pieces
    ]
    patches = []
    for index, (piece, directory) in enumerate(zip(pieces, directories, strict=True)):
        start, stop = point_offsets[index : index + 2]
        boundary = read_patch_entries(directory)
        faces = locate_nodes(label, points[start:stop], incidences[index], piece.patches)
        for block_name, (offsets, nodes) in faces.items():
            # A cyclic patch's faces move to processor patches if their partners are elsewhere.
            name = boundary.get(block_name, {}).get("referPatch", block_name)
            entries = boundary.get(name, {})
            patches.append(Patch(index, block_name, name, entries, offsets, nodes + start))
    labels = join_processors(label, points, patches, directories, point_offsets)
    incidence = sparse.block_diag(incidences, "csc")
    corners, starts = points[incidence.indices], incidence.indptr[:-1]
    cell_extents = np.maximum.reduceat(corners, starts) - np.minimum.reduceat(corners, starts)
    labels, is_kept, joined_names, bounds, notes = join_cyclic_patches(
        points, labels, patches, cell_extents.max(0)
    )
    # The first point of each node, not counting the upper side of a periodic axis.
    point_indices = np.flatnonzero(is_kept)[np.unique(labels[is_kept], return_index=True)[1]]
    physical = [
        p
        for p in patches
        if p.entries.get("type") not in _NON_PHYSICAL_TYPES and p.name not in joined_names
    ]
    node_type, type_names = _assign_patch_types(labels, physical)
    physical = [p for p in physical if not p.entries.get("type", "").startswith(_VALUELESS_TYPES)]
    weights = _build_weights(incidence, labels, physical)
    empty_axis, grid = _extract_empty_face(points, patches)
    if grid is None:
        grid = _append_grids(pieces)
    else:
        notes.append("The case has empty patches, so one face of the mesh is kept.")
    cells, cell_types = extract_cells(label, grid, labels)
    cells = np.append(labels, -1)[cells]
    nodes = np.flatnonzero(np.bincount(cells[cells >= 0], minlength=len(point_indices)))
    new_indices = np.full(len(point_indices) + 1, -1)
    new_indices[nodes] = np.arange(len(nodes))
    order = np.lexsort(np.sort(cells).T[::-1])  # an order that decomposition does not change
    return NodeMesh(
        point_indices[nodes], new_indices[cells[order]], cell_types[order], node_type[nodes],
        physical, weights[nodes], empty_axis, bounds,
        None if bounds is None else np.isfinite(bounds[:, 0]),
        Declared(type_names=type_names).with_notes(*notes),
    )  # fmt: skip


def _concatenate_points(pieces: Sequence[Piece]) -> np.ndarray:  # [points, 3]
    return np.concatenate([vtk_to_numpy(piece.grid.GetPoints().GetData()) for piece in pieces])


def _concatenate_arrays(tables: Sequence[Any], row_count: int) -> dict[str, np.ndarray]:
    """Concatenate the arrays that all of `tables`, each a vtkFieldData, have in full."""
    arrays = list(map(read_arrays, tables))
    return {
        name: np.concatenate([table[name] for table in arrays])
        for name, first in arrays[0].items()
        if all(name in table and table[name].shape[1] == first.shape[1] for table in arrays)
        and sum(len(table[name]) for table in arrays) == row_count
    }


def _append_grids(pieces: Sequence[Piece]) -> Any:
    append = vtkAppendFilter()
    for piece in pieces:
        structure: Any = pyvista.UnstructuredGrid()
        structure.CopyStructure(piece.grid)
        append.AddInputData(structure)
    append.Update()
    return pyvista.wrap(append.GetOutput())


def _build_incidence(offsets: np.ndarray, nodes: np.ndarray, node_count: int) -> Any:
    """Return a sparse [nodes, cells or faces] that is 1 where the node belongs to one."""
    columns = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    shape = node_count, len(offsets) - 1
    return sparse.csr_array((np.ones(len(nodes)), (nodes, columns)), shape).sign()


def _build_weights(incidence: Any, labels: np.ndarray, patches: Sequence[Patch]) -> Any:
    """Average a boundary node's patch faces, and any other node's cells."""
    node_count = labels.max() + 1
    cells = (_build_incidence(np.arange(len(labels) + 1), labels, node_count) @ incidence).sign()
    sizes = np.concatenate([[0], *(np.diff(patch.offsets) for patch in patches)])
    nodes = np.concatenate([labels[:0], *(labels[patch.nodes] for patch in patches)])
    faces = _build_incidence(sizes.cumsum(), nodes, node_count)
    is_interior = faces.sum(1) == 0
    weights = sparse.hstack([sparse.diags_array(is_interior, dtype=float) @ cells, faces], "csr")
    return sparse.diags_array(1 / np.maximum(weights.sum(1), 1)) @ weights


def _assign_patch_types(
    labels: np.ndarray, patches: Sequence[Patch]
) -> tuple[np.ndarray, dict[int, str]]:
    """Return each node's type, and the type names.

    A node on several patches has a separate type, since any of their conditions may apply to it.
    """
    parts: dict[str, list[np.ndarray]] = {}
    for patch in patches:
        parts.setdefault(patch.name, []).append(labels[patch.nodes])
    patch_nodes = {name: np.unique(np.concatenate(nodes)) for name, nodes in parts.items()}
    node_count = int(labels.max()) + 1
    # Every node of a slab is on its front or back, so those patches say nothing about a node.
    is_slab = len(np.unique(np.concatenate([[], *patch_nodes.values()]))) == node_count
    node_sets = [(k, v) for k, v in patch_nodes.items() if not is_slab or 2 * len(v) < node_count]
    node_type, type_names = assign_node_types(node_count, node_sets)
    return node_type, type_names | {0: "interior"}


def _extract_empty_face(points: np.ndarray, patches: Sequence[Patch]) -> tuple[int | None, Any]:
    """Return the axis that the solver does not resolve and the faces at its low end, or Nones."""
    empty = [patch for patch in patches if patch.entries.get("type") == "empty"]
    if not empty:
        return None, None
    sizes = np.concatenate([np.diff(patch.offsets) for patch in empty])
    nodes, starts = np.concatenate([patch.nodes for patch in empty]), sizes.cumsum() - sizes
    for axis in (2, 1, 0):
        height = points[:, axis] - points[:, axis].min()
        is_lower, is_upper = (
            np.logical_and.reduceat(np.abs(height[nodes] - end) <= 1e-3 * height.max(), starts)
            for end in (0, height.max())
        )
        # In 1D there are two such axes, each with half of the faces.
        if is_lower.any() and is_upper.any() and (is_lower | is_upper).mean() in (0.5, 1):
            sizes, nodes = sizes[is_lower], nodes[is_lower.repeat(sizes)]
            faces = np.insert(nodes, sizes.cumsum() - sizes, sizes)
            types = np.full(len(sizes), pyvista.CellType.POLYGON)
            return axis, pyvista.UnstructuredGrid(faces, types, points)
    return None, None
