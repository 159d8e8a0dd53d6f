"""An inferred constraint is enforced only if it holds on all of the training data."""

import io
from dataclasses import replace

import numpy as np
import pytest
from synthetic import SMALL_MODEL, make_falling_block, make_gas, make_untrained_simulator

import simgnn
from simgnn import Declared, InputError, Trajectory
from simgnn.config import load_config
from simgnn.data import lazy_array
from simgnn.metadata.infer import infer_metadata
from simgnn.training.sampler import Sampler
from simgnn.training.trajectory_cache import TrajectoryCache


def infer_default_metadata(trajectories):
    return infer_metadata(trajectories, load_config())


def add_acceleration(trajectory, acceleration):  # [frames, dim]
    return replace(
        trajectory, position=trajectory.position + acceleration.cumsum(0).cumsum(0)[:, None]
    )


@pytest.mark.parametrize("frames", [slice(20, 30), slice(60, 61)])
@pytest.mark.parametrize("gravity", [0.0, -1e-3])
def test_force_in_few_frames_is_not_overridden_by_gravity(frames, gravity, monkeypatch):
    monkeypatch.setattr(lazy_array, "CHUNK_VALUE_COUNT", 1000)
    data = [make_falling_block(seed, 100, gravity) for seed in range(3)]
    force = np.zeros((100, 2))
    force[frames, 0] = 2e-4
    assert infer_default_metadata([*data, add_acceleration(data[0], force)]).gravity is None


def test_gravity_must_hold_in_every_trajectory():
    data = [make_falling_block(seed, 8, -9.8e-4) for seed in range(30)]
    assert infer_default_metadata(data).gravity == pytest.approx([0, -9.8e-4])
    data[2], data[4] = (make_falling_block(seed, 8, -1.6e-4) for seed in (2, 4))
    assert infer_default_metadata(data).gravity is None


def test_rare_runs_with_weak_gravity_are_sampled_often():
    data = [make_falling_block(seed, 8, -9.8e-4 if seed else -1.6e-4) for seed in range(15)]
    with io.BytesIO() as file:
        sampler = Sampler(TrajectoryCache(data, file), make_untrained_simulator(data).dynamics)
    indices = sampler.locate_frames(np.linspace(0, 1, 1000))[:, 0]
    assert 0.2 < np.mean(indices == 0) < 0.9


def test_gravity_is_not_enforced_at_unobserved_parameter_values():
    falling = [make_falling_block(seed, 60, floor=-0.1) for seed in range(3)]
    data = [replace(t, parameters={"g": np.array(9.8)}) for t in falling]
    assert infer_default_metadata(data).gravity == pytest.approx([0, -1e-3])
    on_floor = falling[0].position * [1, 0] + [0, -0.1]
    data.append(Trajectory(on_floor, parameters={"g": np.array(1.6)}))
    assert infer_default_metadata(data).gravity is None


def test_obstacle_is_not_solid_if_any_frame_penetrates_it():
    data = [replace(t, node_type=is_wall) for t, is_wall in map(make_block_on_floor, range(3))]
    assert infer_default_metadata(data).clearance > 0.1
    data[1].position[37, -1] = data[1].position[37, 20]
    assert infer_default_metadata(data).clearance is None


def make_channel_flow(velocity_profile, node_type=None, periodic_y=False):
    """Move a lattice along a periodic x axis, with a velocity that depends on y."""
    lattice = (np.indices([12, 12]).reshape(2, -1).T + 0.5) / 12
    speed = 0.021 * velocity_profile(lattice[:, 1])
    position = lattice + np.arange(30)[:, None, None] * speed[:, None] * [1, 0]
    return Trajectory(
        position % 1,
        node_type=node_type,
        bounds=[[0, 1], [0, 1]],
        periodic=[True, periodic_y],
        walls=[[False] * 2, [not periodic_y] * 2],
    )


@pytest.mark.parametrize(
    ("velocity_profile", "periodic_y", "mirror_axes"),
    [
        (lambda y: 2 * y - 1, False, []),  # Couette flow
        (lambda y: 2 * y - 1, True, []),
        (lambda y: np.sin(2 * np.pi * y), False, []),
        (lambda y: np.sin(2 * np.pi * y + 1), True, [0, 1]),  # a mirror only translates it
        (lambda y: np.sin(6 * np.pi * y), False, []),  # shear bands
        (lambda y: np.cos(2 * np.pi * y), False, [1]),  # a jet and its return flow
        (lambda y: np.where(y > 0.9, 1, np.where(y > 0.8, -1, 0.01)), False, []),  # under a lid
    ],
)
def test_flow_with_symmetric_global_moments_has_no_false_mirror(
    velocity_profile, periodic_y, mirror_axes
):
    flow = make_channel_flow(velocity_profile, periodic_y=periodic_y)
    metadata = infer_default_metadata([flow, flow])
    assert (metadata.mirror_axes, metadata.swap_axes) == (mirror_axes, [])


