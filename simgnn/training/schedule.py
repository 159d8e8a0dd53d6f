"""The training budget, and the learning rate and validation schedules."""

import math
from dataclasses import dataclass

from simgnn.config import TrainSettings
from simgnn.errors import InputError

DEFAULT_MINUTES = 5.0
# Before this fraction of the budget the learning rate does not decay and pushforward is off, so
# training is independent of the budget and a longer run can branch from that point.
DECAY_START = 0.4
_VALIDATION_FRACTIONS = (0.6, 0.9, 1.0)
_WARMUP_STEPS = 40


@dataclass(frozen=True)
class Budget:
    """The limit on the whole run: either wall time or steps."""

    seconds: float | None
    steps: int | None

    @classmethod
    def from_arguments(cls, minutes: float | None, steps: int | None) -> Budget:
        if minutes is not None and steps is not None:
            raise InputError(f"Pass minutes ({minutes}) or steps ({steps}), not both.")
        for name, value in (("minutes", minutes), ("steps", steps)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}, but must be finite and above 0.")
        return cls(60 * (minutes or DEFAULT_MINUTES) if steps is None else None, steps)


def compute_learning_rate(settings: TrainSettings, step: int, schedule_fraction: float) -> float:
    if settings.schedule == "published":
        min_rate = settings.rate / 100
        return min_rate + (settings.rate - min_rate) * 0.1 ** (step / 5e6)
    if settings.schedule == "lagrangebench":
        return max(1e-6, settings.rate * 0.1 ** (step / 1e5))
    warmup_factor = min(1, (step + 1) / _WARMUP_STEPS)
    decay_factor = min(1, (1 - schedule_fraction) / (1 - DECAY_START))
    return settings.rate * warmup_factor * decay_factor


def count_due_validations(schedule_fraction: float) -> int:
    """Count the validations that are scheduled at or before `schedule_fraction`."""
    return sum(schedule_fraction >= fraction for fraction in _VALIDATION_FRACTIONS)
