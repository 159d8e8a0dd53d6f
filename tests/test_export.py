"""Test that exports round-trip losslessly, and that VTK's readers load every step."""

from dataclasses import fields, replace

import numpy as np
import pytest
import pyvista
from synthetic import make_gas, make_heat_trajectory, make_untrained_simulator
from vtkmodules.vtkIOHDF import vtkHDFReader

import simgnn
from simgnn import Declared, InputError
from simgnn.scenes import SCENES


def make_trajectories():
    particles, plate = make_gas(frames=8, extras=True), SCENES["plate"]
    settings = plate.settings.with_changes({"spacing": 0.05, "frames": 4})
    particles = replace(particles, walls=np.zeros((2, 2), bool))
    alive = np.arange(8)[:, None] >= np.arange(36) % 3
    return {
        "rollout": make_untrained_simulator([particles]).rollout(particles, steps=5),
        "static mesh": replace(make_heat_trajectory(frames=4), declared=Declared(flat=(1, 0.5))),
        "mixed cells": plate.simulate(settings, np.random.default_rng(0)),
        "open boundary": replace(particles, alive=alive, fields={"a/b.c": particles.position}),
    }


def assert_trajectories_equal(expected, actual):
    for name in (field.name for field in fields(expected)):
        expected_value, actual_value = getattr(expected, name), getattr(actual, name)
        if name == "reference" and expected_value is not None:
            assert_trajectories_equal(expected_value, actual_value)
        else:
            np.testing.assert_equal(expected_value, actual_value, err_msg=name)
    assert expected.position.dtype == actual.position.dtype


@pytest.mark.parametrize("suffix", ["vtkhdf", "pvd"])
def test_export_round_trip_is_lossless(tmp_path, suffix):
    for trajectory in make_trajectories().values():
        simgnn.export(trajectory, tmp_path / f"out.{suffix}")
        assert_trajectories_equal(
            trajectory, simgnn.open_dataset(tmp_path / f"out.{suffix}")["train"][0]
        )
    assert len(list(tmp_path.iterdir())) == 1 + (suffix == "pvd")  # no stale files remain


@pytest.mark.parametrize("suffix", ["vtkhdf", "pvd"])
def test_vtk_reads_every_step_with_reference_and_error_arrays(tmp_path, suffix):
    rollout, path = make_trajectories()["rollout"], tmp_path / f"out.{suffix}"
    simgnn.export(rollout, path)
    if suffix == "pvd":
        reader = pyvista.PVDReader(path)
        assert len(reader.time_values) == rollout.frames
    else:
        reader = vtkHDFReader()
        reader.SetFileName(str(path))
        reader.UpdateInformation()
        assert reader.GetNumberOfSteps() == rollout.frames
    for frame in range(rollout.frames):
        if suffix == "pvd":
            reader.set_active_time_point(frame)
            grid, time = reader.read()[0], reader.active_time_value
        else:
            reader.SetStep(frame)
            reader.Update()
            grid, time = pyvista.wrap(reader.GetOutput()), reader.GetTimeValue()
        assert (time, grid.n_cells) == (pytest.approx(frame * rollout.dt), rollout.nodes)
        np.testing.assert_array_equal(grid.points[:, :2], rollout.position[frame])
        reference = rollout.reference.fields["heat"][frame, :, 0] if frame < 8 else np.nan
        for name, expected in (("true_heat", reference), ("error_heat", grid["heat"] - reference)):
            np.testing.assert_array_equal(grid.point_data.get(name, np.nan), expected)


@pytest.mark.parametrize("suffix", ["vtkhdf", "pvd"])
def test_any_field_name_is_readable_and_round_trips(tmp_path, suffix):
    literal_names = ["a<b>&amp;", "\"q\" 'r'", "0", "température 温度", "E", "E_m", " $x$ ", "]]>"]
    names = [*literal_names, "E/m", "E.m", "", "a\nb\0\x1b\uffff", "position", "vtkGhostType"]
    data, path = make_heat_trajectory(frames=2), tmp_path / f'<a> & "b".{suffix}'
    heat = data.fields["heat"]
    data = replace(data, fields={name: heat + index for index, name in enumerate(names)})
    simgnn.export(data, path)
    grid = pyvista.read(path)
    grid = grid[0] if suffix == "pvd" else grid
    for name in literal_names:
        np.testing.assert_array_equal(grid.point_data[name], data.fields[name][0, :, 0])
    np.testing.assert_equal(simgnn.open_dataset(path)["train"][0].fields, data.fields)


def test_export_rejects_unsupported_suffix(tmp_path):
    with pytest.raises(InputError, match=r"\.vtkhdf or \.pvd"):
        simgnn.export(make_gas(), tmp_path / "out.vtk")
