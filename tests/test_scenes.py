"""Test each particle solver against a known result, and the guarantees of `generate`."""

import math

import numpy as np
import pytest
from scipy.spatial import KDTree

from simgnn.errors import InputError
from simgnn.scenes import SCENES, generate, mpm, sph, taylor_green
from simgnn.scenes.initial_conditions import sample_initial_conditions
from simgnn.scenes.obstacles import (
    Obstacles,
    find_nearest_surface,
    make_lattice,
    pad_to_3d,
    sample_surface,
)

GRAVITY, SPACING, DT = 9.81, 0.02, 0.01
WATER = mpm.Material(20.0, viscosity=0.025)
SHORT_SETTINGS = {"frames": 4}
SMALL_VORTEX_SETTINGS = {"side": 14, "frames": 3, "relax_steps": 50}


def make_sand(angle):
    return mpm.Material(20.0, friction_angle=angle, floor_friction=math.tan(math.radians(angle)))


def simulate_block(material, lattice_shape, box, frame_count, corner=0.0, obstacles=None):
    """Simulate a block released from rest. Input and output lengths are in spacings."""
    points = make_lattice(np.array(lattice_shape)) + corner
    points += np.random.default_rng(0).uniform(-0.15, 0.15, points.shape)
    position = mpm.simulate_frames(
        points * SPACING,
        np.zeros_like(points),
        material,
        obstacles or Obstacles.make_empty(),
        size=np.array(box) * SPACING,
        spacing=SPACING,
        gravity=GRAVITY,
        dt=DT,
        frame_count=frame_count,
    )
    return position.astype(np.float64) / SPACING


def simulate_scene(scene, seed=0, **settings):
    return SCENES[scene].simulate(
        SCENES[scene].settings.with_changes(settings), np.random.default_rng(seed)
    )


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("material", [WATER, make_sand(30)], ids=["water", "sand"])
def test_block_in_free_fall_accelerates_at_gravity(material, dim):
    position = simulate_block(material, [6] * dim, [16, 40, 16][:dim], 25, corner=[5, 30, 5][:dim])
    expected = np.zeros((25, 1, dim))
    expected[:, 0, 1] = -GRAVITY * (DT * np.arange(25)) ** 2 / 2 / SPACING
    error = position - position[0] - expected
    assert np.abs(error.mean(axis=1)).max() < 1e-4
    assert np.abs(error).max() < 0.2  # the only relative motion is relaxation of the jitter


@pytest.mark.parametrize(
    ("lattice_shape", "box", "frame_count"),
    [([15, 20], [30, 40], 500), ([6, 16, 6], [8, 24, 8], 150)],
)
def test_settled_pool_depth_matches_volume(lattice_shape, box, frame_count):
    position = simulate_block(WATER, lattice_shape, box, frame_count, corner=[0, 3, 0][: len(box)])
    particles_per_layer = math.prod(box) / box[1]
    depth, final_position = math.prod(lattice_shape) / particles_per_layer, position[-1]
    assert 2 * final_position[:, 1].mean() == pytest.approx(depth, rel=0.025)
    assert final_position[:, 1].max() < depth + 1
    assert np.abs(final_position - position[-2]).max() < 0.02
    # Check for particle clustering and for excess particles in the bottom layer.
    assert KDTree(final_position).query(final_position, 2)[0][:, 1].min() > 0.75
    assert (final_position[:, 1] < 1).sum() == pytest.approx(particles_per_layer, rel=0.2)


def test_dam_break_front_speed_is_bounded_by_ritter_solution():
    position = simulate_block(mpm.Material(30.0), [30, 20], [160, 24], 55) * SPACING
    front = position[..., 0].max(axis=1) - 30 * SPACING
    ritter_speed = 2 * math.sqrt(GRAVITY * 20 * SPACING)
    assert np.diff(front).max() / DT < ritter_speed
    assert (front[-1] - front[-11]) / (10 * DT) > 0.6 * ritter_speed


def test_higher_friction_angle_gives_steeper_pile_and_shorter_runout():
    slopes, run_outs = [], []
    for angle in (20, 30, 45):
        position = simulate_block(make_sand(angle), [20, 20], [100, 24], 150)
        x, y = position[-1].T
        assert np.abs(position[-1] - position[-2]).mean() < 0.002
        run_outs.append(x.max())
        slopes.append(math.degrees(math.atan(y.max() / x.max())))
        # The collapse's inertia leaves a slope below the angle of repose.
        assert 0.45 * angle < slopes[-1] < angle
    assert slopes == sorted(slopes)
    assert run_outs[0] > 1.15 * run_outs[1] > 1.15**2 * run_outs[2]


def test_sand_conserves_volume():
    final_position = simulate_block(make_sand(35), [20, 20], [100, 40], 150, corner=[0, 10])[-1]
    in_pile = (final_position[:, 0] < 16) & (final_position[:, 1] < 8)
    assert in_pile.sum() == pytest.approx(16 * 8, rel=0.05)


