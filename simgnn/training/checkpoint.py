"""Checkpoints: all the state needed to resume training, in one atomically replaced file."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors.torch
from torch import Tensor

from simgnn.atomic_write import write_atomically
from simgnn.errors import InputError

CHECKPOINT = "checkpoint.safetensors"
BRANCH = "branch.safetensors"  # the last state of a `steps` run that is independent of its budget

_PROGRESS_KEY = "tally"  # in the safetensors metadata
_FIELD_BY_STORED_KEY = {
    "done": "schedule_fraction",
    "validated": "validation_count",
    "chunks": "validation_chunk_count",
    "best": "best_score",
    "rows": "log_rows",
}
_STORED_KEY_BY_FIELD = {name: key for key, name in _FIELD_BY_STORED_KEY.items()}


@dataclass
class TrainingProgress:
    """The state of the training loop, other than tensors."""

    budget: list[float | None]  # the most recent [seconds, steps]
    step: int = 0
    seconds: float = 0.0
    schedule_fraction: float = 0.0
    validation_count: int = 0
    validation_chunk_count: int = 0  # fixed at the first validation, so that scores are comparable
    best_score: float = math.inf
    log_rows: list[list[float | None]] = field(default_factory=list)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None
) -> None:
    copies = {name: values.detach().cpu().contiguous().clone() for name, values in tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(copies, metadata))


def save(
    path: Path, progress: TrainingProgress, groups: Mapping[str, Mapping[str, Tensor]]
) -> None:
    tensors = {
        f"{group}/{name}": values for group in groups for name, values in groups[group].items()
    }
    stored = {_STORED_KEY_BY_FIELD.get(k, k): v for k, v in asdict(progress).items()}
    write_tensors(path, tensors, {_PROGRESS_KEY: json.dumps(stored)})


def load(path: Path) -> tuple[TrainingProgress, dict[str, dict[str, Tensor]]]:
    groups: dict[str, dict[str, Tensor]] = {}
    try:
        # The default backend opens the path twice, and it may be replaced in between.
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            for key in file.keys():  # noqa: SIM118 (not a dictionary)
                group, name = key.split("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
            stored = dict(json.loads(file.metadata()[_PROGRESS_KEY]))
        fields = {_FIELD_BY_STORED_KEY.get(k, k): v for k, v in stored.items()}
        return TrainingProgress(**fields), groups
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to restart training.") from None
