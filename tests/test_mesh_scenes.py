"""Test the mesh solvers against known results."""

import numpy as np
import pytest
from synthetic import make_grid_mesh

from simgnn.scenes import SCENES
from simgnn.scenes.elastic import ElasticBody, Material
from simgnn.scenes.meshing import Ball, extrude_mesh, mesh_rectangle
from simgnn.scenes.navier_stokes import FlowSolver


def test_cylinder_flow_matches_benchmark_strouhal_number_and_drag():
    """Schäfer and Turek's case 2D-2 gives 0.295 to 0.305, and a drag coefficient of up to 3.23."""
    scene, overrides = SCENES["cylinder-flow"], {"x": 0.2, "y": 0.2, "radius": 0.05, "inflow": 1.5}
    data = scene.simulate(
        scene.settings.with_changes(overrides | {"frames": 100}), np.random.default_rng(0)
    )
    cross_velocity = data.fields["velocity"][
        :, np.hypot(*(data.position[0] - [0.5, 0.2]).T).argmin(), 1
    ]
    zero_crossings = np.flatnonzero((cross_velocity[:-1] < 0) & (cross_velocity[1:] >= 0))
    period = (
        np.diff(
            zero_crossings
            - cross_velocity[zero_crossings] / np.diff(cross_velocity)[zero_crossings]
        ).mean()
        * data.dt
    )
    assert cross_velocity[-34:].std() > 0.3
    assert 0.1 / period == pytest.approx(0.3, rel=0.02)
    assert 2 * data.totals["drag"].max() / 0.1 == pytest.approx(3.23, rel=0.03)


def test_channel_flow_matches_poiseuille_solution():
    points, cells = make_grid_mesh((7, 5), True, 0.04)
    flow = FlowSolver(points, cells, lambda positions: positions[:, 0] == 1, 0.1, 0.02)
    exact = np.outer(4 * flow.dof_positions[:, 1] * (1 - flow.dof_positions[:, 1]), [1, 0])
    flow.boundary_velocity = exact[flow.dirichlet_dofs]
    flow.run_steps(500)
    np.testing.assert_allclose(flow.velocity, exact, atol=1e-3)
    np.testing.assert_allclose(flow.pressure, 0.8 * (1 - points[:, 0]), atol=1e-3)


def test_mesh_covers_domain_with_well_shaped_cells():
    hole, rng = Ball(np.array([0.4, 0.3]), 0.15), np.random.default_rng(0)
    points, cells = mesh_rectangle(np.array([1.0, 0.6]), lambda p: 0.03 + 0.04 * p[:, 0], rng, hole)
    area = np.abs(np.linalg.det(points[cells[:, 1:]] - points[cells[:, :1]])) / 2
    squared_edge_sum = np.square(points[cells] - points[np.roll(cells, 1, 1)]).sum((1, 2))
    assert area.sum() == pytest.approx(0.6 - np.pi * 0.15**2, rel=0.005)
    assert (4 * 3**0.5 * area / squared_edge_sum).min() > 0.5  # 1 if equilateral
    nodes, tetrahedra = extrude_mesh(points, cells, np.array([0, 0.1, 0.2]))
    volume = np.linalg.det(nodes[tetrahedra[:, 1:]] - nodes[tetrahedra[:, :1]]) / 6
    assert volume.sum() == pytest.approx(0.2 * area.sum())


@pytest.mark.parametrize("grid_shape", [(4, 11), (3, 11, 3)])
def test_hanging_bar_matches_analytic_extension_and_stress(grid_shape):
    points, cells = make_grid_mesh(grid_shape, True)
    points = points * [0.2, 1, 0.2][: len(grid_shape)]
    body = ElasticBody(
        points, cells, Material(2.0, 5000.0, poisson=0.0, drag=150.0), points[:, 1] == 1
    )
    start = np.pad(points, ((0, 0), (0, 3 - len(grid_shape))))
    position, stress = body.simulate_frames(start, 0.1, 5, gravity=10.0)
    assert -position[-1, points[:, 1] == 0, 1].mean() == pytest.approx(20 / 10_000, rel=0.02)
    assert stress[-1, points[:, 1] == 0.5].mean() == pytest.approx(10, rel=0.03)


def test_flat_sheet_reaches_terminal_velocity():
    points, cells = make_grid_mesh((5, 5), True, 0.05)
    cloth = Material(0.3, 300.0, relaxation=1e-3, bending=1e-3, pressure=0.5)
    horizontal_position = np.insert(points, 1, 0, axis=1)
    position, _ = ElasticBody(points, cells, cloth, np.zeros(25, bool)).simulate_frames(
        horizontal_position, 0.1, 15, 9.81
    )
    speed = (position[-2, :, 1] - position[-1, :, 1]) / 0.1
    np.testing.assert_allclose(speed, (0.3 * 9.81 / 0.5) ** 0.5, rtol=1e-3)


def test_sphere_displaces_cloth_without_penetration():
    scene = SCENES["cloth-sphere"]
    data = scene.simulate(scene.settings.with_changes({"spacing": 0.1}), np.random.default_rng(0))
    ball, cloth = data.position[:, data.node_type == 1], data.position[:, data.node_type != 1]
    center = ball.mean(1, keepdims=True)
    assert (
        np.linalg.norm(cloth - center, axis=2).min() > np.linalg.norm(ball - center, axis=2).max()
    )
    assert cloth[..., 2].min() < -0.25
