"""Symmetries and conservation laws that hold for any network weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import (
    CUTOFF,
    SMALL_MODEL,
    STIFFNESS,
    ExactForceNetwork,
    make_falling_block,
    make_gas,
    make_untrained_simulator,
)

import simgnn
from simgnn.geometry.grid import build_grid, compute_cell_size
from simgnn.kernels.torch_search import compute_linear_weights
from simgnn.simulator.scenario import Scenario, ScenarioBatch


def compute_max_offset(trajectory, position, reference):
    return np.abs(trajectory.box.compute_offset(position, reference)).max()


@pytest.mark.parametrize("preset", ["default", "gns"])
@pytest.mark.parametrize("dim", [2, 3])
def test_rollout_is_permutation_equivariant(preset, dim):
    data = make_gas(dim=dim, side=5, frames=10, extras=True)
    order = np.random.default_rng(0).permutation(data.nodes)
    shuffled = replace(
        data,
        position=data.position[:, order],
        node_type=data.node_type[order],
        fields={"heat": data.fields["heat"][:, order]},
    )
    simulator = make_untrained_simulator([data], preset, torch.float64)
    original, permuted = simulator.rollout(data), simulator.rollout(shuffled)
    assert compute_max_offset(data, original.position, data.position) > 1e-4
    assert compute_max_offset(data, original.position[:, order], permuted.position) < 1e-12
    np.testing.assert_allclose(
        original.fields["heat"][:, order], permuted.fields["heat"], atol=1e-12
    )


@pytest.mark.parametrize("long_range", ["grid", "none"])
def test_periodic_rollout_is_translation_equivariant(long_range):
    data = make_gas(side=12, frames=12)
    changes = {"model__long_range": long_range, "graph__radius": 0.1}
    simulator = make_untrained_simulator([data], dtype=torch.float64, **changes)
    model = simulator.config.model
    coarsest_cell_size = 2 * compute_cell_size(
        data.box.period, model.grid_cell * 0.1, model.grid_levels
    )
    assert coarsest_cell_size.max() < 1
    shift = coarsest_cell_size * [1, -1] if long_range == "grid" else np.array([0.123, 0.777])
    shifted = simulator.rollout(replace(data, position=(data.position + shift) % 1))
    assert (
        compute_max_offset(data, simulator.rollout(data).position + shift, shifted.position) < 1e-12
    )


@pytest.mark.parametrize("scene", ["periodic", "floor"])
@pytest.mark.parametrize(("scale", "origin"), [(1000.0, 0.0), (1.0, 1e6), (1e-5, -3.0)])
def test_training_is_invariant_to_units_and_origin(tmp_path, scene, scale, origin):
    """Cover metadata inference, training and the rollout."""
    periodic = scene == "periodic"
    data = [
        make_gas(s, extras=True) if periodic else make_falling_block(s, 60, floor=0.0)
        for s in range(4)
    ]
    data = [replace(trajectory, declared=simgnn.Declared()) for trajectory in data]

    def convert_units(trajectory):
        return replace(
            trajectory,
            position=trajectory.position * scale + origin,
            bounds=trajectory.bounds * scale + origin if periodic else None,
            dt=trajectory.dt * 60,
            fields={name: 1.8 * values + 32 for name, values in trajectory.fields.items()},
        )

    results = []
    # Use Adam: SOAP's first eigenbases amplify rounding errors into a different valid run.
    settings = SMALL_MODEL | {"train.optimizer": "adam", "train.rate": 0.03}
    for name, source in (("original", data), ("converted", [convert_units(t) for t in data])):
        simulator = simgnn.train(source, tmp_path / name, steps=4, settings=settings)
        results.append(simulator.rollout(source[3], steps=15))
    original, rescaled = results
    assert (
        compute_max_offset(data[0], original.position, (rescaled.position - origin) / scale) < 1e-5
    )
    for name, values in original.fields.items():
        np.testing.assert_allclose(1.8 * values + 32, rescaled.fields[name], atol=1e-4)


@pytest.mark.parametrize("dim", [2, 3])
def test_exact_force_law_reproduces_trajectory(dim):
    data = make_gas(dim=dim, side=5, frames=40)
    simulator = make_untrained_simulator([data], dtype=torch.float64, graph__ahead=0)

    def compute_spring_acceleration(graph):
        edge_set = graph.edge_sets["radius"]
        offset, length = edge_set.features[:, :dim], edge_set.features[:, dim : dim + 1]
        force = -STIFFNESS * (1 - length) * offset / length
        net_force = force.new_zeros(len(graph.nodes), dim)
        return net_force.index_add(0, edge_set.edges.receivers, force)

    ExactForceNetwork(simulator, compute_spring_acceleration)
    assert simulator.metadata.radius == CUTOFF
    assert (
        compute_max_offset(
            data, simulator.rollout(data.window(0, 6), steps=34).position, data.position
        )
        < 1e-10
    )


def test_momentum_is_conserved_without_walls_or_external_force():
    data = make_gas()
    weighted = replace(data, mass=np.random.default_rng(0).uniform(1, 5, data.nodes))
    simulator = make_untrained_simulator([data])
    assert simulator.metadata.gravity == [0, 0]
    for trajectory, mass in ((data, np.ones(data.nodes)), (weighted, weighted.mass)):
        velocity = data.box.compute_displacements(
            simulator.rollout(trajectory, steps=30).position[4:]
        )
        assert np.abs(np.diff(velocity, axis=0)).max() > 1e-5
        assert np.ptp(mass @ velocity, axis=0).max() < 1e-12


@pytest.mark.parametrize("dim", [2, 3])
def test_free_body_accelerates_at_inferred_gravity(dim):
    simulator = make_untrained_simulator([make_falling_block(seed, dim=dim) for seed in range(3)])
    predicted = simulator.rollout(make_falling_block(9, dim=dim).window(0, 1), steps=40)
    centroid = predicted.position.mean(1)
    expected = 0.5 * np.arange(41)[:, None] ** 2 * np.eye(dim)[1] * -1e-3
    np.testing.assert_allclose(centroid - centroid[0], expected, atol=1e-11)


def test_distant_clusters_do_not_interact():
    data = make_falling_block(dim=3, frames=8)
    simulator = make_untrained_simulator([data], dtype=torch.float64, model__grid_levels=4)
    distant_position = data.position + 1000 * simulator.metadata.radius
    combined = simgnn.Trajectory(np.concatenate([data.position, distant_position], 1))
    expected = simulator.rollout(data).position
    np.testing.assert_allclose(
        simulator.rollout(combined).position[:, : data.nodes], expected, atol=1e-12
    )


def test_inactive_nodes_do_not_affect_step():
    data = make_gas()
    simulator = make_untrained_simulator([data], dtype=torch.float64)
    alive = np.arange(data.nodes) % 3 > 0
    active_data = replace(data, position=data.position[:, alive], node_type=None)
    full, active = (ScenarioBatch([Scenario(simulator.metadata, t)]) for t in (data, active_data))
    masked = simulator.dynamics.step(
        replace(full.load_state([5], 5), alive=torch.from_numpy(alive)), full.load_forcing([6])
    )
    expected = simulator.dynamics.step(active.load_state([5], 5), active.load_forcing([6]))
    torch.testing.assert_close(masked.position[alive], expected.position)
    torch.testing.assert_close(masked.position[~alive], full.load_frame([5]).position[~alive])


def test_dynamics_pass_gradcheck_for_positions():
    data = make_gas(side=4, extras=True)
    simulator = make_untrained_simulator([data], dtype=torch.float64, graph__radius=0.3)
    batch = ScenarioBatch([Scenario(simulator.metadata, data)])

    def simulate_three_steps(position):
        state = replace(batch.load_state([5], 5), position=position)
        for frame in (6, 7, 8):
            state = simulator.dynamics.step(state, batch.load_forcing([frame]))
        return state.position, state.fields["heat"]

    initial_position = batch.load_frame([5]).position.requires_grad_()
    assert torch.autograd.gradcheck(
        simulate_three_steps, initial_position, eps=1e-9, atol=1e-6, rtol=1e-4
    )


@pytest.mark.parametrize("dim", [2, 3])
def test_grid_weights_match_reference(dim):
    cells = np.random.default_rng(0).uniform(-5, 5, (50, dim))
    weights = build_grid(cells, np.zeros((1, dim), np.int64), np.zeros(50, np.int64))[0].weights
    np.testing.assert_allclose(weights, compute_linear_weights(torch.from_numpy(cells)), atol=1e-14)
