"""The scenes `water` and `sand`: random blocks fall in a closed box, past random obstacles."""

import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from simgnn.data.trajectory import Declared, Trajectory
from simgnn.scenes import mpm
from simgnn.scenes.initial_conditions import sample_initial_conditions
from simgnn.scenes.scene import MAX_COORDINATE_COUNT, SceneSettings, sample_range

OBSTACLE, WATER, SAND = 3, 5, 6  # DeepMind's node types
_MAX_SITE_COUNT = 10**8  # lattice sites in the whole box, which determine the grid memory

Angle = Annotated[float, Field(gt=0, le=60)]


class Extent(NamedTuple):
    """The settings whose defaults depend on the material and the dimension."""

    size: tuple[float, ...]
    spacing: float
    volume: tuple[float, float]
    dt: float
    frames: int


class TankSettings(SceneSettings):
    """The settings that water and sand share, in metres and seconds."""

    defaults: ClassVar[dict[int, Extent]]  # by dimension
    node_type: ClassVar[int]
    type_name: ClassVar[str]
    margin: ClassVar[float]  # fraction of the box width that is initially empty at both ends

    dim: Literal[2, 3] = 2
    """The number of dimensions. Gravity points along -y in both."""
    size: tuple[PositiveFloat, ...] | None = None
    """The box's sides. The default depends on dim."""
    spacing: PositiveFloat | None = None
    """The distance between particles at rest. The default depends on dim."""
    volume: tuple[PositiveFloat, PositiveFloat] | None = None
    """The range of the blocks' total volume (area in 2D). The default depends on dim."""
    dt: PositiveFloat | None = None
    """The time between frames. The default depends on dim."""
    frames: Annotated[int, Field(ge=2)] | None = None
    """The frame count of a trajectory. The default depends on dim."""
    obstacles: Annotated[NonNegativeInt, Field(le=100)] = 1
    """The maximum obstacle count of a trajectory."""
    speed: NonNegativeFloat = 1.0
    """The maximum initial velocity along each axis. Half of the trajectories start at rest."""
    gravity: PositiveFloat = 9.81
    """The acceleration of free fall."""
    sound_speed: PositiveFloat = 30.0
    """Sets the stiffness and time step. Keep it several times the maximum particle speed."""

    @property
    def extent(self) -> Extent:
        overrides: dict[str, Any] = {name: getattr(self, name) for name in Extent._fields}
        return self.defaults[self.dim]._replace(
            **{k: v for k, v in overrides.items() if v is not None}
        )

    def sample_material(self, rng: np.random.Generator) -> mpm.Material:
        """Sample the material of one trajectory."""
        raise NotImplementedError

    @model_validator(mode="after")
    def _check_extent(self) -> Self:
        size, spacing, (min_volume, max_volume), _, frames = self.extent
        if len(size) != self.dim:
            raise ValueError(f"size has {len(size)} sides, but dim is {self.dim}")
        if min(size) < 4 * spacing:
            raise ValueError(
                f"each side in size={list(size)} must be at least 4 times the spacing ({spacing:g})"
            )
        if not min_volume <= max_volume < math.prod(size):
            raise ValueError(
                f"volume={[min_volume, max_volume]} must be [low, high], with high less than "
                f"the box volume ({math.prod(size):g})"
            )
        site_count = math.prod(side / spacing for side in size)
        particle_count = site_count * max_volume / math.prod(size)
        if site_count > _MAX_SITE_COUNT or frames > MAX_COORDINATE_COUNT / max(
            particle_count * self.dim, 1
        ):
            raise ValueError(
                f"the simulation is too large with spacing={spacing:g}, size={list(size)} and "
                f"frames={frames}; increase spacing, or decrease size or frames"
            )
        return self


class WaterSettings(TankSettings):
    """Water that falls, splashes and settles."""

    defaults = {  # noqa: RUF012 (a class variable)
        2: Extent((1.0, 1.0), 0.02, (0.22, 0.32), 0.01, 250),
        3: Extent((0.8, 1.28, 0.8), 0.04, (0.155, 0.18), 0.0125, 150),
    }
    node_type, type_name, margin = WATER, "water", 0.0

    viscosity: NonNegativeFloat = 0.025
    """Kinematic viscosity. Far above real water's, so that a pool settles within a trajectory."""

    def sample_material(self, rng: np.random.Generator) -> mpm.Material:
        return mpm.Material(self.sound_speed, viscosity=self.viscosity)


class SandSettings(TankSettings):
    """Sand that falls and comes to rest in a pile."""

    defaults = {  # noqa: RUF012 (a class variable)
        2: Extent((3.6, 1.0), 0.02, (0.21, 0.28), 0.008, 200),
        3: Extent((3.2, 1.04, 3.2), 0.04, (0.13, 0.17), 0.0125, 120),
    }
    node_type, type_name, margin = SAND, "sand", 0.36

    friction_angle: Angle | tuple[Angle, Angle] = (20.0, 45.0)
    """In degrees: a number, or a [low, high] range that is sampled for each trajectory."""
    floor_friction: NonNegativeFloat | None = None
    """The floor's Coulomb friction coefficient. Default: the tangent of the friction angle."""
    sound_speed: PositiveFloat = 20.0
    """Sets the stiffness and time step. Keep it several times the maximum particle speed."""

    def sample_material(self, rng: np.random.Generator) -> mpm.Material:
        angle = sample_range(self.friction_angle, rng)
        floor_friction = (
            math.tan(math.radians(angle)) if self.floor_friction is None else self.floor_friction
        )
        return mpm.Material(self.sound_speed, friction_angle=angle, floor_friction=floor_friction)


def simulate_tank(settings: TankSettings, rng: np.random.Generator) -> Trajectory:
    """Simulate one random trajectory. Obstacles are appended as static particles."""
    side_lengths, spacing, volume, dt, frames = settings.extent
    size, dim = np.array(side_lengths), settings.dim
    material = settings.sample_material(rng)
    speed = settings.speed * rng.integers(2)
    initial = sample_initial_conditions(
        size, spacing, volume, settings.obstacles, settings.margin, rng
    )
    block_sizes = [len(block) for block in initial.blocks]
    moving = mpm.simulate_frames(
        np.concatenate(initial.blocks),
        np.repeat(speed * rng.uniform(-1, 1, (len(block_sizes), dim)), block_sizes, axis=0),
        material,
        initial.obstacles,
        size=size,
        spacing=spacing,
        gravity=settings.gravity,
        dt=dt,
        frame_count=frames,
    )
    static = np.broadcast_to(initial.surface, (frames, *initial.surface.shape))
    angle = material.friction_angle
    return Trajectory(
        position=np.concatenate([moving, static], axis=1, dtype=np.float32),
        dt=dt,
        node_type=np.repeat(
            [settings.node_type, OBSTACLE], [sum(block_sizes), len(initial.surface)]
        ),
        parameters={"friction_angle": np.array(angle)} if angle else {},
        bounds=np.stack([np.zeros(dim), size], axis=1),
        periodic=np.zeros(dim, bool),
        walls=np.ones((dim, 2), bool),
        declared=Declared(
            spacing=spacing,
            prescribed_types=(OBSTACLE,),
            mirror_axes=(0, 2)[: dim - 1],
            swap_axes=(0, 2) if dim == 3 and size[0] == size[2] else (),
            type_names={OBSTACLE: "obstacle", settings.node_type: settings.type_name},
        ),
    )
