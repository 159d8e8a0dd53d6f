"""The interface of a constraint: a correction that holds for any network weights."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from simgnn.features.builder import GraphInput
from simgnn.features.config import FeatureConfig
from simgnn.features.state import State


class Constraint(ABC):
    """A subclass overrides one or more of the three stages, which a step applies in this order."""

    name: ClassVar[str]  # stored with each run that uses it

    def __init__(self, config: FeatureConfig) -> None:
        self.config, self.metadata = config, config.metadata

    @abstractmethod
    def is_applicable(self) -> bool:
        """Decide, from `self.metadata` and `self.config.settings`, whether a run uses it."""

    def project_acceleration(self, graph_input: GraphInput, acceleration: Tensor) -> Tensor:
        """Correct the predicted acceleration, [nodes, dim]. Training's loss sees the result."""
        return acceleration

    def project_velocity(self, state: State, velocity: Tensor) -> Tensor:
        """Correct the displacement from `state`, [nodes, dim]. Only free nodes take the result."""
        return velocity

    def update_state(self, state: State) -> State:
        """Change the state that a step has produced."""
        return state


class MotionConstraint(Constraint):
    """A constraint on the motion, which `model.confine=false` disables."""

    def is_applicable(self) -> bool:
        return self.config.settings.model.confine and self.metadata.predicts_motion
