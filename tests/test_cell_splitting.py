"""Test that splitting cells keeps the boundary, the nodes and the volume of a mesh."""

import itertools

import numpy as np
import pytest
import pyvista.examples
from pyvista import CellType
from scipy.spatial import Voronoi
from scipy.spatial.transform import Rotation
from vtkmodules.vtkCommonDataModel import vtkGenericCell
from vtkmodules.vtkFiltersSources import vtkCellTypeSource

import simgnn
from simgnn.formats.vtk import topology as vtk_topology
from simgnn.formats.vtk.topology import extract_cells
from simgnn.geometry.cell_types import CELL_TYPES, HEXAHEDRON, find_boundary_facets


def check_tiling(grid, dim=3):
    """Assert that the split cells of `grid` tile its bounding box, and return their types."""
    cells, types = extract_cells("grid", grid)
    points = np.asarray(grid.points, float)
    assert set(cells[cells >= 0]) == set(range(len(points)))
    facets = find_boundary_facets(cells, types, dim)[0]
    corners = points[np.where(facets < 0, facets[:, :1], facets), :dim]
    limits = np.stack([points.min(0), points.max(0)])[:, :dim]
    is_on_side = np.isclose(corners[:, :, None], limits, atol=1e-6).all(1)
    assert is_on_side.any((1, 2)).all()
    lengths = np.diff(limits, axis=0)[0]
    if dim == 3:
        areas = np.cross(corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1]) / 2
    else:
        areas = corners[:, 1] - corners[:, 0]
    assert np.linalg.norm(areas, axis=1).sum() == pytest.approx(2 * sum(lengths.prod() / lengths))
    rows = np.column_stack([(cells >= 0).sum(1), cells])
    sizes = pyvista.UnstructuredGrid(rows[rows >= 0], types, points).compute_cell_sizes()
    volumes = sizes["Volume" if dim == 3 else "Area"]
    assert volumes.min() > 1e-9
    assert volumes.sum() == pytest.approx(lengths.prod())
    return types


def make_uniform_grid(cell_type, order=2, size=2):
    source = vtkCellTypeSource()
    source.SetCellType(cell_type)
    source.SetCellOrder(order)
    source.SetBlocksDimensions(size, size, size)
    source.SetOutputPrecision(1)
    source.Update()
    return pyvista.wrap(source.GetOutput()).clean(tolerance=1e-6)


def make_polyhedral_grid(points, cells):
    """Build a grid from cells that are lists of faces, or lists of a hexahedron's corners."""
    rows, types = [], []
    for cell in cells:
        is_polyhedron = isinstance(cell[0], list)
        row = [len(cell), *(k for f in cell for k in (len(f), *f))] if is_polyhedron else cell
        rows += [len(row), *row]
        types.append(CellType.POLYHEDRON if is_polyhedron else CellType.HEXAHEDRON)
    return pyvista.UnstructuredGrid(rows, types, np.array(points, float))


