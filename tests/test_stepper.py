"""The public Stepper, and what a caller can impose through it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import make_falling_block, make_gas, make_heat_trajectory, make_untrained_simulator
from test_devices import make_two_sheets

import simgnn
from simgnn import Declared, Forcing, InputError
from simgnn.features.state import Prediction
from simgnn.simulator.forcing import complete_forcing


def run_stepper(stepper, forcings):
    states = [stepper.step(forcing) for forcing in forcings]
    fields = {name: np.stack([state.fields[name] for state in states]) for name in states[0].fields}
    return np.stack([state.position for state in states]), fields


def make_driven_gas():
    data = make_gas(extras=True)
    position = data.position.copy()
    position[:, :4] += 0.001 * np.arange(30)[:, None, None]
    return replace(data, position=position, declared=Declared(prescribed_types=(1,)))


@pytest.mark.parametrize("start", [None, 1, 9])
@pytest.mark.parametrize("make_data", [make_driven_gas, make_heat_trajectory])
def test_stepper_equals_rollout(make_data, start):
    data = make_data()
    simulator = make_untrained_simulator([data])
    expected = simulator.rollout(data, steps=8, start=start)
    stepper = simulator.create_stepper(data, start)
    position, fields = run_stepper(stepper, [None] * 8)
    assert stepper.frame == expected.frames - 1
    np.testing.assert_array_equal(position[-1], expected.position[-1])
    np.testing.assert_array_equal(fields["heat"], expected.fields["heat"][-8:])
    assert np.abs(fields["heat"][-1] - fields["heat"][0]).max() > 1e-4


def test_stepper_follows_a_changed_input_field():
    data = make_gas(extras=True)
    simulator = make_untrained_simulator([data], **{"fields.heat": "input"})
    heat = data.fields["heat"].copy()
    heat[8:] = heat[8:, ::-1]
    expected = simulator.rollout(replace(data, fields={"heat": heat}), steps=10, start=6)
    forcings = [{"fields": {"heat": heat[frame]}} for frame in range(6, 16)]
    position, fields = run_stepper(simulator.create_stepper(data, 6), forcings)
    np.testing.assert_array_equal(position, expected.position[6:])
    np.testing.assert_array_equal(fields["heat"], heat[6:16])
    assert np.abs(position - simulator.rollout(data, 10, 6).position[6:]).max() > 1e-6


def test_imposed_positions_equal_a_script_in_the_data():
    data = make_driven_gas()
    simulator = make_untrained_simulator([data])
    expected = simulator.rollout(data, steps=12, start=6)
    # The data ends while its nodes move, so only the forcing can go on.
    stepper = simulator.create_stepper(data.window(0, 6), 6)
    with pytest.raises(InputError, match="still changing"):
        stepper.step()
    position, _ = run_stepper(stepper, [Forcing(rows[:4]) for rows in data.position[6:18]])
    np.testing.assert_array_equal(position, expected.position[6:])


def test_a_forcing_holds_until_it_is_changed(caplog):
    data = make_driven_gas()
    simulator = make_untrained_simulator([data, replace(data, parameters={"label": 2.0})])
    stepper = simulator.create_stepper(data)
    stepper.step(Forcing(position=data.position[5], parameters={"label": 9}))
    state = stepper.step()
    np.testing.assert_array_equal(state.position[:4], data.position[5, :4])
    assert state.parameters["label"] == 9
    assert "label = 9 is outside the training range" in caplog.text
    assert stepper.step({"parameters": {"label": 1}}).parameters["label"] == 1


def test_boundary_values_are_imposed_on_prescribed_or_masked_nodes_only():
    data = make_heat_trajectory()
    simulator, is_boundary = make_untrained_simulator([data]), data.node_type == 1
    _, baseline = run_stepper(simulator.create_stepper(data), [None] * 2)
    _, driven = run_stepper(simulator.create_stepper(data), [Forcing(fields={"heat": 0.7}), None])
    assert (driven["heat"][:, is_boundary] == 0.7).all()
    np.testing.assert_array_equal(
        driven["heat"][0, ~is_boundary], baseline["heat"][0, ~is_boundary]
    )
    assert (driven["heat"][1, ~is_boundary] != baseline["heat"][1, ~is_boundary]).any()
    mask = np.arange(data.nodes) >= data.nodes - 2
    forcing = Forcing(fields={"heat": [0.1, 0.2]}, field_masks={"heat": mask})
    _, masked = run_stepper(simulator.create_stepper(data), [forcing])
    np.testing.assert_array_equal(masked["heat"][0, mask, 0], [0.1, 0.2])
    np.testing.assert_array_equal(masked["heat"][0, ~mask], baseline["heat"][0, ~mask])


def test_the_stepper_copies_its_forcing():
    data = make_driven_gas()
    stepper = make_untrained_simulator([data]).create_stepper(data)
    position = torch.tensor(data.position[6])
    stepper.step(Forcing(position))
    position += 1
    np.testing.assert_array_equal(stepper.step().position[:4], data.position[6, :4])


@pytest.mark.parametrize(
    ("forcing", "message"),
    [
        (Forcing(position=np.zeros((5, 2))), r"shape \(5, 2\).*\(36, 2\), \(4, 2\)"),
        (Forcing(position=np.zeros((4, 3))), r"shape \(4, 3\)"),
        (Forcing(position=np.full((4, 2), np.nan)), "NaN"),
        (Forcing(position="left"), "must hold numbers"),
        (Forcing(position=np.zeros(2), position_mask=[0, 1]), r"bool of shape \(36,\)"),
        (Forcing(position_mask=np.ones(36, bool)), "position has no values"),
        (Forcing(fields={"haet": 1}), "Did you mean 'heat'"),
        (Forcing(fields=np.ones(36)), "dictionary"),
        (Forcing(field_masks={"heat": np.ones(36, bool)}), "no values"),
        (Forcing(parameters={"label": [1, 2]}), r"shape \(2,\)"),
        (Forcing(parameters={"friction": 1}), "Unknown parameter 'friction'"),
        ({"positions": np.zeros((4, 2))}, "Did you mean 'position'"),
        (np.zeros((4, 2)), "must be a simgnn.Forcing"),
    ],
)
def test_invalid_forcing_is_refused_and_changes_nothing(gas_run, forcing, message):
    simulator, data = simgnn.Simulator.load(gas_run), make_gas(extras=True)
    stepper = simulator.create_stepper(data)
    with pytest.raises(InputError, match=message):
        stepper.step(forcing)
    np.testing.assert_array_equal(stepper.step().position, simulator.rollout(data, 1).position[-1])


def test_positions_need_a_mask_where_no_node_is_prescribed():
    data = make_falling_block()
    stepper = make_untrained_simulator([data]).create_stepper(data)
    with pytest.raises(InputError, match="position_mask"):
        stepper.step(Forcing(position=data.position[6]))
    state = stepper.step(Forcing(position=[0.3, 0.4], position_mask=np.arange(36) == 7))
    assert state.position[7].tolist() == [0.3, 0.4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"velocity": [np.nan, 0]}, "velocity holds NaN"),
        ({"velocity": "fast"}, "velocity must hold numbers"),
        ({"steps": 2.5}, "steps is 2.5, but must be a valid integer"),
        ({"trajectory": "gas.h5"}, "must be a simgnn.Trajectory"),
    ],
)
def test_invalid_rollout_arguments_are_refused(gas_run, arguments, message):
    with pytest.raises(InputError, match=message):
        simgnn.Simulator.load(gas_run).rollout(**{"trajectory": make_gas(extras=True)} | arguments)


@pytest.mark.parametrize("is_parameter", [False, True])
def test_an_equivariant_stepper_follows_a_forced_gravity(is_parameter):
    parameters = {"gravity": np.array([0, -1e-3])} if is_parameter else {}
    data = [replace(make_falling_block(seed), parameters=parameters) for seed in range(3)]
    simulator = make_untrained_simulator(data, model__processor="equivariant")
    stepper = simulator.create_stepper(data[0])
    stepper.step({"parameters": {"gravity": [1e-3, 0]}})
    velocity = stepper.step().velocity
    np.testing.assert_allclose((velocity[-1] - velocity[-2]).mean(0), [1e-3, 0], atol=1e-12)
    with pytest.raises(InputError, match="gravity has no gradient"):
        simulator.unroll(data[0], 2, parameters={"gravity": torch.zeros(2, requires_grad=True)})


def test_constraints_treat_a_forced_node_as_a_prescribed_one():
    data = make_two_sheets()
    simulator, mask = make_untrained_simulator([data]), np.arange(data.nodes) == 0
    assert simulator.metadata.mesh.strain
    forcing = Forcing(data.position[5, 0] - [0.05, 0, 0], position_mask=mask)
    forced, prescribed = simulator.create_stepper(data), simulator.create_stepper(data)
    prescribed.state = replace(prescribed.state, free=torch.from_numpy(~mask))
    prediction = Prediction(torch.zeros_like(forced.state.position), {})
    forcing = complete_forcing(forcing, forced.state, simulator.metadata)
    actual, expected = (
        simulator.dynamics.integrate_prediction(stepper.state, prediction, forcing)
        for stepper in (forced, prescribed)
    )
    assert actual.position[1, 0] < data.position[5, 1, 0] - 1e-3
    torch.testing.assert_close(actual.position, expected.position, atol=0, rtol=0)
