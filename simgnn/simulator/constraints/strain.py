"""The strain limit of a sheet."""

from torch import Tensor

from simgnn.features.state import State
from simgnn.kernels.strain import solve_strain_limit
from simgnn.simulator.constraints.base import MotionConstraint


class StrainLimit(MotionConstraint):
    """Keeps the strain of a sheet's edges within the range of the training data."""

    name = "strain_limit"

    def is_applicable(self) -> bool:
        return super().is_applicable() and bool(self.metadata.mesh and self.metadata.mesh.strain)

    def project_velocity(self, state: State, velocity: Tensor) -> Tensor:
        assert self.metadata.mesh and self.metadata.mesh.strain and state.mesh
        (low, high), constants = self.metadata.mesh.strain, self.config.constants
        return velocity + solve_strain_limit(
            state.position + velocity, state.free, state.mesh, state.domain, (low, high),
            constants.strain_tolerance * (high - low), constants.strain_max_iterations,
            constants.strain_min_excess, self.config.fused,
        )  # fmt: skip
