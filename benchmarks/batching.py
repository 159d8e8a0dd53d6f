"""The cost of many small graphs against one large graph, in training and in rollouts.

Training goes through `simgnn.train`, so this script also runs on earlier releases.
"""

import csv
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import format_table

import simgnn

TURN_COUNT = 3
FIRST_STEP, LAST_STEP = 100, 300  # pushforward starts at step 120


def make_gas(seed: int, shape: tuple[int, int], frame_count: int = 40) -> simgnn.Trajectory:
    """Simulate soft spheres on a periodic lattice of unit spacing, about 8 neighbors each."""
    rng, period = np.random.default_rng(seed), np.array(shape, float)
    position = np.indices(shape).reshape(2, -1).T + rng.normal(0.5, 0.1, (np.prod(shape), 2))
    velocity, frames = rng.normal(0, 0.03, position.shape), []
    for _ in range(frame_count):
        frames.append(position % period)
        offset = position[None] - position[:, None]
        offset -= period * (offset / period).round()
        distance = np.linalg.norm(offset, axis=2, keepdims=True).clip(1e-9)
        velocity = velocity - 0.02 * ((1 - distance / 1.6).clip(0) * offset / distance).sum(1)
        position = position + velocity
    return simgnn.Trajectory(
        np.array(frames),
        bounds=np.column_stack([0 * period, period]),
        periodic=[True, True],
        declared=simgnn.Declared(radius=1.6),
    )


def make_cube(seed: int) -> simgnn.Trajectory:
    """Simulate a spinning hexahedron in free fall."""
    rng, time_values = np.random.default_rng(seed), np.arange(40)[:, None, None]
    ring = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
    x, y, z = 0.05 * np.array([(*corner, z) for z in (-1, 1) for corner in ring]).T[..., None]
    angle = rng.uniform(0, 6) + rng.normal(0, 0.05) * time_values
    columns = x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle)
    position = np.concatenate([*columns, z - 2e-4 * time_values**2], 2)
    return simgnn.Trajectory(position + rng.normal(0, 0.01, 3) * time_values, cells=[range(8)])


def measure_training_step(trajectories: list[simgnn.Trajectory], settings: dict) -> float:
    """Return the milliseconds of a whole step."""
    held_out = trajectories[0].window(0, 7)
    with tempfile.TemporaryDirectory() as directory:
        data = {"train": trajectories, "valid": held_out, "test": held_out}
        simgnn.train(data, directory, steps=LAST_STEP, settings=settings)
        rows = csv.DictReader(Path(directory, "log.csv").read_text().splitlines())
    seconds = {int(row["step"]): float(row["seconds"]) for row in rows}
    return 1000 * (seconds[LAST_STEP] - seconds[FIRST_STEP]) / (LAST_STEP - FIRST_STEP)


def measure_rollouts(case_count: int = 64, step_count: int = 40) -> list[list[str]]:
    cases = [make_gas(seed, (20, 10), 6) for seed in range(case_count)]
    with tempfile.TemporaryDirectory() as directory:
        simulator = simgnn.train([make_gas(s, (20, 10)) for s in range(8)], directory, steps=200)
    seconds = []
    for _ in range(TURN_COUNT):
        start_time = time.perf_counter()
        loop = [simulator.rollout(case, step_count) for case in cases]
        middle_time = time.perf_counter()
        batch = simulator.rollout(cases, step_count)
        seconds.append([middle_time - start_time, time.perf_counter() - middle_time])
    loop_seconds, batch_seconds = np.median(seconds, axis=0)
    difference = max(
        np.abs(a.position - b.position).max() for a, b in zip(loop, batch, strict=True)
    )
    label = f"{case_count} cases of 200 particles, {step_count} steps"
    return [
        [f"{label}: loop / batch", f"{loop_seconds:.2f} / {batch_seconds:.2f} s"],
        ["Ratio", f"{loop_seconds / batch_seconds:.2f}"],
        ["Largest difference, in spacings", f"{difference:.1e}"],
    ]


if __name__ == "__main__":
    logging.getLogger("simgnn").setLevel(logging.ERROR)
    small_graphs = [make_gas(seed, (5, 5)) for seed in range(64)]
    cases = {
        "1 graph of 800 particles": ([make_gas(seed, (32, 25)) for seed in range(4)], {}),
        "32 graphs of 25 particles": (small_graphs, {}),
        "the same, with the grid": (small_graphs, {"model.long_range": "grid"}),
        "32 cubes of 8 nodes": ([make_cube(seed) for seed in range(64)], {}),
    }
    turns = [[measure_training_step(*case) for case in cases.values()] for _ in range(TURN_COUNT)]
    times = np.median(turns, axis=0)
    rows = [
        [f"Training step, {label}", f"{milliseconds:.1f} ms ({milliseconds / times[0]:.2f})"]
        for label, milliseconds in zip(cases, times, strict=True)
    ]
    if hasattr(simgnn.Simulator, "create_stepper"):
        rows += measure_rollouts()
    print(format_table(["Measurement", "Result"], rows))
