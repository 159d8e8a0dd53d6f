"""Backward compatibility. Each `versionN` directory holds files of one format version."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from synthetic import make_gas, make_untrained_simulator

import simgnn
from simgnn.config import load_config
from simgnn.constants import ModelConstants
from simgnn.features.base import Feature
from simgnn.features.registry import FEATURES
from simgnn.schema import flatten_keys
from simgnn.simulator import constraints
from simgnn.simulator.migrations import describe_differences
from simgnn.simulator.run_directory import get_fixed_constants
from simgnn.training import checkpoint
from simgnn.training.noise import measure_drift
from simgnn.training.pushforward import PushforwardBatcher
from simgnn.training.sampler import Sampler
from simgnn.training.trajectory_cache import TrajectoryCache

VERSION1_DIRECTORY = Path(__file__).parent / "version1"
STORED_SETTINGS = {"model.blocks": 1, "model.width": 16, "model.grid_levels": 1}


def test_version_1_run_reproduces_stored_rollout():
    stored = simgnn.open_dataset(VERSION1_DIRECTORY / "rollout.h5")["train"][0]
    source = simgnn.open_dataset(VERSION1_DIRECTORY / "data.h5")["train"][2]
    predicted = simgnn.Simulator.load(VERSION1_DIRECTORY / "run").rollout(source)
    assert np.abs(stored.position - source.position).max() > 1e-3
    np.testing.assert_allclose(predicted.position, stored.position, atol=1e-6)
    np.testing.assert_allclose(predicted.fields["heat"], stored.fields["heat"], atol=1e-6)
    np.testing.assert_array_equal(stored.reference.position, source.position)


def test_version_2_mesh_run_reproduces_stored_rollout():
    directory = VERSION1_DIRECTORY.with_name("version2")
    stored = simgnn.open_dataset(directory / "rollout.h5")["train"][0]
    predicted = simgnn.Simulator.load(directory / "run").rollout(stored.reference)
    assert np.abs(stored.position - stored.reference.position).max() > 1e-3
    np.testing.assert_allclose(predicted.position, stored.position, atol=1e-5)


def test_version_1_run_resumes_with_original_settings(tmp_path):
    run = shutil.copytree(VERSION1_DIRECTORY / "run", tmp_path / "run")
    with pytest.raises(simgnn.InputError, match=r"grid_width was 32 and is now 48"):
        simgnn.train(
            VERSION1_DIRECTORY / "data.h5", run, settings=STORED_SETTINGS | {"model.grid_width": 48}
        )
    resumed = simgnn.train(VERSION1_DIRECTORY / "data.h5", run, steps=30, settings=STORED_SETTINGS)
    assert resumed.config == simgnn.Simulator.load(VERSION1_DIRECTORY / "run").config
    assert (run / "log.csv").read_text().split()[-1].startswith("30,")


def test_run_from_newer_release_is_rejected(tmp_path):
    run = shutil.copytree(VERSION1_DIRECTORY / "run", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"version": 99}))
    with pytest.raises(simgnn.InputError, match="newer simgnn"):
        simgnn.Simulator.load(run)


def test_mesh_defaults_do_not_block_resuming_version_2_run():
    stored = simgnn.Simulator.load(VERSION1_DIRECTORY.with_name("version2") / "run").config
    requested = load_config(changes=STORED_SETTINGS | {"train.calibration": 4}, kind="moving sheet")
    assert requested.model.history != stored.model.history
    assert not describe_differences(2, stored, requested, "moving sheet")


def test_version_3_open_boundary_run_reproduces_rollout_and_resumes(tmp_path):
    directory = shutil.copytree(VERSION1_DIRECTORY.with_name("version3"), tmp_path / "stored")
    stored = simgnn.open_dataset(directory / "rollout.h5")["train"][0]
    predicted = simgnn.Simulator.load(directory / "run").rollout(stored.reference)
    np.testing.assert_allclose(predicted.position, stored.position, atol=1e-7)
    np.testing.assert_array_equal(predicted.alive, stored.alive)
    settings = {"model.blocks": 1, "model.width": 16, "model.long_range": "none"}
    simgnn.train(directory / "data.h5", directory / "run", steps=9, settings=settings)
    assert (directory / "run/log.csv").read_text().split()[-1].startswith("9,")


def test_version_4_meshgraphnets_contact_run_reproduces_rollout_and_resumes(tmp_path):
    directory = shutil.copytree(VERSION1_DIRECTORY.with_name("version4"), tmp_path / "stored")
    stored = simgnn.open_dataset(directory / "rollout.h5")["test"][0]
    predicted = simgnn.Simulator.load(directory / "run").rollout(stored.reference)
    assert np.abs(stored.position - stored.reference.position).max() > 1e-3
    np.testing.assert_allclose(predicted.position, stored.position, atol=1e-5)
    settings = {"model.blocks": 1, "model.width": 16, "train.calibration": 4}
    simgnn.train(
        directory / "data.h5", directory / "run", config="meshgraphnets", steps=9, settings=settings
    )
    assert (directory / "run/log.csv").read_text().split()[-1].startswith("9,")


def test_version_4_pushforward_buffer_migrates_and_resumes(tmp_path):
    """buffer.json lists the entries that the version 4 release held at the checkpoint."""
    directory = VERSION1_DIRECTORY.with_name("version4") / "pushforward"
    expected = json.loads((directory / "buffer.json").read_text())
    dynamics = simgnn.Simulator.load(directory / "run").dynamics
    with tempfile.TemporaryFile() as file:
        cache = TrajectoryCache(simgnn.open_dataset(directory / "data.h5")["train"], file)
        sampler = Sampler(cache, dynamics)
        batcher, group = PushforwardBatcher(sampler), sampler.symmetries
        batcher.load_state_dict(
            checkpoint.load(directory / "run" / checkpoint.CHECKPOINT)[1]["queue"]
        )
        actual = [
            {
                "trajectory": index,
                "frame": frame,
                "axis_order": group.axis_orders[symmetry_index].tolist(),
                "sign": group.signs[symmetry_index].tolist(),
                "is_predicted": bool(values),
                # Version 4 limited a chain by the length of its window.
                "remaining_steps": min(step_count, cache[index].frames - 2 - frame),
            }
            for (index, frame, symmetry_index, step_count), values in batcher.buffer
        ]
        assert actual == expected
        rng, entries = np.random.default_rng(0), [entry for entry in batcher.buffer if entry.values]
        state = batcher._load_entries(entries, rng).state
        previous_samples = [sample._replace(frame=sample.frame - 1) for sample, _ in entries]
        targets = sampler.load_batch(previous_samples, rng).targets
    drift = measure_drift(state, targets, dynamics.feature_config)
    assert drift.min() > 0 and drift.max() <= dynamics.config.train.unroll_drift
    for name, values in targets.fields.items():
        assert (state.fields[name] - values).std() < values.std() / 2
    run = shutil.copytree(directory / "run", tmp_path / "run")
    settings = flatten_keys(dynamics.config.model_dump(exclude_defaults=True))
    simgnn.train(directory / "data.h5", run, steps=34, settings=settings)
    assert (run / "log.csv").read_text().split()[-1].startswith("34,")


class Damping(constraints.Constraint):
    name = "damping"

    def is_applicable(self):
        return True

    def project_velocity(self, state, velocity):
        return velocity / 2


@pytest.fixture(params=["constant", "feature", "constraint"])
def change_defaults(request, monkeypatch):
    """Return a function that changes the model of new runs, as a later release might."""

    def change_constant():
        monkeypatch.setattr(ModelConstants.model_fields["min_motion_std"], "default", 1.0)
        ModelConstants.model_rebuild(force=True)

    def add_feature():
        FEATURES.insert(0, Feature("height", lambda _: 1, lambda context: context.position[:, 1:]))

    def add_constraint():
        monkeypatch.setattr(constraints, "CONSTRAINTS", [*constraints.CONSTRAINTS, Damping])

    original_features = list(FEATURES)
    changes = {"constant": change_constant, "feature": add_feature, "constraint": add_constraint}
    yield changes[request.param]
    FEATURES[:] = original_features
    monkeypatch.undo()
    ModelConstants.model_rebuild(force=True)


def test_changed_defaults_apply_to_new_runs_only(change_defaults, gas_run):
    data = make_gas(frames=12, extras=True)
    version_1_data = simgnn.open_dataset(VERSION1_DIRECTORY / "data.h5")["train"][2]

    def compute_rollouts():
        return [
            make_untrained_simulator([data]).rollout(data).position,
            simgnn.Simulator.load(gas_run).rollout(data).position,
            simgnn.Simulator.load(VERSION1_DIRECTORY / "run").rollout(version_1_data).position,
        ]

    new_before, *stored_before = compute_rollouts()
    change_defaults()
    new_after, *stored_after = compute_rollouts()
    assert not np.array_equal(new_after, new_before)
    for actual, expected in zip(stored_after, stored_before, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_new_run_stores_all_constants(gas_run):
    header = json.loads((gas_run / "config.json").read_text())
    stored, dynamics = header["constants"], simgnn.Simulator.load(gas_run).dynamics
    assert stored.keys() == ModelConstants.model_fields.keys()
    assert stored.pop("feature_names") == list(dynamics.features.feature_names) != []
    assert stored.pop("constraint_names") == [c.name for c in dynamics.constraints] != []
    assert stored == ModelConstants().model_dump(mode="json", exclude_none=True)
    assert header["fixed_constants"] == get_fixed_constants()


@pytest.mark.parametrize(
    ("name", "value"), [("compression_threshold", 3.0), ("sph_powers", [4, 6])]
)
def test_run_with_other_fixed_constant_is_rejected(gas_run, tmp_path, name, value):
    run = shutil.copytree(gas_run, tmp_path / "run")
    header = json.loads((run / "config.json").read_text())
    header["fixed_constants"][name] = value
    (run / "config.json").write_text(json.dumps(header))
    with pytest.raises(simgnn.InputError, match=f"trained with {name} = "):
        simgnn.Simulator.load(run)


def test_version_5_run_reproduces_its_rollout_and_resumes(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("version5"), tmp_path / "stored")
    expected = simgnn.open_dataset(directory / "rollout.h5")["train"][0]
    actual = simgnn.Simulator.load(directory / "run").rollout(expected.reference)
    assert np.abs(expected.position - expected.reference.position).max() > 1e-4
    np.testing.assert_allclose(actual.position, expected.position, atol=1e-6)
    assert "0.position" in checkpoint.load(directory / "run/checkpoint.safetensors")[1]["queue"]
    settings = {"model.blocks": 1, "model.width": 16, "model.long_range": "none"}
    simgnn.train(directory / "data.h5", directory / "run", steps=9, settings=settings)
    assert (directory / "run/log.csv").read_text().split()[-1].startswith("9,")
