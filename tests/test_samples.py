"""Compare the readers' output on third-party files with independently read values."""

import json
import shutil

import h5py
import numpy as np
import pytest
import pyvista
from writers import write_mesh_records

import simgnn
from simgnn import InputError
from simgnn.formats.gns import Metadata


def load_first_trajectory(path):
    return simgnn.open_dataset(path).entries[0].read()


def test_vtk_frames_match_hdf5_copy_and_period_is_inferred(samples):
    frames, packed = (
        load_first_trajectory(samples / "heated_channel_vtk"),
        load_first_trajectory(samples / "heated_channel"),
    )
    np.testing.assert_allclose(frames.position, packed.position[:26], atol=1e-7)
    np.testing.assert_allclose(frames.fields["temp"], packed.fields["temperature"][:26], atol=1e-6)
    np.testing.assert_array_equal(frames.node_type, packed.node_type)
    assert frames.box.period.tolist() == [1, 0]


def test_record_matches_rollout_reference(samples):
    data = simgnn.open_dataset(samples / "deepmind_sand")
    record, rollout = (
        data["train"][0],
        load_first_trajectory(samples / "deepmind_sand" / "rollout_test_s0.pkl"),
    )
    assert (record.position.shape, record.dt, len(data.entries)) == ((321, 256, 2), 0.0025, 1)
    np.testing.assert_array_equal(rollout.reference.position, record.position[:320])
    assert rollout.first_predicted == 6
    assert (rollout.position[6:] != record.position[6:320]).any()


def test_published_metadata_files_parse(samples):
    for file in (samples / "deepmind_metadata").glob("*/metadata.json"):
        assert Metadata.load_sidecar(file).dt == json.loads(file.read_text())["dt"]


def test_record_loads_with_published_plate_metadata(samples, tmp_path):
    rest_position = np.vstack([np.zeros(3), np.eye(3)]).astype(np.float32)
    world_position = rest_position + np.linspace(0, 1, 400, dtype=np.float32)[:, None, None]
    arrays = {"cells": np.arange(4, dtype=np.int32)[None, None], "mesh_pos": rest_position[None]}
    write_mesh_records(
        tmp_path, arrays | {"node_type": np.zeros((1, 4, 1), np.int32), "world_pos": world_position}
    )
    shutil.copy(samples / "meshgraphnets_meta" / "plate_meta.json", tmp_path / "meta.json")
    plate = load_first_trajectory(tmp_path)
    np.testing.assert_array_equal(plate.position, world_position)
    assert (plate.dt, plate.cells.tolist()) == (1, [[0, 1, 2, 3]])


def test_cbgeo_leaf_positions_are_within_bounds(samples):
    leaf = load_first_trajectory(samples / "cbgeo_leaf")
    assert (leaf.position.shape, leaf.position.dtype, leaf.dt) == ((100, 428, 3), np.float64, 0.01)
    assert set(leaf.node_type.tolist()) == {1, 3}
    low, high = leaf.position.min((0, 1)), leaf.position.max((0, 1))
    assert (low > leaf.bounds[:, 0] - 0.1).all() and (high < leaf.bounds[:, 1] + 0.1).all()


def test_cylinder_vtu_and_xdmf_match(samples):
    vtu, xdmf = (
        load_first_trajectory(samples / "cylinder_vtu"),
        load_first_trajectory(samples / "cylinder_xdmf"),
    )
    raw = pyvista.read(samples / "cylinder_vtu" / "cylinder_5.vtu")
    for trajectory in (vtu, xdmf):
        np.testing.assert_array_equal(trajectory.position, raw.points[None, :, :2])
        np.testing.assert_array_equal(trajectory.fields["velocity"][5, :, 1], raw["velocity_y"])
        np.testing.assert_array_equal(trajectory.cells, raw.cell_connectivity.reshape(-1, 3))


def test_xdmf_steps_match_heavy_data(samples):
    trajectory = load_first_trajectory(samples / "dolfinx_xdmf")
    with h5py.File(samples / "dolfinx_xdmf" / "no_checkpoint.h5") as file:
        expected = [file[f"VisualisationVector/{step}"][()] for step in range(5)]
        np.testing.assert_array_equal(trajectory.cells, file["Mesh/0/mesh/topology"])
    np.testing.assert_allclose(trajectory.fields["f_5"], expected, rtol=1e-6)


def test_vtkhdf_loads_all_steps_of_both_partitions(samples):
    trajectory = load_first_trajectory(samples / "vtkhdf")
    with h5py.File(samples / "vtkhdf" / "warping_spheres.vtkhdf") as file:
        root = file["VTKHDF"]
        name, times = next(iter(trajectory.fields)), root["Steps/Values"][()]
        start = root[f"Steps/PointDataOffsets/{name}"][99]
        expected = root[f"PointData/{name}"][start : start + 1684]
    assert (trajectory.frames, trajectory.nodes) == (100, 1684)
    assert trajectory.dt == pytest.approx(times[1] - times[0], rel=1e-5)
    np.testing.assert_array_equal(trajectory.fields[name][99, :, 0], expected)


@pytest.mark.parametrize(
    ("directory", "pattern", "id_name", "axes"),
    [("dualsphysics", "*67.vtk", "Idp", [0, 2]), ("splishsplash", "*_26_*", "id", [0, 1, 2])],
)
def test_reordered_rows_are_aligned_by_id(samples, directory, pattern, id_name, axes):
    trajectory, raw = (
        load_first_trajectory(samples / directory),
        pyvista.read(next((samples / directory).glob(pattern))),
    )
    np.testing.assert_array_equal(
        trajectory.position[-1], raw.points[np.argsort(raw[id_name])][:, axes]
    )
    assert id_name not in trajectory.fields


def test_lammps_dump_is_aligned_and_periodic(samples):
    trajectory = load_first_trajectory(samples / "lammps")
    np.testing.assert_array_equal(trajectory.position[0, 6], [-1.97271, -1.40362, -1.77257])
    assert trajectory.position.shape == (100, 108, 3)
    np.testing.assert_allclose(trajectory.box.period, 5.2)


def test_csv_frames_are_in_numeric_order(samples):
    trajectory = load_first_trajectory(samples / "csv_frames")
    for frame in (2, 10):
        raw = np.loadtxt(
            samples / "csv_frames" / f"particles_{frame}.csv", delimiter=",", skiprows=1
        )
        np.testing.assert_array_equal(trajectory.position[frame], raw[:, :3])
        np.testing.assert_array_equal(trajectory.fields["velocity"][frame], raw[:, 3:6])


@pytest.mark.parametrize(
    ("directory", "message"),
    [
        ("liggghts_bad", "timestep 1000.*2737 rows.*2253"),
        ("cbgeo_checkpoint", "51 node inputs.*4 outputs"),
        ("deepmind_metadata", "only metadata"),
        ("meshgraphnets_meta", "only metadata"),
    ],
)
def test_invalid_source_error_reports_cause(samples, directory, message):
    with pytest.raises(InputError, match=message):
        load_first_trajectory(samples / directory)
