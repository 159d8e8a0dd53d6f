"""Constraints at the boundaries: obstacles, walls and outlets."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor

from simgnn.features.state import State
from simgnn.geometry.obstacles import SurfaceKernel
from simgnn.kernels.obstacles import compute_deflection
from simgnn.simulator.constraints.base import Constraint, MotionConstraint


class ObstacleContact(MotionConstraint):
    """Makes free nodes slide along prescribed ones, if those of the training data never enter."""

    name = "obstacles"

    def is_applicable(self) -> bool:
        return super().is_applicable() and self.metadata.clearance is not None

    def project_velocity(self, state: State, velocity: Tensor) -> Tensor:
        is_obstacle = ~state.free if state.alive is None else ~state.free & state.alive
        if not is_obstacle.any():
            return velocity
        assert self.metadata.clearance is not None
        return velocity + compute_deflection(
            state.position, velocity, is_obstacle, state.domain, self.metadata.spacing,
            self.metadata.clearance, SurfaceKernel.from_constants(self.config.constants),
            self.config.fused,
        )  # fmt: skip


class Walls(MotionConstraint):
    """Stops nodes at the box's walls, or as far past them as the training data's nodes went."""

    name = "walls"

    @cached_property
    def _overshoot(self) -> Tensor:  # [dim, 2]
        return self.config.to_tensor([(-low, high) for low, high in self.metadata.domain.overshoot])

    def project_velocity(self, state: State, velocity: Tensor) -> Tensor:
        if not state.domain.has_walls:
            return velocity
        limits = state.domain.expand_to_nodes(state.domain.wall_planes + self._overshoot)
        low, high = limits.unbind(2)
        return velocity.clamp(low - state.position, high - state.position)


class Outlets(Constraint):
    """Deactivates the free particles that the model has moved past an outlet."""

    name = "outlets"

    def is_applicable(self) -> bool:
        return bool(self.metadata.outlets)

    def update_state(self, state: State) -> State:
        alive = state.alive
        assert alive is not None
        for outlet in self.metadata.outlets:
            alive = alive & ~(state.free & (outlet.compute_depth(state.position) > 0))
        return replace(state, alive=alive)
