"""Support for large inputs: spatial sorting, patches, streaming and the memory check."""

import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from synthetic import (
    SMALL_MODEL,
    make_falling_block,
    make_gas,
    make_grid_mesh,
    make_heat_trajectory,
    make_untrained_simulator,
)
from writers import format_lammps_dump, make_inflow_frames

import simgnn
from simgnn.api import write_rollouts
from simgnn.data import lazy_array
from simgnn.features import builder
from simgnn.schema import flatten_keys
from simgnn.simulator import memory
from simgnn.simulator.scenario import Scenario, ScenarioBatch
from simgnn.training.loss import BatchLoss
from simgnn.training.patches import extract_patch
from simgnn.training.sampler import Sample, TrainingBatch
from simgnn.training.targets import load_targets


def make_random_walk_lattice():
    """Build a lattice, many connectivity radii wide, of randomly accelerating particles."""
    rng = np.random.default_rng(0)
    lattice = np.indices((40, 40)).reshape(2, -1).T + rng.normal(0, 0.2, (1600, 2))
    return simgnn.Trajectory(lattice + rng.normal(0, 0.01, (10, 1600, 2)).cumsum(0).cumsum(0))


@pytest.mark.parametrize(
    "data", [make_gas(extras=True), make_falling_block(), make_heat_trajectory()]
)
def test_spatial_sorting_preserves_rollout(data, monkeypatch):
    simulator = make_untrained_simulator([data], dtype=torch.float64)
    expected = simulator.rollout(data, steps=4)
    monkeypatch.setattr(builder, "_MIN_SORTED_NODE_COUNT", 0)
    actual = simulator.rollout(data, steps=4)
    np.testing.assert_allclose(actual.position, expected.position, atol=1e-12)
    for name, values in expected.fields.items():
        np.testing.assert_allclose(actual.fields[name], values, atol=1e-12)


@pytest.mark.parametrize(
    "data", [make_random_walk_lattice(), make_heat_trajectory(counts=(30, 30))]
)
def test_patch_gradient_matches_full_graph_on_core_nodes_without_grid(data):
    local_settings = {
        "model__long_range": "none",
        "model__conserve_momentum": False,
        "train__patch": 50,
    }
    model = make_untrained_simulator([data], dtype=torch.float64, **local_settings).dynamics
    with_ids = replace(data, node_id=np.arange(data.nodes))
    subgraph, core = extract_patch(
        with_ids, 6, model.metadata, model.config, np.random.default_rng(0)
    )
    assert core.sum() == 50 and subgraph.nodes < data.nodes / 2
    gradients = []
    for source, loss_mask in (
        (subgraph, core),
        (with_ids, np.isin(with_ids.node_id, subgraph.node_id[core])),
    ):
        scenarios = ScenarioBatch([Scenario(model.metadata, source)])
        state = replace(scenarios.load_state([6], model.history), core=torch.from_numpy(loss_mask))
        targets = load_targets(scenarios, [6], state.position)
        batch = TrainingBatch([Sample(0, 6)], state, targets, scenarios, [6], [True], None)
        graph_input = model.build_graph(state)
        objective = BatchLoss(model.feature_config, batch, graph_input)
        loss = objective.compute_loss(model.predict_frame(graph_input))
        gradients.append(torch.autograd.grad(loss, list(model.network.parameters())))
    torch.testing.assert_close(*gradients)


def test_patch_training_learns_heat(tmp_path):
    data = [make_heat_trajectory(seed, (14, 14), frames=60) for seed in range(5)]
    simulator = simgnn.train(data, tmp_path, steps=150, settings=SMALL_MODEL | {"train.patch": 40})
    scores = simgnn.evaluate(simulator, data)["fields"]["heat"]
    assert scores["model"]["rmse50"] < scores["baseline"]["rmse50"] / 2


def test_streamed_rollout_matches_in_memory_rollout_with_constant_memory(tmp_path):
    data, peaks = make_heat_trajectory(counts=(30, 30), frames=8), []
    simulator = make_untrained_simulator([data])
    for step_count in (10, 10, 100):
        tracemalloc.start()
        write_rollouts(simulator, data, tmp_path / "out.h5", steps=step_count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    written, in_memory = (
        simgnn.open_dataset(tmp_path / "out.h5")["train"][0],
        simulator.rollout(data, 100),
    )
    np.testing.assert_array_equal(written.position, in_memory.position)
    np.testing.assert_array_equal(written.fields["heat"], in_memory.fields["heat"])
    assert peaks[2] - peaks[1] < in_memory.fields["heat"].nbytes / 3


def test_memory_check_fails_early_and_suggests_patch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 4e6)
    with pytest.raises(simgnn.InputError, match=r"needs at least.*train\.patch=(\d+)") as raised:
        simgnn.train([make_random_walk_lattice()] * 3, tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()
    patch_size = int(str(raised.value).rpartition("=")[2].strip("."))
    simgnn.train(
        [make_random_walk_lattice()] * 3,
        tmp_path / "run",
        steps=1,
        settings={"train.patch": patch_size},
    )


def make_open_boundary_trajectory(seed):
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "a.dump")).write_text(
            format_lammps_dump(make_inflow_frames(50, seed), "id x y")
        )
        return replace(simgnn.open_dataset(file)["train"][0], bounds=None, periodic=None)


