"""Test the roles of arrays in NumPy and HDF5 files, and messages on unknown HDF5 layouts."""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from synthetic import SMALL_MODEL, make_falling_block, make_heat_trajectory
from writers import load_trajectory

import simgnn
from simgnn import InputError

POSITION = make_falling_block(frames=20).position
MESH = make_heat_trajectory(frames=20)
NOISE = np.random.default_rng(0).random((20, 2))


def write_arrays(directory, layout, **arrays):
    if layout == "LagrangeBench":
        (directory / "metadata.json").write_text("{}")
        with h5py.File(directory / "train.h5", "w") as file:
            file.create_group("0").update(position=POSITION, particle_type=[0] * 36, **arrays)
    elif layout == "MeshGraphNets":
        geometry = {"mesh_pos": MESH.position[0], "cells": MESH.cells}
        np.savez(directory / "a.npz", **geometry, **MESH.fields, **arrays)
    else:
        np.savez(directory / "a.npz", position=POSITION, **arrays)
    return directory


LAYOUTS = pytest.mark.parametrize("layout", ["NumPy", "LagrangeBench", "MeshGraphNets"])


@LAYOUTS
def test_series_are_totals_unless_they_drive_the_simulation(tmp_path, layout):
    switch = np.where(np.arange(20) < 9, 0, 0.5)
    arrays = {"kinetic_energy": NOISE[:, 0], "dragForce": NOISE, "gravity": NOISE, "push": switch}
    extras = {"work": NOISE[1:, 0], "viscosity": 2.0, "wind": [1, 2]}
    trajectory = load_trajectory(write_arrays(tmp_path, layout, **arrays, **extras))
    assert (set(trajectory.totals), set(trajectory.parameters)) == (
        {"kinetic_energy", "dragForce"},
        {"gravity", "push", "viscosity", "wind"},
    )
    for name, values in arrays.items():
        actual = (trajectory.totals | trajectory.parameters)[name]
        np.testing.assert_array_equal(actual, values.reshape(20, -1))
    assert "'work' is left out" in " ".join(trajectory.declared.notes)


@LAYOUTS
def test_unknown_series_requires_setting(tmp_path, layout):
    write_arrays(tmp_path, layout, signal=NOISE[:, 0])
    with pytest.raises(InputError, match=r"data\.arrays\.signal=parameter"):
        load_trajectory(tmp_path)
    for role in ("parameter", "total"):
        trajectory = load_trajectory(tmp_path, {"data.arrays.signal": role})
        np.testing.assert_array_equal(getattr(trajectory, f"{role}s")["signal"], NOISE[:, :1])


def test_series_that_follows_state_is_total(tmp_path):
    level = 3 * POSITION[..., 1].max(1) + 1
    trajectory = load_trajectory(write_arrays(tmp_path, "NumPy", level=level))
    np.testing.assert_array_equal(trajectory.totals["level"].ravel(), level)


def test_equal_frame_and_node_counts_do_not_turn_series_into_field(tmp_path):
    arrays = {"position": POSITION[:, :20], "energy": NOISE[:, 0], "radius": NOISE[:, 1]}
    np.savez(tmp_path / "a.npz", **arrays, time=np.arange(20) / 4)
    trajectory = load_trajectory(tmp_path)
    assert (list(trajectory.totals), list(trajectory.fields)) == (["energy"], ["radius"])
    assert trajectory.dt == 0.25
    np.savez(tmp_path / "a.npz", **arrays, q=NOISE[:, 0])
    with pytest.raises(InputError, match=r"data\.arrays\.q=field"):
        load_trajectory(tmp_path)
    assert load_trajectory(tmp_path, {"data.arrays.q": "field"}).fields["q"].shape == (1, 20, 1)


def test_true_energy_does_not_change_rollout(tmp_path):
    write_arrays(tmp_path, "NumPy", kinetic_energy=NOISE[:, 0])
    simulator = simgnn.train(tmp_path / "a.npz", tmp_path / "run", steps=2, settings=SMALL_MODEL)
    expected = simulator.rollout(load_trajectory(tmp_path / "a.npz")).position
    write_arrays(tmp_path, "NumPy", kinetic_energy=NOISE[:, 1])
    actual = simulator.rollout(load_trajectory(tmp_path / "a.npz")).position
    np.testing.assert_array_equal(actual, expected)