@pytest.mark.parametrize(("slope", "is_stable"), [(22, True), (38, False)])
def test_sand_slope_is_stable_only_below_friction_angle(slope, is_stable):
    points = make_lattice(np.array([50, 40]))
    points = points[points[:, 1] < (50 - points[:, 0]) * math.tan(math.radians(slope))] * SPACING
    box = {"size": np.array([1.6, 0.88]), "spacing": SPACING, "gravity": GRAVITY, "dt": DT}
    position = mpm.simulate_frames(
        points, 0 * points, make_sand(30), Obstacles.make_empty(), frame_count=80, **box
    )
    mean_displacement = np.linalg.norm(position[-1] - position[0], axis=1).mean() / SPACING
    assert mean_displacement < 0.5 if is_stable else mean_displacement > 1.5


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("material", [WATER, make_sand(25)], ids=["water", "sand"])
def test_particles_do_not_penetrate_walls_or_obstacles(material, dim):
    box = np.array([16, 36, 16][:dim])
    center = pad_to_3d(np.array([[8.0, 9, 8][:dim]])) * SPACING
    ball = Obstacles(center, np.eye(3)[None], np.zeros((1, 3)), np.array([3.5 * SPACING]))
    position = simulate_block(material, [8] * dim, box, 60, [4, 26, 4][:dim], ball).reshape(-1, dim)
    assert ((position > 0) & (position < box)).all()
    assert position[:, 1].min() < 0.7
    distance = np.linalg.norm(position - center[0, :dim] / SPACING, axis=1) - 3.5
    assert 0.24 < distance.min() < 0.7

    surface_points = sample_surface(ball, SPACING, dim)
    assert np.linalg.norm(surface_points - center[0, :dim], axis=1) == pytest.approx(3.5 * SPACING)
    assert np.median(KDTree(surface_points).query(surface_points, 2)[0][:, 1]) == pytest.approx(
        SPACING, rel=0.15
    )


@pytest.mark.parametrize("size", [(1.0, 1.0), (1.0, 1.2, 1.0)])
def test_initial_blocks_and_obstacles_do_not_overlap(size):
    obstacle_counts = set()
    for seed in range(12):
        initial = sample_initial_conditions(
            np.array(size), 0.04, (0.1, 0.2), 2, 0, np.random.default_rng(seed)
        )
        points = np.concatenate(initial.blocks)
        assert ((points > 0) & (points < size)).all()
        assert KDTree(points).query(points, 2)[0][:, 1].min() > 0.69 * 0.04
        assert find_nearest_surface(initial.obstacles, pad_to_3d(points))[:, 3].min() > 0.02
        obstacle_counts.add(len(initial.obstacles.radius))
    assert {0, 1} <= obstacle_counts <= {0, 1, 2}


@pytest.mark.parametrize("transport", [False, True])
def test_sph_matches_brute_force_reference(transport):
    rng, side = np.random.default_rng(0), 14
    fluid = sph.Fluid(1 / side, 0.01, 10.0, 1e-3, transport)
    x = (make_lattice(np.full(2, side)) + rng.normal(0, 0.1, (side**2, 2))) / side
    u, drift = rng.normal(0, 1, x.shape), np.zeros_like(x)
    result = sph.run_steps(sph.State(x, u, drift), fluid, 30)
    for _ in range(30):
        offset = (x[:, None] - x + 0.5) % 1 - 0.5
        distance = np.linalg.norm(offset, axis=2)
        spline_terms = np.maximum(np.array([3, 2, 1]) - side * distance[..., None], 0)
        weights = np.array([1, -6, 15]) * 7 / (478 * np.pi)
        density = (spline_terms**5 @ weights).sum(axis=1)
        scale = -5 * side * (spline_terms**4 @ weights) / (distance + np.eye(len(x)))
        scale = (scale * (density[:, None] ** -2 + density**-2))[..., None]
        product = np.outer(100 * (density - 1), density)
        pressure = (product + product.T) / (density[:, None] + density)
        stress = np.einsum("i,ia,ib->iab", density, u, drift)
        force = np.einsum("ijab,ijb->ija", (stress[:, None] + stress) / 2, offset)
        force += 0.01 * (u[:, None] - u) - pressure[..., None] * offset
        u = u + fluid.time_step * (scale * force).sum(axis=1)
        drift = transport * fluid.time_step / 2 * -100 * (scale * offset).sum(axis=1)
        x = x + fluid.time_step * (u + drift)
    assert np.abs((result.position - x + 0.5) % 1 - 0.5).max() < 1e-6
    assert np.abs(result.velocity - u).max() < 1e-4


