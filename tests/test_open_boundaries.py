"""Particle insertion and removal in import, training, rollouts and evaluation."""

import numpy as np
import pytest
import torch
from synthetic import SMALL_MODEL, ExactForceNetwork, make_falling_block, make_untrained_simulator
from writers import format_lammps_dump, make_inflow_frames

import simgnn


def import_lammps_dump(tmp_path, frames, name="d"):
    (tmp_path / name).write_text(format_lammps_dump(frames, "id x y", "ff ff pp\n-9 9\n-9 9\n0 1"))
    return simgnn.open_dataset(tmp_path / name)["train"][0]


def test_rollout_preserves_node_ids_across_insertion_and_removal(tmp_path):
    all_rows = np.insert(make_falling_block(frames=10).position, 0, 100 - np.arange(36), axis=2)
    frames = [rows[2 * (t >= 6) : 20 + 5 * (t >= 3)] for t, rows in enumerate(all_rows)]
    data = import_lammps_dump(tmp_path, frames)
    assert data.alive.sum(1).tolist() == [20] * 3 + [25] * 3 + [23] * 4
    simulator = make_untrained_simulator(
        [data], dtype=torch.float64, model__conserve_momentum=False
    )
    ExactForceNetwork(
        simulator, lambda graph: torch.tensor([0, -1e-3]).double().expand(len(graph.nodes), 2)
    )
    simgnn.save(simulator.rollout(data, start=2), tmp_path / "out.h5")
    predicted = simgnn.open_dataset(tmp_path / "out.h5")["train"][0]
    np.testing.assert_array_equal(predicted.alive, data.alive)
    np.testing.assert_array_equal(predicted.node_id, np.arange(76, 101))
    np.testing.assert_allclose(predicted.position[:, 5:-2], data.position[:, 5:-2], atol=1e-9)
    np.testing.assert_array_equal(predicted.position[3, :5], data.position[3, :5])


def test_statistics_exclude_insertion_and_removal_discontinuities(tmp_path):
    metadata = make_untrained_simulator(
        [import_lammps_dump(tmp_path, make_inflow_frames())]
    ).metadata
    assert metadata.acceleration.high[0] == pytest.approx(metadata.acceleration.low[0])
    ((axis, sign, offset),) = [(o.axis, o.sign, o.offset) for o in metadata.outlets]
    assert (axis, sign, offset) == (0, 1, pytest.approx(1, abs=0.03))


def test_outlet_removes_particles_by_predicted_position(tmp_path):
    data = import_lammps_dump(tmp_path, make_inflow_frames())
    simulator = make_untrained_simulator([data], model__conserve_momentum=False)
    # With zero acceleration, the particles are slower than in the data.
    ExactForceNetwork(simulator, lambda graph: torch.zeros(len(graph.nodes), 2))
    predicted = simulator.rollout(data)
    assert predicted.alive[-1].sum() > data.alive[-1].sum() + 10
    assert 0.95 < predicted.position[-1, predicted.alive[-1], 0].max() < 1.03


def test_open_boundary_data_supports_training_resume_evaluation_and_rendering(tmp_path):
    data = [
        import_lammps_dump(tmp_path, make_inflow_frames(seed=seed), str(seed)) for seed in range(4)
    ]
    settings = SMALL_MODEL | {"model.conserve_momentum": False, "noise.std": 1e-4}
    simgnn.train(data, tmp_path / "resumed", steps=30, settings=settings)
    for run in ("resumed", "uninterrupted"):
        simulator = simgnn.train(data, tmp_path / run, steps=60, settings=settings)
    resumed, uninterrupted = (
        (tmp_path / run / "weights.safetensors") for run in ("resumed", "uninterrupted")
    )
    assert resumed.read_bytes() == uninterrupted.read_bytes()
    scores = simgnn.evaluate(simulator, data)
    assert scores["model"]["mse20"] < scores["baseline"]["mse20"] / 10
    simgnn.render(simulator.rollout(data[3]), tmp_path / "stream.png")
    assert (tmp_path / "stream.png").stat().st_size
