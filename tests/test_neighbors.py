from contextlib import nullcontext

import numpy as np
import pytest
import torch
from batches import list_edge_pairs, make_box, make_random_batch, use_torch_searches
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from simgnn.geometry.box import Box
from simgnn.geometry.neighbors import ABSENT, ACTIVE, PASSIVE, TooManyEdgesError
from simgnn.kernels.domain import Domain
from simgnn.kernels.grid_levels import build_grid_levels
from simgnn.kernels.neighbors import filter_by_distance, find_radius_edges, label_components
from simgnn.kernels.verlet_list import VerletList

PERIODIC_AXES = [(False, False), (True, False), (True, True), (False,) * 3, (True, False, True)]


@pytest.fixture(params=["numba", "torch"])
def each_search(request):
    with use_torch_searches() if request.param == "torch" else nullcontext():
        yield


@pytest.fixture(params=["cells", "torch", "torch-cluster"])
def backend(request):
    if request.param == "torch-cluster":
        pytest.importorskip("torch_cluster", reason="`make cluster` installs it")
    with use_torch_searches() if request.param == "torch" else nullcontext():
        yield "cells" if request.param == "torch" else request.param


def make_unit_box(*periodic):
    return make_box(1.0, periodic)


def build_radius_graph(points, radius, box, **options):
    domain = Domain.from_boxes([box], [len(points)])
    return find_radius_edges(torch.from_numpy(points), radius, domain, **options)


def find_pairs_brute_force(points, radius, box):
    offset = np.abs(points[:, None] - points[None])
    period = np.where(box.periodic, box.period, 1)
    offset = np.where(box.periodic, np.minimum(offset % period, period - offset % period), offset)
    adjacency = (np.linalg.norm(offset, axis=2) <= radius) & ~np.eye(len(points), dtype=bool)
    return [tuple(pair) for pair in np.argwhere(adjacency).tolist()]


@pytest.mark.parametrize("radius", [0.01, 0.07, 0.4, 0.6])
@pytest.mark.parametrize("periodic", PERIODIC_AXES)
def test_radius_graph_matches_brute_force(backend, periodic, radius):
    points, box = np.random.default_rng(0).random((500, len(periodic))), make_unit_box(*periodic)
    edges = build_radius_graph(points, radius, box, backend=backend)
    assert list_edge_pairs(edges) == find_pairs_brute_force(points, radius, box)


@pytest.mark.parametrize("seed", range(20))
def test_radius_graph_handles_clusters_outliers_and_unwrapped_points(each_search, seed):
    rng = np.random.default_rng(seed)
    dim, radius = rng.integers(2, 4), 10 ** rng.uniform(-4, -1)
    centers = rng.normal(0, 10 ** rng.uniform(-1, 4), (4, dim))
    centers[0] = 0  # this cluster crosses every periodic boundary
    points = centers[rng.integers(4, size=120)] + rng.normal(0, radius, (120, dim))
    box = make_unit_box(*rng.random(dim) < 0.5)
    assert list_edge_pairs(build_radius_graph(points, radius, box)) == find_pairs_brute_force(
        points, radius, box
    )


@pytest.mark.parametrize("shift", [0, 1024])
@pytest.mark.parametrize("spacing", [0.25, 0.1])
def test_lattice_at_exact_radius_connects_four_neighbors(backend, spacing, shift):
    lattice = np.indices((10, 10)).reshape(2, -1).T
    edges = build_radius_graph(lattice * spacing + shift, spacing, Box.open(2), backend=backend)
    assert list_edge_pairs(edges) == find_pairs_brute_force(lattice, 1, Box.open(2))
    assert len(edges) == 360


def test_edges_cross_periodic_boundaries_but_not_walls(backend):
    points, periodic_box = np.array([[0.01, 0.5], [0.99, 0.5]]), make_unit_box(True, True)
    assert periodic_box.compute_offset(points[0], points[1]) == pytest.approx([0.02, 0])
    assert len(build_radius_graph(points, 0.05, periodic_box, backend=backend)) == 2
    assert len(build_radius_graph(points, 0.05, make_unit_box(False, False), backend=backend)) == 0


def test_roles_and_self_loops(backend):
    points, role = np.zeros((4, 2)), torch.tensor([ACTIVE, PASSIVE, PASSIVE, ABSENT]).char()
    edges = build_radius_graph(points, 1, Box.open(2), role=role, self_loops=True, backend=backend)
    assert list_edge_pairs(edges) == [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0)]


def test_exceeding_edge_limit_raises(backend):
    with pytest.raises(TooManyEdgesError):
        build_radius_graph(np.zeros((200, 2)), 1, Box.open(2), max_degree=5, backend=backend)


def test_component_labels_match_scipy(each_search):
    edges = build_radius_graph(np.random.default_rng(0).random((400, 2)), 0.05, Box.open(2))
    matrix = coo_array(
        (np.ones(len(edges)), (edges.arrays.senders, edges.arrays.receivers)), (400, 400)
    )
    expected = connected_components(matrix)[1]
    actual = label_components(edges).numpy()
    assert ((actual[:, None] == actual) == (expected[:, None] == expected)).all()


