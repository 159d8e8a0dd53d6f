"""An imported CB-Geo checkpoint predicts what CB-Geo's own model predicts.

The RECORDED_* values do not come from simgnn or from `predict_next_position`. They were computed in
float64 with a transcription of github.com/geoelements/gns on PyTorch Geometric: `graph_network.py`
at 1a92849 ("doubled"), the same with `update` returning the messages ("added"), and the features
and integrator of `learned_simulator.py` at 0bf07c7.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from synthetic import make_falling_block

import simgnn
from simgnn import InputError

WIDTH, BLOCK_COUNT, RADIUS, NOISE_STD = 16, 3, 0.05, 6.7e-4
METADATA = {
    "bounds": [[0.15, 0.9], [0.1, 0.9]], "default_connectivity_radius": RADIUS, "dt": 0.01,
    "vel_mean": [1e-3, -2e-3], "vel_std": [2e-3, 3e-3],
    "acc_mean": [0, 1e-5], "acc_std": [1e-4, 2e-4],
}  # fmt: skip
NODE_TYPES, MATERIAL = np.where(np.arange(36) % 2, 6, 5), 0.6
# Displacement of RECORDED_NODES from frame 5 to frame 8, by edge update.
RECORDED_NODES = [0, 14, 35]
RECORDED_RANDOM_WEIGHTS = {
    "added": [[0.00014809, -0.01433433], [0.00012607, -0.01521702], [0.0045636, -0.0214713]],
    "doubled": [[-0.00151686, -0.01910075], [-0.00097121, -0.0182887], [0.00476674, -0.02185966]],
}
RECORDED_SAMPLE_WEIGHTS = {
    "added": [
        [-0.32434, 0.407191, 1.122755],
        [-0.44825, 1.18599, 0.672538],
        [-0.453089, 1.518989, 0.262788],
    ],
    "doubled": [
        [-0.223185, 0.466897, 0.90916],
        [-0.698428, 0.90722, 1.12406],
        [-0.685663, 1.32291, 1.238732],
    ],
}


def make_random_weights():
    generator, weights = torch.Generator().manual_seed(0), {}
    input_widths = {"_encoder.node_fn.0": 31, "_encoder.edge_fn.0": 3, "_decoder.node_fn": WIDTH}
    for block_index in range(BLOCK_COUNT):
        stack = f"_processor.gnn_stacks.{block_index}"
        input_widths |= {f"{stack}.node_fn.0": 2 * WIDTH, f"{stack}.edge_fn.0": 3 * WIDTH}
    for name, input_width in input_widths.items():
        layer_widths = [input_width, WIDTH, WIDTH, WIDTH if name.endswith("0") else 2]
        shapes = {f"{name}.NN-{k}": (layer_widths[k + 1], layer_widths[k]) for k in range(3)}
        shapes |= {name[:-1] + "1": (WIDTH,)} if name.endswith("0") else {}
        for layer, shape in shapes.items():
            weights[f"{layer}.weight"] = torch.randn(shape, generator=generator) / shape[-1] ** 0.3
            weights[f"{layer}.bias"] = torch.randn(shape[0], generator=generator) / 10
    weights = {f"_encode_process_decode.{name}": values for name, values in weights.items()}
    return weights | {"_particle_type_embedding.weight": torch.randn(9, 16, generator=generator)}


def predict_next_position(weights, history, doubled):
    """Compute one step of CB-Geo's model in NumPy from `history` [6, nodes, 2]."""
    arrays = {
        k.removeprefix("_encode_process_decode."): v.double().numpy() for k, v in weights.items()
    }

    def apply_mlp(name, values, has_layer_norm=True):
        for k in range(3):
            layer = f"{name}{'.0' * has_layer_norm}.NN-{k}"
            values = (np.maximum(values, 0) if k else values) @ arrays[
                f"{layer}.weight"
            ].T + arrays[f"{layer}.bias"]
        if has_layer_norm:
            values = (values - values.mean(1, keepdims=True)) / np.sqrt(
                values.var(1, keepdims=True) + 1e-5
            )
        return (
            values * arrays[f"{name}.1.weight"] + arrays[f"{name}.1.bias"]
            if has_layer_norm
            else values
        )

    position, velocity, (low, high) = (
        history[-1],
        np.diff(history, axis=0),
        np.array(METADATA["bounds"]).T,
    )
    normalized_velocity = (velocity - METADATA["vel_mean"]) / np.hypot(
        METADATA["vel_std"], NOISE_STD
    )
    wall_distances = np.clip(np.hstack([position - low, high - position]) / RADIUS, -1, 1)
    type_embeddings = arrays["_particle_type_embedding.weight"][NODE_TYPES]
    nodes = apply_mlp(
        "_encoder.node_fn",
        np.hstack(
            [*normalized_velocity, wall_distances, type_embeddings, np.full((36, 1), MATERIAL)]
        ),
    )
    receivers, senders = np.nonzero(np.linalg.norm(position[:, None] - position, axis=2) < RADIUS)
    offset = (position[senders] - position[receivers]) / RADIUS
    edges = apply_mlp("_encoder.edge_fn", np.column_stack([offset, np.linalg.norm(offset, axis=1)]))
    for block_index in range(BLOCK_COUNT):
        stack, aggregated = f"_processor.gnn_stacks.{block_index}", np.zeros_like(nodes)
        messages = apply_mlp(
            f"{stack}.edge_fn", np.hstack([nodes[receivers], nodes[senders], edges])
        )
        np.add.at(aggregated, receivers, messages)
        nodes = nodes + apply_mlp(f"{stack}.node_fn", np.hstack([aggregated, nodes]))
        edges = edges + (edges if doubled else messages)
    outputs = apply_mlp("_decoder.node_fn", nodes, has_layer_norm=False)
    return (
        position
        + velocity[-1]
        + outputs * np.hypot(METADATA["acc_std"], NOISE_STD)
        + METADATA["acc_mean"]
    )


