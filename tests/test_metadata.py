"""Inference of dataset metadata from training trajectories."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from synthetic import SMALL_MODEL, make_falling_block, make_gas, make_grid_mesh

import simgnn
from simgnn import Declared, InputError, Trajectory, scenes
from simgnn.config import load_config
from simgnn.metadata.infer import infer_metadata


def infer_with_settings(trajectories, **changes):
    return infer_metadata(trajectories, load_config(changes=changes))


def test_statistics_match_float64_reference():
    data = [make_gas(seed, side=5 + seed, frames=10 + 3 * seed, extras=True) for seed in range(3)]
    data = [replace(t, position=t.position.astype(np.float32)) for t in data]
    displacements = [np.diff(t.position[:, 4:].astype(np.float64), axis=0) for t in data]
    displacements = [displacement - displacement.round() for displacement in displacements]
    metadata = infer_with_settings(data)
    for moments, arrays in (
        (metadata.velocity, displacements),
        (metadata.acceleration, [np.diff(displacement, axis=0) for displacement in displacements]),
        (metadata.fields["heat"].values, [t.fields["heat"] for t in data]),
    ):
        values = np.concatenate([array.reshape(-1, array.shape[2]) for array in arrays])
        np.testing.assert_allclose(moments.mean, values.mean(0), rtol=1e-10)
        np.testing.assert_allclose(moments.std, values.std(0), rtol=1e-10)


def test_statistics_are_independent_of_test_split(tmp_path):
    for name, test_trajectory in (("first", make_gas(2)), ("second", make_gas(3, side=9))):
        splits = {"train": make_gas(0), "valid": make_gas(1), "test": test_trajectory}
        simgnn.train(splits, tmp_path / name, steps=1, settings=SMALL_MODEL)
    for file_name in ("statistics.json", "weights.safetensors"):
        first, second = (tmp_path / name / file_name for name in ("first", "second"))
        assert first.read_bytes() == second.read_bytes()


def test_inspect_warns_when_radius_isolates_most_particles(caplog):
    simgnn.inspect(make_gas(), {"graph.radius": 0.05})
    assert "isolated" in caplog.text
    assert "neighbours on average" in caplog.text


def test_walls_are_inferred_from_contact_not_from_data_extent():
    domain = infer_with_settings(
        [make_falling_block(seed, 60, floor=-0.1) for seed in range(4)]
    ).domain
    assert domain.walls == [[False, False], [True, False]]
    assert domain.bounds[1][0] == pytest.approx(-0.1)
    oscillating = np.sin(np.arange(80) / 5)[:, None, None] * 0.1 + make_falling_block().position[:1]
    for open_scene in (
        make_falling_block(),
        make_falling_block(speed=0.02, frames=60),
        Trajectory(oscillating),
    ):
        assert not np.any(infer_with_settings([open_scene]).domain.walls)
    bounded = replace(make_falling_block(), bounds=[[-5, 5], [-5, 5]])
    assert not np.any(infer_with_settings([bounded]).domain.walls)


@pytest.mark.parametrize(
    ("scene", "settings", "walls"),
    [
        ("water", {"size": [1.0, 2.0]}, [[True, True], [True, False]]),
        ("sand", {"size": [12.0, 1.0]}, [[False, False], [True, False]]),
    ],
)
def test_walls_and_gravity_are_inferred_from_positions_only(scene, settings, walls):
    generated = scenes.generate(scene, 3, settings=settings | {"obstacles": 0, "frames": 150})[1]
    metadata = infer_with_settings(
        [Trajectory(t.position, t.dt) for split, t in generated if split == "train"]
    )
    assert metadata.domain.walls == walls
    np.testing.assert_allclose(np.array(metadata.gravity) / metadata.dt**2, [0, -9.81], atol=1e-3)


def test_drag_is_not_inferred_as_gravity():
    displacement = (1 - 0.9 ** np.arange(30))[:, None, None] * [0.3, 0.1]
    decelerating = displacement + make_falling_block().position[:1]
    assert infer_with_settings([Trajectory(decelerating)]).gravity is None


def test_only_declared_or_stationary_types_are_prescribed():
    data = make_gas(extras=True)
    assert infer_with_settings([data]).prescribed_types == [1]
    assert infer_with_settings([data]).fields["heat"].prescribed_types == [1]
    assert (
        infer_with_settings([replace(make_gas(), node_type=data.node_type)]).prescribed_types == []
    )
    untyped = replace(data, node_type=None)
    assert infer_with_settings([untyped]).partly_fixed_types == [0]
    delayed_position = untyped.position.copy()
    delayed_position[:10, 5] = delayed_position[10, 5]  # a free node that is initially stationary
    assert (
        infer_with_settings([replace(untyped, position=delayed_position)]).partly_fixed_types == []
    )


def test_field_roles_are_inferred_from_values():
    data = make_falling_block(floor=0.0, frames=60)
    velocity = np.gradient(data.position, axis=0) / data.dt
    fields = {
        "id": np.arange(36)[None],
        "rho0": np.full((60, 36), 1000.0),
        "u": velocity,
        "height": data.position[..., 1],
        "size": np.linspace(1, 2, 36)[None],
        "temperature": 300 + 10 * data.position[..., 1],
    }
    metadata = infer_with_settings([replace(data, fields=fields)])
    roles = [field.role for field in metadata.fields.values()]
    assert roles == ["ignored"] * 4 + ["input", "state"]
    assert metadata.velocity_field == "u"


def test_unknown_field_error_lists_valid_names():
    with pytest.raises(InputError, match=r"'haet'.*Choose from: heat"):
        infer_with_settings([make_gas(extras=True)], **{"fields.haet": "input"})


def test_symmetries_require_symmetric_statistics_or_declaration():
    generated = scenes.generate(
        "taylor-green", 4, settings={"side": 30, "frames": 20, "relax_steps": 100}
    )
    vortex = [replace(t, declared=Declared()) for _, t in generated[1]]
    metadata = infer_with_settings(vortex)
    assert (metadata.mirror_axes, metadata.swap_axes) == ([0, 1], [0, 1])
    drift = np.arange(20)[:, None, None] * [0.01, 0]
    metadata = infer_with_settings([replace(t, position=(t.position + drift) % 1) for t in vortex])
    assert (metadata.mirror_axes, metadata.swap_axes) == ([1], [])
    assert infer_with_settings([make_gas(extras=True)]).mirror_axes == []


def test_gravity_requires_equal_acceleration_of_all_free_bodies():
    assert infer_with_settings(
        [make_falling_block(seed) for seed in range(5)]
    ).gravity == pytest.approx([0, -1e-3])
    assert (
        infer_with_settings(
            [*map(make_falling_block, range(4)), make_falling_block(4, gravity=1e-3)]
        ).gravity
        is None
    )
    position = make_falling_block().position.copy()
    position[15:, :, 0] += 1e-3 * np.arange(15)[:, None] ** 2
    assert infer_with_settings([Trajectory(position)]).gravity is None


def test_field_with_velocity_and_extra_channels_is_state():
    data = make_falling_block(floor=0.0, frames=60)
    mixed = np.dstack([np.gradient(data.position, axis=0), 300 + data.position[..., :1]])
    assert (
        infer_with_settings([replace(data, fields={"state": mixed})]).fields["state"].role
        == "state"
    )


def make_advection_trajectory(flow_name, decoy_name, decoy_scale=1.0, flow_is_first=False):
    """Rotate a scalar field with `flow_name`. The vector field `decoy_name` has no effect."""
    points, cells = make_grid_mesh((12, 12), True, 0.02)
    x, y = (points - 0.5).T
    angle = 0.05 * np.arange(10)[:, None]
    initial_x, initial_y = (
        x * np.cos(angle) + y * np.sin(angle),
        y * np.cos(angle) - x * np.sin(angle),
    )
    vectors = [
        (decoy_name, decoy_scale * np.stack([1 + x, np.sin(4 * y)], 1)[None]),
        (flow_name, np.stack([-y, x], 1)[None]),
    ]
    fields = dict(vectors[::-1] if flow_is_first else vectors)
    fields["dye"] = np.sin(5 * initial_x) + np.cos(3 * initial_y + 1)
    return Trajectory(points[None], fields=fields, cells=cells)


@pytest.mark.parametrize("flow_is_first", [False, True])
@pytest.mark.parametrize("decoy_scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(("flow_name", "decoy_name"), [("b", "velocity"), ("velocity", "u")])
def test_advection_field_is_independent_of_name_order_and_scale(
    flow_name, decoy_name, decoy_scale, flow_is_first
):
    data = make_advection_trajectory(flow_name, decoy_name, decoy_scale, flow_is_first)
    assert infer_with_settings([data]).mesh.advection_field == flow_name


def test_advection_field_may_be_a_state_that_advects_itself():
    points, cells = make_grid_mesh((12, 12), True, 0.02)
    # u = (x / t, 0) solves the inviscid Burgers equation, and the other field only decays.
    time = 1 + 0.1 * np.arange(10)[:, None, None]
    fields = {"velocity": np.cos(7 * points[:, ::-1]) * np.exp(-time), "q": points * [1, 0] / time}
    data = Trajectory(points[None], fields=fields, cells=cells)
    assert infer_with_settings([data]).mesh.advection_field == "q"


def test_advection_field_is_inferred_in_world_coordinates():
    data = make_advection_trajectory("b", "velocity")
    position, flow, decoy = (
        np.insert(values, 0, 0.0, axis=2)
        for values in (data.position, data.fields["b"], data.fields["velocity"])
    )
    fields = data.fields | {"b": flow, "velocity": decoy}
    sheet = replace(data, position=position, rest_position=data.position[0], fields=fields)
    assert infer_with_settings([sheet]).mesh.advection_field == "b"


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ({"fields.b": "ignored"}, "velocity"),
        ({"fields.b": "output"}, "velocity"),
        ({"fields.b": "ignored", "fields.velocity": "ignored"}, None),
    ],
)
def test_advection_field_must_be_a_state_or_input(roles, expected):
    data = make_advection_trajectory("b", "velocity")
    assert infer_with_settings([data], **roles).mesh.advection_field == expected


def test_deforming_mesh_has_no_advection_field():
    data = make_advection_trajectory("b", "velocity")
    position = data.position * (1 + 0.01 * np.arange(10)[:, None, None] ** 2)
    mesh = infer_with_settings([replace(data, position=position)]).mesh
    assert (mesh.deforms, mesh.advection_field) == (True, None)


def test_metadata_package_does_not_import_torch():
    code = "import sys, simgnn.metadata.formatting, simgnn.metadata.infer; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
