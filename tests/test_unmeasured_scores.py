"""Test that scores and pictures show only what was measured against a solver's result."""

import json
from dataclasses import replace

import numpy as np
import pytest
from synthetic import make_falling_block, make_gas, make_heat_trajectory, make_untrained_simulator

import simgnn
from simgnn.evaluation.tables import format_tables
from simgnn.viz import RenderSettings
from simgnn.viz.panels import PanelSet


def evaluate_untrained(data, **changes):
    return simgnn.evaluate(make_untrained_simulator([data], **changes), {"test": data})


def get_table_rows(scores, index):
    return {label: values for label, *values in format_tables(scores)[index][1:]}


def list_legend_titles(trajectory, **settings):
    panel_set = PanelSet.from_trajectory(trajectory, RenderSettings(**settings), True)
    return [coloring.title for _, coloring in panel_set.panels]


@pytest.fixture(scope="module")
def heated_plate():
    """A mesh near 330 K whose first fields are inputs, and a simulator for it."""
    data = make_heat_trajectory(frames=10)
    heat = data.fields["heat"]
    ramp = np.minimum(np.arange(10), 5)[:, None, None] + data.position[..., :1]
    inputs = {"heater": ramp, "speed": data.position[..., 1:], "velocity": data.position}
    data = replace(data, fields=inputs | {"T": 330 + 10 * heat, "pressure": heat**2})
    roles = {f"fields__{name}": "input" for name in inputs}
    return data, make_untrained_simulator([data], **roles)


def test_leak_count_is_null_without_a_wall_and_names_the_known_walls():
    data = make_falling_block(frames=12, gravity=-1e-2, floor=-0.05)
    unwalled = evaluate_untrained(replace(data, walls=np.zeros((2, 2))))
    assert unwalled["model"]["leaked"] is unwalled["trajectories"][0]["leaked"] is None
    assert get_table_rows(unwalled, 0)["wall or obstacle penetrations"] == ["not measured"] * 2
    bounds, walls = [[-9, 9], [-0.05, 9]], [[0, 0], [1, 0]]
    walled = evaluate_untrained(replace(data, bounds=bounds, walls=walls))
    assert get_table_rows(walled, 0)["penetrations of lower y"] == ["0", "36"]


def test_prescribed_motion_has_no_motion_scores():
    data = make_gas(frames=12, extras=True)
    scripted = data.with_declared(prescribed_types=(0, 1))
    scores = simgnn.evaluate(make_untrained_simulator([data]), {"test": scripted})
    assert {key for key, value in scores["model"].items() if value is not None} == {"diverged"}
    assert scores["fields"]["heat"]["baseline"]["mse5"] > 0


def test_steps_without_active_particles_do_not_lower_the_error():
    data = make_gas(frames=16, extras=True)
    simulator = make_untrained_simulator([data])
    emptied = replace(data, alive=(np.arange(16)[:, None] < 9) | (data.node_type == 1))
    scores, expected = (
        simgnn.evaluate(simulator, {"test": source}) for source in (emptied, data.window(0, 9))
    )
    for metric in ("mse1", "mse_rollout"):
        assert scores["baseline"][metric] == pytest.approx(expected["baseline"][metric])
        for name in ("baseline", "best_constant"):
            value = scores["fields"]["heat"][name][metric]
            assert value == pytest.approx(expected["fields"]["heat"][name][metric])


def test_error_relative_to_variation_ignores_the_offset_and_is_first(heated_plate):
    data, simulator = heated_plate
    scores = simgnn.evaluate(simulator, {"test": data})
    truth = data.fields["T"][:, data.node_type == 0]
    error, results = np.linalg.norm(truth[6:] - truth[5]), scores["fields"]["T"]
    assert results["baseline"]["relative_error"] == pytest.approx(error / np.linalg.norm(truth[6:]))
    expected = error / np.linalg.norm(truth[6:] - truth[6:].mean())
    assert results["baseline"]["variation_error"] == pytest.approx(expected)
    label, values = next(iter(get_table_rows(scores, 1).items()))
    assert "variation" in label and values[1:] == [f"{expected:.1%}", "100.0%"]


