"""Each fused kernel matches its torch reference, in values and in gradients."""

import tracemalloc
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from batches import list_edge_pairs, make_box, make_random_batch, use_torch_searches
from synthetic import make_grid_mesh

from simgnn import Trajectory, jit
from simgnn.constants import ModelConstants
from simgnn.geometry.box import Box
from simgnn.geometry.obstacles import SurfaceKernel
from simgnn.jit import get_thread_count
from simgnn.kernels import normalization
from simgnn.kernels.cpu import gemm
from simgnn.kernels.domain import Domain
from simgnn.kernels.edge_features import compute_edge_features
from simgnn.kernels.edges import Edges
from simgnn.kernels.free_bodies import label_free_bodies
from simgnn.kernels.gated_block import apply_gated_block
from simgnn.kernels.grid import apply_grid_unet
from simgnn.kernels.grid_levels import build_grid_levels
from simgnn.kernels.mesh_batch import MeshBatch
from simgnn.kernels.mlp import apply_mlp, update_edges, update_nodes
from simgnn.kernels.neighbors import filter_contacts, find_radius_edges
from simgnn.kernels.obstacles import compute_deflection
from simgnn.kernels.sph_moments import compute_sph_moments
from simgnn.kernels.strain import solve_strain_limit

GRAPH_SIZES = [(1, 0), (3, 4), (7, 400), (333, 2000), (250, 30)]  # nodes, edges


