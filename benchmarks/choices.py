"""Compare network variants at equal training time, with 1, 4 and all training trajectories.

Usage: choices.py DIRECTORY [MINUTES]. Data and results are cached in DIRECTORY, so the script can
be resumed or run concurrently. Scores use the validation split, since they may change a default.
"""

import itertools
import json
import logging
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import torch
from timing import format_table

import simgnn
from simgnn.evaluation import metrics
from simgnn.evaluation.predictors import (
    load_ground_truth,
    predict_constant_velocity,
    predict_with_model,
)
from simgnn.simulator.scenario import Scenario

SCENES, TRAJECTORY_COUNTS = ("water", "cylinder-flow"), (1, 4, 24)
MODEL_VARIANTS = [
    "processor=gated",
    *(f"processor={name}" for name in ("interaction", "gcn", "sage", "gat", "gin", "equivariant")),
    *(f"aggregation={name}" for name in ("mean", "max", "attention")),
    *(f"structure={name}" for name in ("degree,cycles", "laplacian", "anchors")),
    *(f"long_range={name}" for name in ("attention", "none")),
]


def score_validation_split(
    simulator: simgnn.Simulator, data: simgnn.Dataset, predictor=None
) -> list[float]:
    """Return the error (particle MSE20, or 50-step mesh velocity RMSE) and ms per step."""
    errors, step_durations = [], []
    for trajectory in data["valid"]:
        scenario = Scenario(simulator.metadata, trajectory)
        frame_ranges = [(6, 50)] if scenario.mesh else metrics.list_chunks(trajectory.frames)
        for start, step_count in frame_ranges:
            start_time = time.perf_counter()
            windows = [(start, step_count)]
            chunks = (
                predictor(scenario, windows)
                if predictor
                else predict_with_model(simulator.dynamics, scenario, windows)
            )
            (predicted,), reference = chunks, load_ground_truth(scenario, start, step_count)
            step_durations.append((time.perf_counter() - start_time) / step_count)
            if scenario.mesh:
                node_mask = metrics.get_predicted_node_mask(scenario, "velocity")
                errors.append(
                    metrics.compute_field_errors("velocity", predicted, reference, node_mask)
                )
            else:
                errors.append(metrics.compute_position_errors(scenario, predicted, reference))
    return [
        float(np.mean(errors)) ** (0.5 if scenario.mesh else 1),
        1000 * float(np.median(step_durations)),
    ]


def train_and_score(
    data: simgnn.Dataset, variant: str, trajectory_count: int, minutes: float
) -> list[float]:
    key, value = variant.split("=")
    subset = simgnn.Dataset(
        [*data["train"].entries[:trajectory_count], *data["valid"].entries, *data["test"].entries]
    )
    with tempfile.TemporaryDirectory() as directory:
        settings = {f"model.{key}": value} | {
            f"fields.{k}": "ignored" for k in subset["train"][0].totals
        }
        simgnn.train(
            subset, Path(directory, "warmup"), steps=1, settings=settings | {"train.calibration": 1}
        )
        simulator = simgnn.train(subset, Path(directory, "run"), minutes=minutes, settings=settings)
    return [
        *score_validation_split(simulator, data),
        score_validation_split(simulator, data, predict_constant_velocity)[0],
    ]


def main(directory: Path, minutes: float) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for scene in SCENES:
        with filelock.FileLock(directory / f"{scene}.lock"):
            if not (directory / f"{scene}.h5").exists():
                simgnn.generate(scene, directory / f"{scene}.h5", max(TRAJECTORY_COUNTS))
    files = {
        job: directory / f"{job[2]} {job[1]} {job[0]} {minutes}.json"
        for job in itertools.product(reversed(TRAJECTORY_COUNTS), SCENES, MODEL_VARIANTS)
    }
    for timeout in (0, -1):  # the second pass waits for jobs that another process has locked
        for (trajectory_count, scene, variant), file in files.items():
            with suppress(filelock.Timeout), filelock.FileLock(f"{file}.lock", timeout):
                if not file.exists():
                    data = simgnn.open_dataset(directory / f"{scene}.h5")
                    file.write_text(
                        json.dumps(train_and_score(data, variant, trajectory_count, minutes))
                    )
    rows = {variant: [f"`{variant}`"] for variant in MODEL_VARIANTS} | {"": ["Trivial baseline"]}
    for scene in SCENES:
        number_format = ".1e" if scene == "water" else ".3f"
        for variant in MODEL_VARIANTS:
            results = [
                json.loads(files[trajectory_count, scene, variant].read_text())
                for trajectory_count in TRAJECTORY_COUNTS
            ]
            rows[variant] += [
                *(format(result[0], number_format) for result in results),
                f"{results[-1][1]:.1f}",
            ]
        rows[""] += [format(results[0][2], number_format)] * len(TRAJECTORY_COUNTS) + [""]
    header = [name for scene in SCENES for name in (f"`{scene}`, 1", "4", "24", "ms")]
    print(format_table(["`model.`", *header], list(rows.values())))


if __name__ == "__main__":
    logging.getLogger("simgnn").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 0.5)