def test_series_follow_dropped_and_resampled_frames(tmp_path):
    times = np.cumsum(0.07 + 0.06 * NOISE[:, 0])
    times[8] = times[7]  # a repeated frame
    np.savez(tmp_path / "a.npz", position=POSITION, time=times, energy=2 * times, gravity=3 * times)
    trajectory = load_trajectory(tmp_path)
    expected = times[0] + trajectory.dt * np.arange(trajectory.frames)[:, None]
    np.testing.assert_allclose(trajectory.totals["energy"], 2 * expected)
    np.testing.assert_allclose(trajectory.parameters["gravity"], 3 * expected)


@pytest.mark.parametrize("is_sequence", [False, True])
def test_temperature_is_not_replaced_and_unused_arrays_are_named(tmp_path, is_sequence):
    temperature, extras = 300 + POSITION[..., 1], {"title": "drop", "config": {"a": 1}}
    arrays = {"x": POSITION, "T": temperature, "t": np.arange(20) / 4, "p": -temperature}
    arrays["wet"] = POSITION[..., 1] < POSITION[0, 0, 1]
    for frame in range(20) if is_sequence else [slice(None)]:
        name = f"{frame}.npz" if is_sequence else "a.npz"
        np.savez(
            tmp_path / name, **{k: v[frame] for k, v in arrays.items()}, **extras, grid=np.eye(7)
        )
    trajectory = load_trajectory(tmp_path)
    for name in ("T", "p", "wet"):
        np.testing.assert_array_equal(trajectory.fields[name][..., 0], arrays[name])
    notes = " ".join(trajectory.declared.notes)
    assert trajectory.dt == 0.25 and all(
        f"'{name}' is left out" in notes for name in [*extras, "grid"]
    )


def test_mesh_archive_takes_frame_time_from_times(tmp_path):
    assert (
        load_trajectory(write_arrays(tmp_path, "MeshGraphNets", time=np.arange(20) * 0.3)).dt == 0.3
    )


def test_quantities_without_position_are_not_trajectories(tmp_path):
    np.savez(tmp_path / "a.npz", centers=POSITION, velocity=POSITION)
    with pytest.raises(InputError, match=r"no array named 'position'.*centers, velocity"):
        load_trajectory(tmp_path)


def test_directory_and_archive_listings_are_not_repeated_for_each_trajectory(tmp_path, monkeypatch):
    for index in range(70):
        np.savez(tmp_path / f"train_{index}.npz", trajectory_0=POSITION[:2] + index)
    np.savez(tmp_path / "test.npz", **{f"trajectory_{k}": POSITION[:2] + k for k in range(70)})
    (tmp_path / "MetaData.json").write_text(json.dumps({"dt": 0.5}))
    listed_paths, iterate_directory, open_archive = [], Path.iterdir, zipfile.ZipFile
    monkeypatch.setattr(Path, "iterdir", lambda p: listed_paths.append(p) or iterate_directory(p))
    monkeypatch.setattr(zipfile, "ZipFile", lambda p: listed_paths.append(p) or open_archive(p))
    data = simgnn.open_dataset(tmp_path)
    for split in ("train", "test"):
        offsets = [(round((t.position - POSITION[:2]).mean()), t.dt) for t in data[split]]
        assert offsets == [(index, 0.5) for index in range(70)]
    assert max(listed_paths.count(tmp_path), listed_paths.count(tmp_path / "test.npz")) < 9


@pytest.mark.parametrize(
    ("name", "message"), [("well.hdf5", "The Well"), ("pdebench.h5", "PDEBench"), ("", "PDEBench")]
)
def test_grid_data_set_error_names_its_layout(samples, name, message):
    with pytest.raises(InputError, match=f"layout of {message}"):
        load_trajectory(samples.parent / "inputs/well_and_pdebench" / name)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["h5md/author", "particles/all/position/value"], "is an H5MD file"),
        (["particles/position", "table"], "unknown layout.*particles, table"),
        (["run/position"], "unknown layout.*run"),
        (["0/position", "0/particle_type"], "requires a metadata.json"),
    ],
)
def test_unknown_hdf5_error_names_cause(tmp_path, members, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(dict.fromkeys(members, POSITION))
    with pytest.raises(InputError, match=message):
        load_trajectory(tmp_path / "a.h5")
