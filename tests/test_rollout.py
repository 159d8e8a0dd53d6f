from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import ExactForceNetwork, make_falling_block, make_gas, make_untrained_simulator

import simgnn
from simgnn import Declared, InputError, Trajectory


def predict_zero_acceleration(graph):
    return torch.zeros(len(graph.nodes), 2, dtype=torch.float64)


def test_approaching_particles_connect_on_entering_radius():
    simulator = make_untrained_simulator(
        [make_falling_block(gravity=0)], graph__radius=0.1, graph__ahead=0
    )
    edge_counts = []
    ExactForceNetwork(
        simulator,
        lambda graph: edge_counts.append(graph.edge_count) or predict_zero_acceleration(graph),
    )
    distance = 0.5 - 0.03 * np.arange(6)  # within 0.1 from frame 14 on
    pair = Trajectory(np.stack([np.outer(distance, [s, 0]) for s in (-0.5, 0.5)], 1))
    simulator.rollout(pair, steps=11)
    assert edge_counts == [0] * 9 + [2] * 2


def test_rollout_extends_past_data_and_needs_only_initial_frames():
    data = make_gas(extras=True)
    simulator = make_untrained_simulator([data])
    with_reference, without_reference = (
        simulator.rollout(data.window(0, frame_count), steps=50) for frame_count in (10, 6)
    )
    assert (
        with_reference.frames,
        with_reference.first_predicted,
        with_reference.reference.frames,
    ) == (56, 6, 10)
    assert without_reference.reference is None
    np.testing.assert_array_equal(with_reference.position, without_reference.position)
    np.testing.assert_array_equal(with_reference.position[:6], data.position[:6])
    overlap_mse = np.square(
        data.box.compute_offset(with_reference.position[6:10], data.position[6:10])
    ).mean()
    scores = simgnn.evaluate(simulator, {"test": data.window(0, 10)}, extend=5.6)
    assert scores["model"]["mse_rollout"] == pytest.approx(overlap_mse)


def test_only_prescribed_nodes_follow_data():
    data = make_gas(extras=True)
    position = data.position.copy()
    position[:, :4] += 0.001 * np.arange(30)[:, None, None]
    driven = replace(data, position=position, declared=Declared(prescribed_types=(1,)))
    simulator = make_untrained_simulator([driven])
    predicted = simulator.rollout(driven)
    np.testing.assert_array_equal(predicted.position[:, :4], position[:, :4])
    assert (predicted.fields["heat"][:, :4] == 2).all()
    position = position.copy()
    position[6:, 4:] = 0.5
    np.testing.assert_array_equal(
        simulator.rollout(replace(driven, position=position)).position, predicted.position
    )
    with pytest.raises(InputError, match="script"):
        simulator.rollout(driven, steps=25)


def test_single_frame_rollout_uses_velocity_field():
    data = make_falling_block(gravity=0)
    simulator = make_untrained_simulator([data])
    ExactForceNetwork(simulator, predict_zero_acceleration)
    initial = replace(data.window(0, 1), fields={"velocity": np.tile([0.01, 0], (1, 36, 1))})
    position = simulator.rollout(initial, steps=3).position
    np.testing.assert_allclose(position[3] - position[0], np.tile([0.03, 0], (36, 1)), atol=1e-12)


def test_fast_particles_do_not_pass_through_walls():
    box = {"bounds": [[-1, 1], [-1, 1]], "walls": np.ones((2, 2))}
    simulator = make_untrained_simulator([replace(make_falling_block(), **box)])
    fast_particles = replace(make_falling_block(frames=2), **box)
    fast_particles.position[1] += [0.6, 0]
    position = simulator.rollout(fast_particles, steps=5).position
    assert position[..., 0].max() == pytest.approx(1, abs=1e-12)


def test_rollout_uses_bounds_of_input_trajectory():
    data = replace(make_falling_block(), bounds=[[-1, 1], [-1, 1]], walls=np.ones((2, 2)))
    wide = replace(
        data.window(0, 1), bounds=[[-1, 3], [-1, 1]], position=np.add(data.position[:1], [2, 0])
    )
    assert make_untrained_simulator([data]).rollout(wide, steps=3).position[..., 0].min() > 2


