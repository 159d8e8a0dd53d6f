"""Compare the evaluation scores with direct implementations of their definitions."""

import numpy as np
import pytest
import torch
from synthetic import ExactForceNetwork, make_gas, make_untrained_simulator

import simgnn
from simgnn.evaluation.metrics import list_chunks


def test_chunks_match_lagrangebench():
    assert list_chunks(126) == [(6, 20), (32, 20), (58, 20), (84, 20)]
    assert list_chunks(130)[-1] == (110, 20)
    assert list_chunks(10) == [(6, 4)]


def test_baseline_scores_match_reference_formulas():
    data = make_gas(frames=55, extras=True)
    simulator = make_untrained_simulator([data])
    scores = simgnn.evaluate(simulator, {"test": data})
    position, heat = data.position, data.fields["heat"][:, 4:]

    def apply_minimum_image(offset):
        return offset - offset.round()

    def compute_mse(start, step_count):
        velocity = apply_minimum_image(position[start - 1] - position[start - 2])
        predicted = position[start - 1] + np.arange(1, step_count + 1)[:, None, None] * velocity
        return np.mean(apply_minimum_image(predicted - position[start : start + step_count]) ** 2)

    def compute_kinetic_energy(frame):
        velocity = apply_minimum_image(position[frame] - position[frame - 1]) / data.dt
        return simulator.metadata.spacing**2 * np.sum(velocity**2)

    expected = {
        "mse1": np.mean([compute_mse(start, 1) for start in range(6, 55)]),
        "mse5": np.mean([compute_mse(6, 5), compute_mse(32, 5)]),
        "mse20": np.mean([compute_mse(6, 20), compute_mse(32, 20)]),
        "mse_rollout": compute_mse(6, 49),
        "kinetic_energy_mse": np.mean(
            [
                (compute_kinetic_energy(start - 1) - compute_kinetic_energy(start + k)) ** 2
                for start in (6, 32)
                for k in range(1, 20)
            ]
        ),
    }
    assert {name: scores["baseline"][name] for name in expected} == pytest.approx(expected)
    heat_scores = scores["fields"]["heat"]
    assert heat_scores["baseline"]["mse_rollout"] == pytest.approx(
        np.mean((heat[6:] - heat[5]) ** 2)
    )
    assert heat_scores["best_constant"]["mse_rollout"] == pytest.approx(heat[6:].var())
    assert all(heat_scores["model"].values())


def test_zero_acceleration_model_matches_baseline_scores():
    data = make_gas()
    simulator = make_untrained_simulator([data])
    ExactForceNetwork(
        simulator, lambda graph: torch.zeros(len(graph.nodes), 2, dtype=torch.float64)
    )
    scores = simgnn.evaluate(simulator, {"test": data})
    assert scores["baseline"]["sinkhorn"] > 0
    for metric in ("run_out_error", "leaked"):
        assert scores["model"].pop(metric) is scores["baseline"].pop(metric) is None
    assert scores["model"] == pytest.approx(scores["baseline"], rel=1e-4)


def test_diverged_rollout_is_counted_and_scored():
    data = make_gas()
    simulator = make_untrained_simulator([data])
    ExactForceNetwork(simulator, lambda graph: torch.full((len(graph.nodes), 2), torch.nan))
    model_scores = simgnn.evaluate(simulator, {"test": data})["model"]
    last_frame_mse = np.square(data.box.compute_offset(data.position[6:], data.position[5])).mean()
    assert (model_scores["diverged"], model_scores["mse_rollout"]) == (
        1,
        pytest.approx(last_frame_mse),
    )
