"""Symmetries, expressive power and training of every network variant."""

import itertools
import json
import sys
from dataclasses import replace

import networkx
import numpy as np
import pytest
import torch
from batches import load_state
from scipy.stats import ortho_group
from synthetic import (
    SMALL_MODEL,
    make_falling_block,
    make_gas,
    make_grid_mesh,
    make_heat_trajectory,
    make_untrained_simulator,
    permute_nodes,
)

import simgnn
from simgnn.config import ModelSettings, load_config
from simgnn.geometry.edges import EdgeArrays
from simgnn.geometry.structural_encodings import compute_structural_encodings
from simgnn.kernels.edges import Edges
from simgnn.nn import processors
from simgnn.nn.graph import EdgeSet, Graph, GraphSpec
from simgnn.nn.network import EncodeProcessDecode
from simgnn.training.schedule import compute_learning_rate

ALL_ENCODINGS = "degree,cycles,laplacian,anchors"
MODEL_VARIANTS = [
    *({"model.processor": name} for name in processors.BUILT_IN_PROCESSORS),
    *({"model.aggregation": name} for name in ("mean", "max", "attention")),
    {"model.processor": "interaction", "model.aggregation": "attention"},
    {"model.processor": "gin", "model.aggregation": "attention"},
    {"model.processor": "equivariant", "model.long_range": "attention"},
    {"model.structure": ALL_ENCODINGS},
    {"model.long_range": "attention", "model.dropout": 0.2},
]
parametrize_variants = pytest.mark.parametrize(
    "variant", MODEL_VARIANTS, ids=lambda c: "-".join(map(str, c.values()))
)


def add_outputs(data):
    """Add a global output, and a vector edge output on each pair of consecutive nodes."""
    frame, node = np.indices((data.frames, data.nodes - 1)).reshape(2, -1)
    values = np.random.default_rng(0).normal(size=(len(node), data.dim))
    pairs = simgnn.Pairs(np.column_stack([frame, node, node + 1]), values)
    return replace(data, totals={"sum": np.sin(np.arange(data.frames))}, pairs={"force": pairs})


@parametrize_variants
@pytest.mark.parametrize("mesh", [False, True])
def test_node_outputs_are_permutation_equivariant_and_totals_invariant(variant, mesh):
    data = add_outputs(make_heat_trajectory() if mesh else make_gas(extras=True))
    simulator = make_untrained_simulator([data], dtype=torch.float64, **variant)
    data = replace(data, pairs={})
    for seed in range(2):
        shuffled, order = permute_nodes(data, seed)
        original, permuted = (simulator.rollout(source, 3, 6) for source in (data, shuffled))
        np.testing.assert_allclose(permuted.position, original.position[:, order], atol=1e-9)
        np.testing.assert_allclose(
            permuted.fields["heat"], original.fields["heat"][:, order], atol=1e-8
        )
        np.testing.assert_allclose(permuted.totals["sum"], original.totals["sum"], atol=1e-7)
        actual, expected = (rollout.pairs["force"].window(8, 9) for rollout in (permuted, original))
        np.testing.assert_allclose(
            actual.values, expected.get_values(order[actual.index[:, 1:]]), atol=1e-7
        )
    assert np.ptp(original.totals["sum"][6:]) > 0 and actual.values.std() > 0


def select_rows(tensors, rows):
    return {name: values[rows] for name, values in tensors.items()}


