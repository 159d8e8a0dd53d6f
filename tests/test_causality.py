"""No true value from the start frame on, other than forcing, changes a rollout."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic import (
    make_falling_block,
    make_gas,
    make_grid_mesh,
    make_heat_trajectory,
    make_untrained_simulator,
)

import simgnn
from simgnn import Pairs, Trajectory

FRAME_COUNT = 12
SETTINGS = {"fields__damage": "output", "fields__scratch": "ignored", "model__blocks": 1}
SETTINGS |= {"model__long_range": "none", "model__width": 16}
SCRAMBLERS = {
    "noise": lambda values, rng: values + rng.normal(0, 0.3, values.shape),
    "scale": lambda values, rng: values * 1.7,
    "freeze": None,  # repeats the last known frame
}


def make_untyped_walls(seed):
    block = make_falling_block(seed, FRAME_COUNT).position
    floor = np.stack([np.arange(20) * 0.02 + 0.05, np.full(20, 0.15)], 1)
    return Trajectory(np.concatenate([np.broadcast_to(floor, (FRAME_COUNT, 20, 2)), block], 1))


def make_undeclared_box(seed):
    drift = np.arange(FRAME_COUNT)[:, None, None] * [0.03, 0.02]
    return Trajectory((make_gas(seed, frames=FRAME_COUNT).position + drift) % 1)


def make_moving_mesh(seed, is_typed=True):
    points, cells = make_grid_mesh((5, 4), True, 0.02, seed)
    bending = np.sin(np.arange(FRAME_COUNT) / 4)[:, None, None] * points[:, :1] ** 2 * [0.02, 0.1]
    return Trajectory(points + bending, node_type=(points[:, 0] == 0) * is_typed, cells=cells)


SCENES = {
    "typed walls": lambda seed: make_gas(seed, frames=FRAME_COUNT, extras=True),
    "untyped walls": make_untyped_walls,
    "undeclared box": make_undeclared_box,
    "static mesh": lambda seed: make_heat_trajectory(seed, frames=FRAME_COUNT),
    "moving mesh": make_moving_mesh,
    "untyped mesh": lambda seed: make_moving_mesh(seed, False),
}


def add_every_role(trajectory, seed):
    rng, shape = np.random.default_rng(seed), (FRAME_COUNT, trajectory.nodes, 1)
    fields = {
        "dye": rng.random(shape),
        "damage": rng.random(shape),
        "scratch": rng.random(shape),
        "stiffness": rng.random(shape[1:]) * np.ones(shape),
        "viscosity": np.ones(shape),
        "mass": np.linspace(1, 2, trajectory.nodes)[:, None] * np.ones(shape),
    }
    return replace(trajectory, fields=trajectory.fields | fields)


def add_totals_and_pairs(trajectory, seed):
    rng, index = np.random.default_rng(seed), [[frame, 4, 5] for frame in range(FRAME_COUNT)]
    totals, pairs = rng.random((FRAME_COUNT, 1)), Pairs(index, rng.random((FRAME_COUNT, 1)))
    return replace(trajectory, totals={"drag": totals}, pairs={"force": pairs})


def scramble_future(trajectory, start, scrambler):
    rng = np.random.default_rng(start)

    def scramble_series(series, is_future=None):
        if is_future is None:
            series = np.broadcast_to(series, (FRAME_COUNT, *series.shape[1:]))
            is_future = np.arange(FRAME_COUNT) >= start
        series = series.copy()
        last_known = series[~is_future][-1]
        series[is_future] = scrambler(series[is_future], rng) if scrambler else last_known
        return series

    return replace(
        trajectory,
        position=scramble_series(trajectory.position),
        fields={name: scramble_series(values) for name, values in trajectory.fields.items()},
        totals={name: scramble_series(values) for name, values in trajectory.totals.items()},
        pairs={
            name: Pairs(pairs.index, scramble_series(pairs.values, pairs.index[:, 0] >= start))
            for name, pairs in trajectory.pairs.items()
        },
    )


def get_arrays(rollout):
    arrays = {"position": rollout.position, "bounds": rollout.box.bounds, "walls": rollout.walls}
    pairs = {name: np.hstack([p.index, p.values]) for name, p in rollout.pairs.items()}
    return arrays | rollout.fields | rollout.totals | pairs


def pass_through_native_file(trajectory, directory):
    simgnn.save(trajectory, directory / "case.h5")
    return simgnn.open_dataset(directory / "case.h5")["train"][0]


def pass_through_frame_reader(trajectory, directory):
    arrays = {"node_type": trajectory.node_type, "id": np.arange(trajectory.nodes)}
    arrays |= {"position": trajectory.position, "time": np.arange(FRAME_COUNT) * trajectory.dt}
    np.savez(directory / "case.npz", **arrays, **trajectory.fields)
    return simgnn.open_dataset(directory / "case.npz")["train"][0]


def assert_causal(simulator, case, convert, starts):
    for start in starts:
        expected = get_arrays(simulator.rollout(convert(case), start=start, steps=2))
        for label, scrambler in SCRAMBLERS.items():
            scrambled = convert(scramble_future(case, start, scrambler))
            actual = get_arrays(simulator.rollout(scrambled, start=start, steps=2))
            np.testing.assert_equal(actual, expected, f"{label} from frame {start}")


@pytest.mark.parametrize("scene", SCENES)
def test_future_does_not_change_a_rollout_in_memory_or_from_a_native_file(scene, tmp_path):
    *data, case = (add_totals_and_pairs(add_every_role(SCENES[scene](k), k), k) for k in range(3))
    simulator = make_untrained_simulator(data, **SETTINGS)
    assert_causal(simulator, case, lambda trajectory: trajectory, (2, 7))
    assert_causal(simulator, case, lambda t: pass_through_native_file(t, tmp_path), (5,))


@pytest.mark.parametrize("scene", ["untyped walls", "undeclared box"])
def test_future_does_not_change_a_rollout_through_a_frame_reader(scene, tmp_path):
    *data, case = (add_every_role(SCENES[scene](seed), seed) for seed in range(3))
    data = [pass_through_frame_reader(trajectory, tmp_path) for trajectory in data]
    simulator = make_untrained_simulator(data, **SETTINGS)
    assert_causal(simulator, case, lambda t: pass_through_frame_reader(t, tmp_path), (2, 7))


def test_output_of_an_entering_particle_is_not_read():
    alive = np.arange(FRAME_COUNT)[:, None] >= np.where(np.arange(36) < 3, 8, 0)
    data = replace(add_every_role(make_falling_block(0, FRAME_COUNT), 0), alive=alive)
    simulator = make_untrained_simulator([data], **SETTINGS)
    changed = replace(data, fields=data.fields | {"damage": -data.fields["damage"]})
    expected, actual = (simulator.rollout(t, start=7).fields["damage"][7:] for t in (data, changed))
    np.testing.assert_array_equal(actual, expected)