def test_vortex_decays_at_analytic_rate():
    settings = taylor_green.TaylorGreenSettings(side=40, relax_steps=600, viscosity=0.05)
    # The scene, like LagrangeBench, disables the transport velocity, so it decays faster.
    fluid = settings.fluid._replace(transport=True)
    early = sph.run_steps(
        taylor_green.sample_initial_state(settings, np.random.default_rng(0)), fluid, 160
    )
    late = sph.run_steps(early, fluid, 800)
    rate = math.log(early.velocity.std() / late.velocity.std()) / (800 * fluid.time_step)
    assert rate == pytest.approx(8 * math.pi**2 * 0.05, rel=0.04)


def test_taylor_green_matches_published_statistics():
    trajectory = simulate_scene("taylor-green")
    velocity = trajectory.box.compute_displacements(trajectory.position)
    assert trajectory.position.shape == (126, 2500, 2)
    assert trajectory.declared.radius == 0.029
    assert velocity.std() == pytest.approx(6.357e-3, rel=0.02)
    assert np.diff(velocity, axis=0).std() == pytest.approx(8.755e-4, rel=0.03)


@pytest.mark.parametrize("scene", SCENES)
def test_data_depends_on_seed_but_not_on_split_sizes_or_workers(scene):
    settings = {
        "water": SHORT_SETTINGS,
        "sand": SHORT_SETTINGS,
        "taylor-green": SMALL_VORTEX_SETTINGS,
        "cylinder-flow": {"frames": 2, "spacing": 0.06, "length": 0.8, "lead_time": 1},
    }.get(scene, {"frames": 3, "spacing": 0.05 if scene == "plate" else 0.2})
    total_count, small_dataset = generate(scene, 1, 5, settings)
    small_dataset = list(small_dataset)
    large_dataset = list(generate(scene, 3, 5, settings | {"valid": 2}, workers=2)[1])
    assert total_count == 3
    assert [split for split, _ in large_dataset] == ["train"] * 3 + ["valid"] * 2 + ["test"]
    for (_, trajectory), index in zip(small_dataset, (0, 3, 5), strict=True):
        assert trajectory.position.dtype == np.float32
        assert np.array_equal(trajectory.position, large_dataset[index][1].position)
    large_dataset.append(next(generate(scene, 1, 6, settings)[1]))
    assert len({trajectory.position.tobytes() for _, trajectory in large_dataset}) == len(
        large_dataset
    )


def test_trajectory_declares_scene_metadata():
    trajectories = [t for _, t in generate("sand", 6, settings=SHORT_SETTINGS)[1]]
    assert {int(node_type) for t in trajectories for node_type in t.node_type} == {3, 6}
    for trajectory in trajectories:
        assert 20 <= trajectory.parameters["friction_angle"] <= 45
        assert not np.diff(trajectory.position[:, trajectory.node_type == 3], axis=0).any()
        assert trajectory.declared.prescribed_types == (3,)
        assert trajectory.walls.all()
    fixed = [simulate_scene("sand", frames=2, friction_angle=angle) for angle in (25, 40)]
    assert fixed[0].parameters["friction_angle"] == 25
    assert np.array_equal(fixed[0].position[0], fixed[1].position[0])
    assert simulate_scene("water", frames=2, dim=3).declared.swap_axes == (0, 2)
    assert simulate_scene("water", frames=2, dim=3, size=[1.6, 1.2, 0.8]).declared.swap_axes == ()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scene": "watr"}, "Did you mean 'water'"),
        ({"trajectories": 0}, "trajectories"),
        ({"seed": -1}, "seed"),
        ({"workers": 0}, "workers"),
        ({"settings": {"spaceing": 1}}, "spacing"),
        ({"settings": {"dim": 4}}, "dim"),
        ({"settings": {"size": [1, 1, 1]}}, "3 sides"),
        ({"settings": {"spacing": 0.5}}, "4 times the spacing"),
        ({"settings": {"spacing": 1e-200}}, "too large"),
        ({"settings": {"volume": [0.5, 2]}}, "volume"),
        ({"scene": "sand", "settings": {"friction_angle": 90}}, "friction_angle"),
        ({"scene": "taylor-green", "settings": {"side": 3}}, "side"),
        ({"scene": "taylor-green", "settings": {"viscosity": 5}}, "unstable"),
    ],
)
def test_generate_rejects_invalid_arguments_before_simulating(arguments, message):
    with pytest.raises(InputError, match=message):
        generate(**{"scene": "water"} | arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sound_speed": 0.5}, "unstable"),
        ({"gravity": 1e300}, "unstable"),
        ({"viscosity": 1e9}, "solver steps"),
        ({"sound_speed": 1e300}, "solver steps"),
        ({"size": [4, 0.1]}, "do not fit"),
    ],
)
def test_infeasible_settings_raise_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        list(generate("water", 1, settings=settings)[1])


def test_unstable_sph_time_step_raises_input_error():
    state = taylor_green.sample_initial_state(
        taylor_green.TaylorGreenSettings(**SMALL_VORTEX_SETTINGS), np.random.default_rng(0)
    )
    with pytest.raises(InputError, match="unstable"):
        sph.run_steps(state, sph.Fluid(1 / 14, 0.01, 10.0, time_step=0.1), 100)
