"""Test the formats of published data sets: TFRecords, pickles and CB-Geo's files."""

import io
import json
import os
import pickle
import struct

import h5py
import numpy as np
import pytest
import torch
from synthetic import SMALL_MODEL, make_falling_block, make_heat_trajectory
from writers import encode_particle_record, encode_record, write_mesh_records

import simgnn
from simgnn import InputError
from simgnn.formats.pickles import load_pickle
from simgnn.formats.tfrecord import compute_checksum

POSITION = make_falling_block().position.astype(np.float32)
TYPES = np.where(np.arange(36) < 4, 3, 5)


def make_object_array(*items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def test_checksum_is_masked_crc32c():
    crc = 0xE3069283  # the standard CRC-32C check value
    assert compute_checksum(b"123456789") == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def test_particle_records_load_splits_types_and_context(tmp_path):
    context = np.arange(60, dtype=np.float32).reshape(30, 2)
    records = [
        encode_particle_record(POSITION[:, :n], TYPES[:n], step_context=context) for n in (36, 9)
    ]
    (tmp_path / "train.tfrecord").write_bytes(b"".join(records))
    (tmp_path / "test.tfrecord").write_bytes(records[1])
    (tmp_path / "metadata.json").write_text('{"dt": 0.0025, "bounds": [[0, 1], [-1, 1]]}')
    data = pickle.loads(pickle.dumps(simgnn.open_dataset(tmp_path)))
    assert [t.nodes for split in data.values() for t in split] == [36, 9, 9]
    actual = data["train"][0]
    np.testing.assert_array_equal(actual.position, POSITION)
    np.testing.assert_array_equal(actual.parameters["context"], context)
    assert (actual.dt, actual.declared.prescribed_types, actual.node_type[0]) == (0.0025, (3,), 3)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"<?xml version='1.0'?><Error>AccessDenied</Error>", "error page"),
        (lambda data: data[:-50] + b"?" + data[-49:], "record 1 is corrupt"),
        (lambda data: b"", "empty"),
        (lambda data: encode_record(b"\xff\xff"), "not a TensorFlow Example"),
        (
            lambda data: (h := struct.pack("<Q", 10**15)) + struct.pack("<I", compute_checksum(h)),
            "truncated",
        ),
    ],
)
def test_invalid_tfrecord_raises_and_writes_no_output(tmp_path, corrupt, message):
    (tmp_path / "train.tfrecord").write_bytes(corrupt(2 * encode_particle_record(POSITION, TYPES)))
    with pytest.raises(InputError, match=message):
        simgnn.save(tmp_path, tmp_path / "out.h5")
    assert [path.name for path in tmp_path.iterdir()] == ["train.tfrecord"]


def test_static_and_variable_length_mesh_records_load(tmp_path):
    data = make_heat_trajectory()
    heat = data.fields["heat"].astype(np.float32)
    static_arrays = {
        "mesh_pos": data.position.astype(np.float32),
        "cells": data.cells[None].astype(np.int32),
    }
    write_mesh_records(tmp_path, static_arrays | {"heat": heat})
    actual = simgnn.open_dataset(tmp_path)["valid"][0]
    np.testing.assert_array_equal(actual.fields["heat"], heat)
    np.testing.assert_array_equal(actual.cells, data.cells)
    meshes = [make_heat_trajectory(0, (4 + frame, 5)) for frame in range(3)]
    variable_length_arrays = {
        "mesh_pos": [mesh.position[0] for mesh in meshes],
        "cells": [mesh.cells for mesh in meshes],
        "linear": [frame * mesh.position[0, :, :1] for frame, mesh in enumerate(meshes)],
    }
    write_mesh_records(tmp_path, variable_length_arrays)
    actual = simgnn.open_dataset(tmp_path)["valid"][0]
    expected = np.arange(3)[:, None, None] * meshes[2].position[..., :1]
    np.testing.assert_allclose(actual.fields["linear"], expected, atol=1e-12)


