"""Convert VTK's cells to the supported cell types, keeping the mesh conforming."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyvista
from pyvista import CellType
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkGenericCell

from simgnn.errors import InputError
from simgnn.formats.vtk.higher_order_cells import subdivide_cell
from simgnn.formats.vtk.polyhedra import CellGroup, FaceGroup, split_polyhedra
from simgnn.geometry.cell_types import (
    CELL_TYPES,
    HEXAHEDRON,
    LINE,
    PYRAMID,
    QUAD,
    TETRAHEDRON,
    TRIANGLE,
)

POINT_CELL_TYPES = (0, 1, 2)  # empty cells, vertices and poly-vertices
# The supported cell type and corner order of each VTK type that needs no splitting.
_LINEAR_CELL_TYPES = {k: (k, list(range(v.corner_count))) for k, v in CELL_TYPES.items()} | {
    CellType.PIXEL: (QUAD, [0, 1, 3, 2]),
    CellType.VOXEL: (HEXAHEDRON, [0, 1, 3, 2, 4, 5, 7, 6]),
}
_MAX_CACHE_BYTES = 1 << 28
_MAX_OVERLAP_INCREASE = 1e-3  # as a fraction of the volume of the parts


@dataclass(frozen=True)
class _Cells:
    corners: np.ndarray  # [cells, max corners]
    types: np.ndarray  # [cells]
    source_indices: np.ndarray  # [cells]

    def compute_overlap(self, points: np.ndarray) -> float:
        """Return the fraction of volume, or area, in parts inverted relative to their siblings."""
        total = net = 0.0
        for cell_types in ((TRIANGLE,), (TETRAHEDRON, PYRAMID)):
            is_selected = np.isin(self.types, cell_types)
            corners, sources = self.corners[is_selected], self.source_indices[is_selected]
            last = corners[np.arange(len(corners)), (corners >= 0).sum(1) - 1]
            origin = points[corners[:, 0]].astype(np.float64)
            measure = np.cross(*(points[corners[:, k % corners.shape[1]]] - origin for k in (1, 2)))
            if TRIANGLE not in cell_types:
                measure = np.vecdot(measure, points[last] - origin)[:, None]
            total += np.linalg.norm(measure, axis=1).sum()
            net += np.linalg.norm([np.bincount(sources, c) for c in measure.T], axis=0).sum()
        return 1 - net / total if total else 0.0


# By the digest of the source's cells: the result, and the points and overlap that it was made with.
_split_cache: dict[bytes, tuple[_Cells, np.ndarray, float]] = {}


def extract_cells(label: str, grid: Any, node_labels: np.ndarray | None = None) -> tuple[Any, Any]:
    """Return cells, [cells, max corners], and their types, [cells]; or two Nones.

    Other cell types are split into these without adding nodes. Frames with the same cells share
    one split, so that a mesh that moves keeps its cells. `node_labels`, [nodes], are equal for
    nodes that the caller will join; by default those that coincide.
    """
    if np.isin(grid.celltypes, POINT_CELL_TYPES).all():
        return None, None
    is_linear = np.isin(grid.celltypes, [*POINT_CELL_TYPES, *_LINEAR_CELL_TYPES]).all()
    if is_linear or node_labels is not None:
        cells = _convert_cells(label, grid, node_labels)
        return cells.corners, cells.types
    key, points = _compute_topology_digest(grid), np.array(grid.points)
    entry = _split_cache.pop(key, None)
    if entry is None or not (
        np.array_equal(entry[1], points)
        or entry[0].compute_overlap(points) <= entry[2] + _MAX_OVERLAP_INCREASE
    ):
        cells = _convert_cells(label, grid)
        entry = cells, points, cells.compute_overlap(points)
        if sum(c.corners.nbytes for c, _, _ in _split_cache.values()) > _MAX_CACHE_BYTES:
            _split_cache.clear()
    _split_cache[key] = entry
    return entry[0].corners, entry[0].types


def unpack_cell_array(cell_array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets, [cells + 1], and the concatenated entries of a vtkCellArray."""
    offsets, entries = cell_array.GetOffsetsArray(), cell_array.GetConnectivityArray()
    return vtk_to_numpy(offsets).astype(np.int64), vtk_to_numpy(entries).astype(np.int64)


