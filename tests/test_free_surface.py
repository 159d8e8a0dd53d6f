"""Occupied volume and run-out against analytic values."""

import numpy as np
import pytest
from scipy.linalg import expm

from simgnn.evaluation.free_surface import compute_occupied_volume, compute_run_out
from simgnn.geometry.box import Box

SPACING = 0.02


def make_lattice(dim):
    side_count = 50 if dim == 2 else 20
    return (np.indices((side_count,) * dim).reshape(dim, -1).T + 0.5) * SPACING


def make_periodic_box(dim, period):
    return Box(np.tile([0.0, period], (dim, 1)), np.ones(dim, bool), np.zeros((dim, 2), bool))


def compute_open_volume(position):
    return compute_occupied_volume(position, Box.open(position.shape[1]), SPACING)


@pytest.mark.parametrize("dim", [2, 3])
def test_volume_is_invariant_to_rotation_jitter_and_outliers(dim):
    rng, position = np.random.default_rng(0), make_lattice(dim)
    expected = compute_open_volume(position)
    assert expected == pytest.approx(len(position) * SPACING**dim, rel=0.01 if dim == 2 else 0.06)
    matrix = rng.normal(size=(dim, dim))
    for equivalent in (
        position @ expm(matrix - matrix.T) + 1000,
        position + SPACING * rng.uniform(-0.5, 0.5, position.shape),
        np.vstack([position, rng.normal(size=(3, dim)) * [[10], [1e6], [1e30]]]),
    ):
        assert compute_open_volume(equivalent) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("ratio", [0.8, 0.95, 1.05, 1.2])
def test_volume_scales_with_compression_ratio(dim, ratio):
    relative_change = (
        compute_open_volume(make_lattice(dim) * ratio ** (1 / dim))
        / compute_open_volume(make_lattice(dim))
        - 1
    )
    assert relative_change == pytest.approx(ratio - 1, rel=0.1)


@pytest.mark.parametrize("dim", [2, 3])
def test_volume_handles_periodic_boundaries(dim):
    position, box = make_lattice(dim), make_periodic_box(dim, 1.51)
    actual = compute_occupied_volume(box.wrap_position(position - 0.2), box, SPACING)
    assert actual == pytest.approx(compute_open_volume(position), rel=0.01)
    period = position.max() + SPACING / 2
    assert compute_occupied_volume(
        position, make_periodic_box(dim, period), SPACING
    ) == pytest.approx(period**dim)


@pytest.mark.parametrize(("dim", "expected"), [(2, 2 * 0.98), (3, 2 * 0.98**0.5)])
def test_run_out_matches_analytic_value_for_slab_and_disc(dim, expected):
    rng, box, gravity_direction = np.random.default_rng(0), Box.open(dim), -np.eye(dim)[-1]
    position = rng.uniform(-1, 1, (20_000, dim))
    position = position[np.linalg.norm(position[:, :-1], axis=1) < 1]
    matrix = rng.normal(size=(dim, dim))
    rotation = expm(matrix - matrix.T)
    for actual in (
        compute_run_out(position, box, gravity_direction),
        compute_run_out(position @ rotation, box, gravity_direction @ rotation),
        compute_run_out(np.vstack([position, np.full((5, dim), 1e6)]), box, gravity_direction),
        compute_run_out(position % 2.5, make_periodic_box(dim, 2.5), gravity_direction),
    ):
        assert actual == pytest.approx(expected, rel=0.01)


def test_empty_frame_gives_zero_and_diverged_frame_gives_nan():
    box, gravity_direction = Box.open(2), np.array([0.0, -1.0])
    empty, diverged = np.zeros((0, 2)), np.full((3, 2), np.nan)
    assert compute_open_volume(empty) == compute_run_out(empty, box, gravity_direction) == 0
    assert np.isnan(
        [compute_open_volume(diverged), compute_run_out(diverged, box, gravity_direction)]
    ).all()
    with pytest.raises(ValueError, match="spacing"):
        compute_occupied_volume(make_lattice(2), box, 0.0)