def write_cbgeo_files(directory, weights, position):
    entry = np.empty(3, object)
    entry[:] = position, NODE_TYPES, MATERIAL
    np.savez(directory / "train.npz", trajectory=entry)
    (directory / "metadata.json").write_text(json.dumps(METADATA))
    torch.save(weights, directory / "model-10.pt")


@pytest.mark.parametrize("edge_update", ["added", "doubled"])
def test_adopt_detects_edge_update_and_matches_reference_rollout(tmp_path, edge_update):
    weights, frames = (
        make_random_weights(),
        list(make_falling_block(frames=6, speed=0.002).position),
    )
    for _ in range(6):
        frames.append(
            predict_next_position(weights, np.array(frames[-6:]), edge_update == "doubled")
        )
    write_cbgeo_files(tmp_path, weights, np.array(frames))
    simgnn.adopt(tmp_path / "model-10.pt", tmp_path, tmp_path / "run")
    simulator = simgnn.Simulator.load(tmp_path / "run")
    assert simulator.config.model.edge_update == edge_update
    predicted = simulator.rollout(simgnn.open_dataset(tmp_path)["train"][0])
    np.testing.assert_allclose(predicted.position, frames, atol=1e-6)
    displacement = (predicted.position[8] - predicted.position[5])[RECORDED_NODES]
    np.testing.assert_allclose(displacement, RECORDED_RANDOM_WEIGHTS[edge_update], atol=1e-6)


def crop_sample_weights(weights):
    """Crop the sample's modified model (51 inputs, 4 outputs) to 37 inputs and 3 outputs."""
    encoder = "_encode_process_decode._encoder.node_fn.0.NN-0.weight"
    decoder = "_encode_process_decode._decoder.node_fn.NN-1"
    cropped = {key: weights[key][:3] for key in (f"{decoder}.weight", f"{decoder}.bias")}
    return weights | cropped | {encoder: weights[encoder][:, :37]}


def insert_identity_layers(weights):
    """Add the second hidden layer that `adopt` requires. It is exact, as ReLU is idempotent."""
    extended = {key.replace("NN-1", "NN-2"): values for key, values in weights.items()}
    for key, values in weights.items():
        if key.endswith("NN-1.weight"):
            width = values.shape[1]
            extended |= {key: torch.eye(width), key.replace("weight", "bias"): torch.zeros(width)}
    return extended


def make_sample_history():  # [6, 36, 3]
    """Build a moving lattice in the sample's units, within one radius of its floor at z = 4."""
    lattice = 9.0 * np.indices((4, 3, 3)).reshape(3, -1).T + [0, 0, 6]
    velocity = 0.1 * np.sin(np.arange(6 * lattice.size)).reshape(6, -1, 3) + [0, 0, 0.2]
    return lattice + velocity.cumsum(0)


@pytest.mark.parametrize("edge_update", ["added", "doubled"])
def test_adopted_sample_checkpoint_matches_recorded_rollout(samples, tmp_path, edge_update):
    """Cover key names, trained weights and a metadata.json that another program wrote, in 3D."""
    source = samples / "cbgeo_checkpoint"
    weights = torch.load(source / "model-066000.pt", "cpu", weights_only=True)
    torch.save(insert_identity_layers(crop_sample_weights(weights)), tmp_path / "model.pt")
    shutil.copy(source / "metadata.json", tmp_path)
    trajectory = simgnn.Trajectory(make_sample_history(), dt=0.06, node_type=np.arange(36) % 3)
    simgnn.adopt(tmp_path / "model.pt", trajectory, tmp_path / "run", edge_update)
    position = simgnn.Simulator.load(tmp_path / "run").rollout(trajectory, steps=3).position
    displacement = (position[8] - position[5])[RECORDED_NODES]
    np.testing.assert_allclose(displacement, RECORDED_SAMPLE_WEIGHTS[edge_update], atol=1e-5)


def test_adopt_requires_edge_update_when_data_is_ambiguous(tmp_path):
    write_cbgeo_files(tmp_path, make_random_weights(), np.random.default_rng(0).random((8, 36, 2)))
    with pytest.raises(InputError, match="--edge-update"):
        simgnn.adopt(tmp_path / "model-10.pt", tmp_path, tmp_path / "run")
    assert not (tmp_path / "run").exists()
