"""Subdivide quadratic, Lagrange and Bezier cells into linear cells that use all of their nodes.

The parts are the Delaunay cells of the nodes in a regular reference shape, with cospherical nodes
left as one cell. A face's parts then depend only on its own nodes, and have all of its symmetries,
so two neighbours subdivide it identically whatever their orientations.
"""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
from pyvista import CellType
from scipy.spatial import ConvexHull

from simgnn.geometry.cell_types import HEXAHEDRON, LINE, PYRAMID, QUAD, TETRAHEDRON, TRIANGLE, WEDGE

Cycle = list[int]
# The corners of the parts by cell type, and the faces of the one part that has no type, if any.
Subdivision = tuple[dict[int, list[Cycle]], list[Cycle]]

_TRIANGLE = [(0, 0, 0), (1, 0, 0), (0.5, 0.75**0.5, 0)]
_SQUARE = [(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)]
_REGULAR_CORNERS = {  # by edge count; the first corners of a shape with edges of length 1
    1: _TRIANGLE[:2],
    3: _TRIANGLE,
    4: _SQUARE,
    6: [*_TRIANGLE, (0.5, 12**-0.5, (2 / 3) ** 0.5)],
    8: [*_SQUARE, (0.5, 0.5, 0.5**0.5)],
    9: [*_TRIANGLE, (0, 0, 1)],
    12: [*_SQUARE, (0, 0, 1)],
}
_TYPES_BY_FACE_SIZES = {
    (3, 3, 3, 3): TETRAHEDRON,
    (3, 3, 3, 3, 4): PYRAMID,
    (3, 3, 4, 4, 4): WEDGE,
    (4, 4, 4, 4, 4, 4): HEXAHEDRON,
}
_TOLERANCE = 1e-7


def subdivide_cell(cell: Any) -> Subdivision:
    """Return the parts of the vtkCell `cell`, as indices into its nodes."""
    if cell.IsLinear():  # a pentagonal or hexagonal prism
        size = cell.GetNumberOfPoints() // 2
        sides = [[k, (k + 1) % size, (k + 1) % size + size, k + size] for k in range(size)]
        return {}, [list(range(size)), list(range(size, 2 * size)), *sides]
    dim, coordinates = cell.GetCellDimension(), np.reshape(cell.GetParametricCoords(), (-1, 3))
    if cell.GetCellType() == CellType.QUADRATIC_PYRAMID:  # parametrized as a collapsed cube
        coordinates[:, :2] += (0.5 - coordinates[:, :2]) * coordinates[:, 2:]
    corners = np.array(_REGULAR_CORNERS[cell.GetNumberOfEdges() if dim > 1 else 1])[:, :dim]
    homogeneous = np.insert(coordinates[:, :dim], dim, 1, axis=1)
    points = homogeneous @ np.linalg.lstsq(homogeneous[: len(corners)], corners)[0]
    return _subdivide_points(tuple(map(tuple, points.tolist())))


@cache
def _subdivide_points(coordinates: tuple[tuple[float, ...], ...]) -> Subdivision:
    points = np.array(coordinates)
    dim, parts, polyhedron = points.shape[1], defaultdict(list), []
    if dim == 1:
        order = points[:, 0].argsort()
        return {LINE: np.column_stack([order[:-1], order[1:]]).tolist()}, []
    # Delaunay cells are the lower facets of the points lifted to a paraboloid.
    lifted = np.column_stack([points, np.square(points).sum(1)])
    for nodes, normal in _find_hull_facets(np.vstack([lifted, [*points.mean(0), 10]])):
        if normal[-1] > -_TOLERANCE:
            continue
        if dim == 2:
            cycle = _sort_counterclockwise(np.insert(points, 2, 0, axis=1), nodes, np.eye(3)[2])
            parts[TRIANGLE if len(cycle) == 3 else QUAD].append(cycle)
            continue
        faces = [  # oriented inward, as VTK's base faces are
            _sort_counterclockwise(points, nodes[indices], -outward)
            for indices, outward in _find_hull_facets(points[nodes])
        ]
        faces.sort(key=len)
        cell_type = _TYPES_BY_FACE_SIZES.get(tuple(map(len, faces)))
        if cell_type:
            parts[cell_type].append(_order_corners(faces, cell_type))
        elif len(faces[-1]) == 3:  # any apex leaves triangular faces whole
            parts[TETRAHEDRON] += [[*face, nodes[0]] for face in faces if nodes[0] not in face]
        else:  # the centre of a serendipity cell
            polyhedron += faces
    return dict(parts), polyhedron


def _find_hull_facets(points: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the nodes and the outward normal of each facet, which need not be a simplex."""
    facets = {
        tuple(np.flatnonzero(np.abs(points @ plane[:-1] + plane[-1]) < _TOLERANCE)): plane[:-1]
        for plane in np.unique(ConvexHull(points).equations, axis=0)
    }
    return [(np.array(nodes), facets[nodes]) for nodes in sorted(facets)]


def _sort_counterclockwise(points: np.ndarray, nodes: np.ndarray, normal: np.ndarray) -> Cycle:
    offsets = points[nodes] - points[nodes].mean(0)
    angles = np.arctan2(np.cross(offsets[0], offsets) @ normal, offsets @ offsets[0])
    return nodes[np.argsort((angles + _TOLERANCE) % (2 * np.pi))].tolist()


def _order_corners(faces: list[Cycle], cell_type: int) -> Cycle:
    """Return a base face, then the apex or the node above each of its corners."""
    base = faces[-1] if cell_type == PYRAMID else faces[0]
    above = {face[k - 1]: node for face in faces for k, node in enumerate(face) if node not in base}
    return base + list(dict.fromkeys(above[node] for node in base))
