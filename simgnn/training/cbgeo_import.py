"""Converting a checkpoint of CB-Geo's gns into a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simgnn.config import Config, load_config
from simgnn.console import log
from simgnn.data.dataset import Dataset
from simgnn.data.splits import SplitPlan
from simgnn.data.statistics import Moments
from simgnn.errors import InputError
from simgnn.formats.checkpoint import EMBEDDING_KEY, HISTORY_LENGTH, Checkpoint, read_checkpoint
from simgnn.formats.gns import KINEMATIC_TYPE, MATERIAL_FIELD, Metadata
from simgnn.formats.metadata import find_sidecar_file
from simgnn.metadata.infer import infer_metadata
from simgnn.metadata.schema import DatasetMetadata
from simgnn.simulator.compatibility import adapt_trajectory
from simgnn.simulator.run_directory import WEIGHTS
from simgnn.simulator.scenario import Scenario, ScenarioBatch
from simgnn.simulator.simulator import Simulator
from simgnn.training.checkpoint import write_tensors

_MIN_ERROR_RATIO = 1.5  # between the two edge updates, for the detection to be conclusive
_METADATA_TRAJECTORY_COUNT = 4  # the weights depend on nothing that is inferred from these
_EMBEDDING_WIDTH = 16


def convert_checkpoint(
    checkpoint_path: Path,
    data: Dataset,
    dataset_path: Path,  # searched first for metadata.json
    run_directory: Path,
    edge_update: str | None,
    settings: Mapping[str, Any],
) -> Simulator:
    if run_directory.exists() and (run_directory.is_file() or any(run_directory.iterdir())):
        raise InputError(f"{run_directory} exists. Choose a new or an empty directory.")
    checkpoint = read_checkpoint(checkpoint_path)
    candidates = (dataset_path / "any" if dataset_path.is_dir() else dataset_path, checkpoint_path)
    gns_metadata = Metadata.load_sidecar(
        next((p for p in candidates if find_sidecar_file(p, "metadata.json")), checkpoint_path)
    )
    config = load_config(
        "gns", {"model.blocks": checkpoint.block_count, "model.width": checkpoint.width}
    )
    config = config.with_changes(
        {"graph.radius": gns_metadata.default_connectivity_radius} | dict(settings)
    )
    metadata = _build_metadata(checkpoint, gns_metadata, data, config)
    simulators = {}
    for variant in [edge_update] if edge_update else ["added", "doubled"]:
        variant_config = config.with_changes({"model.edge_update": variant})
        simulators[variant] = Simulator(
            metadata, variant_config, SplitPlan(fingerprint="", spans={})
        )
        try:
            simulators[variant].dynamics.network.load_state_dict(_convert_weights(checkpoint))
        except (KeyError, RuntimeError) as error:
            raise InputError(
                f"{checkpoint_path} does not match the gns preset: {str(error)[:300]}"
            ) from None
    simulator = simulators[edge_update or _detect_edge_update(simulators, data)]
    write_tensors(run_directory / WEIGHTS, simulator.dynamics.network.state_dict(), None)
    simulator.save_metadata(run_directory)
    return simulator


def _build_metadata(
    checkpoint: Checkpoint, gns_metadata: Metadata, data: Dataset, config: Config
) -> DatasetMetadata:
    """Infer the metadata of `data`, and override its statistics and bounds with `gns_metadata`.

    The weights were trained with those values, whether or not they describe the data.
    """
    inferred = infer_metadata(list(data["train"][:_METADATA_TRAJECTORY_COUNT]), config)
    velocity = {"mean": gns_metadata.vel_mean, "std": gns_metadata.vel_std}
    acceleration = {"mean": gns_metadata.acc_mean, "std": gns_metadata.acc_std}
    if inferred.dim != checkpoint.dim or inferred.mesh:
        raise InputError(
            f"The weights are for {checkpoint.dim}D particles, but the data is "
            f"{inferred.dim}D {'meshes' if inferred.mesh else 'particles'}."
        )
    per_axis_values = *velocity.values(), *acceleration.values(), gns_metadata.bounds or ()
    if any(len(values) != inferred.dim for values in per_axis_values):
        raise InputError(
            "The weights need the metadata.json that they were trained with, in the directory of "
            "the data or the checkpoint. It must define bounds, vel_mean, vel_std, acc_mean and "
            "acc_std."
        )
    if gns_metadata.boundary_augment != 1 or not config.graph.radius:
        raise InputError(
            "metadata.json must define default_connectivity_radius (it is "
            f"{config.graph.radius}), and boundary_augment must be 1 (it is "
            f"{gns_metadata.boundary_augment})."
        )
    if checkpoint.has_material and MATERIAL_FIELD not in inferred.fields:
        raise InputError(f"The weights need the field '{MATERIAL_FIELD}', which the data lacks.")
    identity_moments = Moments(mean=[0.0], std=[1.0], low=[0.0], high=[1.0])
    raw_input = {"role": "input", "reason": "the weights take it", "values": identity_moments}
    domain = {"bounds": gns_metadata.bounds, "inset": [[0.0, 0.0]] * inferred.dim}
    changes = {
        "velocity": inferred.velocity.with_changes(velocity),
        "acceleration": inferred.acceleration.with_changes(acceleration),
        "domain": inferred.domain.with_changes(domain),
        "node_types": list(range(len(checkpoint.weights.get(EMBEDDING_KEY, ())))),
        "prescribed_types": [KINEMATIC_TYPE],
        "kinematic_types": [KINEMATIC_TYPE],
        "partly_fixed_types": [],
        "fields": {MATERIAL_FIELD: inferred.fields[MATERIAL_FIELD].model_copy(update=raw_input)}
        if checkpoint.has_material
        else {},
        "parameters": {},
    }
    return inferred.model_copy(update=changes)


def _convert_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Convert to simgnn's layout: transposed matrices with a bias row, and reordered inputs."""
    weights, width = checkpoint.weights, checkpoint.width
    converted = {"embedding": weights[EMBEDDING_KEY]}

    def convert_mlp(prefix: str, gns_prefix: str, input_rows: Any = slice(None)) -> None:
        has_layer_norm = f"{gns_prefix}.1.weight" in weights
        for index in range(3):
            layer = f"{gns_prefix}{'.0' * has_layer_norm}.NN-{index}"
            matrix = weights[f"{layer}.weight"].T[slice(None) if index else input_rows]
            bias_row = weights[f"{layer}.bias"][None]
            converted[f"{prefix}.layers.{index}"] = torch.cat([matrix, bias_row])
        if has_layer_norm:
            converted[f"{prefix}.norm"] = torch.stack(
                [weights[f"{gns_prefix}.1.{name}"] for name in ("weight", "bias")]
            )

    # In gns the embedding precedes the material. In simgnn it follows it.
    embedding_start = (HISTORY_LENGTH + 2) * checkpoint.dim
    embedding_stop = embedding_start + _EMBEDDING_WIDTH
    material_rows = [embedding_stop] * checkpoint.has_material
    node_rows = np.r_[:embedding_start, material_rows, embedding_start:embedding_stop].astype(int)
    convert_mlp("node_encoder", "_encoder.node_fn", node_rows)
    convert_mlp("edge_encoders.radius", "_encoder.edge_fn")
    convert_mlp("decoder", "_decoder.node_fn")
    for block_index in range(checkpoint.block_count):
        block, gns_block = f"blocks.{block_index}", f"_processor.gnn_stacks.{block_index}"
        endpoint_weights = weights[f"{gns_block}.edge_fn.0.NN-0.weight"].T[: 2 * width]
        converted[f"{block}.ends"] = torch.cat(endpoint_weights.chunk(2), 1)
        convert_mlp(f"{block}.edge", f"{gns_block}.edge_fn", slice(2 * width, None))
        convert_mlp(f"{block}.node", f"{gns_block}.node_fn", np.r_[width : 2 * width, :width])
    return converted


