"""Kills, signals, full disks and concurrent commands must not damage existing files."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from forked import ForkedCommand
from synthetic import SMALL_MODEL

import simgnn
from simgnn.training import checkpoint, trainer

SET_OPTIONS = [token for key, value in SMALL_MODEL.items() for token in ("--set", f"{key}={value}")]
STEP_COUNT = 140


def train_with_frequent_saves(data, run, started_event):
    """Save a checkpoint at every step, so that many kills interrupt a write."""
    trainer._SAVE_SECONDS = 0
    started_event.set()
    simgnn.train(data, run, steps=STEP_COUNT, settings=SMALL_MODEL)


def train_with_kills(data, directory):
    """Kill and resume training 20 times. Children are forked to skip the import time."""
    torch.set_num_threads(1)
    simgnn.train(data, directory / "uninterrupted", steps=STEP_COUNT, settings=SMALL_MODEL)
    fork_context, rng = multiprocessing.get_context("fork"), np.random.default_rng(0)
    run, checkpoint_steps = directory / "killed", []
    kill_steps = np.sort(rng.integers(STEP_COUNT - 30, size=20)) * (np.arange(20) >= 3)
    for kill_step in kill_steps:
        started_event, start_time = fork_context.Event(), time.monotonic()
        child = fork_context.Process(
            target=train_with_frequent_saves, args=(data, run, started_event)
        )
        child.start()
        started_event.wait()
        while kill_step and read_checkpoint_step(run) < kill_step:
            assert child.is_alive() and time.monotonic() - start_time < 120
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 0.1))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        checkpoint_steps.append(read_checkpoint_step(run))
    assert len(set(checkpoint_steps)) > 12 and max(checkpoint_steps) > STEP_COUNT * 0.6, (
        checkpoint_steps
    )
    simgnn.train(data, run, steps=STEP_COUNT, settings=SMALL_MODEL)


def read_checkpoint_step(run):
    file = run / checkpoint.CHECKPOINT
    return checkpoint.load(file)[0].step if file.exists() else 0


def test_training_killed_twenty_times_matches_uninterrupted_training(gas_file, tmp_path):
    environment = os.environ | {"NUMBA_THREADING_LAYER": "workqueue"}  # OpenMP is not fork-safe
    result = subprocess.run(
        [sys.executable, __file__, gas_file, tmp_path],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert not result.returncode, result.stderr[-3000:]
    runs = tmp_path / "uninterrupted", tmp_path / "killed"
    expected, actual = (checkpoint.load(run / checkpoint.CHECKPOINT)[1] for run in runs)
    torch.testing.assert_close(expected, actual, rtol=0, atol=0)
    assert len({(run / "weights.safetensors").read_bytes() for run in runs}) == 1
    assert len({frozenset(file.name for file in run.iterdir()) for run in runs}) == 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_before_exit(signal_number, gas_file, tmp_path):
    command = ForkedCommand("train", gas_file, "-o", tmp_path, "--steps", 10**6, *SET_OPTIONS)
    while not (tmp_path / "config.json").exists():
        assert command.process.is_alive()
        time.sleep(0.05)
    time.sleep(3)
    os.kill(command.process.pid, signal_number)
    status, message = command.wait_for_exit()
    assert status and "Traceback" not in message
    assert (
        read_checkpoint_step(tmp_path) > 0
        and f"Saved at step {read_checkpoint_step(tmp_path)}." in message
    )


def read_directory_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    "arguments",
    [
        "generate water -o old.h5 --trajectories 1 --set frames=20",
        "import gas.h5 -o old.h5",
        "rollout run gas.h5 -o old.h5 --steps 300",
        "export gas.h5 -o old.vtkhdf",
        "export gas.h5 -o old.pvd",
        "render gas.h5 -o old.mp4",
        "render gas.h5 -o old.html",
        "train gas.h5 -o run --steps 40 " + " ".join(SET_OPTIONS),
    ],
    ids=lambda arguments: "-".join(arguments.split()[:5]),
)
def test_full_disk_reports_error_and_preserves_files(arguments, gas_file, gas_run, tmp_path):
    """RLIMIT_FSIZE makes a write fail as a full disk does."""
    shutil.copy(gas_file, tmp_path / "gas.h5"), shutil.copytree(gas_run, tmp_path / "run")
    (tmp_path / "old").with_suffix(Path(arguments.split("-o ")[1].split()[0]).suffix).write_text(
        "old"
    )
    before = read_directory_contents(tmp_path)
    max_file_bytes = {"train": 150_000, "export": 2000}.get(arguments.split()[0], 12_000)
    command = ForkedCommand(*arguments.split(), directory=tmp_path, max_file_bytes=max_file_bytes)
    status, message = command.wait_for_exit(300)
    assert status == 2 and "Error: " in message and "Traceback" not in message, message
    assert read_directory_contents(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="not even root can write in /proc")
@pytest.mark.parametrize("subcommand", ["train", "import", "render"])
def test_error_names_unwritable_directory(subcommand, gas_file):
    status, message = ForkedCommand(subcommand, gas_file, "-o", "/proc/out.png").wait_for_exit()
    assert status == 2 and "/proc/out.png cannot be written" in message, message


def test_concurrent_training_of_same_run_is_rejected(gas_file, gas_run, tmp_path):
    run = shutil.copytree(gas_run, tmp_path / "run")
    with filelock.FileLock(run / ".lock"):
        before = read_directory_contents(run)
        command = ForkedCommand("train", gas_file, "-o", run, "--steps", 99, *SET_OPTIONS)
        status, message = command.wait_for_exit()
        assert "Another command is training" in message
        assert status == 2 and read_directory_contents(run) == before


if __name__ == "__main__":
    train_with_kills(Path(sys.argv[1]), Path(sys.argv[2]))