def collect_command_outputs(source, directory):
    """Run each command on `source` and return the outputs as a flat dictionary."""
    simulator = simgnn.train(source, directory / "run", steps=3, settings=SMALL_MODEL)
    simulator.dynamics.network.load_state_dict(
        make_untrained_simulator(
            list(simgnn.open_dataset(source)["train"])
        ).dynamics.network.state_dict()
    )
    write_rollouts(simulator, source, directory / "out.h5")
    simgnn.export(directory / "out.h5", directory / "out.vtkhdf")
    simgnn.render(directory / "out.h5", directory / "out.png", width=400)
    rollout = simgnn.open_dataset(directory / "out.vtkhdf")["train"][0]
    return flatten_keys(
        {
            "metadata": simulator.metadata.model_dump(exclude={"domain"}),
            "domain": simulator.metadata.domain.model_dump_json(),
            "fingerprint": simulator.split_plan.fingerprint,
            "scores": simgnn.evaluate(simulator, source, extend=1.5) | {"trajectories": None},
            "rollout": rollout.fields
            | {"": rollout.position, "reference": rollout.reference.position},
            "image_mean": np.asarray(Image.open(directory / "out.png")).mean(),
        }
    )


@pytest.mark.parametrize(
    "make_trajectory",
    [
        lambda seed: make_gas(seed, frames=50, extras=True),
        lambda seed: make_falling_block(seed, 50, floor=0.0),
        lambda seed: make_heat_trajectory(seed, frames=60),
        make_open_boundary_trajectory,
    ],
)
def test_lazy_loading_matches_eager_loading(make_trajectory, tmp_path, monkeypatch):
    source = tmp_path / "data.h5"
    simgnn.save(
        {
            "train": [make_trajectory(k) for k in range(3)],
            "valid": make_trajectory(3),
            "test": make_trajectory(4),
        },
        source,
    )
    expected = collect_command_outputs(source, tmp_path / "eager")
    monkeypatch.setattr(lazy_array, "CHUNK_VALUE_COUNT", 150)
    assert isinstance(simgnn.open_dataset(source)["test"][0].position, np.ndarray)
    for key, value in collect_command_outputs(source, tmp_path / "streamed").items():
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(value, expected[key], rtol=1e-3, atol=1e-6, err_msg=key)
        else:
            assert np.array_equal(value, expected[key]), key


def test_late_nan_in_streamed_file_is_reported_and_leaves_no_output(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_array, "CHUNK_VALUE_COUNT", 150)
    simgnn.save(make_gas(), tmp_path / "data.h5")
    with h5py.File(tmp_path / "data.h5", "r+") as file:
        file["train/00000/position"][25, 7] = np.nan
    with pytest.raises(simgnn.InputError, match="frame 25, node 7"):
        simgnn.export(tmp_path / "data.h5", tmp_path / "out.vtkhdf")
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.raises(simgnn.InputError, match="frame 25, node 7"):
        simgnn.inspect(tmp_path / "data.h5")


@pytest.mark.parametrize("flat_at_rest", [False, True])
def test_moving_sheet_is_split_into_patches(flat_at_rest, tmp_path):
    points, cells = make_grid_mesh((24, 24), True)
    wave = 0.02 * np.sin(3 * points[:, :1] + np.arange(12)[:, None, None] / 3) * [0, 0, 1]
    rest_position = points if flat_at_rest else None
    data = simgnn.Trajectory(
        np.insert(points, 2, 0, 1) + wave, cells=cells, rest_position=rest_position
    )
    settings = SMALL_MODEL | {"train.patch": 20, "train.calibration": 2}
    simulator = simgnn.train([data] * 3, tmp_path, steps=2, settings=settings)
    subgraph, core = extract_patch(
        data, 6, simulator.metadata, simulator.config, np.random.default_rng(0)
    )
    assert (
        20 <= core.sum() < subgraph.nodes < data.nodes / 2
        and subgraph.build_mesh().degrees.min() > 0
    )
