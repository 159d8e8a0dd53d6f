import copy

import pytest
import torch
from batches import load_state
from synthetic import make_falling_block, make_gas, make_untrained_simulator
from torch.nn.functional import layer_norm

from simgnn.config import ModelSettings
from simgnn.kernels.edges import Edges
from simgnn.nn.blocks import GatedBlock, InteractionBlock
from simgnn.nn.equivariant import EquivariantNetwork
from simgnn.nn.graph import EdgeSet, Graph, GraphSpec
from simgnn.nn.layers import ParameterFactory
from simgnn.nn.network import EncodeProcessDecode

SENDERS, RECEIVERS = [1, 2, 0], [0, 0, 1]  # directed; node 2 receives nothing
EDGES = Edges.from_pairs(torch.tensor(SENDERS), torch.tensor(RECEIVERS), 3)


def randomize_parameters(module):
    torch.manual_seed(0)
    for weights in module.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    return module.double()


def apply_dense_layers(vector, *layers):
    for index, layer in enumerate(layers):
        vector = (vector.relu() if index else vector) @ layer[:-1] + layer[-1]
    return vector


@pytest.mark.parametrize("fused", [True, False])
def test_interaction_block_matches_python_loop(fused):
    module = randomize_parameters(InteractionBlock(ParameterFactory(torch.Generator(), fused), 16))
    nodes, edge_latents = torch.randn(2, 3, 16, dtype=torch.float64)
    first_layer = torch.cat([*module.endpoint_projection.chunk(2, dim=1), module.edge.layers[0]])
    messages = []
    for edge_latent, sender, receiver in zip(edge_latents, SENDERS, RECEIVERS, strict=True):
        concatenated = torch.cat([nodes[receiver], nodes[sender], edge_latent])
        message = apply_dense_layers(concatenated, first_layer, *list(module.edge.layers)[1:])
        messages.append(layer_norm(message, [16], *module.edge.norm))
    new_nodes, (new_edge_latents,) = module(nodes, [edge_latents], [EDGES])
    torch.testing.assert_close(new_edge_latents, edge_latents + torch.stack(messages))
    for node in range(3):
        incoming = [
            message
            for message, receiver in zip(messages, RECEIVERS, strict=True)
            if receiver == node
        ]
        update = apply_dense_layers(
            torch.cat([nodes[node], sum(incoming, 0 * nodes[0])]), *module.node.layers
        )
        expected = nodes[node] + layer_norm(update, [16], *module.node.norm)
        torch.testing.assert_close(new_nodes[node], expected)


@pytest.mark.parametrize("fused", [True, False])
def test_gated_block_matches_python_loop(fused):
    module = randomize_parameters(GatedBlock(ParameterFactory(torch.Generator(), fused), 16, 16))
    nodes, edge_latents = torch.randn(2, 3, 16, dtype=torch.float64)
    new_nodes, (new_edge_latents,) = module(nodes, [edge_latents], [EDGES])
    assert new_edge_latents is edge_latents
    normalized = layer_norm(nodes, [16])
    for node in range(3):
        aggregated = 0 * nodes[0]
        for edge_latent, sender, receiver in zip(edge_latents, SENDERS, RECEIVERS, strict=True):
            if receiver == node:
                endpoint_terms = apply_dense_layers(normalized[node], module.node_projection)[:16]
                endpoint_terms = (
                    endpoint_terms
                    + apply_dense_layers(normalized[sender], module.node_projection)[16:]
                )
                shift, gate = (edge_latent @ module.edge_projection).chunk(2)
                aggregated = aggregated + (endpoint_terms + shift).relu() * gate
        update = apply_dense_layers(
            torch.cat([normalized[node], aggregated]), module.update_hidden, module.update_output
        )
        torch.testing.assert_close(new_nodes[node], nodes[node] + update)


def build_graph(simulator, *trajectories):
    return simulator.dynamics.build_graph(load_state(simulator.dynamics, trajectories, 5)).graph