def _compute_topology_digest(grid: Any) -> bytes:
    arrays = [grid.celltypes, _get_degrees(grid)]
    for cells in (grid.GetCells(), grid.GetPolyhedronFaces(), grid.GetPolyhedronFaceLocations()):
        arrays += unpack_cell_array(cells) if cells else ()
    return b"".join(hashlib.sha256(np.ascontiguousarray(array)).digest() for array in arrays)


def _get_degrees(grid: Any) -> np.ndarray:  # [cells, 3 or 0]
    """Return the polynomial degree on each axis, where the file gives it."""
    degrees = grid.GetCellData().GetHigherOrderDegrees()
    return vtk_to_numpy(degrees) if degrees else np.zeros((grid.n_cells, 0))


def _convert_cells(label: str, grid: Any, node_labels: np.ndarray | None = None) -> _Cells:
    types, degrees = np.asarray(grid.celltypes), _get_degrees(grid)
    offsets, connectivity = unpack_cell_array(grid.GetCells())
    # Cells with equal keys are split in the same way.
    keys = np.where(types == CellType.POLYHEDRON, 0, np.diff(offsets)) * 256 + types
    if degrees.size:
        keys += np.unique(degrees, axis=0, return_inverse=True)[1].ravel() << 40
    parts: list[CellGroup | FaceGroup] = []
    for key in np.unique(keys[~np.isin(types, POINT_CELL_TYPES)]):
        indices = np.flatnonzero(keys == key)
        if types[indices[0]] == CellType.POLYHEDRON:
            parts += _get_polyhedron_faces(label, grid, indices)
        else:
            size = offsets[indices[0] + 1] - offsets[indices[0]]
            nodes = connectivity[offsets[indices, None] + np.arange(size)]
            parts += _split_cells(label, grid, indices, nodes)
    groups = [part for part in parts if isinstance(part, CellGroup)]
    if faces := [part for part in parts if isinstance(part, FaceGroup)]:
        if not np.isfinite(grid.points).all():
            raise InputError(f"In {label}, a coordinate is NaN or infinite.")
        groups = split_polyhedra(np.asarray(grid.points), faces, groups, node_labels)
    groups = [group for group in groups if len(group.corners)]
    if not groups:
        raise InputError(f"All cells of {label} are degenerate.")
    width = max(group.corners.shape[1] for group in groups)
    corners = [
        np.pad(c, ((0, 0), (0, width - c.shape[1])), constant_values=-1) for _, c, _ in groups
    ]
    cell_types = [np.full(len(c), cell_type, np.uint8) for _, c, cell_type in groups]
    source_indices = np.concatenate([group.source_indices for group in groups])
    order = np.argsort(source_indices, kind="stable")
    return _Cells(
        np.concatenate(corners)[order], np.concatenate(cell_types)[order], source_indices[order]
    )