def test_missing_or_uniform_output_has_no_relative_error(heated_plate):
    data, simulator = heated_plate
    fields = {name: values for name, values in data.fields.items() if name != "pressure"}
    scores = simgnn.evaluate(simulator, {"test": replace(data, fields=fields)})
    assert not any(scores["fields"]["pressure"]["model"].values())
    assert list(get_table_rows(scores, 2).values()) == [["not measured"] * 3]
    uniform = replace(data, fields=fields | {"pressure": np.full((1, data.nodes), 0.1)})
    scores = simgnn.evaluate(simulator, {"test": uniform})
    results = json.loads(json.dumps(scores, allow_nan=False))["fields"]["pressure"]["model"]
    assert results["variation_error"] is None and results["relative_error"] > 0


@pytest.mark.parametrize("frame_count", [1, 10])
def test_repeated_initial_state_has_no_truth_panel_and_no_score(heated_plate, frame_count):
    data, simulator = heated_plate
    initial = {name: data.fields[name][[0] * frame_count] for name in ("T", "pressure")}
    case = replace(data, fields=data.fields | initial)
    rollout = simulator.rollout(case)
    assert (rollout.frames, rollout.reference) == (10, None)
    assert list_legend_titles(rollout) == ["T"]
    assert simulator.rollout(rollout).reference is None
    for source in (case, rollout, data.window(0, 1)):
        with pytest.raises(simgnn.InputError, match="nothing to score"):
            simgnn.evaluate(simulator, {"test": source})
    scores = simgnn.evaluate(simulator, {"test": [case, data]})
    assert scores["unscored"] == ["test/00000"]
    assert scores["fields"] == simgnn.evaluate(simulator, {"test": data})["fields"]


def test_resting_particles_beside_a_scripted_obstacle_are_not_ground_truth():
    data = make_gas(frames=10, extras=True).with_declared(prescribed_types=(1,))
    position = data.position[0] + 1e-3 * np.arange(10)[:, None, None] * data.node_type[:, None]
    case = replace(data, position=position, fields={"heat": data.fields["heat"][:1]})
    assert make_untrained_simulator([data]).rollout(case).reference is None


def test_rollout_file_is_scored_against_its_reference(heated_plate):
    data, simulator = heated_plate
    scores = simgnn.evaluate(simulator, {"test": simulator.rollout(data, steps=20)})
    assert scores["fields"] == simgnn.evaluate(simulator, {"test": data})["fields"]


@pytest.mark.parametrize("lists_predicted", [True, False])
def test_mesh_rollout_shows_a_predicted_field_and_its_error(heated_plate, lists_predicted):
    data, simulator = heated_plate
    rollout = simulator.rollout(data)
    rollout = rollout if lists_predicted else rollout.with_declared(predicted=())
    assert list_legend_titles(rollout) == ["T", "T", "T error"]
    assert list_legend_titles(rollout, color="heater") == ["heater", "heater", "T error"]
    assert list_legend_titles(rollout, color="pressure")[2] == "pressure error"


def test_reference_that_ends_before_the_prediction_has_no_panel(heated_plate):
    data, simulator = heated_plate
    rollout = replace(simulator.rollout(data, start=3), reference=data.window(0, 3))
    assert list_legend_titles(rollout) == ["T"]


def test_output_that_is_constant_in_time_is_scored():
    data = make_heat_trajectory(frames=8)
    damage = 5 + data.fields["heat"][:1]
    data = replace(data, fields={"heat": data.fields["heat"], "damage": damage}, node_type=None)
    simulator = make_untrained_simulator([data], fields__damage="output")
    scores = simgnn.evaluate(simulator, {"test": data})
    residual = simulator.rollout(data, start=6).fields["damage"][6:] - damage
    expected = np.sqrt(np.mean(residual**2)) / damage.std()
    assert (
        get_table_rows(scores, 2)["error relative to variation"][0] == f"{expected:.1%}" != "0.0%"
    )
