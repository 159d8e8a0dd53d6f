"""Streaming per-channel statistics, accumulated in float64."""

from typing import Self

import numpy as np

from simgnn.errors import InputError
from simgnn.schema import FrozenModel


class Moments(FrozenModel):
    """Per-channel mean, standard deviation, minimum and maximum."""

    mean: list[float]
    std: list[float]
    low: list[float]
    high: list[float]

    def pool_channels(self, centered: np.ndarray | bool = True) -> Self:  # [channels] bool
        """Return a copy with one `std` for all channels, and zero mean where not `centered`."""
        mean = np.where(centered, self.mean, 0.0)
        variance = np.square(self.std) + np.square(self.mean - mean)
        std = [float(np.sqrt(variance.mean()))] * len(mean)
        return self.model_copy(update={"mean": mean.tolist(), "std": std})


class RunningMoments:
    """Merges batch means and variances (Chan et al. 1979), so a large offset loses no precision."""

    def __init__(self, channel_count: int) -> None:
        self.count = 0
        self.mean, self.squared_deviations = np.zeros(channel_count), np.zeros(channel_count)
        self.low, self.high = np.full(channel_count, np.inf), np.full(channel_count, -np.inf)

    def add_values(self, values: np.ndarray) -> None:  # [..., channels]
        if not values.size:
            return
        # NumPy reduces a long last axis many times faster than a short one.
        channels = np.ascontiguousarray(values.reshape(-1, len(self.mean)).T, dtype=np.float64)
        batch_count, mean_delta = channels.shape[1], channels.mean(1) - self.mean
        batch_weight = batch_count / (self.count + batch_count)
        self.squared_deviations += (
            channels.var(1) * batch_count + mean_delta**2 * self.count * batch_weight
        )
        self.mean += mean_delta * batch_weight
        self.count += batch_count
        self.low = np.minimum(self.low, channels.min(1))
        self.high = np.maximum(self.high, channels.max(1))

    def get_moments(self) -> Moments:
        """Return the accumulated moments, which are all zero if no values were added."""
        std = np.sqrt(self.squared_deviations / max(self.count, 1))
        if not np.isfinite(std).all():
            raise InputError(
                f"The data has values from {self.low.min():.3g} to {self.high.max():.3g}, whose "
                "squares overflow. Convert it to other units."
            )
        low, high = (self.low, self.high) if self.count else (self.mean, self.mean)
        return Moments(
            mean=self.mean.tolist(), std=std.tolist(), low=low.tolist(), high=high.tolist()
        )