def make_refined_grid(seed, dim):
    """Refine random cells twice in `dim` axes. Hanging nodes make their neighbours polyhedra."""
    rng, unit = np.random.default_rng(seed), np.array(pyvista.examples.cells.Hexahedron().points)
    boxes = [(4 * np.array(k), np.full(3, 4)) for k in np.ndindex(4, 4, 3 if dim == 3 else 1)]
    is_refined = rng.random((4, 4, 3)) < 0.25
    is_refined[:2, :2, :2] = True  # so that refining the first cell again keeps a 2:1 balance
    for select in (lambda low: is_refined[tuple(low // 4)], lambda low: low.max() < 4):
        divisions = [
            (low, size, np.where(select(low) & (np.arange(3) < dim), 2, 1)) for low, size in boxes
        ]
        boxes = [(low + k * (s // n), s // n) for low, s, n in divisions for k in np.ndindex(*n)]
    points = np.unique(np.concatenate([low + size * unit for low, size in boxes]), axis=0)
    points = rng.permutation(points).astype(int)
    indices = {tuple(point): k for k, point in enumerate(points.tolist())}
    lows, highs = np.array([b[0] for b in boxes]), np.array([b[0] + b[1] for b in boxes])

    def trace_face(low, high):
        axes = np.flatnonzero(high > low)
        is_inside = ((points >= low) & (points <= high)).all(1)
        nodes = np.flatnonzero(is_inside)
        return nodes[np.arctan2(*(points[nodes] - (low + high) / 2)[:, axes].T).argsort()].tolist()

    cells = []
    for low, high in zip(lows, highs, strict=True):
        overlaps = np.maximum(lows, low), np.minimum(highs, high)
        is_neighbour = (overlaps[1] >= overlaps[0]).all(1) & (
            (overlaps[1] > overlaps[0]).sum(1) == 2
        )
        faces = [
            trace_face(a, b) for a, b in zip(*(o[is_neighbour] for o in overlaps), strict=True)
        ]
        for axis, limit in itertools.product(range(3), (points.min(0), points.max(0))):
            if limit[axis] in (low[axis], high[axis]):
                faces.append(
                    trace_face(*(np.where(np.arange(3) == axis, limit, p) for p in (low, high)))
                )
        corners = [
            indices[tuple(point)] for point in (low + (high - low) * unit).astype(int).tolist()
        ]
        cells.append(corners if sum(map(len, faces)) == 24 else faces)
    return make_polyhedral_grid(points, cells)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *((f"QUADRATIC_{n}", 2) for n in ("TRIANGLE", "QUAD", "TETRA", "HEXAHEDRON", "WEDGE")),
        *((name, 2) for name in ("QUADRATIC_PYRAMID", "TRIQUADRATIC_PYRAMID", "BIQUADRATIC_QUAD")),
        *((name, 2) for name in ("TRIQUADRATIC_HEXAHEDRON", "BEZIER_TETRAHEDRON")),
        *itertools.product(
            (
                f"LAGRANGE_{n}"
                for n in ("TRIANGLE", "QUADRILATERAL", "TETRAHEDRON", "HEXAHEDRON", "WEDGE")
            ),
            (1, 3, 4),
        ),
    ],
)
def test_higher_order_mesh_stays_conforming(name, order):
    grid = make_uniform_grid(CellType[name], order)
    check_tiling(grid, grid.GetCell(0).GetCellDimension())


@pytest.mark.parametrize(
    "name",
    [
        "BiQuadraticTriangle", "QuadraticLinearQuadrilateral", "QuadraticPolygon", "TriangleStrip",
        "QuadraticLinearWedge", "BiQuadraticQuadraticWedge", "BiQuadraticQuadraticHexahedron",
        "PentagonalPrism", "HexagonalPrism", "ConvexPointSet", "CubicLine", "PolyLine",
    ],
)  # fmt: skip
def test_single_cell_keeps_its_nodes_and_size(name):
    grid = getattr(pyvista.examples.cells, name)()
    cells, types = extract_cells(name, grid)
    assert set(cells[cells >= 0]) == set(range(grid.n_points))
    rows = np.column_stack([(cells >= 0).sum(1), cells])
    parts = pyvista.UnstructuredGrid(rows[rows >= 0], types, grid.points)
    measure = ["Length", "Area", "Volume"][CELL_TYPES[types[0]].dim - 1]
    sizes = parts.compute_cell_sizes()[measure]
    assert sizes.min() > 0
    assert sizes.sum() == pytest.approx(
        np.abs(grid.triangulate().compute_cell_sizes()[measure]).sum(), rel=0.02
    )


def test_serendipity_hexahedra_conform_in_any_orientation():
    reference = vtkGenericCell.InstantiateCell(CellType.QUADRATIC_HEXAHEDRON).GetParametricCoords()
    offsets = np.reshape(reference, (-1, 3)) - 0.5
    rotations = Rotation.create_group("O").as_matrix().round()
    points = [offsets @ r + k for r, k in zip(rotations, np.ndindex(4, 3, 2), strict=True)]
    points, cells = np.unique(np.concatenate(points), axis=0, return_inverse=True)
    cell_arrays = {CellType.QUADRATIC_HEXAHEDRON: cells.reshape(-1, 20)}
    check_tiling(pyvista.UnstructuredGrid(cell_arrays, points))


def test_quadratic_tetrahedra_have_the_true_boundary(samples):
    trajectory = simgnn.open_dataset(samples.parent / "inputs/vtu_quadratic_tetrahedra")["train"][0]
    points = trajectory.position[0]
    expected = ((points == points.min(0)) | (points == points.max(0))).any(1)
    np.testing.assert_array_equal(trajectory.build_mesh().boundary[0], expected)
    assert (~expected).sum() == 259


@pytest.mark.parametrize(("seed", "dim"), [(0, 2), (1, 3), (2, 3)])
def test_hanging_nodes_stay_conforming(seed, dim):
    assert HEXAHEDRON in check_tiling(make_refined_grid(seed, dim))


def test_voronoi_polyhedra_stay_conforming():
    seeds = np.random.default_rng(0).random((30, 3))
    mirrored = [np.where(np.arange(3) == a, s - seeds, seeds) for a in range(3) for s in (0, 2)]
    diagram = Voronoi(np.concatenate([seeds, *mirrored]))
    cells = [[] for _ in seeds]
    for pair, face in zip(diagram.ridge_points, diagram.ridge_vertices, strict=True):
        offsets = diagram.vertices[face] - diagram.vertices[face].mean(0)
        normal = np.subtract(*diagram.points[pair])
        angles = np.arctan2(np.cross(offsets[0], offsets) @ normal, offsets @ offsets[0])
        for index in pair[pair < len(seeds)]:
            cells[index].append(np.array(face)[angles.argsort()].tolist())
    check_tiling(make_polyhedral_grid(diagram.vertices, cells).clean())


def test_pieces_of_one_grid_are_split_identically_on_their_seam():
    grid = make_refined_grid(1, 3)
    is_left = grid.cell_centers().points[:, 0] < 8
    joined = grid.extract_cells(is_left).merge(grid.extract_cells(~is_left), merge_points=False)
    cells, types = extract_cells("pieces", joined)
    points, inverse = np.unique(joined.points, axis=0, return_inverse=True)
    cells = np.append(inverse, -1)[cells]
    rows = np.column_stack([(cells >= 0).sum(1), cells])
    check_tiling(pyvista.UnstructuredGrid(rows[rows >= 0], types, points))


def test_polygons_with_equal_connectivity_are_split_by_their_own_shapes():
    corners = np.array([(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)], float)  # concave
    for shift in range(6):
        points = np.insert(np.roll(corners, shift, axis=0), 2, 0, axis=1)
        grid = pyvista.UnstructuredGrid([6, *range(6)], [CellType.POLYGON], points)
        triangles = points[extract_cells("polygon", grid)[0]]
        areas = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2
        assert np.abs(areas).sum() == 3


def test_frames_of_a_moving_mesh_share_one_split(monkeypatch):
    grid = make_refined_grid(3, 3)
    expected = extract_cells("first", grid)[0]
    monkeypatch.delattr(vtk_topology, "split_polyhedra")
    for frame in (grid.copy(), grid.rotate_z(100).scale([1, 2, 1])):
        np.testing.assert_array_equal(extract_cells("later", frame)[0], expected)


@pytest.mark.parametrize(
    ("cell_type", "size"),
    [(CellType.QUADRATIC_TETRA, 9), (CellType.LAGRANGE_HEXAHEDRON, 2), (CellType.POLYGON, 2)],
)
def test_wrong_node_count_is_rejected(cell_type, size):
    grid = pyvista.UnstructuredGrid([size, *range(size)], [cell_type], np.eye(9, 3))
    with pytest.raises(simgnn.InputError, match="cell"):
        extract_cells("grid", grid)