def test_grid_stores_only_occupied_cells(each_search):
    cluster = np.random.default_rng(0).uniform(0, 4, (300, 3))
    one_cluster_levels, two_cluster_levels = (
        build_grid_levels(
            points, torch.zeros(1, 3).long(), torch.zeros(len(points)).long(), 4, torch.float64
        )
        for points in map(torch.from_numpy, (cluster, np.vstack([cluster, cluster + 1024])))
    )
    assert [2 * len(level.neighbors) for level in one_cluster_levels] == [
        len(level.neighbors) for level in two_cluster_levels
    ]
    for level in two_cluster_levels:
        assert level.weights.sum(1).numpy() == pytest.approx(1)
        node, stencil_index = torch.where(level.neighbors >= 0)
        assert (
            level.neighbors[level.neighbors[node, stencil_index], 26 - stencil_index] == node
        ).all()


@pytest.mark.parametrize("periodic", [False, True])
def test_cached_neighbor_list_matches_new_search(each_search, periodic):
    rng, verlet_list, search_cutoffs = np.random.default_rng(0), VerletList(), []
    box = Box(np.tile([0.0, 1.0], (2, 1)), np.full(2, periodic), np.zeros((2, 2), bool))
    position, velocity, role = (
        rng.random((300, 2)),
        rng.normal(0, 3e-4, (300, 2)),
        torch.ones(300, dtype=torch.int8),
    )
    domain = Domain.from_boxes([box], [300])

    def search_neighbors(cutoff):
        search_cutoffs.append(cutoff)
        return build_radius_graph(position, cutoff, box, role=role)

    for step in range(60):
        position = box.wrap_position(position + velocity * (100 if step == 30 else 1))
        role = torch.where(torch.arange(300) < 100 * (step > 40), PASSIVE, role)
        edges = verlet_list.find_edges(
            torch.from_numpy(position), 0.1, domain, role, search_neighbors
        )
        expected = build_radius_graph(position, 0.1, box, role=role)
        assert list_edge_pairs(edges) == list_edge_pairs(expected)
        assert torch.equal(edges.row_offsets.diff(), edges.receivers.bincount(minlength=300))
    assert len(search_cutoffs) < 35


def find_batch_pairs_brute_force(position, radius, domain):
    pairs = []
    for graph_index, bounds in enumerate(domain.bounds.numpy()):
        begin, end = domain.node_offsets[graph_index : graph_index + 2].tolist()
        box = make_box(bounds[:, 1], domain.periodic.tolist())
        graph_pairs = find_pairs_brute_force(position[begin:end].numpy(), radius, box)
        pairs += [(receiver + begin, sender + begin) for receiver, sender in graph_pairs]
    return pairs


@pytest.mark.parametrize("periodic", PERIODIC_AXES)
def test_batched_search_matches_brute_force_within_each_graph(backend, periodic):
    position, domain = make_random_batch(periodic)
    edges = find_radius_edges(position, 0.12, domain, backend=backend)
    expected = find_batch_pairs_brute_force(position, 0.12, domain)
    assert list_edge_pairs(edges) == expected
    assert torch.equal(domain.graph_index[edges.senders], domain.graph_index[edges.receivers])
    assert list_edge_pairs(
        filter_by_distance(edges, position, 0.08, domain)
    ) == find_batch_pairs_brute_force(position, 0.08, domain)
    role = np.random.default_rng(0).choice(np.int8([ABSENT, PASSIVE, ACTIVE]), len(position))
    edges = find_radius_edges(position, 0.12, domain, torch.from_numpy(role), backend=backend)
    assert list_edge_pairs(edges) == [
        pair for pair in expected if ACTIVE in role[[*pair]] and ABSENT not in role[[*pair]]
    ]


@pytest.mark.parametrize("graph_index", [0, 2, 5])
@pytest.mark.parametrize("node_count", [30, 300])  # 300 also exceeds the limit on candidates
def test_edge_limit_error_names_the_graph(backend, graph_index, node_count):
    node_counts = [90, 0, 10, 1, 10, 60, 0]
    node_counts[graph_index] = node_count
    position, domain = make_random_batch((True, False), node_counts)
    position[domain.graph_index == graph_index] = 0.1
    with pytest.raises(TooManyEdgesError, match=f"{20 * node_count:,} edges") as error:
        find_radius_edges(position, 0.12, domain, max_degree=20, backend=backend)
    assert error.value.graph_index == graph_index
    find_radius_edges(position, 0.12, domain, max_degree=node_count - 1, backend=backend)


def test_search_without_present_nodes_finds_no_edges(backend):
    position, domain = make_random_batch((True, False))
    role = torch.full((len(position),), ABSENT, dtype=torch.int8)
    edges = find_radius_edges(position, 0.12, domain, role, backend=backend)
    assert (len(edges), edges.node_count) == (0, len(position))
