"""Parameter initialization, the MLP and input normalization.

Every parameter is a matrix or a stack of matrices, so the optimizer treats them uniformly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from simgnn.data.statistics import Moments
from simgnn.kernels.mlp import apply_mlp
from simgnn.kernels.normalization import normalize_inputs


@dataclass(frozen=True)
class ParameterFactory:
    """Creates parameters from one random generator, and carries the options shared by modules."""

    generator: torch.Generator
    fused: bool = True
    triton: bool = False
    aggregation: str | None = None

    def create_matrix(self, input_width: int, output_width: int, gain: float = 1.0) -> nn.Parameter:
        """Sample a truncated normal with variance `gain**2 / input_width`, as in the papers."""
        values = nn.init.trunc_normal_(
            torch.empty(input_width, output_width), generator=self.generator
        )
        return nn.Parameter(values * gain / input_width**0.5)

    def create_layer(self, input_width: int, output_width: int, gain: float = 1.0) -> nn.Parameter:
        """Return [input_width + 1, output_width]: a weight matrix, then a row of zero biases."""
        weights = self.create_matrix(input_width, output_width, gain).data
        return nn.Parameter(torch.cat([weights, torch.zeros(1, output_width)]))


class MLP(nn.Module):
    """ReLU between layers, and optionally a LayerNorm after the last."""

    def __init__(
        self, factory: ParameterFactory, sizes: Sequence[int], norm: bool = False, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.fused = factory.fused
        hidden = [
            factory.create_layer(input_width, output_width)
            for input_width, output_width in pairwise(sizes[:-1])
        ]
        self.layers = nn.ParameterList([*hidden, factory.create_layer(sizes[-2], sizes[-1], gain)])
        gain_and_bias = torch.stack([torch.ones(sizes[-1]), torch.zeros(sizes[-1])])
        self.norm = nn.Parameter(gain_and_bias) if norm else None

    def forward(self, rows: Tensor) -> Tensor:  # [rows, inputs] -> [rows, outputs]
        return apply_mlp(rows, list(self.layers), self.norm, self.fused)


class InputNormalizer(nn.Module):
    """Standardizes each channel with statistics measured once on training samples."""

    mean: Tensor
    scale: Tensor

    def __init__(self, channel_count: int, compress: bool, fused: bool) -> None:
        super().__init__()
        self.compress, self.fused = compress, fused
        self.register_buffer("mean", torch.zeros(channel_count))
        self.register_buffer("scale", torch.ones(channel_count))

    def fit(self, moments: Moments) -> None:
        """Set the mean and scale from `moments`.

        Inputs are dimensionless, so a deviation under 1e-5 is rounding error and is not scaled.
        """
        self.mean.copy_(torch.tensor(moments.mean))
        self.scale.copy_(torch.tensor([1 / std if std > 1e-5 else 1.0 for std in moments.std]))

    def forward(self, rows: Tensor) -> Tensor:  # [rows, channels], in and out
        if self.compress:
            return normalize_inputs(rows, self.mean, self.scale, self.fused)
        return (rows - self.mean) * self.scale
