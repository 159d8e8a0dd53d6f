"""Compare the presets with the training and scoring code of LagrangeBench and MeshGraphNets."""

import json
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import ExactForceNetwork, make_gas, make_heat_trajectory, make_untrained_simulator

import simgnn
from simgnn.training import trainer
from simgnn.training.loss import compute_target_acceleration
from simgnn.training.noise import add_noise
from simgnn.training.sampler import Sample, Sampler
from simgnn.training.trajectory_cache import TrajectoryCache
from simgnn.training.unrolling import draw_unroll_count, unroll_to_batch

TINY_MODEL = {"model.blocks": 1, "model.width": 16}


@pytest.fixture
def make_sampler():
    with tempfile.TemporaryFile() as file:
        yield lambda data, simulator: Sampler(TrajectoryCache([data], file), simulator.dynamics)


@pytest.mark.parametrize(
    ("step", "weights"),
    [(20_000, [18]), (20_001, [18, 2]), (300_001, [18, 2, 1]), (400_001, [18, 2, 1, 1])],
)
def test_unroll_counts_follow_the_published_schedule(step, weights):
    rng = np.random.default_rng(0)
    counts = np.bincount([draw_unroll_count(step, rng) for _ in range(2000)])
    np.testing.assert_allclose(counts / 2000, np.divide(weights, sum(weights)), atol=0.02)


@pytest.mark.parametrize(("frame", "step_count"), [(12, 3), (6, 1)])
def test_unrolled_state_is_trained_toward_the_true_acceleration(make_sampler, frame, step_count):
    data, rng = make_gas(frames=14), np.random.default_rng(0)
    simulator = make_untrained_simulator([data], "gns-5-64", **TINY_MODEL)
    ExactForceNetwork(simulator, lambda graph: torch.zeros(len(graph.nodes), 2))
    sampler = make_sampler(data, simulator)
    batch = sampler.load_batch([Sample(0, frame)], rng)
    batch, graph_input = unroll_to_batch(sampler, batch, 3, rng)
    velocity, start = data.box.compute_displacements(data.position), frame - step_count
    expected = (data.position[start] + step_count * velocity[start - 1]) % 1
    np.testing.assert_allclose(graph_input.state.position, expected, atol=1e-8)
    target = compute_target_acceleration(batch.state, batch.targets, 0.0)
    np.testing.assert_allclose(target, velocity[frame] - velocity[frame - 1], atol=1e-12)


def test_lagrangebench_preset_trains_on_unrolled_states(tmp_path, monkeypatch):
    data, weights = [make_gas(seed) for seed in range(3)], []
    monkeypatch.setattr(trainer, "draw_unroll_count", lambda step, rng: 2)
    for limit in (3, 2, 0):
        settings = TINY_MODEL | ({} if limit == 3 else {"train.unroll": limit})
        simgnn.train(data, tmp_path / str(limit), steps=2, config="gns-5-64", settings=settings)
        weights.append((tmp_path / str(limit) / "weights.safetensors").read_bytes())
    assert weights[0] == weights[1] != weights[2]


def make_channel(types=(0, 5, 6)):
    """Return a mesh whose node `types` are normal, outflow and wall. The wall is constant."""
    data = make_heat_trajectory(frames=56)
    x = data.position[0, :, 0]
    node_type = np.select([x == 0, x == 1], [types[2], types[1]], types[0])
    return replace(data, node_type=node_type, fields={"heat": data.fields["heat"]})


@pytest.mark.parametrize(("types", "noisy_types"), [((0, 5, 6), {0}), ((1, 2, 0), {1, 2})])
def test_meshgraphnets_preset_adds_noise_to_normal_nodes(make_sampler, types, noisy_types):
    data, rng = make_channel(types), np.random.default_rng(0)
    simulator = make_untrained_simulator([data], "meshgraphnets", **TINY_MODEL)
    state = make_sampler(data, simulator).load_batch([Sample(0, 3)], rng).state
    noisy_state = add_noise(state, simulator.dynamics.feature_config, rng)
    noise = (noisy_state.fields["heat"] - state.fields["heat"]).numpy()[:, 0]
    assert set(data.node_type[noise != 0]) == noisy_types
    assert noise[noise != 0].std() == pytest.approx(0.02, rel=0.3)


def test_meshgraphnets_preset_scores_all_nodes_from_frame_1():
    data = make_channel()
    simulator = make_untrained_simulator([data], "meshgraphnets", **TINY_MODEL)
    scores, truth = simgnn.evaluate(simulator, {"test": data}), data.fields["heat"]
    predicted = simulator.rollout(data, start=2).fields["heat"]
    for name, values in (("model", predicted), ("baseline", truth[1:2])):
        errors = np.square(values - truth)[1:].mean((1, 2))  # row 0 is the initial state
        results = scores["fields"]["heat"][name]
        actual = [results["mse1"], results["mse20"], results["rmse50"] ** 2]
        assert actual == pytest.approx([errors[1 : n + 1].mean() for n in (1, 20, 50)], rel=1e-4)


@pytest.mark.parametrize("preset", ["gns-5-64", "meshgraphnets"])
def test_run_of_an_earlier_preset_resumes_with_its_own_settings(tmp_path, preset):
    data = [make_gas(seed, frames=10) for seed in range(3)]
    simgnn.train(data, tmp_path, steps=1, config=preset, settings=TINY_MODEL)
    header = json.loads((tmp_path / "config.json").read_text())
    stored = header["settings"]
    del stored["evaluation"], stored["noise"]["normal_only"], stored["train"]["pushforward"]
    stored["train"]["unroll"] = 0
    (tmp_path / "config.json").write_text(json.dumps(header))
    config = simgnn.train(data, tmp_path, steps=2, config=preset, settings=TINY_MODEL).config
    assert (config.train.unroll, config.noise.normal_only) == (0, None)
    with pytest.raises(simgnn.InputError, match=r"train\.unroll was 0 and is now 2"):
        simgnn.train(data, tmp_path, config=preset, settings=TINY_MODEL | {"train.unroll": 2})
