"""Differentiable rollouts and inverse problems."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import make_falling_block, make_gas, make_untrained_simulator
from test_devices import make_block_on_particle_floor, make_two_sheets
from typer.testing import CliRunner

import simgnn
from simgnn.cli.commands import app
from simgnn.simulator import differentiable_rollout
from simgnn.simulator.scenario import Scenario, ScenarioBatch


def make_labeled_copies(data):
    return [replace(data, parameters={"label": np.array(float(k))}) for k in range(2)]


@pytest.mark.parametrize(
    "make_trajectory",
    [lambda: make_gas(side=4, extras=True), make_block_on_particle_floor, make_two_sheets],
)
def test_unroll_passes_gradcheck_for_parameters_and_velocity(make_trajectory):
    data = make_labeled_copies(make_trajectory())
    simulator = make_untrained_simulator(data, dtype=torch.float64)

    def unroll_three_steps(label, velocity):
        def compute_cost(state, frame):
            return state.position[-9:].square().sum() * frame

        state, total_cost = simulator.unroll(
            data[0], 3, 8, {"label": label}, velocity, compute_cost
        )
        return state.position[:6], total_cost

    initial_values = torch.tensor(0.3).double(), torch.linspace(0.003, -0.007, data[0].dim).double()
    inputs = [value.requires_grad_() for value in initial_values]
    assert torch.autograd.gradcheck(
        unroll_three_steps, inputs, eps=1e-8, atol=1e-5, rtol=1e-3, fast_mode=True
    )


def test_checkpointed_rollout_matches_reference_values_and_gradient(monkeypatch):
    monkeypatch.setattr(differentiable_rollout, "_SEGMENT_COUNT", 3)
    data = make_labeled_copies(make_gas(side=4, extras=True))
    simulator = make_untrained_simulator(data, dtype=torch.float64)
    label = torch.tensor([0.3]).double().requires_grad_()
    batch, parameters = (
        ScenarioBatch([Scenario(simulator.metadata, data[0])]),
        {"label": label[None]},
    )
    reference_state = replace(batch.load_state([5], 5), parameters=parameters)
    for frame in range(6, 20):
        reference_state = simulator.dynamics.step(
            reference_state, replace(batch.load_forcing([frame]), parameters=parameters)
        )
    checkpointed_state = simulator.unroll(data[0], 14, 6, {"label": label})[0]
    results = [
        (state.position, torch.autograd.grad(state.fields["heat"].sum(), label))
        for state in (reference_state, checkpointed_state)
    ]
    torch.testing.assert_close(*results)


def measure_peak_bytes(step_count):
    data = make_labeled_copies(make_gas(side=4))
    simulator, label = make_untrained_simulator(data), torch.tensor(0.3, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        simulator.unroll(data[0], step_count, 6, {"label": label})[0].position.sum().backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


def test_unroll_of_200_steps_uses_at_most_twice_the_memory_of_20():
    assert 10_000 < measure_peak_bytes(200) <= 2 * measure_peak_bytes(20)


def make_drag_trajectory(seed, drag):
    """Simulate isolated particles that lose the fraction `drag` of their velocity per frame."""
    rng = np.random.default_rng(seed)
    velocity = rng.normal(0, 0.015, (60, 2)) * (1 - drag) ** np.arange(20)[:, None, None]
    position = rng.normal(0, 0.3, (60, 2)) + velocity.cumsum(0)
    return simgnn.Trajectory(position, parameters={"drag": np.array(drag)})


@pytest.fixture(scope="module")
def drag_run(tmp_path_factory):
    directory, drags = tmp_path_factory.mktemp("drag"), np.linspace(0.02, 0.1, 20)
    data = [
        make_drag_trajectory(k, drag)
        for k, drag in enumerate(np.random.default_rng(0).permutation(drags))
    ]
    model = {"history": 1, "blocks": 1, "long_range": "none", "surroundings": False}
    settings = {
        "noise.relative": 0,
        "noise.displaced": 0,
        "train.unroll": 0,
        "train.batch_edges": 400,
    }
    simgnn.train(
        data, directory, steps=300, settings=settings | {"model": model, "graph.radius": 1e-4}
    )
    return directory


def test_fit_recovers_parameter_from_last_frame_and_ignores_stored_value(drag_run):
    simulator, data = simgnn.Simulator.load(drag_run), make_drag_trajectory(99, 0.043)
    results = [
        simgnn.fit(simulator, replace(data, parameters=parameters), "drag", frames="last")
        for parameters in ({}, {"drag": np.array(0.09)})
    ]
    assert results[0].parameters == results[1].parameters
    assert results[0].parameters["drag"] == pytest.approx(0.043, abs=0.005)
    assert results[0].mismatch < results[0].first_mismatch / 3
    np.testing.assert_allclose(results[0].trajectory.position, data.position, atol=0.01)


def test_fit_finds_velocity_that_reaches_target(drag_run):
    simulator, initial = (
        simgnn.Simulator.load(drag_run),
        make_drag_trajectory(99, 0.05).window(0, 1),
    )
    target = simgnn.Trajectory(initial.position[:, ::-1] + [0.12, -0.15])
    result = simgnn.fit(simulator, initial, "velocity", target=target, steps=12)
    displacement = result.trajectory.position[-1].mean(0) - initial.position[0].mean(0)
    np.testing.assert_allclose(displacement, [0.12, -0.15], atol=2e-3)
    np.testing.assert_allclose(
        result.velocity * 0.95 * (1 - 0.95**12) / 0.05, displacement, rtol=0.1
    )


def test_fit_recovers_per_node_velocities():
    trajectories = [make_falling_block(seed, 8, speed=0.1) for seed in range(4)]
    # With this radius all particles are isolated, so only the inferred gravity acts on them.
    simulator = make_untrained_simulator(trajectories, graph__radius=1e-4)
    result = simgnn.fit(simulator, trajectories[0], "velocities")
    np.testing.assert_allclose(result.trajectory.position, trajectories[0].position, atol=1e-4)


def test_fit_command_prints_json_and_writes_rollout(drag_run, tmp_path):
    simgnn.save(make_drag_trajectory(99, 0.07), tmp_path / "observed.h5")
    command = [*map(str, ("fit", drag_run, tmp_path / "observed.h5")), "--json", "--find"]
    options = ["--frames", "9,19", "-o", str(tmp_path / "out.h5")]
    result = CliRunner().invoke(app, [*command, "drag", *options])
    drag = json.loads(result.stdout)["parameters"]["drag"]
    assert drag == pytest.approx(0.07, abs=0.005)
    assert simgnn.open_dataset(tmp_path / "out.h5")["train"][0].parameters["drag"] == drag
    result = CliRunner().invoke(app, [*command, "drog"])
    assert result.exit_code == 2 and "Did you mean 'drag'" in result.stderr


def test_fit_warns_at_range_boundary_and_on_timeout(drag_run):
    simulator = simgnn.Simulator.load(drag_run)
    assert "edge" in simgnn.fit(simulator, make_drag_trajectory(99, 0.3), "drag").doubts[0]
    assert (
        "time ran out"
        in simgnn.fit(simulator, make_drag_trajectory(99, 0.05), "drag", minutes=1e-6).doubts[0]
    )