@torch.no_grad()
def _detect_edge_update(simulators: Mapping[str, Simulator], data: Dataset) -> str:
    """Return the edge update with the lower one-step MSE. Both have the same weight shapes."""
    trajectory, errors = data["train"][0], dict.fromkeys(simulators, 0.0)
    frames = np.linspace(
        min(HISTORY_LENGTH, trajectory.frames - 2), trajectory.frames - 2, 4
    ).astype(int)
    for variant, simulator in simulators.items():
        adapt_trajectory(trajectory, simulator.metadata)
        batch = ScenarioBatch([Scenario(simulator.metadata, trajectory)] * len(frames))
        state = batch.load_state(frames.tolist(), HISTORY_LENGTH)
        next_frames = (frames + 1).tolist()
        predicted = simulator.dynamics.step(state, batch.load_forcing(next_frames))
        residual = predicted.position - batch.load_frame(next_frames).position
        errors[variant] = float(residual.square().mean())
    best, worst = sorted(errors, key=errors.__getitem__)
    comparison = (
        f"The one-step MSE is {errors[best]:.3g} with edge update '{best}' and "
        f"{errors[worst]:.3g} with '{worst}'."
    )
    if not errors[worst] > _MIN_ERROR_RATIO * errors[best]:
        raise InputError(
            f"{comparison} These are too close to identify the one used in training. Pass "
            "--edge-update: 'doubled' for CB-Geo's code from before 11 December 2024 (up to "
            "v1.1.1), otherwise 'added'."
        )
    log.info("%s Using '%s'.", comparison, best)
    return best
