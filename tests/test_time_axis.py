"""Test restarts, uneven steps and the one frame time of a data set."""

import numpy as np
import pytest
from synthetic import SMALL_MODEL, make_falling_block
from writers import format_lammps_dump, load_trajectory, shuffle_rows, write_table

import simgnn
from simgnn import InputError
from simgnn.config import DataSettings
from simgnn.formats.assembly import assemble_trajectory
from simgnn.formats.assembly.raw_frame import RawFrame

START = make_falling_block().position[0]


def compute_parabola(times, speed=1.0):
    times = np.asarray(times, float)[:, None, None]
    return START + times * [0.1, speed] - times**2 * [0, 0.5]


def make_adaptive_times(seed, count=40):
    return np.append(0, np.cumsum(np.random.default_rng(seed).uniform(0.035, 0.07, count)))


def assemble_frames(times, position, **fields):
    frames = [
        RawFrame(f"frame {k}", x, {n: v[k] for n, v in fields.items()}, np.arange(len(x)), time=t)
        for k, (t, x) in enumerate(zip(times, position, strict=True))
    ]
    return assemble_trajectory("source", frames, DataSettings())


def assert_is_parabola(trajectory, dt, speed=1.0):
    assert trajectory.dt == dt
    expected = compute_parabola(dt * np.arange(trajectory.frames), speed)
    np.testing.assert_allclose(trajectory.position, expected, atol=1e-12)


@pytest.mark.parametrize(("settings", "dt"), [({}, 0.05), ({"data.dt": 0.08}, 0.08)])
def test_sweep_with_adaptive_steps_has_one_frame_time(tmp_path, settings, dt):
    for seed in range(4):
        times = make_adaptive_times(seed) * (1 + seed / 10)
        write_table(tmp_path / f"run{seed}.csv", compute_parabola(times), times)
    for data in (tmp_path, simgnn.open_dataset(tmp_path)):
        for trajectory in simgnn.open_dataset(data, settings)["train"][::-1]:
            assert_is_parabola(trajectory, dt)


def test_run_resamples_adaptive_source_but_refuses_other_even_step(tmp_path):
    for seed in range(3):
        times = make_adaptive_times(seed, 20)
        write_table(tmp_path / "sweep" / f"{seed}.csv", compute_parabola(times, seed), times)
    simulator = simgnn.train(tmp_path / "sweep", tmp_path / "run", steps=1, settings=SMALL_MODEL)
    write_table(tmp_path / "new.csv", compute_parabola(1.4 * times, 3), 1.4 * times)
    simgnn.api.write_rollouts(simulator, tmp_path / "new.csv", tmp_path / "out.h5", steps=2)
    assert_is_parabola(load_trajectory(tmp_path / "out.h5").reference, 0.05, 3)
    write_table(tmp_path / "new.csv", compute_parabola(np.arange(9)), np.arange(9))
    with pytest.raises(InputError, match="frame time"):
        simgnn.evaluate(simulator, tmp_path / "new.csv")


def test_runs_with_different_output_rates_take_the_longest_step(tmp_path):
    for run, dt in enumerate([0.05, 0.1, 0.02]):
        times = dt * np.arange(21)
        write_table(tmp_path / f"run{run}.csv", compute_parabola(times), times)
    trajectories = simgnn.open_dataset(tmp_path)["train"]
    assert [trajectory.frames for trajectory in trajectories] == [11, 21, 5]
    for trajectory in trajectories:
        assert_is_parabola(trajectory, 0.1)


@pytest.mark.parametrize(("dt", "digit_count"), [(0.0125, 3), (0.025, 2)])
def test_rounded_times_are_not_resampled(dt, digit_count):
    times = dt * np.arange(300)
    assert_is_parabola(assemble_frames(times.round(digit_count), compute_parabola(times)), dt)


def test_dt_only_relabels_evenly_spaced_frames(tmp_path):
    write_table(tmp_path / "a.csv", compute_parabola(0.25 * np.arange(9)))
    assert_is_parabola(load_trajectory(tmp_path, {"data.dt": 0.25}), 0.25)


def test_lammps_runs_of_one_step_size_have_one_frame_time(samples):
    data = simgnn.open_dataset(samples.parent / "inputs" / "lammps_sweep")
    assert [trajectory.dt for trajectory in data["train"]] == [0.05] * 3


def test_dumps_at_different_intervals_take_the_longest_step(tmp_path):
    for run, interval in enumerate([10, 20, 5]):
        times = 0.005 * interval * np.arange(21)
        velocity = np.broadcast_to([0.1, 1] - times[:, None, None] * [0, 1], (21, 36, 2))
        rows = shuffle_rows(np.dstack([compute_parabola(times), velocity]))
        text = format_lammps_dump(rows, "id x y vx vy", "ff ff pp" + "\n-9 9" * 3, interval)
        (tmp_path / f"run{run}.dump").write_text(text)
    trajectories = simgnn.open_dataset(tmp_path)["train"]
    assert [trajectory.frames for trajectory in trajectories] == [11, 21, 6]
    for trajectory in trajectories:
        assert_is_parabola(trajectory, 0.1)