def test_nan_stops_rollout_and_keeps_earlier_frames():
    data, calls = make_gas(), []
    simulator = make_untrained_simulator([data])
    ExactForceNetwork(
        simulator,
        lambda g: (
            calls.append(1) or predict_zero_acceleration(g) * (torch.nan if len(calls) == 7 else 1)
        ),
    )
    with pytest.raises(simgnn.DivergedError, match=r"frame 12 \(step 7\).*NaN") as raised:
        simulator.rollout(data)
    assert (len(calls), raised.value.trajectory.frames) == (7, 12)


def test_excessive_edge_count_stops_rollout():
    data = make_gas(side=20, frames=8)
    simulator = make_untrained_simulator([data], graph__radius=0.06)
    clumped_position = np.concatenate([data.position[:1], data.position[1:] * 0.01])
    with pytest.raises(simgnn.DivergedError, match="clumped"):
        simulator.rollout(replace(data, position=clumped_position))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dt": 0.2}, "frame time"),
        ({"node_type": np.full(36, 7)}, "node type 7"),
        ({"fields": {"Heat": np.ones((1, 36))}}, "'heat' is missing.*Heat"),
        ({"parameters": {}}, "parameter 'label' is missing"),
        ({"periodic": [True, False]}, "periodic"),
    ],
)
def test_rollout_rejects_incompatible_data(gas_run, change, message):
    with pytest.raises(InputError, match=message):
        simgnn.Simulator.load(gas_run).rollout(replace(make_gas(extras=True), **change))


def test_parameters_affect_rollout_and_out_of_range_value_warns(gas_run, caplog):
    simulator, data = simgnn.Simulator.load(gas_run), make_gas(extras=True)
    in_range = simulator.rollout(data, steps=2)
    assert "outside" not in caplog.text
    out_of_range = simulator.rollout(data, steps=2, parameters={"label": 9})
    assert "label = 9" in caplog.text
    assert (in_range.position != out_of_range.position).any()
    assert out_of_range.parameters["label"] == 9


def test_input_field_is_copied_and_output_field_is_not_read():
    data = make_gas(extras=True)
    predicted = make_untrained_simulator([data], **{"fields.heat": "input"}).rollout(data)
    np.testing.assert_array_equal(predicted.fields["heat"], data.fields["heat"])
    simulator = make_untrained_simulator([data], **{"fields.heat": "output"})
    with_field, without_field = (simulator.rollout(t) for t in (data, replace(data, fields={})))
    np.testing.assert_array_equal(
        with_field.fields["heat"][6:, 4:], without_field.fields["heat"][6:, 4:]
    )


@pytest.mark.parametrize("has_node_types", [True, False])
def test_nodes_inferred_as_static_ignore_ground_truth(has_node_types, caplog):
    data = (
        make_gas(extras=True) if has_node_types else replace(make_gas(extras=True), node_type=None)
    )
    simulator = make_untrained_simulator([data])
    expected = simulator.rollout(data)
    assert "held" not in caplog.text
    data.position[10:, :4] += 0.05
    data.fields["heat"][10:, :4] = 5
    predicted = simulator.rollout(data)
    np.testing.assert_array_equal(predicted.position, expected.position)
    np.testing.assert_array_equal(predicted.fields["heat"], expected.fields["heat"])
    assert "held, but change here" in caplog.text


def test_rollout_rejects_positions_outside_inferred_walls():
    data = make_falling_block(floor=0.0, frames=60)
    with pytest.raises(InputError, match=r"beyond a wall on the y axis.*data\.bounds"):
        make_untrained_simulator([data]).rollout(Trajectory(data.position - 10))


def test_walls_do_not_mask_divergence():
    data = replace(make_falling_block(), bounds=[[-1, 1], [-1, 1]], walls=np.ones((2, 2)))
    simulator = make_untrained_simulator([data], model__conserve_momentum=False)
    ExactForceNetwork(simulator, lambda graph: predict_zero_acceleration(graph) + 1e6)
    with pytest.raises(simgnn.DivergedError, match="faster"):
        simulator.rollout(data)


def test_rollout_velocity_field_matches_predicted_positions():
    data = make_falling_block(floor=0.0, frames=60)
    data = replace(data, fields={"u": np.gradient(data.position, axis=0)})
    predicted = make_untrained_simulator([data]).rollout(data, steps=5)
    np.testing.assert_array_equal(predicted.fields["u"][:6], data.fields["u"][:6])
    np.testing.assert_allclose(predicted.fields["u"][6:], np.diff(predicted.position[5:], axis=0))