@pytest.mark.parametrize("layout", ["entries", "one list", "hdf5"])
def test_cbgeo_particle_layouts_load(tmp_path, layout):
    entries = (
        make_object_array(POSITION, TYPES.tolist(), 0.5),
        make_object_array(POSITION[:9], 6, np.full(36, 0.7)),
    )
    if layout == "hdf5":
        with h5py.File(tmp_path / "train.h5", "w") as file:
            for index, entry in enumerate(entries):
                for name, values in zip(
                    ("positions", "particle_type", "material_property"), entry, strict=True
                ):
                    file[f"trajectory_{index}/{name}"] = values
    else:
        members = {"z": entries[0], "a": entries[1]}
        np.savez(
            tmp_path / "train.npz",
            **(members if layout == "entries" else {"gns_data": make_object_array(*entries)}),
        )
    (tmp_path / "metadata.json").write_text(json.dumps({"train": {"dt": 0.5}, "rollout": {}}))
    first, second = simgnn.open_dataset(tmp_path)["train"]
    np.testing.assert_array_equal(first.position, POSITION)
    np.testing.assert_array_equal(first.node_type, TYPES)
    assert (second.frames, second.dt, set(second.node_type)) == (9, 0.5, {6})
    assert [t.fields["material_property"][0, 7, 0] for t in (first, second)] == [0.5, 0.7]


def test_cbgeo_meshes_and_rollouts_load(tmp_path):
    data = make_heat_trajectory()
    velocity = np.concatenate([data.fields["heat"], data.fields["pressure"]], 2)
    types, position = data.node_type[None, :, None], data.position.repeat(20, 0)
    arrays = {"pos": position, "cells": data.cells[None], "node_type": types, "velocity": velocity}
    np.savez(tmp_path / "test.npz", trajectory_0=arrays)
    actual = simgnn.open_dataset(tmp_path)["test"][0]
    np.testing.assert_array_equal(actual.fields["velocity"], velocity)
    assert (actual.dt, len(actual.position), actual.cells.shape) == (0.01, 1, data.cells.shape)
    rollout = {"initial_velocities": velocity[:1], "node_coords": position, "node_types": types}
    rollout |= {"predicted_rollout": 2 * velocity[1:], "ground_truth_rollout": velocity[1:]}
    (tmp_path / "rollout_0.pkl").write_bytes(pickle.dumps(rollout | {"mean_loss": torch.ones(())}))
    actual = simgnn.open_dataset(tmp_path / "rollout_0.pkl")["train"][0]
    np.testing.assert_array_equal(
        actual.fields["velocity"][1:], 2 * actual.reference.fields["velocity"][1:]
    )


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_arrays_round_trip(protocol):
    arrays = [np.asfortranarray(POSITION[0]), TYPES.astype(">i2"), TYPES > 3, np.zeros((0, 2))]
    arrays.append(np.arange(150_000.0))  # above _MIN_SKIPPED_BYTES
    content = load_pickle(
        io.BytesIO(pickle.dumps({"all": arrays, "one": np.float32(2.5)}, protocol))
    )
    assert content["one"] == 2.5
    for actual, expected in zip(content["all"], arrays, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_pickle_rejects_code_execution_and_unbounded_expansion(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    np.savez(tmp_path / "train.npz", a=make_object_array(DirectoryCreator(), 1))
    with pytest.raises(InputError, match=r"references \w+\.mkdir"):
        simgnn.open_dataset(tmp_path / "train.npz")["train"][0]
    assert not (tmp_path / "made").exists()
    nested = [0]
    for _ in range(15):
        nested = [nested] * 10
    for data in (pickle.dumps(nested), b"\x80\x02Nr\xff\xff\xff\x7f."):
        with pytest.raises(InputError, match="corrupt"):
            load_pickle(io.BytesIO(data))


def test_force_file_is_not_executed_and_external_force_is_learned(tmp_path):
    """Use non-interacting particles in a periodic box, with opposite forces in its two halves."""
    with h5py.File(tmp_path / "train.h5", "w") as file:
        for seed in range(6):
            rng = np.random.default_rng(seed)
            position, velocity, frames = rng.random((40, 2)), rng.normal(0, 0.02, (40, 2)), []
            for _ in range(30):
                frames.append(position)
                velocity[:, 0] += np.where(position[:, 1] > 0.5, -1e-3, 1e-3)
                position = (position + velocity) % 1
            file.create_group(str(seed)).update(position=frames, particle_type=np.zeros(40, int))
    metadata = {"bounds": [[0, 1], [0, 1]], "periodic_boundary_conditions": [True] * 3}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    (tmp_path / "force.py").write_text("raise SystemExit")
    errors = []
    for overrides in ({}, {"data.outside_force": False}):
        run = tmp_path / f"run{len(errors)}"
        simulator = simgnn.train(tmp_path, run, steps=400, settings=SMALL_MODEL | overrides)
        errors.append(simgnn.evaluate(simulator, tmp_path)["model"]["mse20"])
    assert errors[0] < errors[1] / 5
