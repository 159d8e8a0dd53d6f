"""The gridded Sinkhorn divergence against a dense reference and analytic values."""

import numpy as np
import pytest

from simgnn.evaluation.sinkhorn import compute_sinkhorn_divergence
from simgnn.geometry.box import Box


def make_box(extents, periodic):
    bounds = np.stack([np.zeros(len(extents)), extents], axis=1)
    return Box(bounds, np.array(periodic, bool), np.zeros((len(extents), 2), bool))


def solve_dense_transport(cost, symmetric):
    """Run log-domain Sinkhorn, annealing epsilon to 1 so that outliers converge."""

    def compute_softmin(exponent):
        row_max = exponent.max(axis=1)
        return -row_max - np.log(np.exp(np.maximum(exponent - row_max[:, None], -99)).mean(axis=1))

    potential = np.zeros(len(cost))
    for level in range(int(np.log2(cost.max() + 1)), -1, -1):
        scaled_cost, potential = cost / 2**level, 2 * potential
        for _ in range(30 if level else 1000):
            target_potential = compute_softmin(potential - scaled_cost.T)
            update = (
                (target_potential - potential) / 2
                if symmetric
                else compute_softmin(target_potential - scaled_cost) - potential
            )
            value = potential.mean() + target_potential.mean()
            potential = potential + update
            if np.abs(update).max() < 1e-8:
                break
    return value


def compute_dense_divergence(source, target, box):
    pairs = (source, target), (source, source), (target, target)
    costs = [(box.compute_offset(x[:, None], y) ** 2).sum(axis=2) for x, y in pairs]
    epsilon = 0.05 * costs[0].mean()
    cross_cost, *self_costs = (
        solve_dense_transport(cost / epsilon, index > 0) for index, cost in enumerate(costs)
    )
    return epsilon * (cross_cost - sum(self_costs) / 2)


def make_clouds(case, extents, point_count=150):
    rng = np.random.default_rng(0)
    source, independent = rng.random((2, point_count, len(extents))) * extents
    perturbed = source + 1e-3 * rng.normal(size=source.shape)
    outliers = rng.normal(size=(3, len(extents)))
    return {
        "perturbed": (source, perturbed),
        "independent": (source, independent[:-20]),
        "contracted": (source, independent * 0.3),
        "translated": (source, independent + 50.3),
        "near outliers": (source, np.vstack([perturbed[3:], 2 * outliers])),
        "outliers": (np.vstack([source[3:], 1e4 * outliers]), perturbed),
        "shared outliers": (
            np.vstack([source, 9 * outliers]),
            np.vstack([perturbed, 9 * outliers]),
        ),
        "unequal outliers": (
            np.vstack([source, outliers + 40]),
            np.vstack([perturbed, outliers[:1] + 40]),
        ),
        "three points": (source[:3], independent[:3]),
        "coincident": (source[[0] * point_count], independent),
    }[case]


CASES = [
    "perturbed",
    "independent",
    "contracted",
    "translated",
    "near outliers",
    "outliers",
    "shared outliers",
    "unequal outliers",
    "three points",
    "coincident",
]
BOXES = [([1, 1], [0, 0]), ([1, 2], [1, 1]), ([1, 1, 1], [0, 0, 0]), ([1, 1, 1], [1, 0, 1])]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("extents", "periodic"), BOXES)
def test_divergence_matches_dense_reference(case, extents, periodic):
    arguments = *make_clouds(case, extents, 100), make_box(extents, periodic)
    expected = compute_dense_divergence(*arguments)
    # Outliers on the open axis widen the kernel until the cusp on the periodic axes matters.
    has_cusp_error = case == "shared outliers" and periodic == [1, 0, 1]
    assert compute_sinkhorn_divergence(*arguments) == pytest.approx(
        expected, rel=0.06 if has_cusp_error else 0.01
    )


@pytest.mark.parametrize(("point_count", "dim", "shift"), [(50_000, 2, 1e-2), (3000, 3, 1e-4)])
def test_divergence_of_translation_equals_squared_shift(point_count, dim, shift):
    source = np.random.default_rng(0).random((point_count, dim))
    actual = compute_sinkhorn_divergence(source, source + shift, Box.open(dim))
    assert actual == pytest.approx(dim * shift**2, rel=0.01)


@pytest.mark.parametrize("unit", [1e-6, 1e5])
def test_divergence_is_invariant_to_units_origin_and_point_order(unit):
    source, target = make_clouds("perturbed", [1, 1])
    expected = compute_sinkhorn_divergence(source, target, make_box([1, 1], [1, 0]))
    transformed = (target[::-1] + 1000.3) * unit, (source + 1000.3) * unit
    actual = compute_sinkhorn_divergence(*transformed, make_box([unit, unit], [1, 0]))
    assert actual / unit**2 == pytest.approx(expected, rel=2e-3)


def test_divergence_handles_degenerate_clouds():
    box, (source, _) = Box.open(2), make_clouds("perturbed", [1, 1])
    assert compute_sinkhorn_divergence(source, source, box) == 0
    assert compute_sinkhorn_divergence(source, source[::-1], box) < 1e-13
    assert compute_sinkhorn_divergence(np.ones((99, 2)), np.ones((5, 2)), box) == 0
    assert compute_sinkhorn_divergence(np.ones((99, 2)), np.zeros((1, 2)), box) == pytest.approx(
        2, 1e-3
    )
    assert np.isnan(compute_sinkhorn_divergence(source, source * np.nan, box))
    with pytest.raises(ValueError, match="at least one point"):
        compute_sinkhorn_divergence(source, source[:0], box)
