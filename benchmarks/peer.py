"""Compare simgnn with NVIDIA PhysicsNeMo's MeshGraphNet: same graph and thread count, float32.

Usage: peer.py PEER_PYTHON [NODES...]. docs/benchmarks.md says how to install the peer.
If the processor has bf16 instructions, the peer is also timed under autocast.
Each library runs in a new process, so that their memory measurements are independent.
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from models import make_step_function, prepare_mesh_case, prepare_particle_case
from timing import format_table, measure_seconds, measure_time_and_memory

from simgnn.allocator import retain_freed_memory
from simgnn.training.soap import Soap

_PEER_BYTES_PER_EDGE = 30_000  # per training step, measured at 10k particles and rounded down


def measure_peak_flops() -> float:
    """Return the higher float32 FLOP/s of torch's and NumPy's BLAS on large matrices."""
    square = torch.randn(2048, 2048)
    durations = [measure_seconds(lambda m=m: m @ m, 1) for m in (square, square.numpy())]
    return 2 * 2048**3 / min(durations)


def build_model(node_count: int, scene: str, published: bool) -> tuple:
    if scene == "mesh":
        return prepare_mesh_case(node_count, "meshgraphnets" if published else "default")
    return prepare_particle_case(node_count, int(scene[0]), "gns" if published else "default")


@retain_freed_memory()  # as rollouts and training do
def measure_simgnn(
    node_count: int,
    scene: str,
    budget: float,
    file: Path,
    device: str = "cpu",
    warm_up: bool = True,
) -> dict:
    if warm_up and device == "cpu":  # loads the kernels
        measure_simgnn(200, scene, 1e-9, file, warm_up=False)
    dynamics, state, forcing = build_model(node_count, scene, published=True)
    network, graph = dynamics.network, dynamics.build_graph(state).graph
    ((edges, edge_features),) = (
        (edge_set.edges, edge_set.features) for edge_set in graph.edge_sets.values()
    )
    node_types = (
        graph.node_type_one_hot
        if network.embedding is None
        else graph.node_type_one_hot @ network.embedding.detach()
    )
    sizes = len(network.blocks), sum(dynamics.graph_spec.outputs)
    pairs = np.stack([edges.senders, edges.receivers])
    np.savez(
        file,
        nodes=torch.cat([graph.nodes, node_types], 1),
        edge_features=edge_features,
        pairs=pairs,
        sizes=sizes,
    )
    dynamics.to(torch.device(device))
    state = state.to(dynamics.device)
    graph = dynamics.build_graph(state).graph
    settings = dynamics.config.train
    optimizer = Soap(
        network.parameters(),
        1e-4,
        settings.weight_decay,
        settings.clip,
        settings.optimizer == "soap",
    )

    def run_training_step() -> None:
        network(graph).square().mean().backward()
        optimizer.step()

    flops = sum(
        2 * weights.numel() * (len(edges) if "edge" in name else node_count)
        for name, weights in network.named_parameters()
        if "layers" in name or "endpoint_projection" in name
    )
    results = {"edges": len(edges), "flops": flops}
    results["forward"] = measure_time_and_memory(
        torch.no_grad()(lambda: network(graph)), budget, device
    )
    results["step"] = measure_time_and_memory(
        make_step_function(dynamics, state, forcing), budget / 2, device
    )
    results["train"] = measure_time_and_memory(run_training_step, budget, device)
    default_dynamics, state, forcing = build_model(node_count, scene, published=False)
    default_dynamics.to(torch.device(device))
    step = make_step_function(default_dynamics, state, forcing)
    step()  # a mesh's hierarchy is built once
    return results | {"default": measure_time_and_memory(step, min(budget, 2), device)}


def measure_peer(
    peer_python: str, files: list[Path], budget: float, train: bool, device: str
) -> list:
    worker = Path(__file__).with_name("physicsnemo_worker.py")
    arguments = worker, device, torch.get_num_threads(), budget, int(train), *files
    process = subprocess.run(
        [peer_python, *map(str, arguments)], stdout=subprocess.PIPE, check=True
    )
    return json.loads(process.stdout.splitlines()[-1])


def run_round(peer_python: str, node_count: int, scene: str) -> tuple[dict, dict]:
    budget = 3 if node_count < 5000 else 8
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "graph.npz"
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            simgnn_result = pool.apply(measure_simgnn, (node_count, scene, budget, file))
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        fits_in_memory = simgnn_result["edges"] * _PEER_BYTES_PER_EDGE < memory_bytes
        (peer_result,) = measure_peer(peer_python, [file], 2 * budget, fits_in_memory, "cpu")
        return simgnn_result, peer_result


def compare_with_peer(peer_python: str, node_count: int, scene: str) -> tuple[dict, dict]:
    """Alternate the two libraries, because a shared machine's speed drifts over minutes."""
    round_count = 3 if node_count < 20_000 else 1
    rounds = [run_round(peer_python, node_count, scene) for _ in range(round_count)]
    print(f"{node_count} {scene}", *rounds, sep="\n", file=sys.stderr)
    simgnn_result, peer_result = map(_compute_median, zip(*rounds, strict=True))
    return simgnn_result, peer_result


