"""The scene `cylinder-flow`: vortices shed by a cylinder in a channel (Schäfer and Turek 1996)."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from simgnn.data.trajectory import Declared, Trajectory
from simgnn.errors import InputError
from simgnn.scenes.meshing import Ball, mesh_rectangle
from simgnn.scenes.navier_stokes import FlowSolver
from simgnn.scenes.scene import MAX_COORDINATE_COUNT, Range, SceneSettings, sample_range

FLUID, INFLOW, OUTFLOW, WALL = 0, 4, 5, 6  # DeepMind's node types
_HEIGHT = 0.41
# Based on the peak inflow speed and the shortest edge. Tried in order until the flow is stable.
_COURANT_NUMBERS = 0.45, 0.2, 0.1
_RAMP_DURATION, _SPIN_DURATION = 0.15, 0.5  # seconds


class CylinderSettings(SceneSettings):
    """A channel 0.41 high, in metres and seconds. Each range is sampled for each trajectory."""

    length: Annotated[float, Field(ge=0.8, le=100)] = 1.6
    """The channel's length."""
    x: Range = (0.2, 0.4)
    """The distance from the inlet to the cylinder's center."""
    y: Range = (0.16, 0.25)
    """The distance from the lower wall to the cylinder's center."""
    radius: Range = (0.045, 0.065)
    """The cylinder's radius."""
    inflow: Range = (1.3, 1.8)
    """The peak speed of the parabolic inflow."""
    viscosity: PositiveFloat = 1e-3
    """Kinematic viscosity."""
    spacing: Annotated[float, Field(ge=0.002, le=0.06)] = 0.024
    """The maximum edge length. Edges on the cylinder are 0.4 times as long."""
    dt: PositiveFloat = 0.02
    """The time between frames."""
    frames: Annotated[int, Field(ge=2)] = 100
    """The frame count of a trajectory."""
    lead_time: Annotated[float, Field(ge=1)] = 1.5
    """Seconds simulated before the first frame, during which vortex shedding develops."""

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        min_wall_distance = min(
            np.min(self.x), np.min(self.y), _HEIGHT - np.max(self.y), self.length - np.max(self.x)
        )
        if np.max(self.radius) + self.spacing > min_wall_distance:
            raise ValueError(
                f"the cylinder (x={self.x}, y={self.y}, radius={self.radius}) must be at least "
                f"spacing={self.spacing:g} from the channel's sides"
            )
        if 6 * self.frames * self.length * _HEIGHT / self.spacing**2 > MAX_COORDINATE_COUNT:
            raise ValueError(
                f"the trajectory is too large with spacing={self.spacing:g} and "
                f"frames={self.frames}; increase spacing or decrease frames"
            )
        return self


@np.errstate(all="ignore")
def simulate_cylinder_flow(settings: CylinderSettings, rng: np.random.Generator) -> Trajectory:
    x, y, radius, speed = (
        sample_range(value_range, rng)
        for value_range in (settings.x, settings.y, settings.radius, settings.inflow)
    )
    cylinder, channel_size = Ball(np.array([x, y]), radius), np.array([settings.length, _HEIGHT])
    min_edge_length = min(0.4 * settings.spacing, radius / 2)

    def compute_edge_length(points: np.ndarray) -> np.ndarray:
        wall_distance = np.minimum(points[:, 1], _HEIGHT - points[:, 1])
        edge_length = np.minimum(
            min_edge_length + 0.1 * cylinder.compute_distance(points).clip(0), settings.spacing
        )
        return np.minimum(edge_length, 0.7 * settings.spacing + 0.15 * wall_distance)

    points, cells = mesh_rectangle(channel_size, compute_edge_length, rng, cylinder)
    angular_velocity = rng.choice([-0.5, 0.5]) * speed / radius
    for courant in _COURANT_NUMBERS:
        substep_count = math.ceil(settings.dt * speed / (courant * min_edge_length))
        flow = _spin_up_flow(
            settings, points, cells, cylinder, speed, angular_velocity, settings.dt / substep_count
        )
        velocity = np.empty((settings.frames, len(points), 2), np.float32)
        pressure = np.empty((settings.frames, len(points), 1), np.float32)
        drag = np.empty(settings.frames)
        on_cylinder = cylinder.compute_distance(flow.dof_positions[flow.dirichlet_dofs]) < 1e-9
        for frame in range(settings.frames):
            flow.run_steps(substep_count)
            drag[frame] = flow.compute_boundary_forces()[on_cylinder, 0].sum()
            velocity[frame], pressure[frame, :, 0] = flow.velocity[: len(points)], flow.pressure
        if np.abs(velocity).max() < 5 * speed:
            break
    else:
        raise InputError(
            f"The flow solver became unstable. Increase viscosity ({settings.viscosity:g}) "
            f"or decrease spacing ({settings.spacing:g})."
        )
    node_type = np.where(points[:, 0] > channel_size[0] - 1e-9, OUTFLOW, FLUID)
    node_type[flow.dirichlet_dofs[flow.dirichlet_dofs < len(points)]] = WALL
    node_type[points[:, 0] == 0] = INFLOW
    type_names = {FLUID: "fluid", INFLOW: "inflow", OUTFLOW: "outflow", WALL: "wall"}
    return Trajectory(
        position=points[None].astype(np.float32),
        dt=settings.dt,
        node_type=node_type,
        fields={"velocity": velocity, "pressure": pressure},
        cells=cells,
        totals={"drag": drag},
        declared=Declared(mirror_axes=(1,), type_names=type_names),
    )


def _spin_up_flow(
    settings: CylinderSettings,
    points: np.ndarray,  # [nodes, 2]
    cells: np.ndarray,  # [triangles, 3]
    cylinder: Ball,
    speed: float,
    angular_velocity: float,  # radians per second
    time_step: float,
) -> FlowSolver:
    """Simulate `settings.lead_time`, briefly rotating the cylinder to trigger shedding."""
    flow = FlowSolver(
        points, cells, lambda p: p[:, 0] > settings.length - 1e-9, settings.viscosity, time_step
    )
    boundary_positions = flow.dof_positions[flow.dirichlet_dofs]
    height = boundary_positions[:, 1] / _HEIGHT
    on_cylinder = cylinder.compute_distance(boundary_positions) < 1e-9
    inflow = np.outer(4 * speed * height * (1 - height) * (boundary_positions[:, 0] == 0), [1, 0])
    rotation_velocity = (
        (boundary_positions - cylinder.center)[:, ::-1]
        * [-angular_velocity, angular_velocity]
        * on_cylinder[:, None]
    )
    mean_velocity, next_update_time = flow.velocity, 0.0
    for time in np.arange(0, settings.lead_time, time_step):
        ramp = math.sin(math.pi / 2 * min(1, time / _RAMP_DURATION)) ** 2
        spin = math.sin(math.pi * time / _SPIN_DURATION) ** 2 * (time < _SPIN_DURATION)
        flow.boundary_velocity = ramp * inflow + spin * rotation_velocity
        flow.run_steps(1)
        # The base flow is a moving average, which ends as the mean over the end of the lead time.
        window = max(0.3 * time, time_step)
        mean_velocity = mean_velocity + (flow.velocity - mean_velocity) * time_step / window
        if time >= next_update_time and np.abs(mean_velocity).max() < 5 * speed:
            flow.set_base_flow(mean_velocity)
            next_update_time = max(1.25 * time, time + _RAMP_DURATION / 4)
    return flow
