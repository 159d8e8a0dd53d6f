"""The scenes `flag`, `cloth-sphere` and `plate`, in metres and seconds, with y upward."""

from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from simgnn.data.trajectory import Declared, Trajectory
from simgnn.geometry.cell_types import TETRAHEDRON, TRIANGLE
from simgnn.scenes.elastic import ElasticBody, Material
from simgnn.scenes.meshing import Ball, extrude_mesh, mesh_rectangle, mesh_sphere
from simgnn.scenes.scene import Range, SceneSettings, sample_range

FREE, OBSTACLE, HANDLE = 0, 1, 3  # DeepMind's node types
_GRAVITY = 9.81
_CONTACT_MARGIN = 0.4  # in spacings, between the sphere's surface and the nodes in contact
_CLOTH = Material(
    0.3, 300.0, relaxation=1e-3, bending=2e-3, bending_relaxation=0.02, drag=0.3, pressure=0.3
)
# The drag approximately critically damps the first mode.
_PLATE = Material(1000.0, 1e6, drag=90.0)

FrameCount = Annotated[int, Field(ge=2, le=10_000)]


class FlagSettings(SceneSettings):
    """A flag on a pole, initially flat, in a steady wind."""

    length: Range = (1.3, 1.7)
    """The length perpendicular to the pole. The height is 1."""
    wind: Range = (5.0, 8.0)
    """The wind speed. Its direction is within 40 degrees of the flag's initial direction."""
    spacing: Annotated[float, Field(ge=0.01, le=0.3)] = 0.06
    """The length of an edge."""
    dt: PositiveFloat = 0.02
    """The time between frames."""
    frames: FrameCount = 150
    """The frame count of a trajectory."""


class ClothSphereSettings(SceneSettings):
    """A curtain of height 1, into which a sphere moves and then retracts."""

    width: Range = (1.0, 1.3)
    """The width along the fixed top edge."""
    radius: Range = (0.14, 0.2)
    """The sphere's radius."""
    depth: Range = (0.25, 0.5)
    """The maximum distance that the sphere's front travels past the curtain's plane."""
    spacing: Annotated[float, Field(ge=0.01, le=0.3)] = 0.05
    """The length of an edge."""
    dt: PositiveFloat = 0.02
    """The time between frames."""
    frames: FrameCount = 120
    """The frame count of a trajectory. The sphere moves during the first 75%."""


class PlateSettings(SceneSettings):
    """A rubber plate with a hole, clamped at both ends, which a sphere presses and releases."""

    length: Range = (0.45, 0.55)
    """The distance between the clamps. The width is 0.25 and the thickness 0.05."""
    depth: Range = (0.02, 0.05)
    """The sphere's maximum indentation depth."""
    spacing: Annotated[float, Field(ge=0.005, le=0.05)] = 0.025
    """The length of an edge."""
    dt: PositiveFloat = 0.01
    """The time between frames."""
    frames: FrameCount = 100
    """The frame count of a trajectory. The sphere moves during the first 90%."""


def simulate_flag(settings: FlagSettings, rng: np.random.Generator) -> Trajectory:
    rest_position, cells = _mesh_uniform_rectangle(
        sample_range(settings.length, rng), 1.0, settings.spacing, rng
    )
    angle, is_fixed = rng.uniform(-0.7, 0.7), rest_position[:, 0] == 0
    wind = sample_range(settings.wind, rng) * np.array([np.cos(angle), 0, np.sin(angle)])
    initial_position = np.insert(rest_position, 2, 0, axis=1)
    position, _ = ElasticBody(rest_position, cells, _CLOTH, is_fixed).simulate_frames(
        initial_position, settings.dt, settings.frames, _GRAVITY, wind
    )
    return Trajectory(
        position,
        dt=settings.dt,
        node_type=np.where(is_fixed, HANDLE, FREE),
        parameters={"wind": wind},
        rest_position=rest_position,
        cells=cells,
        declared=Declared(
            prescribed_types=(HANDLE,), mirror_axes=(2,), type_names={FREE: "cloth", HANDLE: "pole"}
        ),
    )