def test_counterflow_is_symmetric_only_without_types():
    sign = np.where(np.arange(144) // 12 % 2, 1, -1)
    assert infer_default_metadata([make_channel_flow(lambda y: sign)]).mirror_axes == [0, 1]
    typed = make_channel_flow(lambda y: sign, node_type=(sign > 0).astype(int))
    assert infer_default_metadata([typed]).mirror_axes == [1]


def test_symmetry_must_be_declared_by_every_trajectory():
    data = [make_falling_block(seed, 8) for seed in range(2)]
    declared = [replace(t, declared=Declared(mirror_axes=(0,))) for t in data]
    assert infer_default_metadata(declared).mirror_axes == [0]
    assert infer_default_metadata([declared[0], data[1]]).mirror_axes == []


def make_drifting_block(low, frames=12, period=1.0):
    """Move 16 particles along x by 0.011 a frame. The leading one starts at `low` + 0.15."""
    position = np.indices([4, 4]).reshape(2, -1).T * 0.04 + [low, 0.3]
    position[-1, 0] = low + 0.15
    position = position + np.arange(frames)[:, None, None] * [0.011, 0.001]
    return np.stack([position[..., 0] % period, position[..., 1]], 2)


@pytest.mark.parametrize("suffix", [None, ".npy", ".npz", ".h5"])
def test_periodic_box_is_the_same_for_every_source(tmp_path, suffix):
    source = position = make_gas(frames=60).position
    if suffix:
        source = tmp_path / f"gas{suffix}"
        writers = {".npy": np.save, ".npz": np.savez, ".h5": lambda path, p: simgnn.save(p, path)}
        writers[suffix](source, position)
    assert simgnn.open_dataset(source)["train"][0].bounds.tolist() == [[0, 1], [0, 1]]
    box = simgnn.inspect(source)["findings"]["box"]
    assert box == "x: periodic from 0 to 1; y: periodic from 0 to 1"


@pytest.mark.parametrize("low", [0.845, 0.79, 0.735])  # in the first, a middle and the last step
def test_one_crossing_makes_an_axis_periodic(low, monkeypatch):
    monkeypatch.setattr(lazy_array, "CHUNK_VALUE_COUNT", 100)
    position = make_drifting_block(low)[:, [0, 1, 2, 3, -1]]
    assert (np.diff(position[..., 0], axis=0) < 0).sum() == 1
    metadata = infer_default_metadata([Trajectory(position)])
    assert metadata.domain.periodic == [True, False]
    assert metadata.domain.bounds[0] == [0, 1]
    assert metadata.velocity.low[0] == pytest.approx(0.011)


def test_jumps_that_are_not_crossings_are_not_periodic():
    rng, position = np.random.default_rng(0), make_drifting_block(0.79, 30)
    recycled = position + (position[..., :1] < 0.5) * [0, 0.05]
    shifted = make_drifting_block(0.1, 8) + (np.arange(8) > 4)[:, None, None] * 100.0
    for jumps in (recycled, shifted, rng.random((20, 16, 2)), rng.normal(size=(20, 16, 2))):
        assert simgnn.open_dataset(jumps)["train"][0].periodic is None


def test_periodic_axis_applies_to_trajectories_that_have_not_crossed(tmp_path):
    data = [make_drifting_block(low) for low in (0.2, 0.79, 0.4)]
    splits = {"train": data, "valid": data[0], "test": data[2]}
    simulator = simgnn.train(splits, tmp_path / "run", steps=1, settings=SMALL_MODEL)
    assert simulator.metadata.velocity.low[0] == pytest.approx(0.011)
    rollout = simulator.rollout(Trajectory(make_drifting_block(0.7, 6)), steps=40)
    assert rollout.bounds[0].tolist() == [0, 1]
    assert 0 <= rollout.position[-1, :, 0].min() < rollout.position[-1, :, 0].max() < 0.5


def test_scene_with_another_period_uses_its_own_or_is_refused():
    data = [make_drifting_block(0.79), make_drifting_block(1.79, period=2)]
    metadata = infer_default_metadata([Trajectory(position) for position in data])
    assert metadata.velocity.low[0] == pytest.approx(0.011)
    simulator = make_untrained_simulator([Trajectory(data[0])])
    rollout = simulator.rollout(Trajectory(data[1]), start=10, steps=1)
    assert rollout.bounds[0].tolist() == [0, 2]
    for position in (data[1], make_drifting_block(0.29, period=0.5)):
        with pytest.raises(InputError, match=r"data\.bounds"):
            simulator.rollout(Trajectory(position), start=2, steps=1)
    with pytest.raises(InputError, match="trajectory 1 exceeds"):
        infer_default_metadata([Trajectory(data[0]), Trajectory(make_drifting_block(3, period=9))])


def make_block_on_floor(seed=0, floor_offset=0.0):
    """Return a block that falls onto 40 untyped wall particles, and their mask."""
    block = make_falling_block(seed, 50, floor=0.02, speed=1e-3).position
    floor = np.stack([np.arange(40) * 0.02 - 0.1 + floor_offset, np.zeros(40)], 1)
    position = np.concatenate([np.broadcast_to(floor, (50, 40, 2)), block], 1)
    return Trajectory(position), np.arange(76) < 40


@pytest.mark.parametrize("repeated_frame", [0, 7])
def test_untyped_walls_are_prescribed_despite_a_repeated_frame(repeated_frame):
    frames = np.sort([repeated_frame, *range(50)])
    data = [Trajectory(make_block_on_floor(seed)[0].position[frames]) for seed in range(3)]
    simulator = make_untrained_simulator(data)
    for start in (2, repeated_frame + 2, 12):
        position = simulator.rollout(data[0], start=start, steps=2).position
        assert (position[-1] == position[-2]).all(1).tolist() == [True] * 40 + [False] * 36


@pytest.mark.parametrize("frame_count", [1, 2, 6])
@pytest.mark.parametrize(("floor_step", "origin"), [(0, 0), (0, 5), (0.013, 0)])
def test_block_at_rest_above_untyped_walls_falls(frame_count, floor_step, origin):
    data = [make_block_on_floor(seed, floor_step * seed)[0] for seed in range(3)]
    case = Trajectory(data[0].position[[0] * frame_count] + origin)
    position = make_untrained_simulator(data).rollout(case, steps=3).position
    displacement = position[-1] - position[0]
    assert not displacement[:40].any()
    expected = -4.5e-3 if frame_count == 1 else -6e-3
    np.testing.assert_allclose(displacement[40:].mean(0), [0, expected], atol=1e-9)


def test_material_at_rest_on_walls_is_free_or_refused():
    simulator = make_untrained_simulator([make_block_on_floor(seed)[0] for seed in range(3)])
    position = make_block_on_floor()[0].position[[0, 0]]
    position[:, 40:, 1] -= 0.18
    stepper = simulator.create_stepper(Trajectory(position))
    assert stepper.state.free.tolist() == [False] * 40 + [True] * 36
    with pytest.raises(InputError, match="separate node type"):
        simulator.create_stepper(Trajectory(position + 5))


def test_late_starting_nodes_leave_shared_walls_prescribed():
    data = [make_block_on_floor(seed)[0] for seed in range(3)]
    data[0].position[:10, 50] = data[0].position[10, 50]
    stepper = make_untrained_simulator(data).create_stepper(data[0])
    assert stepper.state.free.tolist() == [False] * 40 + [True] * 36


def test_absent_prescribed_type_is_refused(tmp_path):
    data = [make_gas(frames=8), make_gas(frames=8), make_gas(frames=8, extras=True)]
    data = [replace(t, fields={}, parameters={}) for t in data]
    settings = {"data.prescribed_types": [7]}
    for run_command in (
        lambda: simgnn.inspect(data, settings),
        lambda: simgnn.train(data, tmp_path / "run", steps=1, settings=settings),
        lambda: simgnn.save(simgnn.open_dataset(data, settings), tmp_path / "data.h5"),
    ):
        with pytest.raises(InputError, match=r"node type 7, .* \[0, 1\]"):
            run_command()
    assert not list(tmp_path.iterdir())
    summary = simgnn.inspect(data, {"data.prescribed_types": [1]})
    assert summary["inferred"]["scripted_types"] == [1]
    declared = [t.with_declared(prescribed_types=(7,)) for t in data]
    assert simgnn.inspect(declared, settings)["inferred"]["prescribed_types"] == [1]