@pytest.fixture(autouse=True)
def two_threads():
    """Use two threads regardless of the environment, so that the kernels partition their work."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def random_tensor(request):
    generator = torch.Generator().manual_seed(0)

    def sample_tensor(*shape, scale=1.0):
        return (
            scale * torch.randn(*shape, generator=generator, dtype=request.param)
        ).requires_grad_()

    return sample_tensor


def make_random_edges(node_count, edge_count):
    senders, receivers = np.random.default_rng(edge_count).integers(
        node_count, size=(2, edge_count)
    )
    return Edges.from_pairs(torch.from_numpy(senders), torch.from_numpy(receivers), node_count)


def assert_matches_reference(operation, inputs):
    results = []
    for fused in (True, False):
        outputs = operation(fused)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        loss = sum((out * torch.arange(out.numel()).view(out.shape).cos()).sum() for out in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, inputs)])
    assert results[0][0].grad_fn.name() != results[1][0].grad_fn.name()
    for actual, expected in zip(*results, strict=True):
        magnitude = float(expected.detach().abs().max()) if expected.numel() else 0.0
        tolerance = 200 * torch.finfo(expected.dtype).eps * max(magnitude, 1.0)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("node_count", "edge_count"), GRAPH_SIZES)
@pytest.mark.parametrize(("width", "message_width", "hidden_width"), [(64, 64, 64), (32, 16, 48)])
def test_gated_block_matches_reference(
    random_tensor, node_count, edge_count, width, message_width, hidden_width
):
    edges = make_random_edges(node_count, edge_count)
    latent = random_tensor(node_count, width)
    edge_latent = random_tensor(edge_count, 16)
    shapes = [
        (width + 1, 2 * message_width),
        (16, 2 * message_width),
        (width + message_width + 1, hidden_width),
    ]
    layers = [random_tensor(*shape, scale=0.1) for shape in [*shapes, (hidden_width + 1, width)]]
    assert_matches_reference(
        lambda fused: apply_gated_block(latent, edge_latent, edges, *layers, fused),
        [latent, edge_latent, *layers],
    )


@pytest.mark.parametrize("row_count", [1, 5, 97, 500])
@pytest.mark.parametrize(
    ("sizes", "has_norm"),
    [
        ((7, 32, 16), False),
        ((30, 48, 48, 48), True),
        ((64, 32, 3), False),
        ((9, 16), False),
        ((128, 128, 128, 128), True),  # wide enough for sparse_matmul
        ((64, 80, 192, 64), False),
    ],
)
def test_mlp_matches_reference(random_tensor, row_count, sizes, has_norm):
    values = random_tensor(row_count, sizes[0])
    norm = random_tensor(2, sizes[-1]) if has_norm else None
    layers = [random_tensor(sizes[i] + 1, sizes[i + 1], scale=0.2) for i in range(len(sizes) - 1)]
    inputs = [values, *layers, *([norm] if has_norm else [])]
    assert_matches_reference(lambda fused: apply_mlp(values, layers, norm, fused), inputs)


@pytest.mark.parametrize(("node_count", "edge_count"), GRAPH_SIZES)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("width", [32, 64])
def test_edge_update_matches_reference(
    random_tensor, node_count, edge_count, recompute, width, monkeypatch
):
    if recompute:  # as for a graph too large to save its activations
        monkeypatch.setattr("simgnn.kernels.mlp._MAX_SAVED_ACTIVATION_BYTES", 0)
    edges, latent = make_random_edges(node_count, edge_count), random_tensor(edge_count, width)
    projected, norm = random_tensor(node_count, 2 * width), random_tensor(2, width)
    layers = [random_tensor(width + 1, width, scale=0.2) for _ in range(3)]
    assert_matches_reference(
        lambda fused: update_edges(latent, projected, edges, layers, norm, fused),
        [latent, projected, norm, *layers],
    )


@pytest.mark.parametrize("node_count", [1, 97, 500])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("width", "edge_set_count", "layer_count"), [(32, 1, 3), (128, 2, 3), (64, 1, 1)]
)
def test_node_update_matches_reference(
    random_tensor, node_count, recompute, width, edge_set_count, layer_count, monkeypatch
):
    if recompute:
        monkeypatch.setattr("simgnn.kernels.mlp._MAX_SAVED_ACTIVATION_BYTES", 0)
    latent = random_tensor(node_count, width)
    aggregated = random_tensor(node_count, edge_set_count * width)
    norm = random_tensor(2, width)
    sizes = [(1 + edge_set_count) * width, *[width] * (layer_count - 1)]
    layers = [random_tensor(size + 1, width, scale=0.2) for size in sizes]
    assert_matches_reference(
        lambda fused: update_nodes(latent, aggregated, layers, norm, fused),
        [latent, aggregated, norm, *layers],
    )


@pytest.mark.parametrize("node_count", [2, 300, 9000])
def test_edge_update_is_independent_of_thread_scheduling(random_tensor, node_count):
    edges, latent = make_random_edges(node_count, 5000), random_tensor(5000, 64).detach()
    arguments = (
        random_tensor(node_count, 128),
        edges,
        [random_tensor(65, 64, scale=0.2) for _ in range(3)],
        random_tensor(2, 64),
    )
    with torch.no_grad():
        threaded = [
            update_edges(latent.clone(), *arguments, overwrite=bool(k % 2)) for k in range(6)
        ]
        torch.set_num_threads(1)
        single_threaded = update_edges(latent, *arguments)
    torch.testing.assert_close(threaded, [single_threaded] * 6, rtol=0, atol=0)


@pytest.mark.parametrize("periodic_cell_counts", [(0, 0), (8, 0), (4, 4), (0, 4, 0)])
@pytest.mark.parametrize("level_count", [1, 3])
def test_grid_unet_matches_reference(random_tensor, periodic_cell_counts, level_count):
    points = np.random.default_rng(0).uniform(-3, 6, (90, len(periodic_cell_counts)))
    values = random_tensor(90, 32)
    cell_counts, graph_index = torch.tensor([periodic_cell_counts]), torch.zeros(90).long()
    levels = build_grid_levels(
        torch.from_numpy(points), cell_counts, graph_index, level_count, values.dtype
    )
    filters = random_tensor(
        2 * level_count - 1, 3 ** len(periodic_cell_counts) * 32, 32, scale=0.05
    )
    assert_matches_reference(
        lambda fused: apply_grid_unet(values, levels, filters, fused), [values, filters]
    )


@pytest.mark.parametrize("dim", [2, 3])
def test_edge_features_match_reference(dim):
    rng = np.random.default_rng(0)
    box = Box(np.tile([0.0, 1.0], (dim, 1)), np.arange(dim) != 1, np.zeros((dim, 2), bool))
    position, values = (torch.from_numpy(rng.uniform(-1, 2, (40, n))) for n in (dim, 4))
    domain = Domain.from_boxes([box], [40])
    actual, expected = (
        compute_edge_features(
            position, values, make_random_edges(40, 300), domain, 0.3, torch.float64, fused
        )
        for fused in (True, False)
    )
    torch.testing.assert_close(actual, expected)


def test_backward_frees_activations_while_loss_is_referenced(random_tensor):
    rows, layers = random_tensor(4000, 64), [random_tensor(65, 64, scale=0.2) for _ in range(3)]
    apply_mlp(rows, layers).sum().backward()  # loads the kernels
    tracemalloc.start()
    loss = apply_mlp(rows, layers).sum()
    bytes_before, _ = tracemalloc.get_traced_memory()
    loss.backward()
    bytes_after, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert bytes_before > 3 * rows.nbytes > 10 * bytes_after


def test_relu_propagates_nan():
    values = torch.full((2, 3), torch.nan)
    assert apply_mlp(values, [torch.ones(4, 16), torch.ones(17, 16)]).isnan().all()


def test_numba_thread_count_matches_torch():
    torch.set_num_threads(1)
    assert get_thread_count() == numba.get_num_threads() == torch.get_num_threads() == 1


def test_cache_digest_covers_subpackages(tmp_path):
    package = Path(normalization.__file__).parent
    assert jit._find_top_level_package(gemm.matmul.py_func) == package
    assert jit._find_top_level_package(normalization.compress_range) == package
    source = tmp_path / "cpu" / "kernel.py"
    source.parent.mkdir()
    cache_directories = set()
    for text in ("from numba import njit", "from numba import prange"):
        source.write_text(text)
        cache_directories.add(jit._get_cache_directory.__wrapped__(tmp_path))
    assert len(cache_directories) == 2


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("cutoff", [0.2, 0.7])
def test_sph_moments_match_reference(dim, cutoff):
    rng = np.random.default_rng(0)
    box = Box(np.tile([0.0, 1.0], (dim, 1)), np.arange(dim) != 1, np.zeros((dim, 2), bool))
    position, velocity = (torch.from_numpy(rng.uniform(-0.5, 1.5, (300, dim))) for _ in range(2))
    mask, domain = torch.from_numpy(rng.random(300) < 0.8), Domain.from_boxes([box], [300])
    actual, expected = (
        compute_sph_moments(position, velocity, cutoff, domain, mask, fused)
        for fused in (True, False)
    )
    assert expected[mask, 0].min() >= 1
    torch.testing.assert_close(actual, expected)


parametrize_periodic_axes = pytest.mark.parametrize(
    "periodic", [(False, False), (True, False), (True, True), (True, False, True)]
)


def sample_normal(like, std):
    return torch.from_numpy(np.random.default_rng(1).normal(0, std, like.shape))


@parametrize_periodic_axes
def test_batched_edge_features_and_sph_moments_match_references(periodic):
    position, domain = make_random_batch(periodic)
    velocity, edges = sample_normal(position, 1), find_radius_edges(position, 0.09, domain)
    actual, expected = (
        (
            compute_edge_features(position, velocity, edges, domain, 0.09, torch.float64, fused),
            compute_sph_moments(position, velocity, 0.12, domain, velocity[:, 0] > -1, fused),
        )
        for fused in (True, False)
    )
    torch.testing.assert_close(actual, expected)


@parametrize_periodic_axes
def test_batched_grid_levels_match_reference_and_separate_graphs(periodic):
    position, domain = make_random_batch(periodic)
    cell_counts = 4 * (3 * domain.period).ceil().long()
    coordinates = 12 * position - 3
    coordinates[::5] = coordinates[::5].round()  # on grid nodes, where some weights are 0
    values = torch.from_numpy(np.random.default_rng(0).normal(size=(len(position), 16)))
    filters = sample_normal(torch.empty(5, 3 ** len(periodic) * 16, 16), 0.05)

    def apply_unet(rows):
        levels = build_grid_levels(
            coordinates[rows], cell_counts, domain.graph_index[rows], 3, torch.float64
        )
        grid_sizes = torch.tensor([len(level.neighbors) for level in levels])
        return apply_grid_unet(values[rows], levels, filters), grid_sizes

    actual = apply_unet(slice(None))
    with use_torch_searches():
        torch.testing.assert_close(actual, apply_unet(slice(None)))
    unbatched = [apply_unet(domain.graph_index == index) for index in domain.graph_index.unique()]
    outputs, grid_sizes = zip(*unbatched, strict=True)
    torch.testing.assert_close(actual, (torch.cat(outputs), sum(grid_sizes)))


@parametrize_periodic_axes
def test_batched_free_bodies_match_reference(periodic):
    position, domain = make_random_batch(periodic)
    edges, is_free = find_radius_edges(position, 0.08, domain), torch.arange(len(position)) % 9 > 0
    arguments = edges, position, sample_normal(position, 0.02), is_free, domain, 0.05
    actual = label_free_bodies(*arguments)
    with use_torch_searches():
        torch.testing.assert_close(actual, label_free_bodies(*arguments))
    in_body = actual >= 0
    assert 0 < in_body.sum() < is_free.sum()
    assert torch.equal(domain.graph_index[actual[in_body]], domain.graph_index[in_body])


@parametrize_periodic_axes
def test_batched_obstacle_deflection_matches_reference(periodic):
    position, domain = make_random_batch(periodic, (300, 0, 120, 1, 150, 200, 0))
    is_obstacle = (torch.arange(len(position)) % 2 == 0) & (domain.graph_index != 5)
    displacement = sample_normal(position, 0.01) * torch.where(is_obstacle, 0.2, 1)[:, None]
    kernel = SurfaceKernel.from_constants(ModelConstants())
    actual, expected = (
        compute_deflection(position, displacement, is_obstacle, domain, 0.025, 0.5, kernel, fused)
        for fused in (True, False)
    )
    torch.testing.assert_close(actual, expected)
    deflected_graphs = set(domain.graph_index[actual.any(1)].tolist())
    assert len(deflected_graphs) > 1 and 5 not in deflected_graphs  # which has no obstacle


def make_sheet_batch(is_periodic):
    """Return perturbed positions, the Domain and the MeshBatch of three pairs of sheets."""
    meshes, boxes = [], []
    for counts, period in (((6, 5), 1.1), ((3, 3), 1.2), ((4, 7), 3.0)):
        points, cells = make_grid_mesh(counts, True, 0.03)
        sheets = np.vstack([np.insert(points, 2, z, axis=1) for z in (0, 0.1)])
        cells = np.vstack([cells, cells + len(points)])
        meshes.append(Trajectory(sheets[None], cells=cells).build_mesh())
        boxes.append(make_box(period, (is_periodic, False, False)))
    mesh, domain = MeshBatch(meshes), Domain.from_boxes(boxes, [len(m.rest) for m in meshes])
    return (
        domain.wrap_position(mesh.rest_position + sample_normal(mesh.rest_position, 0.04)),
        domain,
        mesh,
    )


@pytest.mark.parametrize("is_periodic", [False, True])
@pytest.mark.parametrize("min_rest_distance", [0.0, 0.6])
def test_batched_contacts_match_reference_and_single_meshes(is_periodic, min_rest_distance):
    position, domain, mesh = make_sheet_batch(is_periodic)
    candidates = find_radius_edges(position, 0.3, domain)
    actual = list_edge_pairs(filter_contacts(candidates, mesh, min_rest_distance))
    with use_torch_searches():
        assert actual == list_edge_pairs(filter_contacts(candidates, mesh, min_rest_distance))
    expected = []
    for index, single_mesh in enumerate(mesh.meshes):
        begin, end = domain.node_offsets[index : index + 2].tolist()
        box = make_box(domain.bounds[index, :, 1].numpy(), domain.periodic.tolist())
        edges = single_mesh.find_contacts(position[begin:end].numpy(), 0.3, box, min_rest_distance)
        expected += zip(edges.receivers + begin, edges.senders + begin, strict=True)
    assert actual == sorted(expected) and 0 < len(actual) < len(candidates)


@pytest.mark.parametrize("is_periodic", [False, True])
@pytest.mark.parametrize("max_iterations", [1, 60])
def test_batched_strain_limit_matches_reference_and_single_meshes(is_periodic, max_iterations):
    position, domain, mesh = make_sheet_batch(is_periodic)
    is_free = torch.arange(len(position)) % 11 > 0
    limits = (-0.1, 0.1), 0.01, max_iterations, 1e-12
    corrections = {
        fused: solve_strain_limit(position, is_free, mesh, domain, *limits, fused)
        for fused in (True, False)
    }
    torch.testing.assert_close(*corrections.values(), atol=1e-12, rtol=0)
    for index, single_mesh in enumerate(mesh.meshes):
        rows = domain.graph_index == index
        box = make_box(domain.bounds[index, :, 1].numpy(), domain.periodic.tolist())
        arguments = MeshBatch([single_mesh]), Domain.from_boxes([box], [len(single_mesh.rest)])
        for fused, actual in corrections.items():
            expected = solve_strain_limit(position[rows], is_free[rows], *arguments, *limits, fused)
            torch.testing.assert_close(actual[rows], expected)
            assert expected.any() and not actual[~is_free].any()
