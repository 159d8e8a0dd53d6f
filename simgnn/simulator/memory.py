"""An early memory check. It uses a lower bound, so a job that fits is never rejected."""

from contextlib import suppress
from pathlib import Path

import psutil

from simgnn.errors import InputError
from simgnn.simulator.dynamics import Dynamics


def estimate_step_bytes(dynamics: Dynamics, node_count: int, training: bool) -> float:
    """Return a lower bound on the size of the arrays that are allocated at once in a step."""
    model, graph_spec = dynamics.config.model, dynamics.graph_spec
    stored_block_count = model.blocks if training else 1  # blocks whose activations are retained
    edge_input_width = sum(graph_spec.edge_inputs.values()) / len(graph_spec.edge_inputs)
    if model.processor != "interaction":
        floats_per_edge = edge_input_width + model.edge_width * (1 + 2 * training)
    else:
        floats_per_edge = edge_input_width + model.width * (stored_block_count + training)
    floats_per_node = (
        graph_spec.node_inputs
        + 5 * model.width * stored_block_count
        + 4 * (model.history + 2) * graph_spec.dim
    )
    edges_per_node = dynamics.metadata.mean_neighbor_count
    return 4 * node_count * (floats_per_node + edges_per_node * (floats_per_edge + 2))


def get_memory_limit() -> float:
    """Return the smallest of physical memory, the cgroup limit and RLIMIT_AS, in bytes."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(AttributeError):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def check_memory(dynamics: Dynamics, node_count: int, training: bool) -> None:
    required_bytes = estimate_step_bytes(dynamics, node_count, training)
    limit_bytes = get_memory_limit()
    if dynamics.device.type == "cpu" and required_bytes > limit_bytes:
        patch_node_count = int(float(f"{node_count * limit_bytes / required_bytes / 4:.0e}"))
        suggestion = (
            f"Train on patches, with --set train.patch={patch_node_count}."
            if training
            else "Train a model with a lower model.width or graph.neighbours."
        )
        raise InputError(
            f"A step on {node_count:,} nodes needs at least {required_bytes / 1e9:.1f} GB, but "
            f"the memory limit is {limit_bytes / 1e9:.1f} GB. {suggestion}"
        )