def simulate_cloth_sphere(settings: ClothSphereSettings, rng: np.random.Generator) -> Trajectory:
    width, radius = sample_range(settings.width, rng), sample_range(settings.radius, rng)
    rest_position, cells = _mesh_uniform_rectangle(width, 1.0, settings.spacing, rng)
    start = np.array([width * rng.uniform(0.3, 0.7), rng.uniform(0.3, 0.6), radius + 0.15])
    stroke = np.array([*rng.uniform(-0.1, 0.1, 2), -0.15 - sample_range(settings.depth, rng)])
    centers = start + _make_stroke_profile(settings.frames, 0.75) * stroke
    is_fixed, initial_position = rest_position[:, 1] == 1, np.insert(rest_position, 2, 0, axis=1)
    collider = centers, radius + _CONTACT_MARGIN * settings.spacing
    body = ElasticBody(rest_position, cells, _CLOTH, is_fixed)
    position, _ = body.simulate_frames(
        initial_position, settings.dt, settings.frames, _GRAVITY, sphere=collider
    )
    return _build_trajectory_with_sphere(
        position, {}, cells, is_fixed, "cloth", centers, radius, settings
    )


def simulate_plate(settings: PlateSettings, rng: np.random.Generator) -> Trajectory:
    length, width, thickness, radius = sample_range(settings.length, rng), 0.25, 0.05, 0.05
    hole = Ball(rng.uniform([0.25, 0.4], [0.35, 0.6]) * [length, width], rng.uniform(0.03, 0.05))
    heights = np.linspace(-thickness, 0, 1 + max(2, round(thickness / settings.spacing)))
    rest_position, cells = extrude_mesh(
        *_mesh_uniform_rectangle(length, width, settings.spacing, rng, hole), heights
    )
    contact_radius = radius + _CONTACT_MARGIN * settings.spacing
    start = np.array(
        [length * rng.uniform(0.55, 0.7), contact_radius + 0.005, width * rng.uniform(0.3, 0.7)]
    )
    stroke = np.array([0, -0.005 - sample_range(settings.depth, rng), 0])
    centers = start + _make_stroke_profile(settings.frames, 0.9) * stroke
    is_fixed = (rest_position[:, 0] == 0) | (rest_position[:, 0] > length - 1e-9)
    body = ElasticBody(rest_position, cells, _PLATE, is_fixed)
    position, stress = body.simulate_frames(
        rest_position, settings.dt, settings.frames, sphere=(centers, contact_radius)
    )
    return _build_trajectory_with_sphere(
        position, {"stress": stress}, cells, is_fixed, "plate", centers, radius, settings
    )


def _mesh_uniform_rectangle(
    length: float, width: float, spacing: float, rng: np.random.Generator, hole: Ball | None = None
) -> tuple[np.ndarray, np.ndarray]:
    return mesh_rectangle(np.array([length, width]), lambda p: np.full(len(p), spacing), rng, hole)


def _make_stroke_profile(frame_count: int, duration_fraction: float) -> np.ndarray:  # [frames, 1]
    """Return a smooth 0-1-0 profile over `duration_fraction` of the frames, then exactly 0."""
    phase = np.arange(frame_count)[:, None] / (duration_fraction * (frame_count - 1))
    return np.sin(np.pi * phase) ** 2 * (phase < 1)


def _build_trajectory_with_sphere(
    position: np.ndarray,  # [frames, nodes, 3]
    fields: dict[str, np.ndarray],  # each [frames, nodes]
    cells: np.ndarray,
    is_fixed: np.ndarray,  # [nodes] bool
    type_name: str,
    centers: np.ndarray,  # [frames, 3]
    radius: float,
    settings: ClothSphereSettings | PlateSettings,
) -> Trajectory:
    """Append the sphere's surface mesh to the body. The first frame is the rest shape."""
    points, sphere_cells = mesh_sphere(radius, settings.spacing)
    sphere_cells = np.pad(
        sphere_cells + len(is_fixed), ((0, 0), (0, cells.shape[1] - 3)), constant_values=-1
    )
    body_cell_type = TRIANGLE if cells.shape[1] == 3 else TETRAHEDRON
    return Trajectory(
        np.concatenate([position, centers[:, None] + points], 1, dtype=np.float32),
        dt=settings.dt,
        node_type=np.append(np.where(is_fixed, HANDLE, FREE), np.full(len(points), OBSTACLE)),
        fields={key: np.pad(values, ((0, 0), (0, len(points)))) for key, values in fields.items()},
        cells=np.concatenate([cells, sphere_cells]),
        cell_types=np.repeat([body_cell_type, TRIANGLE], [len(cells), len(sphere_cells)]),
        declared=Declared(
            prescribed_types=(OBSTACLE, HANDLE),
            mirror_axes=(0, 2),
            type_names={FREE: type_name, OBSTACLE: "ball", HANDLE: "held"},
        ),
    )