def _compute_median(results: Sequence) -> Any:
    if isinstance(results[0], dict):
        return {name: _compute_median([result[name] for result in results]) for name in results[0]}
    return statistics.median(results)


def format_ratio(peer_result: dict | None, simgnn_result: dict, unit: str) -> str:
    if peer_result is None:
        return f"does not fit / {simgnn_result[unit]:,.0f}"
    values = " / ".join(
        f"{result[unit]:,.{int(result[unit] < 20)}f}" for result in (peer_result, simgnn_result)
    )
    return f"{values} = **{peer_result[unit] / max(simgnn_result[unit], 0.1):.1f}x**"


if __name__ == "__main__":
    peak_flops, results, time_rows, memory_rows, step_rows, bf16_rows = 0.0, {}, [], [], [], []
    for node_count in [int(size) for size in sys.argv[2:]] or (1_000, 10_000, 100_000):
        for scene in ("2D", "3D", "mesh")[: 3 if node_count < 50_000 else 2]:
            results[node_count, scene] = compare_with_peer(sys.argv[1], node_count, scene)
            # An underestimate would inflate simgnn's fraction of the peak.
            peak_flops = max(peak_flops, measure_peak_flops())
    for (node_count, scene), (simgnn_result, peer_result) in results.items():
        label, cells = f"{node_count:,}, {scene}", []
        for task, pass_count in (("forward", 1), ("train", 3)):
            peak_fraction = (
                pass_count
                * simgnn_result["flops"]
                / (simgnn_result[task]["ms"] / 1000)
                / peak_flops
            )
            cells += [
                format_ratio(peer_result.get(task), simgnn_result[task], "ms"),
                f"{peak_fraction:.0%}",
            ]
        time_rows.append([label, f"{simgnn_result['edges']:,}", *cells])
        memory_rows.append(
            [
                label,
                *(
                    format_ratio(peer_result.get(task), simgnn_result[task], "mb")
                    for task in ("forward", "train")
                ),
            ]
        )
        step_rows.append(
            [
                label,
                *(
                    format_ratio(peer_result["forward"], simgnn_result[task], "ms")
                    for task in ("step", "default")
                ),
            ]
        )
        if "forward bf16" in peer_result:
            pairs = (
                (peer_result.get(f"{task} bf16"), simgnn_result[task])
                for task in ("forward", "train")
            )
            bf16_rows.append([label, *(format_ratio(*pair, "ms") for pair in pairs)])
    print(
        f"{torch.get_num_threads()} threads, float32, "
        f"peak {peak_flops / 1e9:.0f} GFLOP/s; peer / simgnn"
    )
    for header, rows in (
        (["Nodes", "Edges", "Forward, ms", "Of peak", "Training step, ms", "Of peak"], time_rows),
        (["Nodes", "Forward, MB", "Training step, MB"], memory_rows),
        (["Nodes", "Same network's rollout step, ms", "Default rollout step, ms"], step_rows),
        (["Nodes, the peer in bf16", "Forward, ms", "Training step, ms"], bf16_rows),
    ):
        print("\n" + format_table(header, rows))
