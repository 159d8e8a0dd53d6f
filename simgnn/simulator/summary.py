"""The summaries of a dataset and of a run that `inspect` returns."""

from collections import deque
from pathlib import Path
from typing import Any

from simgnn.config import Config
from simgnn.data.dataset import Dataset
from simgnn.data.lazy_array import iterate_chunks
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.metadata.formatting import format_metadata, warn_if_isolated
from simgnn.metadata.infer import infer_metadata
from simgnn.metadata.node_types import check_prescribed_types
from simgnn.metadata.schema import DatasetMetadata

_CACHE_BYTES = 2**30  # of trajectories kept in memory, so that each pass does not reread them
_BRIEF_CACHE_BYTES = 2**24


def summarize_dataset(data: Dataset, config: Config, brief: bool = False) -> dict[str, Any]:
    """Summarize `data`. Every trajectory is read, so that invalid data raises."""
    check_prescribed_types(data)
    splits, is_rollout, notes = dict[str, Any](), False, dict[str, None]()
    cached, free_bytes = list[Trajectory](), _BRIEF_CACHE_BYTES if brief else _CACHE_BYTES
    for name, split in data.items():
        frame_counts, node_counts = [], []
        for trajectory in split:
            arrays = trajectory.position, *trajectory.fields.values()
            for values in () if brief else arrays:
                deque(iterate_chunks(values), 0)  # a lazy array is validated as it is read
            frame_counts.append(trajectory.frames)
            node_counts.append(trajectory.nodes)
            is_rollout |= trajectory.first_predicted is not None
            notes |= dict.fromkeys(trajectory.declared.notes)
            if free_bytes > 0 and not splits:
                cached.append(trajectory)
                free_bytes -= sum(values.nbytes for values in arrays)
        splits[name] = {
            "trajectories": len(split),
            "frames": [min(frame_counts), max(frame_counts)],
            "nodes": [min(node_counts), max(node_counts)],
        }
    first_split, first = next(iter(data.values())), cached[0]
    trajectories = cached if brief or len(cached) == len(first_split) else first_split
    if len(trajectories) < len(first_split):
        note = f"This is inferred from the first {len(cached)} trajectories. inspect uses all."
        notes[note] = None
    summary = {
        "kind": "rollout" if is_rollout else "data set",
        "splits": splits,
        "dim": first.dim,
        "dt": first.dt,
        "fields": {name: values.shape[2] for name, values in first.fields.items()},
        "parameters": list(first.parameters),
        "notes": list(notes),
    }
    for name in config.fields:
        if name not in (*first.fields, *first.totals, *first.pairs):
            raise make_unknown_name_error("field", name, first.fields)
    try:
        return summary | _summarize_metadata(infer_metadata(trajectories, config))
    except InputError as error:  # untrainable data, such as one frame, can still start a rollout
        return summary | {"findings": {"cannot train": str(error)}}


def summarize_run(run_directory: Path) -> dict[str, Any]:
    from simgnn.simulator.simulator import Simulator

    simulator = Simulator.load(run_directory)
    return {
        "kind": "run",
        "dim": simulator.metadata.dim,
        "dt": simulator.metadata.dt,
        "weights": sum(weights.numel() for weights in simulator.dynamics.network.parameters()),
        "settings": simulator.config.model_dump(mode="json"),
    } | _summarize_metadata(simulator.metadata)


def _summarize_metadata(metadata: DatasetMetadata) -> dict[str, Any]:
    warn_if_isolated(metadata)
    return {"findings": format_metadata(metadata), "inferred": metadata.model_dump(mode="json")}
