"""Test the OpenFOAM reader, and the reduction of meshes that are one cell thick to 2D."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from openfoam_writer import CaseWriter, compute_temperature
from test_cell_splitting import make_refined_grid

import simgnn
from simgnn import InputError
from simgnn.formats.assembly.flat_axis import drop_flat_axis
from simgnn.formats.vtk.topology import extract_cells

EMPTY = {"back": "empty", "front": "empty"}
CYCLIC_X = {"left": "cyclic", "right": "cyclic"}


def load_case(path, **settings):
    return simgnn.open_dataset(path, {f"data.{k}": v for k, v in settings.items()})["train"][0]


def get_notes(trajectory):
    return " ".join(trajectory.declared.notes)


def check_temperature(trajectory, counts=(6, 3, 1), times=(0, 0.1, 0.2, 0.3)):
    """Compare the nodes that are inside or on the floor with their exact values."""
    points = np.pad(trajectory.position[0], ((0, 0), (0, 3 - trajectory.dim)), constant_values=0.5)
    is_inside = ((points > 0) & (points < counts)).all(1)
    expected = [compute_temperature(points[is_inside], time) for time in times]
    np.testing.assert_allclose(trajectory.fields["T"][:, is_inside, 0], expected, rtol=1e-6)
    is_floor = (points[:, 1] == 0) & ((points > 0) & (points < counts))[:, ::2].all(1)
    assert is_floor.any() and (trajectory.fields["T"][:, is_floor] == -1).all()


@pytest.mark.parametrize("encoding", ["ascii", "binary", "gzip"])
def test_case_without_system_directory_is_read(tmp_path, encoding):
    trajectory = load_case(CaseWriter(encoding=encoding).write_case(tmp_path))
    check_temperature(trajectory)
    assert (trajectory.dim, trajectory.nodes, trajectory.dt) == (2, 28, 0.1)
    names = trajectory.declared.type_names
    assert [names[k] for k in trajectory.node_type[[0, 1, 4, 5]]] == [
        "floor + left",
        "left",
        "floor",
        "interior",
    ]


@pytest.mark.parametrize(
    ("counts", "patch_types", "encoding", "has_addressing"),
    [
        ((6, 3, 1), EMPTY, "gzip", True),
        ((6, 3, 3), {}, "binary", True),
        ((6, 3, 3), CYCLIC_X, "ascii", False),
        ((6, 3, 1), EMPTY | CYCLIC_X, "ascii", True),
    ],
)
def test_decomposed_case_equals_reconstructed(
    tmp_path, counts, patch_types, encoding, has_addressing
):
    writer = CaseWriter(counts, patch_types, encoding, has_addressing=has_addressing)
    expected = load_case(writer.write_case(tmp_path / "whole"))
    writer.write_case(tmp_path / "pieces", times=[0])
    actual = load_case(replace(writer, processor_count=3).write_case(tmp_path / "pieces"))
    check_temperature(actual, counts)
    for name in ("position", "cell_types", "node_type", "periodic", "bounds"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    np.testing.assert_array_equal(np.sort(actual.cells), np.sort(expected.cells))
    np.testing.assert_array_equal(actual.fields["T"], expected.fields["T"])
    assert actual.declared.type_names == expected.declared.type_names


def test_serial_start_and_parallel_continuation_are_one_trajectory(tmp_path):
    CaseWriter().write_case(tmp_path, times=[0, 0.1])
    CaseWriter(processor_count=2).write_case(tmp_path, times=[0.1, 0.2, 0.3])
    check_temperature(load_case(tmp_path))


def test_missing_processor_and_collated_output_are_rejected(tmp_path):
    CaseWriter(processor_count=3).write_case(tmp_path)
    (tmp_path / "processor2").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="processor2 is missing"):
        load_case(tmp_path)
    (tmp_path / "processors3/0.4").mkdir(parents=True)
    with pytest.raises(InputError, match=r"collated.*reconstructPar"):
        load_case(tmp_path)


@pytest.mark.parametrize("processor_count", [0, 2])
def test_region_is_selected_by_part(tmp_path, processor_count):
    CaseWriter().write_mesh(tmp_path / "constant")  # the mesh before it was split
    CaseWriter(region="air", processor_count=processor_count).write_case(tmp_path)
    check_temperature(load_case(tmp_path))
    CaseWriter((4, 2, 2), {}, region="steel", processor_count=processor_count).write_case(tmp_path)
    for settings in ({}, {"part": "water"}):
        with pytest.raises(InputError, match=r"data\.part to one of: air, steel"):
            load_case(tmp_path, **settings)
    steel = load_case(tmp_path, part="steel")
    check_temperature(steel, (4, 2, 2))
    assert steel.nodes == 45 and "data.part=air" in get_notes(steel)


def test_stray_time_is_left_out(samples):
    trajectory = load_case(samples.parent / "inputs/foam_partial_time")
    assert (trajectory.fields["T"].shape, trajectory.dt) == ((8, 25, 1), 0.1)
    assert "0.001" in get_notes(trajectory) and "level" in get_notes(trajectory)


def test_times_and_fields_of_function_objects_are_left_out(tmp_path):
    writer = CaseWriter()
    writer.write_case(tmp_path)
    for step in range(13):  # more often than the solver writes
        writer.write_uniform_field(tmp_path / f"{step / 40:g}/Q", str(step))
    for time in (0.1, 0.2, 0.3):
        writer.write_file(tmp_path / f"{time}/uniform/time", "dictionary", b"")
    writer.write_uniform_field(tmp_path / "0.3/TMean", "1")
    trajectory = load_case(tmp_path)
    check_temperature(trajectory)
    np.testing.assert_array_equal(trajectory.fields["Q"][:, 5, 0], [0, 4, 8, 12])
    assert "TMean" in get_notes(trajectory) and "9 times" in get_notes(trajectory)


@pytest.mark.parametrize("length", [0, 150, -40])
def test_truncated_last_time_is_left_out(tmp_path, length):
    path = CaseWriter().write_case(tmp_path) / "0.3/T"
    path.write_bytes(path.read_bytes()[:length])
    trajectory = load_case(tmp_path)
    check_temperature(trajectory, times=[0, 0.1, 0.2])
    assert "Time 0.3 is left out" in get_notes(trajectory)
    shutil.copytree(tmp_path / "0.2", tmp_path / "0.4")
    with pytest.raises(InputError, match=r"time 0\.3"):
        load_case(tmp_path)


@pytest.mark.parametrize("directive", ["", '#includeEtc "caseDicts/setConstraintTypes"\n'])
def test_initial_fields_may_omit_constraint_patches(tmp_path, directive):
    path = CaseWriter(patch_types=EMPTY | CYCLIC_X).write_case(tmp_path) / "0/T"
    entry = "left {type cyclic;}\n"
    path.write_text(text := path.read_text().replace(entry, directive))
    check_temperature(load_case(tmp_path))
    assert path.read_text() == text
    path.write_text(text.replace("floor", '#includeEtc "other"\nfloor'))
    check_temperature(load_case(tmp_path), times=[0.1, 0.2, 0.3])


def test_moving_mesh_follows_its_points(tmp_path):
    writer = CaseWriter()
    start = load_case(writer.write_case(tmp_path)).position[0]
    points = np.argwhere(np.ones((7, 4, 2))).astype(float)
    for step in (1, 2, 3):
        moved = writer.format_list(points * [1 + step, 1, 1])
        writer.write_file(tmp_path / f"0.{step}/polyMesh/points", "vectorField", moved)
    expected = [start * [1 + step, 1] for step in range(4)]
    np.testing.assert_array_equal(load_case(tmp_path).position, expected)


def test_cloud_is_named_and_selected_by_part(samples):
    case = samples.parent / "inputs/foam_lagrangian"
    assert "data.part=cloud" in get_notes(load_case(case))
    expected = [[(0.1 * (1 + frame), y) for y in (0.2, 0.4, 0.6)] for frame in range(6)]
    np.testing.assert_allclose(load_case(case, part="cloud").position, expected, rtol=1e-6)


def test_particles_keep_their_identity_across_processors(tmp_path):
    writer = CaseWriter(patch_types=EMPTY | CYCLIC_X, processor_count=2)
    writer.write_case(tmp_path)
    ids, processors = np.array([0, 1, 0]), np.array([0, 0, 1])
    position = np.array([[(x + t, x, 0.5) for x in (0.5, 1.5, 2.5)] for t in range(4)])
    for frame, rank in np.ndindex(4, 2):
        rows = np.flatnonzero((position[frame, :, 0] > 3) == rank)[::-1]
        directory = tmp_path / f"processor{rank}/{frame / 10:g}"
        if len(rows):
            writer.write_cloud(directory, position[frame, rows], ids[rows], processors[rows])
    trajectory = load_case(tmp_path, part="spray")
    np.testing.assert_array_equal(trajectory.position, position[..., :2])
    np.testing.assert_array_equal(trajectory.fields["d"], [[[0], [1], [10]]])
    assert trajectory.periodic.tolist() == [True, False]


def test_cyclic_patches_become_a_periodic_axis(samples):
    trajectory = load_case(samples.parent / "inputs/foam_cyclic")
    mesh, position = trajectory.build_mesh(), trajectory.position[0]
    assert (trajectory.periodic.tolist(), trajectory.nodes) == ([True, False], 20)
    np.testing.assert_array_equal(mesh.boundary[0], np.isin(position[:, 1], position[[0, -1], 1]))
    np.testing.assert_allclose(mesh.lengths, np.ptp(trajectory.bounds[0]) / 4)
    # The cells on the two sides of the seam are 0.707 and -0.707.
    np.testing.assert_allclose(trajectory.fields["T"][0, position[:, 0] == 0], 0, atol=1e-7)


def test_cyclic_patches_two_cells_apart_stay_boundaries(tmp_path):
    trajectory = load_case(CaseWriter((2, 6, 1), EMPTY | CYCLIC_X).write_case(tmp_path))
    assert (trajectory.periodic, trajectory.nodes) == (None, 21)
    assert "left, right are read as boundaries" in get_notes(trajectory)


def test_mesh_with_three_periodic_axes_has_no_boundary(tmp_path):
    sides = dict.fromkeys(["left", "right", "floor", "lid", "back", "front"], "cyclic")
    trajectory = load_case(CaseWriter((3, 4, 5), sides).write_case(tmp_path))
    np.testing.assert_array_equal(trajectory.bounds, [[0, 3], [0, 4], [0, 5]])
    assert (trajectory.build_mesh().degrees == 6).all() and trajectory.nodes == 60
    assert trajectory.fields["T"][0, 0, 0] == compute_temperature(np.array([1.5, 2, 2.5]), 0)


@pytest.mark.parametrize("layer_count", [1, 2])
def test_empty_patches_make_a_case_with_vorticity_2d(tmp_path, layer_count):
    writer = CaseWriter((6, 3, layer_count))
    writer.write_case(tmp_path)
    for time in (0, 0.1, 0.2, 0.3):
        writer.write_uniform_field(tmp_path / f"{time}/U", "(1 2 0)")
        writer.write_uniform_field(tmp_path / f"{time}/vorticity", "(0 0 3)")
    trajectory = load_case(tmp_path)
    check_temperature(trajectory)
    assert trajectory.position.shape == (1, 28, 2)
    assert (trajectory.fields["U"] == [1, 2]).all()
    assert (trajectory.fields["vorticity"] == [0, 0, 3]).all()


def test_slab_with_different_faces_stays_3d(samples):
    trajectory = load_case(samples.parent / "inputs/slab_two_faces")
    assert trajectory.dim == 3
    assert trajectory.fields["T"].max() == pytest.approx(403)


@pytest.mark.parametrize(("difference", "expected_dim"), [(0, 2), (0.01, 3)])
def test_refined_slab_is_flattened_only_if_its_faces_are_equal(difference, expected_dim):
    grid = make_refined_grid(0, 2)
    points, (cells, types) = np.array(grid.points), extract_cells("slab", grid)
    vorticity = np.stack([points[:, :1] * [0, 0, k] for k in range(3)])
    vorticity[-1, points[:, 2].argmax(), 2] += difference
    slab = simgnn.Trajectory(points[None], cells=cells, cell_types=types, fields={"w": vorticity})
    result = drop_flat_axis(slab)
    assert result.dim == expected_dim
    if expected_dim == 2:
        plane = result.position[0]
        np.testing.assert_array_equal(result.fields["w"][2], plane[:, :1] * [0, 0, 2])
        np.testing.assert_array_equal(result.build_mesh().boundary[0], (plane % 16 == 0).any(1))
        assert 2 * len(plane) == len(points)


def test_symmetry_plane_does_not_alter_wall_values(tmp_path):
    writer = CaseWriter(patch_types=EMPTY | {"left": "symmetryPlane"})
    trajectory = load_case(writer.write_case(tmp_path))
    assert trajectory.declared.type_names[trajectory.node_type[0]] == "floor + left"
    assert (trajectory.fields["T"][:, 0] == -1).all()


def test_initial_particles_need_no_identifiers(tmp_path):
    writer = CaseWriter()
    writer.write_case(tmp_path, times=range(3))
    position = np.eye(3) + np.arange(3)[:, None, None]
    for time, ids in enumerate(np.array([[0, 1, 2], [2, 0, 1], [1, 2, 0]])):
        writer.write_cloud(tmp_path / str(time), position[time, ids], ids, 0 * ids)
    for path in list(tmp_path.glob("0/lagrangian/spray/orig*")):
        path.unlink()
    np.testing.assert_array_equal(load_case(tmp_path, part="spray").position, position)
    (tmp_path / "1/lagrangian/spray/positions").write_text(
        "FoamFile {format ascii; class Cloud<parcel>; object positions;} 1((0.1 0.2 0.3 0.4) 0 1 2)"
    )
    with pytest.raises(InputError, match="barycentric"):
        load_case(tmp_path, part="spray")


def test_mesh_in_a_time_directory_replaces_the_constant_one(tmp_path):
    CaseWriter((2, 2, 2), {}).write_mesh(tmp_path / "constant")
    writer = CaseWriter()
    writer.write_case(tmp_path / "source", times=[1, 2, 3])
    for time in "123":
        (tmp_path / "source" / time).rename(tmp_path / time)
    writer.write_mesh(tmp_path / "1")
    trajectory = load_case(tmp_path)
    check_temperature(trajectory, times=[1, 2, 3])
    assert trajectory.position.shape == (1, 28, 2)


def test_impossible_cell_label_is_rejected_before_vtk_allocates_it(tmp_path):
    path = CaseWriter().write_case(tmp_path) / "constant/polyMesh/owner"
    path.write_text(path.read_text().replace("(0\n", "(3000000\n"))
    with pytest.raises(InputError, match="cell 3000000, but has 81 faces"):
        load_case(tmp_path)
