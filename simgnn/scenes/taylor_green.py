"""The scene `taylor-green`: a remake of LagrangeBench's 2D decaying vortex (Toshev et al. 2023)."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from simgnn.data.trajectory import Declared, Trajectory
from simgnn.scenes import sph
from simgnn.scenes.obstacles import make_lattice
from simgnn.scenes.scene import MAX_COORDINATE_COUNT, SceneSettings

_FRAME_TIME = 0.04
_SOUND_SPEED = 10.0  # ten times the vortex's peak speed


class TaylorGreenSettings(SceneSettings):
    """Vortices that decay in the periodic unit square. The defaults are LagrangeBench's."""

    side: Annotated[int, Field(ge=12, le=1000)] = 50
    """Particles along each side. A frame takes twice this many solver steps."""
    frames: Annotated[int, Field(ge=2)] = 126
    """The frame count of a trajectory. Frames are 0.04 apart."""
    relax_steps: NonNegativeInt = 5000
    """Solver steps that relax the noisy lattice before the vortex starts."""
    viscosity: Annotated[float, Field(gt=0)] = 0.01
    """Kinematic viscosity, which is the reciprocal of the Reynolds number."""

    @property
    def fluid(self) -> sph.Fluid:
        return sph.Fluid(1 / self.side, self.viscosity, _SOUND_SPEED, _FRAME_TIME / (2 * self.side))

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.viscosity > 10 / self.side:
            raise ValueError(
                f"viscosity={self.viscosity:g} is unstable with side={self.side}; "
                f"the maximum is {10 / self.side:g}"
            )
        if 2 * self.frames * self.side**2 > MAX_COORDINATE_COUNT:
            raise ValueError(
                f"the trajectory is too large with side={self.side} and frames={self.frames}; "
                "decrease side or frames"
            )
        return self


def sample_initial_state(settings: TaylorGreenSettings, rng: np.random.Generator) -> sph.State:
    """Relax a noisy lattice and assign the vortex velocity of each lattice point, as in JAX-SPH."""
    fluid = settings.fluid
    points = make_lattice(np.full(2, settings.side)) * fluid.spacing
    noisy = points + rng.normal(0, 0.25 * fluid.spacing, points.shape)
    zeros = np.zeros_like(points)
    relaxation_fluid = fluid._replace(
        transport=True, time_step=0.25 * fluid.spacing / (_SOUND_SPEED + 1)
    )
    relaxed = sph.run_steps(sph.State(noisy, zeros, zeros), relaxation_fluid, settings.relax_steps)
    x, y = 2 * np.pi * points.T
    vortex = np.stack([-np.cos(x) * np.sin(y), np.sin(x) * np.cos(y)], axis=1)
    return sph.State(relaxed.position, vortex, zeros)


def simulate_vortex(settings: TaylorGreenSettings, rng: np.random.Generator) -> Trajectory:
    """Simulate one trajectory. Only the initial particle positions are random."""
    state = sample_initial_state(settings, rng)
    position = np.empty((settings.frames, *state.position.shape), np.float32)
    position[0] = state.position
    for frame in range(1, settings.frames):
        state = sph.run_steps(state, settings.fluid, round(_FRAME_TIME / settings.fluid.time_step))
        position[frame] = state.position
    return Trajectory(
        position=position % 1,  # rounding to float32 can reach 1
        dt=_FRAME_TIME,
        bounds=np.array([[0.0, 1.0], [0.0, 1.0]]),
        periodic=np.ones(2, bool),
        walls=np.zeros((2, 2), bool),
        declared=Declared(
            radius=round(1.45 / settings.side, 12),
            spacing=1 / settings.side,
            mirror_axes=(0, 1),
            swap_axes=(0, 1),
            type_names={0: "fluid"},
        ),
    )
