"""Small classical solvers that generate training data."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from simgnn.data.trajectory import Trajectory
from simgnn.distributed import get_process_group
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.scenes import cylinder, structures, tank, taylor_green
from simgnn.scenes.scene import Scene, SceneSettings

__all__ = ["SCENES", "Scene", "generate"]

SCENES: dict[str, Scene] = {
    "water": Scene(tank.WaterSettings(), tank.simulate_tank),
    # Varying both friction angle and obstacles requires more data, and sand is fast to simulate.
    "sand": Scene(tank.SandSettings(), tank.simulate_tank, default_train_count=96),
    "taylor-green": Scene(taylor_green.TaylorGreenSettings(), taylor_green.simulate_vortex),
    "cylinder-flow": Scene(cylinder.CylinderSettings(), cylinder.simulate_cylinder_flow),
    "flag": Scene(structures.FlagSettings(), structures.simulate_flag),
    "cloth-sphere": Scene(structures.ClothSphereSettings(), structures.simulate_cloth_sphere),
    "plate": Scene(structures.PlateSettings(), structures.simulate_plate),
}


def generate(
    scene: str,
    trajectories: int | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    workers: int = 1,
) -> tuple[int, Iterator[tuple[str, Trajectory]]]:
    """Return the total trajectory count and an iterator of (split, trajectory).

    `trajectories` is the size of the training split. Each trajectory depends only on `settings`,
    `seed`, its split and its index in that split.
    """
    if scene not in SCENES:
        raise make_unknown_name_error("scene", scene, SCENES)
    train_count = SCENES[scene].default_train_count if trajectories is None else trajectories
    for name, value, min_value in (
        ("trajectories", train_count, 1),
        ("seed", seed, 0),
        ("workers", workers, 1),
    ):
        if not isinstance(value, int | np.integer) or value < min_value:
            raise InputError(f"{name} must be an integer >= {min_value}, got {value!r}.")
    scene_settings = SCENES[scene].settings.with_changes(settings or {})
    default_holdout_count = max(1, round(train_count / 6))
    split_counts = {
        "train": train_count,
        "valid": default_holdout_count if scene_settings.valid is None else scene_settings.valid,
        "test": default_holdout_count if scene_settings.test is None else scene_settings.test,
    }
    return sum(split_counts.values()), _simulate_splits(
        SCENES[scene], scene_settings, split_counts, seed, workers
    )


def _simulate_splits(
    scene: Scene, settings: SceneSettings, split_counts: dict[str, int], seed: int, workers: int
) -> Iterator[tuple[str, Trajectory]]:
    def simulate_trajectory(split: str, index: int) -> tuple[str, Trajectory]:
        rng = np.random.default_rng([seed, list(split_counts).index(split), index])
        return split, scene.simulate(settings, rng)

    if get_process_group().size > 1:
        jobs = [
            partial(simulate_trajectory, split, k)
            for split, n in split_counts.items()
            for k in range(n)
        ]
        yield from get_process_group().map_jobs(jobs)
        return
    pending: deque[Future[tuple[str, Trajectory]]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for split, count in split_counts.items():
            for index in range(count):
                pending.append(pool.submit(simulate_trajectory, split, index))
                # One extra queued job keeps all threads active while the caller writes a result.
                if len(pending) > workers:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
