"""Measure the wall time of each command and its Python call, on a small and a large sand scene.

A command's time includes startup. The calls share one process, after a warm-up run of each.
"""

import contextlib
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

from timing import format_table

import simgnn

SPACINGS = {"1,000 particles": 0.0155, "20,000 particles": 0.0035}
SCENE_SETTINGS = {"valid": 1, "test": 1, "frames": 50}


def build_jobs(spacing: float) -> dict[str, tuple[str, Callable[[], object]]]:
    settings = SCENE_SETTINGS | {"spacing": spacing}
    set_options = " ".join(f"--set {key}={value}" for key, value in settings.items())

    def load_simulator() -> simgnn.Simulator:
        return simgnn.Simulator.load("run")

    def save_rollout() -> None:
        try:
            rollout = load_simulator().rollout(simgnn.open_dataset("data.h5")["test"][0])
        except simgnn.DivergedError as error:  # 200 steps do not always give a stable model
            print(f"{error} The later commands have fewer frames.", file=sys.stderr)
            rollout = error.trajectory
        simgnn.save(rollout, "out.h5")

    return {
        "`generate`, 3 trajectories": (
            f"generate sand -o data.h5 --trajectories 1 {set_options}",
            lambda: simgnn.generate("sand", "data.h5", 1, settings=settings),
        ),
        "`inspect`": ("inspect data.h5", lambda: simgnn.inspect("data.h5")),
        "`import`": ("import data.h5 -o copy.h5", lambda: simgnn.save("data.h5", "copy.h5")),
        "`train`, 200 steps": (
            "train data.h5 -o run --steps 200",
            lambda: simgnn.train("data.h5", "run", steps=200),
        ),
        "`rollout`": (
            "rollout run data.h5 -o out.h5",
            save_rollout,
        ),
        "`evaluate`": (
            "evaluate run data.h5",
            lambda: simgnn.evaluate(load_simulator(), "data.h5"),
        ),
        "`evaluate --report`": (
            "evaluate run data.h5 --report report.html",
            lambda: simgnn.evaluate(load_simulator(), "data.h5", report="report.html"),
        ),
        "`fit`, a velocity over 5 steps": (
            "fit run data.h5 --find velocity --steps 5",
            lambda: simgnn.fit(load_simulator(), "data.h5", "velocity", steps=5),
        ),
        **{
            f"`{subcommand}`, .{extension}": (
                f"{subcommand} out.h5 -o out.{extension}",
                partial(getattr(simgnn, subcommand), "out.h5", f"out.{extension}"),
            )
            for subcommand, extensions in (
                ("render", ("html", "mp4", "gif")),
                ("export", ("vtkhdf", "pvd")),
            )
            for extension in extensions
        },
    }


def time_jobs(spacing: float, in_python: bool) -> list[float]:
    durations = []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for arguments, call in build_jobs(spacing).values():
            start_time = time.perf_counter()
            if in_python:
                call()
            else:
                command = [sys.executable, "-m", "simgnn", *arguments.split()]
                result = subprocess.run(command, capture_output=True, text=True)
                if result.returncode:
                    print(result.stderr, file=sys.stderr)
                if result.returncode != 3:  # a diverged rollout still writes its frames
                    result.check_returncode()
            durations.append(time.perf_counter() - start_time)
    return durations


if __name__ == "__main__":
    logging.getLogger("simgnn").setLevel(logging.ERROR)
    time_jobs(0.03, in_python=True)
    columns = [
        [
            f"{a:.1f} / {b:.2f}"
            for a, b in zip(time_jobs(spacing, False), time_jobs(spacing, True), strict=True)
        ]
        for spacing in SPACINGS.values()
    ]
    rows = zip(build_jobs(0), *columns, strict=True)
    print(format_table(["Seconds: command / call", *SPACINGS], [list(row) for row in rows]))