def _split_cells(
    label: str,
    grid: Any,
    indices: np.ndarray,  # [cells] of one type, node count and degree
    nodes: np.ndarray,  # [cells, node count]
) -> Iterator[CellGroup | FaceGroup]:
    vtk_type, size = int(grid.celltypes[indices[0]]), nodes.shape[1]
    template = vtkGenericCell.InstantiateCell(vtk_type)
    if template is None:
        raise InputError(f"{label} has cells of the unsupported VTK type {vtk_type}.")
    if vtk_type in _LINEAR_CELL_TYPES:
        cell_type, order = _LINEAR_CELL_TYPES[vtk_type]
        if size != len(order):
            name = CELL_TYPES[cell_type].name
            raise InputError(f"{label} has a {name} without {len(order)} corners.")
        yield CellGroup(indices, nodes[:, order], cell_type)
    elif vtk_type == CellType.POLYGON and size in (3, 4):
        yield CellGroup(indices, nodes, TRIANGLE if size == 3 else QUAD)
    elif vtk_type == CellType.POLY_LINE:
        lines = np.stack([nodes[:, :-1], nodes[:, 1:]], -1).reshape(-1, 2)
        yield CellGroup(indices.repeat(max(size - 1, 0)), lines, LINE)
    elif not template.IsPrimaryCell() or vtk_type in (
        CellType.POLYGON,
        CellType.QUADRATIC_POLYGON,
        CellType.CONVEX_POINT_SET,
    ):
        yield _triangulate_cells(grid.points, vtk_type, indices, nodes)
    else:
        is_sized = vtk_type >= CellType.LAGRANGE_CURVE or size == template.GetNumberOfPoints()
        if not is_sized or size <= template.GetCellDimension():
            raise InputError(f"{label} has a cell of VTK type {vtk_type} with {size} nodes.")
        parts, faces = subdivide_cell(grid.GetCell(int(indices[0])))
        for cell_type, corners in parts.items():
            part_nodes = nodes[:, corners].reshape(-1, len(corners[0]))
            yield CellGroup(indices.repeat(len(corners)), part_nodes, cell_type)
        yield from (FaceGroup(indices, nodes[:, face]) for face in faces)


def _triangulate_cells(
    points: np.ndarray, vtk_type: int, indices: np.ndarray, nodes: np.ndarray
) -> CellGroup:
    """Split cells with VTK. Polygons share only sides, which any triangulation leaves whole."""
    if vtk_type == CellType.QUADRATIC_POLYGON:  # its corners precede its mid-side nodes
        order = np.argsort(np.arange(nodes.shape[1]) % max(nodes.shape[1] // 2, 1), kind="stable")
        vtk_type, nodes = CellType.POLYGON, nodes[:, order]
    cells = np.insert(nodes, 0, nodes.shape[1], axis=1).ravel()
    grid: Any = pyvista.UnstructuredGrid(cells, np.full(len(nodes), vtk_type), points)
    grid.cell_data["source"] = indices
    simplices, is_solid = grid.triangulate(), vtk_type == CellType.CONVEX_POINT_SET
    corners = unpack_cell_array(simplices.GetCells())[1].reshape(-1, 4 if is_solid else 3)
    sources = np.array(simplices["source"]) if len(corners) else indices[:0]
    return CellGroup(sources, corners, TETRAHEDRON if is_solid else TRIANGLE)


def _get_polyhedron_faces(label: str, grid: Any, indices: np.ndarray) -> list[FaceGroup]:
    """Return the faces of the polyhedra at `indices`, grouped by corner count."""
    message = f"{label} has a polyhedron with missing or invalid faces."
    if not grid.GetPolyhedronFaces() or not grid.GetPolyhedronFaceLocations():
        raise InputError(message)
    offsets, nodes = unpack_cell_array(grid.GetPolyhedronFaces())
    cell_offsets, face_indices = unpack_cell_array(grid.GetPolyhedronFaceLocations())
    owners = np.arange(len(cell_offsets) - 1).repeat(np.diff(cell_offsets))
    is_selected = np.isin(owners, indices)
    owners, face_indices = owners[is_selected], face_indices[is_selected]
    sizes = np.diff(offsets)[face_indices]
    if not (np.isin(indices, owners).all() and sizes.min() >= 3) or not (
        0 <= nodes.min() <= nodes.max() < grid.n_points
    ):
        raise InputError(message)
    return [
        FaceGroup(
            owners[sizes == size], nodes[offsets[face_indices[sizes == size], None] + range(size)]
        )
        for size in np.unique(sizes).tolist()
    ]