@parametrize_variants
def test_batched_graphs_are_independent(variant):
    data = [add_outputs(make_gas(side, side, extras=True)) for side in (5, 6)]
    dynamics = make_untrained_simulator(data, dtype=torch.float64, **variant).dynamics
    batch_input = dynamics.build_graph(load_state(dynamics, data, 6))
    batched, domain = dynamics.predict_frame(batch_input), batch_input.state.domain
    outputs = batched.auxiliary_outputs
    for index, trajectory in enumerate(data):
        unbatched = dynamics.predict_frame(
            dynamics.build_graph(load_state(dynamics, [trajectory], 6))
        )
        node_mask = domain.graph_index == index
        edge_mask = node_mask[outputs.endpoints[:, 0]]
        torch.testing.assert_close(batched.acceleration[node_mask], unbatched.acceleration)
        torch.testing.assert_close(select_rows(batched.fields, node_mask), unbatched.fields)
        actual_outputs = {
            "totals": select_rows(outputs.totals, [index]),
            "pairs": select_rows(outputs.pairs, edge_mask),
            "endpoints": outputs.endpoints[edge_mask] - domain.node_offsets[index],
        }
        torch.testing.assert_close(actual_outputs, vars(unbatched.auxiliary_outputs))


@parametrize_variants
def test_variant_trains_resumes_exactly_and_loads(variant, gas_file, tmp_path):
    settings = SMALL_MODEL | variant | {"train.batch_edges": 500}
    simgnn.train(gas_file, tmp_path / "resumed", steps=6, settings=settings)
    for run in ("resumed", "uninterrupted"):
        trained = simgnn.train(gas_file, tmp_path / run, steps=12, settings=settings)
    resumed_file, uninterrupted_file = (
        tmp_path / run / "weights.safetensors" for run in ("resumed", "uninterrupted")
    )
    assert resumed_file.read_bytes() == uninterrupted_file.read_bytes()
    data = simgnn.open_dataset(gas_file)
    loaded = simgnn.Simulator.load(tmp_path / "uninterrupted")
    np.testing.assert_array_equal(
        *(s.rollout(data["test"][0], 3).position for s in (loaded, trained))
    )
    initial_weights = make_untrained_simulator(
        list(data["train"]), **variant
    ).dynamics.network.blocks.parameters()
    weight_pairs = zip(initial_weights, loaded.dynamics.network.blocks.parameters(), strict=True)
    assert np.mean([not torch.equal(*pair) for pair in weight_pairs]) > 0.8


def convert_to_edges(graph):
    return EdgeArrays.from_pairs(*np.array(graph.to_directed().edges).reshape(-1, 2).T, len(graph))


def compute_node_outputs(graph, labels=None, encodings=(), **settings):
    """Apply a randomly initialized network to a networkx `graph` with constant edge features."""
    edges = convert_to_edges(graph)
    nodes = np.ones((len(graph), 1)) if labels is None else np.eye(3)[labels]
    if encodings:
        layout_position = np.array(
            [point for _, point in sorted(networkx.circular_layout(graph).items())]
        )
        nodes = np.hstack([nodes, compute_structural_encodings(encodings, edges, layout_position)])
    spec = GraphSpec(2, nodes.shape[1], 1, {"links": 1}, (16,))
    model_settings = ModelSettings().with_changes(
        {"long_range": "none", "width": 64, "blocks": 6} | settings
    )
    edge_sets = {"links": EdgeSet(Edges.from_arrays(edges), torch.ones(len(edges), 1).double())}
    network_input = Graph(torch.from_numpy(nodes), torch.ones(len(nodes), 1).double(), edge_sets)
    return EncodeProcessDecode(spec, model_settings).double().eval()(network_input).detach().numpy()


