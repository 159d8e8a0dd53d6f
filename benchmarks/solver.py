"""Compare the time per frame of a learned simulator with that of the single-core solver."""

import numpy as np
import torch
from models import prepare_step_inputs
from timing import format_table, measure_seconds

from simgnn.scenes import SCENES


def benchmark_scene(name: str, extra_frame_count: int) -> list[str]:
    """Time the solver by the cost of `extra_frame_count` more frames, which excludes its setup."""
    scene, trajectories = SCENES[name], []

    def time_solver(frame_count: int) -> float:
        settings = scene.settings.with_changes({"frames": frame_count})
        rng = np.random.default_rng(0)
        return measure_seconds(
            lambda: trajectories.append(scene.simulate(settings, rng)), budget=1e-9
        )

    time_solver(8)  # loads the kernels
    solver_seconds = (time_solver(8 + extra_frame_count) - time_solver(8)) / extra_frame_count
    dynamics, state, forcing = prepare_step_inputs(trajectories[0])
    cells = [f"`{name}`", f"{trajectories[0].nodes:,}", f"{1e3 * solver_seconds:.1f}"]
    for thread_count in (2, 1):
        torch.set_num_threads(thread_count)
        learned_seconds = measure_seconds(
            torch.no_grad()(lambda: dynamics.step(state, forcing)), budget=3
        )
        cells.insert(
            3, f"{1e3 * learned_seconds:.1f} = **{solver_seconds / learned_seconds:.1f}x**"
        )
    return cells


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [benchmark_scene("taylor-green", 118), benchmark_scene("cylinder-flow", 200)]
    print(format_table(["Scene", "Nodes", "Solver, ms", "Learned, one core", "Two cores"], rows))
