import json
import pickle
from dataclasses import fields, replace

import h5py
import numpy as np
import pytest
import torch
from synthetic import SMALL_MODEL, make_falling_block, make_gas

import simgnn
from simgnn import InputError, Trajectory


def assert_trajectories_equal(actual, expected):
    for field in fields(Trajectory):
        actual_value, expected_value = getattr(actual, field.name), getattr(expected, field.name)
        if isinstance(actual_value, Trajectory):
            assert_trajectories_equal(actual_value, expected_value)
        else:
            np.testing.assert_equal(actual_value, expected_value, err_msg=field.name)
    assert actual.position.dtype == expected.position.dtype


def test_native_file_round_trip_preserves_all_attributes(tmp_path):
    full = make_gas(extras=True)
    full = replace(
        full,
        fields=full.fields | {"stress/xx": np.ones((1, 36, 3), np.float32)},
        parameters={"number": 1.5, "vector": [1, 2], "series": np.ones((30, 1))},
        mass=np.arange(1.0, 37),
        rest_position=full.position[0],
        cells=np.array([[0, 1, 2]]),
    )
    rollout = replace(full, first_predicted=6, reference=full.window(0, 10))
    minimal = Trajectory(make_falling_block(dim=3).position.astype(np.float32))
    simgnn.save({"train": [full, minimal], "test": rollout}, tmp_path / "data.h5")
    data = simgnn.open_dataset(tmp_path / "data.h5")
    assert list(data) == ["train", "test"]
    for loaded, expected in zip(
        [*data["train"], *data["test"]], [full, minimal, rollout], strict=True
    ):
        assert_trajectories_equal(loaded, expected)


def test_native_file_written_with_h5py_is_trainable(tmp_path):
    with h5py.File(tmp_path / "custom.h5", "w") as file:
        file.attrs.update(format=np.bytes_("simgnn"), version=1, dt=0.1)
        for index in (10, 2, 1):
            file[f"train/{index}/position"] = make_falling_block(index).position
    data = simgnn.open_dataset(tmp_path / "custom.h5")
    np.testing.assert_array_equal(data["train"][1].position, make_falling_block(2).position)
    assert simgnn.train(data, tmp_path / "run", steps=1, settings=SMALL_MODEL).metadata.dt == 0.1


def test_position_array_trains_with_held_out_frames(tmp_path, caplog):
    data = simgnn.open_dataset(make_falling_block(frames=100).position)
    simulator = simgnn.train(data, tmp_path, steps=2, settings=SMALL_MODEL)
    assert "frames 60 to 79" in caplog.text
    assert "frames 80 to 99" in caplog.text
    assert simulator.metadata.max_frame_count == 60
    assert simgnn.evaluate(simulator, data)["model"]["mse20"] >= 0


def test_evaluate_uses_held_out_splits_only_for_training_source(tmp_path):
    training_source = [make_falling_block(seed) for seed in range(5)]
    simulator = simgnn.train(training_source, tmp_path, steps=1, settings=SMALL_MODEL)

    def list_scored_names(source, split):
        return [row["name"] for row in simgnn.evaluate(simulator, source, split)["trajectories"]]

    assert list_scored_names(training_source, "valid") == ["train/00003"]
    assert list_scored_names(training_source, "test") == ["train/00004"]
    assert list_scored_names([make_falling_block(7), make_falling_block(8)], "test") == [
        "train/00000",
        "train/00001",
    ]


def test_training_overrides_are_reapplied_to_training_source(tmp_path):
    training_source = [make_falling_block(seed).position for seed in range(3)]
    simulator = simgnn.train(
        training_source, tmp_path, steps=1, settings=SMALL_MODEL | {"data.dt": 0.5}
    )
    assert simgnn.evaluate(simulator, training_source)["model"]["mse5"] >= 0
    with pytest.raises(InputError, match="frame time"):
        simgnn.evaluate(simulator, make_falling_block(7))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_dataset_loads_in_dataloader_workers(gas_file, method):
    split = pickle.loads(pickle.dumps(simgnn.open_dataset(gas_file, {"data.dt": 2})))["train"]
    loader = torch.utils.data.DataLoader(
        split, collate_fn=list, num_workers=1, multiprocessing_context=method
    )
    for (loaded,), expected in zip(loader, split, strict=True):
        assert_trajectories_equal(loaded, expected)


@pytest.fixture
def lagrangebench_directory(tmp_path):
    data = make_gas()
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file["00000/position"] = np.concatenate([data.position, np.zeros((30, 3, 2))], 1)
        file["00000/particle_type"] = [0] * 30 + [3] * 6 + [-1] * 3
    metadata = {
        "dt": 0.01,
        "write_every": 10,
        "bounds": [[0, 1], [0, 1]],
        "periodic_boundary_conditions": [True, True, True],
        "vel_std": [1e9, 1e9],
    }
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    (tmp_path / "force.py").write_text("raise SystemExit('executed')")
    return tmp_path


def test_lagrangebench_reader_handles_padding_dt_and_stale_statistics(lagrangebench_directory):
    loaded = simgnn.open_dataset(lagrangebench_directory)["train"][0]
    np.testing.assert_array_equal(loaded.position, make_gas().position)
    assert loaded.dt == pytest.approx(0.1)
    inferred = simgnn.inspect(lagrangebench_directory)["inferred"]
    assert inferred["prescribed_types"] == []  # type 3 is a free body
    assert max(inferred["velocity"]["std"]) < 0.1


def test_heated_channel_sample_arrays_and_inferred_metadata(samples):
    data = simgnn.open_dataset(samples / "heated_channel")
    assert [len(split) for split in data.values()] == [10, 2, 2]
    with h5py.File(samples / "heated_channel/test.h5") as file:
        loaded = data["test"][1]
        np.testing.assert_array_equal(loaded.position, file["00001/position"])
        np.testing.assert_array_equal(
            loaded.fields["temperature"][..., 0], file["00001/temperature"]
        )
    inferred = simgnn.inspect(data)["inferred"]
    assert inferred["prescribed_types"] == [1, 3]
    assert inferred["fields"]["temperature"]["role"] == "state"
    assert inferred["dt"] == pytest.approx(1 / 220)
    assert inferred["velocity"]["mean"][0] == pytest.approx(0.0256, rel=0.03)


def test_lennard_jones_trains_with_radius_over_half_box_length(samples, tmp_path):
    data = simgnn.open_dataset(samples / "lennard_jones")
    simulator = simgnn.train(data, tmp_path, steps=3, settings=SMALL_MODEL)
    assert simulator.metadata.radius == 3
    assert simulator.rollout(data["test"][0], steps=5).position.shape == (11, 3, 3)


def test_source_without_train_split_trains_with_held_out_splits(tmp_path):
    data = {"test": [make_falling_block(seed) for seed in range(3)]}
    simulator = simgnn.train(data, tmp_path, steps=1, settings=SMALL_MODEL)
    assert [row["name"] for row in simgnn.evaluate(simulator, data)["trajectories"]] == [
        "train/00002"
    ]
