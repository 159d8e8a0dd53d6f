"""Untrained simulators of the benchmark scene. Speed does not depend on the weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.spatial import Delaunay
from timing import make_drifting_particles

from simgnn import Trajectory
from simgnn.config import load_config
from simgnn.features.state import State
from simgnn.metadata.infer import infer_metadata
from simgnn.simulator.dynamics import Dynamics
from simgnn.simulator.forcing import Forcing
from simgnn.simulator.scenario import Scenario, ScenarioBatch


def load_step_inputs(dynamics: Dynamics, trajectory: Trajectory) -> tuple[State, Forcing]:
    batch = ScenarioBatch([Scenario(dynamics.metadata, trajectory)])
    return batch.load_state([5], dynamics.history), batch.load_forcing([6])


def prepare_step_inputs(
    trajectory: Trajectory, preset: str = "default", **changes: Any
) -> tuple[Dynamics, State, Forcing]:
    """Return untrained dynamics for `trajectory` and the two arguments of `Dynamics.step`."""
    config = load_config(preset, changes, trajectory.kind)
    dynamics = Dynamics(infer_metadata([trajectory], config), config)
    return dynamics, *load_step_inputs(dynamics, trajectory)


def make_step_function(dynamics: Dynamics, state: State, forcing: Forcing) -> Callable[[], State]:
    """Return a function that runs one rollout step, including the neighbor search."""
    state, forcing = state.to(dynamics.device), forcing.to(dynamics.device)
    return torch.no_grad()(lambda: dynamics.step(state, forcing))


def prepare_mesh_case(node_count: int, preset: str = "default") -> tuple[Dynamics, State, Forcing]:
    """Prepare the step inputs for a velocity field on a random triangle mesh."""
    position, _ = make_drifting_particles(node_count, 2)
    cells = Delaunay(position[0]).simplices
    return prepare_step_inputs(
        Trajectory(position[:1], fields={"velocity": position}, cells=cells), preset
    )


def prepare_particle_case(
    particle_count: int, dim: int, preset: str = "default", **changes: Any
) -> tuple[Dynamics, State, Forcing]:
    position, radius = make_drifting_particles(particle_count, dim)
    trajectory = Trajectory(position, bounds=np.tile([0, 1], (dim, 1)), walls=np.ones((dim, 2)))
    return prepare_step_inputs(trajectory, preset, **changes, graph={"radius": radius})
