"""A batch of graphs gives what each of its graphs gives alone."""

import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import (
    ExactForceNetwork,
    make_falling_block,
    make_gas,
    make_grid_mesh,
    make_heat_trajectory,
    make_untrained_simulator,
)

import simgnn
from simgnn.training.loss import BatchLoss
from simgnn.training.pushforward import BufferEntry, PushforwardBatcher
from simgnn.training.sampler import Sample, Sampler
from simgnn.training.trajectory_cache import TrajectoryCache


def make_periodic_case(seed):
    """Vary the size, the length, the period and the parameter, and add both kinds of output."""
    data, rng = make_gas(seed, 5 + seed, 14 + seed, extras=True), np.random.default_rng(seed)
    stretch = np.array([1 + 0.2 * seed, 1])
    pairs = simgnn.Pairs([[t, 4, 5] for t in range(data.frames)], rng.random((data.frames, 2)))
    return replace(
        data,
        position=data.position * stretch,
        bounds=data.bounds * stretch[:, None],
        totals={"drag": rng.random((data.frames, 2))},
        pairs={"force": pairs},
    )


def make_floor_case(seed):
    """Drop a block on prescribed particles, which overlap those of the other cases in space."""
    height = 0.175 - 0.01 * seed
    block = make_falling_block(seed, 20 + seed, floor=height, speed=0.002).position
    floor = np.array([[x, height - 0.015] for x in np.arange(0, 0.5 + 0.1 * seed, 0.02)])
    return simgnn.Trajectory(
        np.hstack([block, np.broadcast_to(floor, (len(block), *floor.shape))]),
        node_type=np.repeat([0, 1], [36, len(floor)]),
        bounds=[[-0.1, 1 + seed], [0, 1]],
        walls=np.ones((2, 2), bool),
        mass=None if seed % 2 else np.linspace(1, 2, 36 + len(floor)),
    )


def make_outflow_case(seed):
    """Remove particles over time: none in case 0, and all of them before the end in case 2."""
    data = make_falling_block(seed, 24)
    alive = np.arange(36) >= seed * np.arange(24)[:, None]
    return replace(data, alive=alive) if seed else data


def make_sheet_case(seed):
    points, cells = make_grid_mesh((4 + seed, 5), seed != 1, 0.03, seed)
    flat = np.vstack([np.insert(points, 2, z, axis=1) for z in (0, 0.2)])
    wave = 0.02 * np.sin(3 * flat[:, :1] + np.arange(14 + seed)[:, None, None] / 3)
    return simgnn.Trajectory(flat + wave * [0, 0, 1], cells=np.vstack([cells, cells + len(points)]))


def make_heat_case(seed):
    return make_heat_trajectory(seed, (5 + seed, 6), frames=10 + seed)


ATTENTION = {"model__long_range": "attention", "model__structure": "degree,anchors"}
CASES = [
    (make_periodic_case, {}),
    (make_periodic_case, {"model__fused": False}),
    (make_periodic_case, {"model__processor": "equivariant"}),
    (make_periodic_case, ATTENTION),
    (make_floor_case, {}),
    (make_floor_case, {"model__fused": False} | ATTENTION),
    (make_floor_case, {"preset": "gns", "model__blocks": 1}),
    (make_outflow_case, {}),
    (make_sheet_case, {}),
    (make_sheet_case, {"model__fused": False}),
    (make_heat_case, {}),
]


@pytest.mark.parametrize(("make_case", "changes"), CASES)
@pytest.mark.parametrize("start", [None, 1])
def test_a_batched_rollout_equals_a_loop(make_case, changes, start):
    cases = [make_case(seed) for seed in range(3)]
    simulator = make_untrained_simulator(cases, dtype=torch.float64, **changes)
    batch = simulator.rollout(cases, start=start)
    assert [rollout.frames for rollout in batch] == [case.frames for case in cases]
    for actual, case in zip(batch, cases, strict=True):
        expected = simulator.rollout(case, start=start)
        np.testing.assert_allclose(actual.position, expected.position, atol=1e-10)
        np.testing.assert_array_equal(actual.alive, expected.alive)
        assert actual.declared == expected.declared
        arrays = [rollout.fields | rollout.totals for rollout in (actual, expected)]
        torch.testing.assert_close(*arrays, atol=1e-10, rtol=0)
        for name, pairs in expected.pairs.items():
            np.testing.assert_array_equal(actual.pairs[name].index, pairs.index)
            np.testing.assert_allclose(actual.pairs[name].values, pairs.values, atol=1e-10)


def test_a_split_and_an_empty_list_are_batches(gas_file, gas_run):
    simulator, split = simgnn.Simulator.load(gas_run), simgnn.open_dataset(gas_file)["train"]
    assert [rollout.nodes for rollout in simulator.rollout(split, 2)] == [36, 49, 36]
    assert simulator.rollout([]) == []


