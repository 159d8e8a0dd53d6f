"""Measure each command's peak memory by frame and trajectory count, and on a million particles."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scale import make_square_mesh
from timing import format_table

import simgnn


def measure_command(arguments: str) -> tuple[float, float]:
    """Return the peak gigabytes and the seconds of `simgnn ARGUMENTS`.

    A small launcher process starts it, because a child inherits its parent's peak RSS.
    """
    start_time = time.perf_counter()
    command_line = [sys.executable, "-m", "simgnn", *arguments.split()]
    launcher_code = "import subprocess as s,sys; s.run(sys.argv[1:],check=True,stdout=s.DEVNULL)"
    launcher_code += "; import resource as r; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    result = subprocess.run(
        [sys.executable, "-c", launcher_code, *command_line], stdout=subprocess.PIPE, check=True
    )
    return int(result.stdout) / 2**20, time.perf_counter() - start_time


def benchmark_dataset_lengths() -> str:
    mesh, columns = make_square_mesh(10_000), []
    for frame_count, trajectory_count in ((100, 2), (1000, 2), (100, 20)):
        phase = mesh.position / 9 + np.arange(frame_count)[:, None, None] / 5
        wave = np.sin(phase).astype(np.float32)
        data = replace(mesh, fields={"velocity": wave})
        simgnn.save({"train": [data] * trajectory_count, "valid": data, "test": data}, "data.h5")
        commands = {
            "train": f"train data.h5 -o run{len(columns)} --steps 500",
            "rollout": "rollout run0 data.h5 -o out.h5",
            "evaluate": "evaluate run0 data.h5",
            "render": "render out.h5 -o out.mp4 --set stride=5",
            "export": "export out.h5 -o out.vtkhdf",
        }
        columns.append([f"{measure_command(arguments)[0]:.2f}" for arguments in commands.values()])
    header = [
        "GB, a mesh of 10,000 nodes",
        "100 frames",
        "1000 frames",
        "Ten times the trajectories",
    ]
    return format_table(
        header, [[f"`{name}`", *row] for name, *row in zip(commands, *columns, strict=True)]
    )


def tile_trajectory(trajectory: simgnn.Trajectory, tiles_per_axis: int) -> simgnn.Trajectory:
    """Tile a `trajectory` on the periodic unit square and shuffle the nodes."""
    unwrapped = np.cumsum(
        [trajectory.position[0], *trajectory.box.compute_displacements(trajectory.position)], axis=0
    )
    tile_index, node_index = np.divmod(
        np.random.default_rng(0).permutation(tiles_per_axis**2 * trajectory.nodes), trajectory.nodes
    )
    tile_offset = np.column_stack(np.divmod(tile_index, tiles_per_axis))
    position = (unwrapped[:, node_index] + tile_offset) % tiles_per_axis
    box = {"bounds": trajectory.bounds * tiles_per_axis, "periodic": trajectory.periodic}
    return simgnn.Trajectory(position, dt=trajectory.dt, **box)


def benchmark_million_particles() -> str:
    scene = simgnn.generate("taylor-green", "small.h5", 1, settings={"frames": 26})
    for name, tiles_per_axis, frame_count in (("10k", 2, 26), ("1M", 20, 9)):
        simgnn.save(
            {
                k: tile_trajectory(v[0].window(0, frame_count), tiles_per_axis)
                for k, v in scene.items()
            },
            f"{name}.h5",
        )
    measure_command("train 10k.h5 -o run --steps 200")
    rows = []
    for name, node_count, step_count in (("10k", 10**4, 200), ("1M", 10**6, 8)):
        (_, short_seconds), (peak_gigabytes, long_seconds) = (
            measure_command(f"rollout run {name}.h5 -o out.h5 --steps {n}")
            for n in (2, 2 + step_count)
        )
        rows.append(
            [
                f"`rollout`, {node_count:,}",
                f"{peak_gigabytes:.1f}",
                f"{1e6 * (long_seconds - short_seconds) / step_count / node_count:.1f}",
            ]
        )
    peak_gigabytes = measure_command("train 1M.h5 -o large --steps 10")[0]
    return format_table(
        ["Taylor-Green", "GB", "µs a particle and step"],
        [*rows, ["`train`, 1,000,000", f"{peak_gigabytes:.1f}", ""]],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(Path(directory))
        benchmarks = {"lengths": benchmark_dataset_lengths, "million": benchmark_million_particles}
        for name in sys.argv[1:] or benchmarks:
            print(benchmarks[name](), end="\n\n", flush=True)
