"""Mesh cell types. Corners are in VTK's order, and rows are padded with -1."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from simgnn.errors import InputError

CornerIndices = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class CellType:
    name: str
    dim: int
    facets: CornerIndices  # its boundary: points, edges, or faces with corners in cyclic order

    @property
    def corner_count(self) -> int:
        return 1 + max(map(max, self.facets))

    @property
    def edges(self) -> CornerIndices:
        cycles = self.facets if self.dim > 1 else ((0, 1),)
        pairs = (
            pair for cycle in cycles for pair in zip(cycle, (*cycle[1:], cycle[0]), strict=True)
        )
        return tuple(sorted({tuple(sorted(pair)) for pair in pairs}))

    @property
    def simplices(self) -> CornerIndices:
        """A decomposition into simplices, which join corner 0 to each opposite facet."""
        opposite = [facet for facet in self.facets if 0 not in facet]
        if self.dim < 3:
            return tuple((0, *facet) for facet in opposite)
        return tuple((0, f[0], f[k], f[k + 1]) for f in opposite for k in range(1, len(f) - 1))


LINE, TRIANGLE, QUAD, TETRAHEDRON, HEXAHEDRON, WEDGE, PYRAMID = 3, 5, 9, 10, 12, 13, 14
CELL_TYPES = {  # by VTK cell type ID
    LINE: CellType("line", 1, ((0,), (1,))),
    TRIANGLE: CellType("triangle", 2, ((0, 1), (1, 2), (2, 0))),
    QUAD: CellType("quad", 2, ((0, 1), (1, 2), (2, 3), (3, 0))),
    TETRAHEDRON: CellType("tetrahedron", 3, ((0, 1, 3), (1, 2, 3), (2, 0, 3), (0, 2, 1))),
    HEXAHEDRON: CellType(
        "hexahedron",
        3,
        ((0, 4, 7, 3), (1, 2, 6, 5), (0, 1, 5, 4), (3, 7, 6, 2), (0, 3, 2, 1), (4, 5, 6, 7)),
    ),
    WEDGE: CellType("wedge", 3, ((0, 1, 2), (3, 5, 4), (0, 3, 4, 1), (1, 4, 5, 2), (2, 5, 3, 0))),
    PYRAMID: CellType("pyramid", 3, ((0, 3, 2, 1), (0, 1, 4), (1, 2, 4), (2, 3, 4), (3, 0, 4))),
}
# Parallelepiped volume over the product of its edge lengths; 0.7 for a regular tetrahedron.
_COPLANARITY_THRESHOLD = 0.1


def infer_cell_types(
    cells: np.ndarray,  # [cells, max corners]
    position: np.ndarray,  # [nodes, dim]
) -> np.ndarray:  # [cells]
    """Infer types from corner counts. Four corners in 3D are quads if over 90% are coplanar."""
    corner_counts, dim = (cells >= 0).sum(1), position.shape[1]
    type_by_corner_count = {
        cell_type.corner_count: type_id
        for type_id, cell_type in CELL_TYPES.items()
        if cell_type.dim <= dim
    }
    if dim == 3 and (corner_counts == 4).any():
        corners = position[cells[corner_counts == 4, :4]].astype(np.float64)
        edge_vectors = corners[:, 1:] - corners[:, :1]
        max_volume = _COPLANARITY_THRESHOLD * np.linalg.norm(edge_vectors, axis=2).prod(1)
        if np.mean(np.abs(np.linalg.det(edge_vectors)) < max_volume) > 0.9:
            type_by_corner_count[4] = QUAD
    types = np.zeros(len(cells), np.uint8)
    for corner_count in np.unique(corner_counts).tolist():
        if corner_count not in type_by_corner_count:
            names = ", ".join(t.name for t in CELL_TYPES.values() if t.dim <= dim)
            raise InputError(
                f"No {dim}D cell has {corner_count} corners. The supported cell types are: {names}."
            )
        types[corner_counts == corner_count] = type_by_corner_count[corner_count]
    return types


def group_by_cell_type(
    cells: np.ndarray, types: np.ndarray
) -> Iterator[tuple[CellType, np.ndarray]]:
    """Yield each cell type in `types` with its cells, as [cells, corners] without padding."""
    for type_id in np.unique(types).tolist():
        cell_type = CELL_TYPES[type_id]
        yield cell_type, cells[types == type_id, : cell_type.corner_count].astype(np.int64)


def find_boundary_facets(
    cells: np.ndarray,  # [cells, max corners]
    types: np.ndarray,  # [cells]
    dim: int,
) -> tuple[np.ndarray, np.ndarray]:  # [facets, 4] padded with -1, [facets, max corners]
    """Return the facets that belong to exactly one cell of dimension `dim`, and those cells."""
    facet_groups, owner_groups = [np.empty((0, 4), np.int64)], [np.empty(0, np.int64)]
    for type_id in np.unique(types).tolist():
        cell_indices = np.flatnonzero(types == type_id)
        for facet in CELL_TYPES[type_id].facets if CELL_TYPES[type_id].dim == dim else ():
            corners = cells[cell_indices[:, None], facet].astype(np.int64)
            facet_groups.append(np.pad(corners, ((0, 0), (0, 4 - len(facet))), constant_values=-1))
            owner_groups.append(cell_indices)
    facets, owners = np.concatenate(facet_groups), np.concatenate(owner_groups)
    # A collapsed cell repeats a node. Its facet reduces to the distinct nodes, or is degenerate.
    keys = np.sort(facets, axis=1)
    keys[:, 1:][keys[:, 1:] == keys[:, :-1]] = -1
    keys.sort(axis=1)
    order = np.lexsort(keys.T)
    is_new_key = np.ones(len(keys) + 1, bool)
    is_new_key[1:-1] = (keys[order[1:]] != keys[order[:-1]]).any(1)
    boundary = order[is_new_key[1:] & is_new_key[:-1] & ((keys[order] >= 0).sum(1) >= dim)]
    return facets[boundary], cells[owners[boundary]]
