"""Obstacles made of prescribed particles are solid, if the training data shows them to be."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import ExactForceNetwork, make_untrained_simulator

import simgnn
from simgnn.geometry.box import Box
from simgnn.geometry.obstacles import Obstacles

SPACING, RADIUS = 0.02, 0.1


def make_shell_points(dim):
    """Return points about SPACING apart on a circle or sphere of RADIUS."""
    point_count = round(2 * np.pi * RADIUS / SPACING * (2 * RADIUS / SPACING) ** (dim - 2))
    index = np.arange(point_count)
    if dim == 2:
        return RADIUS * np.stack([f(2 * np.pi * index / point_count) for f in (np.cos, np.sin)], 1)
    height, angle = (2 * index + 1) / point_count - 1, index * np.pi * (3 - 5**0.5)
    ring_radius = np.sqrt(1 - height**2)
    return RADIUS * np.stack([ring_radius * np.cos(angle), height, ring_radius * np.sin(angle)], 1)


def make_converging_particles(dim, solid=True, frames=12):
    """Move particles radially toward the shell. If `solid`, they stop just outside it."""
    rng = np.random.default_rng(0)
    direction = rng.normal(size=(200, dim))
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    distance = RADIUS + rng.uniform(0.06, 0.1, 200) - 0.012 * np.arange(frames)[:, None]
    distance = np.maximum(distance, RADIUS + 0.3 * SPACING) if solid else distance
    wall = np.broadcast_to(make_shell_points(dim), (frames, *make_shell_points(dim).shape))
    return simgnn.Trajectory(
        np.concatenate([distance[..., None] * direction, wall], 1),
        node_type=np.repeat([0, 1], [200, wall.shape[1]]),
        declared=simgnn.Declared(spacing=SPACING, prescribed_types=(1,)),
    )


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("confine", [True, False])
def test_obstacle_stops_particles_and_evaluate_counts_penetrations(dim, confine):
    data = make_converging_particles(dim)
    simulator = make_untrained_simulator(
        [data], model__confine=confine, model__conserve_momentum=False
    )
    ExactForceNetwork(simulator, lambda graph: torch.zeros(len(graph.nodes), dim))
    distance = np.linalg.norm(simulator.rollout(data, start=3, steps=9).position[:, :200], axis=2)
    assert (distance.min(0) < RADIUS).sum() == (0 if confine else 200)
    delayed = replace(data, position=data.position[[0, 0, 0, 0, 0, 1, *range(2, 12)]])
    assert simgnn.evaluate(simulator, {"test": delayed})["model"]["leaked"] == (
        0 if confine else 200
    )


def test_penetrated_prescribed_particles_are_not_an_obstacle():
    assert (
        make_untrained_simulator([make_converging_particles(2, solid=False)]).metadata.clearance
        is None
    )


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("wall_speed", [0.0, 1.5])
def test_fast_particles_do_not_tunnel(dim, wall_speed):
    rng, wall_displacement = np.random.default_rng(1), np.eye(dim)[0] * wall_speed * SPACING
    position, center = make_converging_particles(dim).position[0, :200], np.zeros(dim)
    for _ in range(30):
        displacement = (center - position) / np.linalg.norm(
            center - position, axis=1, keepdims=True
        )
        displacement = SPACING * (
            rng.uniform(0, 3, (200, 1)) * displacement + rng.normal(0, 0.3, displacement.shape)
        )
        center = center + wall_displacement
        points = make_shell_points(dim) + center
        obstacles = Obstacles(
            points, np.tile(wall_displacement, (len(points), 1)), SPACING, Box.open(dim)
        )
        position = (
            position + displacement + obstacles.compute_deflection(position, displacement, 0.25)
        )
        assert np.linalg.norm(position - center, axis=1).min() > RADIUS


def test_particles_slide_along_wall_and_pass_through_gap():
    """The wall crosses a periodic boundary. A single missing point must not open a gap."""
    box = Box(
        np.array([[0.0, 1], [-np.inf, np.inf]]), np.array([True, False]), np.zeros((2, 2), bool)
    )
    points = np.stack([np.delete(np.arange(50), [10, 24, 25, 26]) * SPACING, np.zeros(46)], 1)
    obstacles = Obstacles(points, np.zeros_like(points), SPACING, box)
    position, displacement = (
        np.array([[0.99, 0.01], [0.5, 0.02]]),
        np.array([[0.03, -0.03], [0, -0.04]]),
    )
    final_position = (
        position + displacement + obstacles.compute_deflection(position, displacement, 0.25)
    )
    np.testing.assert_allclose(final_position, [[1.02, 0.25 * SPACING], [0.5, -0.02]], atol=1e-3)
    position = np.stack([np.linspace(0.17, 0.23, 50), np.full(50, 0.01)], 1)
    displacement = np.tile([0, -0.04], (50, 1))
    assert (position + displacement + obstacles.compute_deflection(position, displacement, 0.2))[
        :, 1
    ].min() > 0
