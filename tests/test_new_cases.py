"""TOML cases, the pretrained simulators, and out-of-distribution warnings."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import pyvista
import torch
from scipy.spatial import KDTree
from synthetic import (
    ExactForceNetwork,
    make_falling_block,
    make_gas,
    make_heat_trajectory,
    make_untrained_simulator,
)

import simgnn
from simgnn import pretrained

CASES_DIRECTORY = Path(__file__).parents[1] / "examples/cases"
BLOCK_TOML = "spacing = 0.02\n[[block]]\nlow = [0.1, 0.1]\nhigh = [0.3, 0.2]\n"


@pytest.fixture
def load_case(tmp_path):
    def write_and_load(text):
        (tmp_path / "case.toml").write_text(text)
        return simgnn.open_dataset(tmp_path / "case.toml")["test"][0]

    return write_and_load


def test_primitives_preserve_volume_and_do_not_overlap(load_case):
    trajectory = load_case(
        "spacing = 0.01\nbounds = [[0, 1], [0, 1]]\n"
        "[[block]]\nlow = [-1, 0]\nhigh = [0.4, 0.5]\nvelocity = [1, 2]\n"
        "[[block]]\ncenter = [0.4, 0.25]\nradius = 0.2\n"
        "[[obstacle]]\ncentre = [0.15, 0.25]\nradius = 0.05\n"
    )
    points, is_obstacle = trajectory.position[0], trajectory.node_type == 1
    assert (~is_obstacle).sum() * 1e-4 == pytest.approx(0.2 + np.pi * (0.02 - 0.059**2), rel=0.01)
    np.testing.assert_allclose(np.hypot(*(points[is_obstacle] - [0.15, 0.25]).T), 0.05)
    assert KDTree(points).query(points, 2)[0][:, 1].min() > 0.005 and points.min() > 0
    assert trajectory.fields["velocity"][0, 0].tolist() == [1, 2] and trajectory.walls.all()


@pytest.mark.parametrize("dim", [2, 3])
def test_stl_is_sampled_on_surface_or_in_volume(load_case, tmp_path, dim):
    pyvista.Sphere(radius=100, center=(500, 500, 0)).save(tmp_path / "ball.stl")
    stl_entry = f"stl = 'ball.stl'\nscale = 0.001\noffset = {[0.0] * dim}\n"
    trajectory = load_case(
        f"spacing = 0.02\n[[obstacle]]\n{stl_entry}[[block]]\n{stl_entry.replace('0.001', '0.002')}"
    )
    for node_type, radius in ((0, 0.2), (1, 0.1)):
        points = trajectory.position[0, trajectory.node_type == node_type]
        distance = np.linalg.norm(points - np.multiply([5, 5, 0][:dim], radius), axis=1)
        assert distance.max() == pytest.approx(radius, rel=0.05)
        expected_counts = [np.pi * 10**2, 2 * np.pi * 5, 4 / 3 * np.pi * 10**3, 4 * np.pi * 5**2]
        assert len(points) == pytest.approx(expected_counts[2 * (dim - 2) + node_type], rel=0.15)
    assert distance.min() > 0.098


def test_obstacle_follows_prescribed_motion(load_case):
    motion = "angle = 90\nspin = 900\npath = [[0, 0, 0], [0.1, 0.2, 0], [1, 0.2, 0]]\n"
    trajectory = load_case(
        f"dt = 0.01\nframes = 21\n{BLOCK_TOML}[[obstacle]]\n{motion}"
        "low = [0.4, 0.5]\nhigh = [0.6, 0.54]"
    )
    rollout = simgnn.Simulator.load("water").rollout(trajectory)
    is_obstacle = trajectory.node_type == 1
    np.testing.assert_array_equal(
        rollout.position[:, is_obstacle], trajectory.position[:, is_obstacle]
    )
    extents = [np.ptp(trajectory.position[frame, is_obstacle], axis=0) for frame in (0, 10)]
    np.testing.assert_allclose(extents, [[0.04, 0.2], [0.2, 0.04]], atol=0.005)
    np.testing.assert_allclose(
        trajectory.position[20, is_obstacle].mean(0), [0.7, 0.52], atol=0.005
    )
    assert (rollout.first_predicted, rollout.frames, rollout.reference) == (1, 21, None)
    assert set(rollout.node_type) == {3, 5} and rollout.position[-1, ~is_obstacle, 1].mean() < 0.1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BLOCK_TOML.replace("0.02", "0.05"), "0.02 apart"),
        (BLOCK_TOML[15:], "needs a spacing"),
        (BLOCK_TOML + "velocty = [1, 0]", "block.1.velocty is unknown"),
        (BLOCK_TOML + "radius = 1", "low and high, or"),
        (BLOCK_TOML + "velocity = [1, 0, 0]", "2 axes"),
        (BLOCK_TOML + "type = 'sand'", "Choose from: 5, water"),
        (BLOCK_TOML.replace("0.3", "0.05"), "must be below"),
        (BLOCK_TOML.replace("0.3, 0.2", "3e5, 2e5"), "too large"),
        (BLOCK_TOML + "[[obstacle]]\nstl = 'none.stl'", "does not exist"),
        (BLOCK_TOML + "[[obstacle]]\ncentre = [1, 1]\nradius = 0.1\nspin = 5", "needs dt"),
        ("dt = 0.5\n" + BLOCK_TOML, "frame time"),
        ("bounds = [[5, 6], [5, 6]]\n" + BLOCK_TOML, "Block 1 is empty"),
    ],
)
def test_invalid_case_error_names_the_cause(load_case, text, message):
    with pytest.raises(simgnn.InputError, match=message):
        simgnn.Simulator.load("water").rollout(load_case(text), 1)


def test_case_is_rejected_as_ground_truth(load_case, tmp_path):
    simulator, trajectory = simgnn.Simulator.load("water"), load_case("frames = 30\n" + BLOCK_TOML)
    simgnn.save(trajectory, tmp_path / "case.h5")
    with pytest.raises(simgnn.InputError, match="nothing to score"):
        simgnn.evaluate(simulator, tmp_path / "case.h5")
    with pytest.raises(simgnn.InputError, match="no motion to learn"):
        simgnn.train(trajectory, tmp_path / "run", steps=1)
    with pytest.raises(simgnn.InputError, match="from 1 to 1"):
        simulator.rollout(trajectory, start=6)


def test_dam_break_settles_to_expected_depth():
    rollout = simgnn.Simulator.load("water").rollout(
        simgnn.open_dataset(CASES_DIRECTORY / "dam.toml")["test"][0]
    )
    water = rollout.position[-1, rollout.node_type == 5]
    assert water[:, 1].mean() == pytest.approx(len(water) * 0.02**2 / 1.6 / 2, rel=0.25)


@pytest.mark.parametrize("name", ["water", "sand", "cylinder-flow", "flag"])
def test_pretrained_simulator_is_small_and_outperforms_baseline(name, tmp_path):
    assert sum(file.stat().st_size for file in pretrained.find_run(name).iterdir()) < 2e6
    settings = {"frames": 26, "valid": 0, "test": 0}
    data = simgnn.generate(name, tmp_path / "data.h5", 1, seed=123, settings=settings)
    scores = simgnn.evaluate(simgnn.Simulator.load(name), data)
    scores = scores["fields"].get("velocity", scores)
    assert scores["model"]["mse20"] < scores["baseline"]["mse20"] / 8
    assert simgnn.inspect(name)["kind"] == "run"


def test_local_run_takes_precedence_over_pretrained(gas_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(gas_run, "water")
    assert "heat" in simgnn.Simulator.load("water").metadata.fields


def test_rollout_reports_first_frame_with_out_of_range_speed(caplog, tmp_path):
    simulator = make_untrained_simulator(
        [make_falling_block(seed, 20, speed=0.001) for seed in range(3)]
    )
    # Zero predicted acceleration gives free fall.
    ExactForceNetwork(simulator, lambda graph: torch.zeros(len(graph.nodes), 2))
    assert not simulator.rollout(make_falling_block(0, 20, speed=0.001), 8).declared.beyond
    simgnn.save(simulator.rollout(make_falling_block(0, 20, speed=0.001), 30), tmp_path / "out.h5")
    first_frames = simgnn.open_dataset(tmp_path / "out.h5")["train"][0].declared.beyond
    assert (
        18 <= first_frames["speed"] <= 22 and f"From frame {first_frames['speed']}" in caplog.text
    )
    assert "move faster" in simgnn.inspect(tmp_path / "out.h5")["notes"][0]


def test_rollout_reports_out_of_range_density_fields_and_parameters():
    simulator = make_untrained_simulator([make_gas(seed, extras=True) for seed in range(3)])
    assert not simulator.rollout(make_gas(1, extras=True), 1).declared.beyond
    assert simulator.rollout(make_gas(1, 9, extras=True), 1).declared.beyond["density"] == 5
    ramped = replace(make_gas(1, extras=True), parameters={"label": np.arange(30.0)[:, None] / 4})
    assert simulator.rollout(ramped, 5).declared.beyond["parameters.label"] == 9
    scaled = replace(
        make_heat_trajectory(),
        fields={name: 5 * values for name, values in make_heat_trajectory().fields.items()},
    )
    assert make_untrained_simulator([make_heat_trajectory()]).rollout(
        scaled, 1
    ).declared.beyond == {"fields.heat": 0}


def test_evaluate_warns_out_of_range_and_rollout_drops_stale_notes(caplog):
    simulator = make_untrained_simulator([make_gas(seed, extras=True) for seed in range(3)])
    out_of_range = replace(make_gas(frames=9, extras=True), parameters={"label": np.array(7.0)})
    simgnn.evaluate(simulator, out_of_range)
    assert "label = 7 is outside the training range" in caplog.text
    repeated = simulator.rollout(simulator.rollout(out_of_range), 1, parameters={"label": 1})
    assert [note for note in repeated.declared.notes if "label" in note] == [
        "parameters.label is changed, so the source's frames are for another value."
    ]


def test_rollout_rejects_unknown_parameter(load_case):
    with pytest.raises(simgnn.InputError, match="Unknown parameter 'viscosity'"):
        simgnn.Simulator.load("water").rollout(
            load_case(BLOCK_TOML + "[parameters]\nviscosity = 3"), 1
        )


def test_particles_are_removed_at_obstacle_initial_position(load_case):
    obstacle = "[[obstacle]]\ncentre = [0.7, 0.15]\nradius = 0.04\npath = [[0, -0.5, 0], [1, 0, 0]]"
    trajectory = load_case(f"dt = 0.01\nframes = 3\n{BLOCK_TOML}{obstacle}")
    assert (
        np.hypot(*(trajectory.position[0, trajectory.node_type == 0] - [0.2, 0.15]).T).min() > 0.05
    )


def test_fit_ignores_target_obstacles_and_stores_fitted_velocity(load_case):
    obstacle = "[[obstacle]]\ncentre = [0.8, 0.2]\nradius = 0.06"
    raised_block = BLOCK_TOML.replace("0.1]", "0.6]")
    start = load_case(raised_block.replace("0.2]", "0.7]") + obstacle)
    simulator = simgnn.Simulator.load("water")
    target = load_case(raised_block.replace("0.2]", "0.7]") + "offset = [0.03, 0]\n" + obstacle)
    result = simgnn.fit(simulator, start, "velocity", target=target, steps=3)
    np.testing.assert_allclose(result.velocity, [1, 9.81 * 0.03 / 2], atol=0.05)
    repeated = simulator.rollout(result.trajectory, 3, 1)
    np.testing.assert_allclose(repeated.position, result.trajectory.position, atol=1e-6)


def test_first_short_rollout_skips_compilation_and_matches_fused(tmp_path, monkeypatch):
    from simgnn.api import write_rollouts
    from simgnn.kernels import gated_block

    simulator = simgnn.Simulator.load("water")
    write_rollouts(simulator, CASES_DIRECTORY / "dam.toml", tmp_path / "fused.h5", steps=10)
    assert gated_block.is_compiled()
    monkeypatch.setattr("simgnn.simulator.rollout_writer.is_compiled", lambda: False)
    monkeypatch.setattr("simgnn.kernels.cpu.gated_block.forward", None)
    write_rollouts(simulator, CASES_DIRECTORY / "dam.toml", tmp_path / "plain.h5", steps=10)
    fused, unfused = (
        simgnn.open_dataset(tmp_path / f"{name}.h5")["test"][0] for name in ("fused", "plain")
    )
    np.testing.assert_allclose(unfused.position, fused.position, atol=1e-5)
