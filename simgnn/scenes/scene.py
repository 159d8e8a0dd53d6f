"""The scene interface: default settings and a function that simulates one random trajectory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat

from simgnn.data.trajectory import Trajectory
from simgnn.schema import FrozenModel

# Settings that would store more coordinates than this (4 GB) are rejected.
MAX_COORDINATE_COUNT = 10**9

Range = PositiveFloat | tuple[PositiveFloat, PositiveFloat]  # a scalar, or (low, high)


def sample_range(value_range: float | tuple[float, float], rng: np.random.Generator) -> float:
    """Sample uniformly from `value_range`.

    A scalar also consumes one random number, so a seed gives the same initial state for any value.
    """
    return rng.uniform(np.min(value_range), np.max(value_range))


class SceneSettings(FrozenModel):
    """The settings that all scenes share."""

    valid: NonNegativeInt | None = None
    """The validation trajectory count. Default: a sixth of the training count, at least 1."""
    test: NonNegativeInt | None = None
    """The test trajectory count. Default: a sixth of the training count, at least 1."""


@dataclass(frozen=True)
class Scene:
    """A distribution of trajectories."""

    settings: SceneSettings  # the defaults
    simulate: Callable[[Any, np.random.Generator], Trajectory]  # takes a type(settings) instance
    default_train_count: int = 24  # used if `generate` receives no count