def is_close(actual, expected):
    return np.allclose(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("processor", ["gated", "interaction", "sage", "gin"])
@pytest.mark.parametrize("aggregation", ["sum", "mean", "max"])
def test_only_sum_aggregation_distinguishes_aabb_from_ab(processor, aggregation):
    settings = {"processor": processor, "aggregation": aggregation, "blocks": 1}
    four_leaves, two_leaves = (
        compute_node_outputs(networkx.star_graph(n), [2, *[0, 1] * (n // 2)], **settings)[0]
        for n in (4, 2)
    )
    assert is_close(four_leaves, two_leaves) == (aggregation != "sum")


HEXAGON = networkx.cycle_graph(6)
TRIANGLES = networkx.disjoint_union(networkx.cycle_graph(3), networkx.cycle_graph(3))


@pytest.mark.filterwarnings("ignore:The hashes")
def test_gin_matches_weisfeiler_lehman_test():
    graphs = [
        graph for graph in networkx.graph_atlas_g() if len(graph) == 6 and 5 <= graph.size() <= 7
    ]
    signatures = [
        (
            networkx.weisfeiler_lehman_graph_hash(g, iterations=6),
            compute_node_outputs(g, processor="gin").sum(0),
        )
        for g in graphs
    ]
    comparisons = [
        (a[0] == b[0], is_close(a[1], b[1])) for a, b in itertools.combinations(signatures, 2)
    ]
    assert (
        all(same_hash == same_output for same_hash, same_output in comparisons)
        and 0 < sum(same_hash for same_hash, _ in comparisons) < 9
    )


def test_structural_encodings_distinguish_two_triangles_from_hexagon():
    for encodings in ((), ("cycles",), ("laplacian",)):
        sums = (
            compute_node_outputs(g, encodings=encodings, processor="gin").sum(0)
            for g in (HEXAGON, TRIANGLES)
        )
        assert is_close(*sums) == (not encodings)


def test_anchors_distinguish_symmetric_nodes():
    for encodings, distinct_count in ((("degree", "cycles", "laplacian"), 1), (("anchors",), 6)):
        assert (
            len(
                np.unique(
                    compute_node_outputs(HEXAGON, encodings=encodings, processor="gin").round(9),
                    axis=0,
                )
            )
            == distinct_count
        )


def test_cycle_counts_match_brute_force():
    graph, expected = networkx.gnp_random_graph(14, 0.35, seed=0), np.zeros((14, 2))
    for cycle in networkx.simple_cycles(graph, 4):
        expected[cycle, len(cycle) - 3] += 1
    np.testing.assert_allclose(
        np.expm1(2 * compute_structural_encodings(("cycles",), convert_to_edges(graph), None)),
        expected,
    )


def test_encodings_are_permutation_equivariant_with_repeated_eigenvalues_and_ties():
    points, cells = make_grid_mesh((20, 20))
    data = simgnn.Trajectory(points[None], cells=cells)
    shuffled, order = permute_nodes(data)
    original, permuted = (
        compute_structural_encodings(("laplacian", "anchors"), d.build_mesh().edges, d.rest)
        for d in (data, shuffled)
    )
    np.testing.assert_allclose(permuted, original[order], atol=1e-7)


def make_waving_sheet():
    points, cells = make_grid_mesh((5, 4), True, 0.03)
    sheet = np.insert(points, 2, 0, axis=1)
    wave = 0.05 * np.sin(3 * sheet[:, :1] + np.arange(20)[:, None, None] / 3) * [0.1, 0, 1]
    return simgnn.Trajectory(sheet + wave, cells=cells, parameters={"wind": np.array([1.0, 0, 2])})


@pytest.mark.parametrize(
    "data",
    [make_falling_block(), make_falling_block(dim=3), make_waving_sheet()],
    ids=["2D", "3D", "sheet"],
)
def test_equivariant_rollout_commutes_with_rotation_and_reflection(data):
    train_data = [add_outputs(data), add_outputs(replace(data, position=data.position * 1.1))]
    if data.cells is None:
        train_data = [add_outputs(make_falling_block(seed, dim=data.dim)) for seed in range(3)]
    simulator = make_untrained_simulator(
        train_data, model__processor="equivariant", model__conserve_momentum=False
    )
    for weights in simulator.dynamics.network.decoder.parameters():
        weights.data *= 3
    original, gravity = simulator.rollout(data, 10, 1), simulator.metadata.gravity
    assert np.abs(original.position - data.position[:11]).max() > 1e-3 and (
        gravity or data.parameters
    )
    for seed in range(3):
        rotation = ortho_group.rvs(data.dim, random_state=seed)
        parameters = data.parameters | ({"gravity": np.array(gravity)} if gravity else {})
        scene = replace(
            data,
            position=data.position @ rotation + 3,
            parameters={k: v @ rotation for k, v in parameters.items()},
        )
        rotated = simulator.rollout(scene, 10, 1)
        np.testing.assert_allclose(
            rotated.position, original.position @ rotation + 3, rtol=0, atol=1e-5
        )
        np.testing.assert_allclose(rotated.totals["sum"], original.totals["sum"], atol=1e-4)
        forces = original.pairs["force"].values
        np.testing.assert_allclose(rotated.pairs["force"].values, forces @ rotation, atol=1e-3)


class CustomBlock(torch.nn.Module):
    def __init__(self, width, edge_width):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(edge_width, width), torch.nn.BatchNorm1d(width)

    def forward(self, nodes, edge_features, edge_index):
        return self.norm(nodes).index_add(0, edge_index[1], self.layer(edge_features))


def test_custom_processor_loads_from_registry_or_entry_point_but_not_from_run_config(
    gas_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(processors, "_registered", {})
    simgnn.register_processor("custom", CustomBlock)
    run, trajectory = tmp_path / "run", simgnn.open_dataset(gas_file)["test"][0]
    trained = simgnn.train(
        gas_file, run, steps=5, settings=SMALL_MODEL | {"model.processor": "custom"}
    )
    processors._registered.clear()
    with pytest.raises(simgnn.InputError, match="register_processor"):
        simgnn.Simulator.load(run)
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    entry_points = f"[simgnn.processors]\ncustom = {__name__}:CustomBlock\n"
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(entry_points)
    (tmp_path / "unregistered.py").write_text("Block = None")
    monkeypatch.syspath_prepend(tmp_path)
    loaded = simgnn.Simulator.load(run)
    np.testing.assert_array_equal(*(s.rollout(trajectory, 3).position for s in (loaded, trained)))
    config = json.loads((run / "config.json").read_text())
    config["settings"]["model"]["processor"] = "unregistered:Block"
    (run / "config.json").write_text(json.dumps(config))
    with pytest.raises(simgnn.InputError, match="Unknown processor"):
        simgnn.Simulator.load(run)
    assert "unregistered" not in sys.modules


@pytest.mark.parametrize(
    ("preset", "parameter_count"), [("gns-5-64", 161e3), ("gns-10-128", 1.2e6)]
)
def test_lagrangebench_presets_match_published_size_and_schedule(preset, parameter_count):
    network, settings = (
        make_untrained_simulator([make_gas()], preset).dynamics.network,
        load_config(preset).train,
    )
    assert sum(w.numel() for w in network.parameters()) == pytest.approx(parameter_count, rel=0.015)
    learning_rates = [compute_learning_rate(settings, step, 0) for step in (0, 100_000, 500_000)]
    assert learning_rates == pytest.approx([5e-4, 5e-5, 1e-6])


def test_gcn_preset_has_two_convolutions_and_dropout_only_in_training():
    dynamics = make_untrained_simulator([make_gas()], "gcn").dynamics
    graph = dynamics.build_graph(load_state(dynamics, [make_gas()], 6)).graph
    assert [type(wrapper.block.layer).__name__ for wrapper in dynamics.network.blocks] == [
        "GCNConv"
    ] * 2
    assert torch.equal(dynamics.network(graph), dynamics.network(graph))
    assert not torch.equal(dynamics.network.train()(graph), dynamics.network(graph))


@pytest.mark.parametrize("processor", ["gated", "equivariant"])
def test_inactive_particles_do_not_affect_rollout(processor):
    data = replace(make_falling_block(), totals={"sum": np.arange(30.0)})
    simulator = make_untrained_simulator(
        [data], model__processor=processor, model__long_range="attention"
    )
    alive = np.tile(np.arange(72) < 36, (30, 1))
    padded = simgnn.Trajectory(np.hstack([data.position, data.position + 1]), alive=alive)
    expected, actual = (simulator.rollout(source, 3) for source in (data, padded))
    np.testing.assert_allclose(actual.position[:, :36], expected.position, atol=1e-9)
    np.testing.assert_allclose(actual.totals["sum"][6:], expected.totals["sum"][6:], rtol=1e-6)