@pytest.mark.parametrize("preset", ["default", "gns"])
@pytest.mark.parametrize("dim", [2, 3])
def test_networks_are_fused_by_default_and_match_references(preset, dim):
    data, results = make_gas(dim=dim, side=5, frames=8, extras=True), []
    for overrides in ({}, {"model__fused": False}):
        simulator = make_untrained_simulator([data], preset, torch.float64, **overrides)
        network = randomize_parameters(simulator.dynamics.network)
        with torch.profiler.profile() as profile:
            out = network(build_graph(simulator, data))
        assert any(event.name.startswith("_Fused") for event in profile.events()) == (not overrides)
        results.append([out, *torch.autograd.grad(out.square().sum(), network.parameters())])
    torch.testing.assert_close(*results)


def test_batched_graphs_are_independent():
    data = [make_gas(0, side=5), make_gas(1, side=7)]
    simulator = make_untrained_simulator(data)
    graphs = [build_graph(simulator, trajectory) for trajectory in data]
    batched = build_graph(simulator, *data)
    edges = batched.edge_sets["radius"].edges
    assert ((edges.senders < 25) == (edges.receivers < 25)).all()
    network = simulator.dynamics.network
    torch.testing.assert_close(network(batched), torch.cat([network(graph) for graph in graphs]))


def test_gns_preset_has_published_parameter_count():
    trajectory = make_falling_block(floor=0.0, frames=60)
    network = make_untrained_simulator([trajectory], "gns").dynamics.network
    assert network.node_encoder.layers[0].shape == (30 + 1, 128)

    def count_mlp_parameters(input_width, output_width=128, norm=True):
        return (input_width + 1) * 128 + 129 * 128 + 129 * output_width + 256 * norm

    expected = (
        count_mlp_parameters(30)
        + count_mlp_parameters(3)
        + 10 * (count_mlp_parameters(384) + count_mlp_parameters(256))
        + count_mlp_parameters(128, 2, False)
        + 16
    )
    assert sum(weights.numel() for weights in network.parameters()) == expected


def test_edge_sets_have_separate_encoders_and_shared_blocks():
    settings = ModelSettings(long_range="none", blocks=1)
    network = EncodeProcessDecode(GraphSpec(2, 1, 1, {"mesh": 2, "contact": 3}, (1,)), settings)

    def compute_outputs(contact_features):
        edge_sets = {
            "mesh": EdgeSet(
                Edges.from_pairs(torch.tensor([0]), torch.tensor([2]), 3), torch.ones(1, 2)
            ),
            "contact": EdgeSet(
                Edges.from_pairs(torch.tensor([0]), torch.tensor([1]), 3), contact_features
            ),
        }
        return network(Graph(torch.ones(3, 1), torch.ones(3, 1), edge_sets))[:, 0]

    changed = compute_outputs(torch.ones(1, 3)) != compute_outputs(-torch.ones(1, 3))
    assert changed.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("overrides", "expected_keys"),
    [
        ({}, "blocks.0.project blocks.0.geometry blocks.0.expand blocks.0.contract"),
        ({}, "scales.nodes.mean long_range.enter.layers.0 long_range.leave.layers.0"),
        ({"long_range": "attention"}, "long_range.enter.layers.0 long_range.attend.layers.0"),
        ({"processor": "interaction"}, "blocks.0.ends blocks.0.others.0.ends"),
        ({"processor": "gcn"}, "blocks.0.block.leave.weight blocks.0.block.geometry.bias"),
        ({"processor": "equivariant"}, "enter spread scales.nodes.mean turning.0.ends.layers.0"),
        ({"processor": "equivariant"}, "turning.0.geometry.layers.0 turning.0.carry turning.0.mix"),
    ],
)
def test_state_dict_round_trips_with_stored_keys(overrides, expected_keys):
    spec = GraphSpec(2, 3, 1, {"mesh": 3, "contact": 3}, (2,), (), True, 1, 1)
    settings = ModelSettings(blocks=1, **overrides)
    network_class = (
        EquivariantNetwork if settings.processor == "equivariant" else EncodeProcessDecode
    )
    source, target = (copy.deepcopy(network_class(spec, settings, seed)) for seed in (0, 1))
    state = source.state_dict()
    target.load_state_dict(state)
    assert set(expected_keys.split()) <= state.keys()
    torch.testing.assert_close([*target.parameters()], [*source.parameters()], rtol=0, atol=0)
