"""Mesh cells, boundaries, derivatives, contact edges, coarsening and interpolation."""

import numpy as np
import pytest
import torch
from synthetic import make_grid_mesh

import simgnn
from simgnn import InputError, Trajectory
from simgnn.geometry.box import Box
from simgnn.geometry.cell_types import PYRAMID, QUAD, TETRAHEDRON, WEDGE
from simgnn.geometry.interpolation import build_interpolation_matrix
from simgnn.geometry.mesh_coarsening import build_mesh_levels
from simgnn.kernels.grid import Level, apply_grid_unet
from simgnn.kernels.mesh_batch import MeshBatch
from simgnn.kernels.stencil import apply_stencil

GRID_MESHES = [((5, 4), False), ((5, 4), True), ((4, 4, 3), False), ((4, 4, 3), True)]


def build_mesh(points, cells, **kwargs):
    return Trajectory(points[None], cells=np.array(cells), **kwargs).build_mesh()


@pytest.mark.parametrize(("counts", "simplices"), GRID_MESHES)
def test_boundary_mask_and_normals_match_box_faces(counts, simplices):
    points, cells = make_grid_mesh(counts, simplices, 0.05)
    is_boundary, normals = build_mesh(points, cells).boundary
    face_signs = (points == 1).astype(int) - (points == 0)
    np.testing.assert_array_equal(is_boundary, face_signs.any(1))
    is_not_corner = np.abs(face_signs).sum(1) < 2
    np.testing.assert_allclose(normals[is_not_corner], face_signs[is_not_corner], atol=1e-12)
    assert (np.sign(normals.round(9)) == face_signs).all()


def test_mesh_edges_exclude_cell_diagonals():
    cube = make_grid_mesh((2, 2, 2))
    assert len(build_mesh(*make_grid_mesh((2, 2))).edges) == 2 * 4
    assert len(build_mesh(*cube).edges) == 2 * 12
    for corners, cell_type, edge_count in (
        ([0, 1, 2, 4, 5, 6], WEDGE, 9),
        ([0, 1, 2, 3, 4], PYRAMID, 8),
    ):
        mesh = build_mesh(cube[0], cube[1][:, corners])
        assert (mesh.types.tolist(), len(mesh.edges)) == ([cell_type], 2 * edge_count)


def test_quads_and_tetrahedra_are_distinguished_in_3d():
    points, quads = make_grid_mesh((8, 8))
    curved = np.column_stack([points, 0.3 * np.sin(3 * points[:, 0]) * points[:, 1]])
    assert set(build_mesh(curved, quads).types) == {QUAD}
    assert set(build_mesh(*make_grid_mesh((3, 3, 3), True)).types) == {TETRAHEDRON}


def test_padded_and_collapsed_cells_give_equal_meshes():
    points, quads = make_grid_mesh((3, 2))
    a, b, c, d = quads[1]
    mixed = build_mesh(points, [quads[0], [a, b, c, -1], [a, c, d, -1]])
    collapsed = build_mesh(points, [quads[0], [a, b, c, c], [a, a, c, d]])
    assert len(mixed.edges) == 2 * 8
    np.testing.assert_array_equal(mixed.edges.senders, collapsed.edges.senders)
    np.testing.assert_allclose(mixed.boundary[1], collapsed.boundary[1], atol=1e-12)


@pytest.mark.parametrize("cell", [[0, 1, 4], [0, 1, -1], [-1, 1, 2], [0, 1, -2]])
def test_out_of_range_node_index_error_names_the_cell(cell):
    with pytest.raises(InputError, match=r"from 0 to 3.*cell 1 is"):
        build_mesh(make_grid_mesh((2, 2))[0], [[0, 1, 2], cell])


@pytest.mark.parametrize(("counts", "simplices"), GRID_MESHES)
@pytest.mark.parametrize("fused", [True, False])
def test_stencil_is_exact_for_linear_field(counts, simplices, fused):
    mesh, gradient = (
        build_mesh(*make_grid_mesh(counts, simplices, 0.05)),
        [2.0, -3.0, 0.5][: len(counts)],
    )
    values = torch.from_numpy(mesh.rest @ gradient + 7)[:, None]
    batch = MeshBatch([mesh])
    derivatives = apply_stencil(
        values, torch.from_numpy(mesh.stencil), batch.edges, batch.rest_domain, fused=fused
    )
    np.testing.assert_allclose(
        derivatives[..., 0], np.tile([*gradient, 0], (len(values), 1)), atol=1e-9
    )


