"""Constant fields, outputs and element sizes: what a model holds, learns and refuses."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic import (
    SMALL_MODEL,
    make_falling_block,
    make_grid_mesh,
    make_heat_trajectory,
    make_untrained_simulator,
)

import simgnn
from simgnn import InputError, Trajectory


def add_fields(trajectory, **fields):
    return replace(trajectory, fields=trajectory.fields | fields)


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("E", np.random.default_rng(0).uniform(1e9, 1.1e9, 36).astype(np.float32), "input"),
        ("E", np.arange(36) * 10**7 + 10**9, "input"),
        ("number", np.arange(36.0)[::-1] + 1, "ignored"),
        ("globalId", np.arange(36) * 1000, "ignored"),
    ],
)
def test_distinct_integers_are_identifiers_only_if_dense_or_named(name, values, role):
    data = add_fields(make_falling_block(frames=5), **{name: values[None]})
    assert simgnn.inspect(data)["inferred"]["fields"][name]["role"] == role


def test_other_value_of_constant_field_is_refused(caplog):
    data = replace(
        add_fields(make_heat_trajectory(), viscosity=np.full((1, 42), 0.1)),
        parameters={"load": np.array(2.0)},
    )
    simulator = make_untrained_simulator([data])
    expected = simulator.rollout(data, steps=1).fields["heat"]
    rounded = add_fields(data, viscosity=np.full((1, 42), 0.1, np.float32))
    np.testing.assert_array_equal(simulator.rollout(rounded, steps=1).fields["heat"], expected)
    viscous = add_fields(data, viscosity=np.full((1, 42), 1000.0))
    for run_command in (simulator.rollout, lambda case: simgnn.evaluate(simulator, case)):
        with pytest.raises(InputError, match=r"'viscosity' is 1000 in frame 0, .* always 0\.1 "):
            run_command(viscous)
    switched = add_fields(data, viscosity=np.repeat([[0.1], [5.0]], 10, 0) * np.ones(42))
    with pytest.raises(InputError, match="'viscosity' is 5 in frame 11"):
        simulator.rollout(switched, start=12)
    simulator.rollout(switched, steps=1)
    assert "'viscosity' were constant in training" in caplog.text
    assert (
        simulator.rollout(data, 1, parameters={"load": 3}).declared.beyond["parameters.load"] == 0
    )


def test_element_size_far_outside_the_training_range_is_refused():
    mesh, particles = make_heat_trajectory(), make_falling_block(frames=8)
    for data in (mesh, particles):
        simulator = make_untrained_simulator([data])
        for scale in (3, 0.3, 1000):
            scaled = replace(data, position=data.position * scale)
            with pytest.raises(InputError, match="trained on sizes from"):
                simulator.rollout(scaled, steps=1)
        assert make_untrained_simulator([data, scaled]).rollout(scaled, steps=1).frames > 1


def test_larger_domain_is_accepted_and_finer_mesh_is_reported():
    simulator = make_untrained_simulator([make_heat_trajectory()])
    finer = make_heat_trajectory(counts=(13, 11))
    assert simulator.rollout(finer, steps=1).declared.beyond["spacing"] == 0
    larger = make_heat_trajectory(counts=(25, 21))
    larger = replace(larger, position=4 * make_grid_mesh((25, 21))[0][None])
    assert "spacing" not in simulator.rollout(larger, steps=1).declared.beyond


@pytest.mark.parametrize("role", ["state", "output"])
@pytest.mark.parametrize("noise", [0.0, 1e-17])
def test_constant_channels_stay_constant(role, noise):
    data = make_heat_trajectory()
    omega = data.fields["heat"] * [0, 0, 1] + [0, 2, 0]
    data = add_fields(data, omega=omega + noise * np.random.default_rng(0).normal(size=omega.shape))
    simulator = make_untrained_simulator([data], fields__omega=role)
    rollout = simulator.rollout(data, steps=1)
    np.testing.assert_allclose(rollout.fields["omega"][-1, :, :2] - [0, 2], 0, atol=1e-15)
    assert (rollout.fields["omega"][-1, :, 2] != omega[0, :, 2]).any()
    assert "fields.omega" not in rollout.declared.beyond


def test_output_that_is_constant_in_time_is_learned(tmp_path):
    data = [make_heat_trajectory(seed, frames=4) for seed in range(3)]
    data = [
        replace(t, fields={"heat": t.fields["heat"], "damage": 5 + t.fields["heat"][:1]})
        for t in data
    ]
    settings = SMALL_MODEL | {"fields.damage": "output"}
    settings |= {"model.long_range": "none", "train.calibration": 4, "train.batch_examples": 2}
    simulator = simgnn.train(data, tmp_path / "run", steps=60, settings=settings)
    case, truth = data[0], data[0].fields["damage"][0]
    predicted = simulator.rollout(case, steps=1).fields["damage"][-1]
    assert 0 < np.sqrt(np.mean((predicted - truth) ** 2)) < 0.6 * truth.std()
    for fields in ({}, {"damage": -truth[None]}):
        rollout = simulator.rollout(replace(case, fields={"heat": case.fields["heat"]} | fields), 1)
        np.testing.assert_array_equal(rollout.fields["damage"][-1], predicted)


def test_output_is_held_at_its_training_value_without_the_truth():
    data = make_heat_trajectory()
    data = add_fields(data, pressure=data.fields["heat"] + 7)
    case = Trajectory(data.position, node_type=data.node_type, cells=data.cells)
    rollout = make_untrained_simulator([data]).rollout(
        add_fields(case, heat=data.fields["heat"]), 1
    )
    assert ((rollout.fields["pressure"][-1, :, 0] == 7) == (data.node_type == 1)).all()