def test_batched_rollout_accepts_sources_with_and_without_an_output_field():
    data = make_gas(extras=True)
    simulator = make_untrained_simulator([data], **{"fields.heat": "output"})
    cases = [data, replace(data, fields={}), data]
    for actual, case in zip(simulator.rollout(cases, 3), cases, strict=True):
        expected = simulator.rollout(case, 3)
        np.testing.assert_allclose(actual.fields["heat"], expected.fields["heat"], atol=1e-6)


@pytest.mark.parametrize("reason", ["clumped", "NaN"])
def test_a_diverged_case_leaves_the_others_unchanged(reason):
    data = make_gas(side=20, frames=12)
    simulator = make_untrained_simulator([data], dtype=torch.float64, graph__radius=0.06)
    bad_case = replace(data, position=np.concatenate([data.position[:1], data.position[1:] * 0.01]))
    if reason == "NaN":  # on the single node that follows the first case's 400
        bad_case = simgnn.Trajectory(data.position[:, :1], data.dt)

        def compute_acceleration(graph):
            acceleration = 1e-5 * graph.nodes[:, :2]
            acceleration[400:401] = torch.nan if len(graph.nodes) == 801 else acceleration[400:401]
            return acceleration

        ExactForceNetwork(simulator, compute_acceleration)
    with pytest.raises(simgnn.DivergedError, match=reason) as raised:
        simulator.rollout([data, bad_case, data], steps=3)
    first, failed, last = raised.value.trajectories
    assert (raised.value.case_index, failed.frames) == (1, 6)
    assert raised.value.trajectory is failed
    for actual in (first, last):
        np.testing.assert_allclose(actual.position, simulator.rollout(data, 3).position, atol=1e-12)


@pytest.mark.parametrize(("make_case", "changes"), CASES)
def test_a_batch_has_the_summed_errors_of_its_samples(make_case, changes, monkeypatch):
    """The batch is read from the cache's file, and the single samples from memory."""
    symmetry = simgnn.Declared(mirror_axes=(0,), swap_axes=())
    cases = [replace(make_case(seed), declared=symmetry) for seed in range(3)]
    changes = changes | {"train__augment": True}
    dynamics = make_untrained_simulator(cases, dtype=torch.float64, **changes).dynamics
    samples = [Sample(0, 7, 1), Sample(1, 2, 0), Sample(2, 8, 1)]

    def sum_squared_errors(samples):
        batch = sampler.load_batch(samples, np.random.default_rng(0))
        graph_input = dynamics.build_graph(batch.state)
        loss = BatchLoss(dynamics.feature_config, batch, graph_input)
        residuals = loss._compute_residuals(dynamics.predict_frame(graph_input))
        return torch.stack([residuals[k][mask].square().sum() for k, mask in loss.masks.items()])

    with tempfile.TemporaryFile() as file:
        sampler = Sampler(TrajectoryCache(cases, file), dynamics)
        expected = sum(sum_squared_errors([sample]) for sample in samples)
        assert (expected > 0).all()
        monkeypatch.setattr("simgnn.training.trajectory_cache._MAX_RESIDENT_BYTES", 0)
        sampler = Sampler(TrajectoryCache(cases, file), dynamics)
        torch.testing.assert_close(sum_squared_errors(samples), expected)


@pytest.mark.parametrize(
    ("shape", "changes", "has_grid"),
    [((3, 3), {}, False), ((3, 3), {"model__long_range": "grid"}, True), ((2, 9), {}, True)],
)
def test_the_grid_is_omitted_only_where_the_blocks_span_every_graph(shape, changes, has_grid):
    data = make_heat_trajectory(0, shape, simplices=False)
    changes = {"model__blocks": 4, "model__long_range": "auto"} | changes
    simulator = make_untrained_simulator([data], **changes)
    assert simulator.metadata.diameter == sum(shape) - 2
    assert (simulator.dynamics.network.long_range is not None) == has_grid


def test_a_collapsed_pushforward_state_is_replaced_alone():
    data = make_gas(side=12)
    dynamics = make_untrained_simulator(
        [data], graph__radius=0.1, train__batch_edges=10**4
    ).dynamics
    with tempfile.TemporaryFile() as file:
        batcher = PushforwardBatcher(Sampler(TrajectoryCache([data], file), dynamics))
        for frame in range(11):  # the first three are drawn
            position = torch.tensor(data.position[frame]) * (0.01 if frame == 1 else 1)
            values = {"position": position, "velocity": torch.zeros(5, 144, 2).double()}
            batcher.buffer.append(BufferEntry(Sample(0, frame), values))
        batch, _ = batcher.draw_batch(np.random.default_rng(0), False)
    assert [sample.frame for sample in batch.samples[: batch.predicted_count]] == [0, 2]
    np.testing.assert_array_equal(batch.state.position[144:288], data.position[2])