def test_laplacian_is_exact_for_quadratic_field():
    mesh = build_mesh(*make_grid_mesh((6, 6)))
    values = torch.from_numpy(np.square(mesh.rest).sum(1, keepdims=True))
    batch = MeshBatch([mesh])
    derivatives = apply_stencil(
        values, torch.from_numpy(mesh.stencil), batch.edges, batch.rest_domain
    )
    np.testing.assert_allclose(derivatives[~mesh.boundary[0], 2, 0], 4)


@pytest.mark.parametrize(
    ("gap", "radius", "expected_edge_count"), [(0.01, 0.02, 18), (0.05, 0.02, 0), (1, 0.11, 0)]
)
@pytest.mark.parametrize("folds_only", [True, False])
def test_contact_edges_exclude_mesh_edges(gap, radius, expected_edge_count, folds_only):
    points, cells = make_grid_mesh((3, 3), True)
    sheets = np.concatenate([np.insert(0.2 * points, 2, z, axis=1) for z in (0, gap)])
    mesh = build_mesh(sheets, np.concatenate([cells, cells + 9]))
    edges = mesh.find_contacts(
        sheets, radius, Box.open(3), min_rest_distance=2 * radius * folds_only
    )
    assert len(edges) == expected_edge_count
    assert (np.abs(edges.senders - edges.receivers) == 9).all()


def test_folded_sheet_has_self_contact_edges():
    points, cells = make_grid_mesh((11, 2), True)
    x, y = points.T
    folded = np.stack([np.abs(x - 0.5), y, 0.01 * np.sign(x - 0.5)], 1)
    edges = build_mesh(points, cells).find_contacts(
        folded, 0.03, Box.open(3), min_rest_distance=0.06
    )
    np.testing.assert_allclose(x[edges.senders] + x[edges.receivers], np.ones(20))


@pytest.mark.parametrize("connected", [False, True])
def test_coarse_levels_do_not_propagate_across_gap(connected):
    """Use two strips 0.1 edge lengths apart. If `connected`, a cell links their far ends."""
    points, cells = make_grid_mesh((161, 4), True)
    points = points * [160, 3]
    all_points = np.concatenate([points, points + np.array([0, 3.1])])
    bridge = [[len(points) - 1, len(points) - 5, 2 * len(points) - 4]] * connected
    mesh = build_mesh(all_points, [*cells, *(cells + len(points)), *bridge])
    grid_levels = build_mesh_levels(all_points / 2 + 0.3, mesh.edges, np.zeros(2), 3)
    levels = [Level(*map(torch.from_numpy, vars(level).values())) for level in grid_levels]
    generator = torch.Generator().manual_seed(0)
    filters = 0.01 * torch.rand(5, 9 * 16, 16, generator=generator, dtype=torch.float64)
    impulse = torch.zeros(len(all_points), 16, dtype=torch.float64)
    impulse[3] = 1
    has_response = apply_grid_unet(impulse, levels, filters).any(1).numpy()
    assert all_points[has_response, 0].max() > 15
    assert not has_response[len(points) :].any()


@pytest.mark.parametrize(("counts", "simplices"), GRID_MESHES)
def test_interpolation_is_exact_for_linear_field(counts, simplices):
    mesh = build_mesh(*make_grid_mesh(counts, simplices, 0.05))
    query_points = np.random.default_rng(0).random((200, len(counts)))
    np.testing.assert_allclose(
        build_interpolation_matrix(mesh, query_points) @ mesh.rest, query_points, atol=1e-12
    )


def test_remeshed_frames_are_interpolated_without_padding():
    frames = []
    for time, counts in enumerate([(2, 2), (3, 3), (2, 2)]):
        points, cells = make_grid_mesh(counts, True)
        frames.append(Trajectory(points[None], fields={"f": [points @ [1, 2] + time]}, cells=cells))
    assert [len(frame.cells) for frame in frames] == [2, 8, 2]
    resampled = simgnn.on_one_mesh(frames)
    assert "interpolated" in resampled.declared.notes[0]
    expected = resampled.position[0] @ [1, 2] + np.arange(3)[:, None]
    np.testing.assert_allclose(resampled.fields["f"][..., 0], expected, atol=1e-12)
    assert resampled.nodes == 9
