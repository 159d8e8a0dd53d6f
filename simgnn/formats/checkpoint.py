"""Read a CB-Geo gns `model-{step}.pt`, a plain state dictionary, with `weights_only=True`."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from simgnn.config import DataSettings
from simgnn.errors import InputError

NETWORK_PREFIX = "_encode_process_decode."
EMBEDDING_KEY = "_particle_type_embedding.weight"
HISTORY_LENGTH = 5


@dataclass(frozen=True, eq=False)
class Checkpoint:
    weights: dict[str, Tensor]  # keys without `NETWORK_PREFIX`
    dim: int
    block_count: int
    width: int
    has_material: bool  # whether the last node input is the material property


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, "cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # torch.load does not document its exception types
        raise InputError(f"{path} cannot be loaded with weights_only: {str(error)[:200]}") from None
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} is not the state dictionary of a CB-Geo particle model.")
    weights = {
        str(k).removeprefix("module.").removeprefix(NETWORK_PREFIX): v for k, v in state.items()
    }
    hidden_layer_count = sum(name.startswith("_decoder.node_fn.NN-") for name in weights) // 2 - 1
    required_keys = (
        "_encoder.node_fn.0.NN-0.weight",
        "_encoder.edge_fn.0.NN-0.weight",
        f"_decoder.node_fn.NN-{hidden_layer_count}.weight",
    )
    for key in required_keys:
        if key not in weights or weights[key].ndim != 2:
            raise InputError(
                f"{path} is not a CB-Geo particle model: it has no {NETWORK_PREFIX}{key}."
            )
    (width, node_input_count), (_, edge_input_count), (output_count, _) = (
        weights[key].shape for key in required_keys
    )
    dim = edge_input_count - 1
    base_input_count = (HISTORY_LENGTH + 2) * dim + 16
    errors = [f"its edges have {edge_input_count} inputs, not 3 or 4"] * (dim not in (2, 3))
    if node_input_count not in (base_input_count, base_input_count + 1):
        errors.append(
            f"it has {node_input_count} node inputs, not {base_input_count} "
            f"(or {base_input_count + 1} with a material)"
        )
    if output_count != dim:
        errors.append(f"it has {output_count} outputs, not {dim} accelerations")
    if hidden_layer_count != 2:
        errors.append(f"its MLPs have {hidden_layer_count} hidden layer(s), not 2")
    if errors:
        raise InputError(
            f"{path} has CB-Geo's keys, but is not a {dim}D gns network: {'; '.join(errors)}."
        )
    block_count = len(
        {name.split(".")[2] for name in weights if name.startswith("_processor.gnn_stacks.")}
    )
    return Checkpoint(weights, dim, block_count, width, node_input_count > base_input_count)


def reject_checkpoint(path: Path, settings: DataSettings) -> NoReturn:
    """Raise the error for a checkpoint that was passed as data."""
    read_checkpoint(path)
    raise InputError(f"{path} contains weights, not data. Convert it to a run with `simgnn adopt`.")