def test_change_of_output_rate_keeps_only_written_frames(tmp_path, samples):
    times = np.array([*np.arange(0, 1, 0.1), *range(1, 7)])
    assert_is_parabola(assemble_frames(times, compute_parabola(times)), 1.0)
    times = np.array([*np.arange(0, 4, 0.1), *range(4, 8)])
    assert assemble_frames(times, compute_parabola(times)).frames == 41
    trajectory = load_trajectory(samples.parent / "inputs" / "lammps_rate_change")
    assert (trajectory.frames, trajectory.dt) == (7, 1000)


@pytest.mark.parametrize("short_steps", [[3, 11, 18, 26, 33], [10, 11, 12, 13, 14]])
def test_few_shorter_steps_are_resampled(short_steps):
    times = np.append(0, np.cumsum(np.where(np.isin(np.arange(40), short_steps), 0.08, 0.1)))
    trajectory = assemble_frames(times, compute_parabola(times))
    assert trajectory.frames == 40
    assert_is_parabola(trajectory, 0.1)


@pytest.mark.parametrize("seed", range(5))
def test_resampling_neither_overshoots_nor_mixes_categories(seed):
    rng, times = np.random.default_rng(seed), make_adaptive_times(seed)
    height = np.abs(np.cos(4 * times[:, None] + rng.random(36)))  # bounces on y = 0
    height[times > 1.5] = 0
    position = np.dstack([np.broadcast_to(START[:, 0], height.shape), height])
    mask = (rng.random((len(times), 36, 1)) > 0.5) * 1.0
    trajectory = assemble_frames(times, position, mask=mask, front=0.3 * mask, label=mask > 0)
    assert trajectory.position[..., 1].min() == 0
    assert np.unique(trajectory.fields["mask"]).tolist() == [0, 1]
    np.testing.assert_array_equal(trajectory.fields["label"], trajectory.fields["mask"])
    assert (trajectory.fields["front"].min(), trajectory.fields["front"].max()) == (0, 0.3)


def test_resampling_keeps_particles_that_leave():
    times = make_adaptive_times(0)
    frames = [x[: 36 if t < 1 else 30] for t, x in zip(times, compute_parabola(times), strict=True)]
    trajectory = assemble_frames(times, frames)
    assert trajectory.alive[:19].all() and trajectory.alive[21:].sum(1).max() == 30
    expected = compute_parabola(0.05 * np.arange(trajectory.frames))
    np.testing.assert_allclose(trajectory.position[:, :30], expected[:, :30])


@pytest.mark.parametrize("first_time", [0.0, 0.1])
def test_new_run_replaces_a_longer_earlier_one(first_time):
    times = [*0.1 * np.arange(12), *(first_time + 0.1 * np.arange(6))]
    position = np.concatenate([compute_parabola(times[:12], 2), compute_parabola(times[:6])])
    trajectory = assemble_frames(times, position)
    assert trajectory.frames == 6 and "12 earlier frames" in trajectory.declared.notes[0]
    assert_is_parabola(trajectory, 0.1)


def test_restart_at_offset_times_is_not_interleaved():
    first, second = np.arange(0, 2, 0.1), np.arange(1.05, 2.5, 0.1)
    position = compute_parabola([*first, *second])
    position[11:20] += 1  # the abandoned end of the first run
    assert_is_parabola(assemble_frames([*first, *second], position), 0.1)


@pytest.mark.parametrize("order", [sorted(range(12), key=str), range(11, -1, -1)])
def test_unsorted_frames_are_one_run(order):
    trajectory = assemble_frames(list(order), compute_parabola(list(order)))
    assert trajectory.frames == 12
    assert_is_parabola(trajectory, 1.0)


@pytest.mark.parametrize(("restart_frame", "offset"), [(4, 0), (7, 0), (8, 0), (8, 0.5)])
def test_restart_in_second_file_is_joined_if_its_state_continues(tmp_path, restart_frame, offset):
    position = make_falling_block(frames=14).position
    sections = [
        format_lammps_dump(shuffle_rows(x), "id x y", "ff ff pp\n-1 1\n-1 1\n0 1").split(
            "ITEM: TIMESTEP"
        )[1:]
        for x in (position, position + offset)
    ]
    for name, part in (("dump", sections[0][:8]), ("dump.restart", sections[1][restart_frame:])):
        (tmp_path / name).write_text("".join(f"ITEM: TIMESTEP{section}" for section in part))
    trajectories = simgnn.open_dataset(tmp_path)["train"]
    assert len(trajectories) == (2 if offset else 1)
    np.testing.assert_array_equal(trajectories[0].position, position[: 8 if offset else 14])
