"""Measure the default model's time and peak memory by node count, in one process per case.

Usage: scale.py [NODES...]. The nodes are shuffled. Speed does not depend on the weights.
"""

import multiprocessing
import sys

import numpy as np
from models import load_step_inputs, make_step_function, prepare_particle_case, prepare_step_inputs
from timing import format_table, measure_seconds, read_memory_megabytes

from simgnn import Trajectory
from simgnn.allocator import retain_freed_memory


def make_square_mesh(node_count: int) -> Trajectory:
    side, rng = round(node_count**0.5), np.random.default_rng(0)
    node_index = rng.permutation(side**2).reshape(side, side)
    points = np.empty((side**2, 2))
    points[node_index.ravel()] = np.indices(node_index.shape).reshape(2, -1).T
    a, b, c, d = (node_index[i:, j:][: side - 1, : side - 1].ravel() for i, j in np.ndindex(2, 2))
    cells = np.concatenate([np.column_stack([a, b, d]), np.column_stack([a, d, c])])
    velocity = np.sin(points / 9 + np.arange(7)[:, None, None] / 5).astype(np.float32)
    return Trajectory(points[None], fields={"velocity": velocity}, cells=cells)


@retain_freed_memory()  # as rollouts and training do
def measure_case(kind: str, node_count: int) -> list[str]:
    if kind == "mesh":
        dynamics, state, forcing = prepare_step_inputs(make_square_mesh(10_000))
        state, forcing = load_step_inputs(dynamics, make_square_mesh(node_count))
    else:
        dynamics, state, forcing = prepare_particle_case(node_count, int(kind[0]))
    step = make_step_function(dynamics, state, forcing)
    step(), step()
    rollout_columns = [
        f"{1e6 * measure_seconds(step, 1) / node_count:.1f}",
        f"{read_memory_megabytes('VmHWM') / 1024:.1f}",
    ]

    def compute_gradients() -> None:
        dynamics.network(dynamics.build_graph(state).graph).square().mean().backward()

    return [
        *rollout_columns,
        f"{1e6 * measure_seconds(compute_gradients, 1) / node_count:.1f}",
        f"{read_memory_megabytes('VmHWM') / 1024:.1f}",
    ]


if __name__ == "__main__":
    rows = []
    for kind in ("2D", "3D", "mesh"):
        for node_count in [int(size) for size in sys.argv[1:]] or (10**3, 10**4, 10**5, 10**6):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows.append(
                    [f"{node_count:,}, {kind}", *pool.apply(measure_case, (kind, node_count))]
                )
            print(rows[-1], file=sys.stderr)
    header = ["Nodes", "Rollout step, µs a node", "GB", "Whole-graph gradient, µs a node", "GB"]
    print(format_table(header, rows))
