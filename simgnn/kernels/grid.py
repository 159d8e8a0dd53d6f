"""A U-Net on the occupied cells of successively coarser grids, with no spatial normalization.

Down: scatter to a grid, divide by the grid node's mass plus 1, and add a ReLU convolution.
Up: interpolate from the coarser grid, add the skip connection, and add another convolution.
Each increment is scaled by `occupancy` = mass / (mass + 1), so that the output stays continuous
when a grid node appears.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from simgnn.jit import get_thread_count
from simgnn.kernels.cpu import grid as cpu_grid
from simgnn.kernels.dispatch import is_fusable, to_numpy


@dataclass(frozen=True, eq=False)
class Level:
    """One grid level. See `geometry.grid.GridLevel`."""

    corners: Tensor  # [points, 2**dim]
    weights: Tensor  # [points, 2**dim]
    neighbors: Tensor  # [grid nodes, 3**dim]


def apply_grid_unet(
    values: Tensor,  # [points, channels]; channels is a multiple of 16
    levels: Sequence[Level],  # finest first
    filters: Tensor,  # [2 levels - 1, 3**dim * channels, channels] in the order they are applied
    fused: bool = True,
) -> Tensor:  # [points, channels]
    """Apply the U-Net. Level weights that require gradients select the torch reference."""
    if fused and is_fusable(values) and not levels[0].weights.requires_grad:
        return _FusedGridUNet.apply(values, filters, levels)

    def scatter_to_grid(values: Tensor, level: Level) -> Tensor:
        contributions = (values[:, None] * level.weights[..., None]).flatten(0, 1)
        grid = values.new_zeros(len(level.neighbors), values.shape[1])
        return grid.index_add(0, level.corners.long().flatten(), contributions)

    def interpolate_from_grid(values: Tensor, level: Level) -> Tensor:
        return (values[level.corners.long()] * level.weights[..., None]).sum(1)

    def apply_convolution(values: Tensor, level: Level, taps: Tensor) -> Tensor:
        padded = functional.pad(values, (0, 0, 0, 1))  # a zero row for index -1
        return (padded[level.neighbors.long()].flatten(1) @ taps).relu()

    occupancy, skips = values.new_ones(len(values), 1), []
    for level_index, level in enumerate(levels):
        mass = scatter_to_grid(occupancy, level)
        values, occupancy = scatter_to_grid(values, level) / (mass + 1), mass / (mass + 1)
        values = values + occupancy * apply_convolution(values, level, filters[level_index])
        skips.append((values, occupancy))
    for level_index in reversed(range(len(levels) - 1)):
        skip, occupancy = skips[level_index]
        values = skip + occupancy * interpolate_from_grid(values, levels[level_index + 1])
        values = values + occupancy * apply_convolution(
            values, levels[level_index], filters[-1 - level_index]
        )
    return interpolate_from_grid(values, levels[0])


class _FusedGridUNet(torch.autograd.Function):
    """Operates on NumPy arrays, because torch's per-call overhead dominates on such small grids."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, filters: Tensor, levels: Sequence[Level]) -> Tensor:
        values, taps, level_count = to_numpy(points), to_numpy(filters), len(levels)
        transfers = [(to_numpy(level.corners), to_numpy(level.weights)) for level in levels]
        neighbors = [to_numpy(level.neighbors) for level in levels]
        occupancy = [np.ones((len(values), 1), values.dtype)]  # of the points, then each grid
        activations: list[tuple[np.ndarray, np.ndarray]] = []  # input and output per convolution

        def apply_convolution(values: np.ndarray, level_index: int) -> np.ndarray:
            out, pre_activation = np.empty_like(values), np.empty_like(values)
            arrays = values, taps[len(activations)], occupancy[level_index + 1], pre_activation, out
            cpu_grid.convolve_forward(get_thread_count(), neighbors[level_index], arrays)
            activations.append((values, pre_activation))
            return out

        skips = []
        for level_index, (corners, weights) in enumerate(transfers):
            grid_node_count = len(neighbors[level_index])
            corner_mass = (weights * occupancy[-1]).ravel()
            mass = np.bincount(corners.ravel(), corner_mass, grid_node_count)[:, None]
            occupancy.append((mass / (mass + 1)).astype(values.dtype))
            values = cpu_grid.scatter_to_grid(values, corners, weights, grid_node_count)
            values = apply_convolution(values * (1 - occupancy[-1]), level_index)
            skips.append(values)
        for level_index in reversed(range(level_count - 1)):
            coarse = cpu_grid.interpolate_from_grid(values, *transfers[level_index + 1])
            coarse *= occupancy[level_index + 1]
            values = apply_convolution(skips[level_index] + coarse, level_index)
        ctx.save_for_backward(filters)
        ctx.arrays = neighbors, transfers, occupancy, activations
        return torch.from_numpy(cpu_grid.interpolate_from_grid(values, *transfers[0]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (filters,), (neighbors, transfers, occupancy, activations) = ctx.saved_tensors, ctx.arrays
        channel_count = d_out.shape[1]
        level_count = len(neighbors)
        thread_count = get_thread_count()

        def flip_filters(taps: Tensor) -> Tensor:
            """Return the filters of the transposed convolution. Adjacency is symmetric."""
            matrices = taps.view(len(taps), -1, channel_count, channel_count)
            return matrices.flip(1).mT.reshape(taps.shape)

        taps = to_numpy(flip_filters(filters))
        d_taps = np.zeros((len(taps), thread_count, *taps.shape[1:]), taps.dtype)

        def backpropagate_convolution(
            gradient: np.ndarray, level_index: int, filter_index: int
        ) -> np.ndarray:
            values, pre_activation = activations[filter_index]
            d_pre_activation = gradient * occupancy[level_index + 1] * (pre_activation > 0)
            out = gradient.copy()
            arrays = d_pre_activation, taps[filter_index], values, out
            cpu_grid.convolve_backward(neighbors[level_index], arrays, d_taps[filter_index])
            return out

        gradient = cpu_grid.scatter_to_grid(to_numpy(d_out), *transfers[0], len(occupancy[1]))
        d_skips = []
        for level_index in range(level_count - 1):
            d_skips.append(backpropagate_convolution(gradient, level_index, -1 - level_index))
            fine = occupancy[level_index + 1] * d_skips[-1]
            gradient = cpu_grid.scatter_to_grid(
                fine, *transfers[level_index + 1], len(occupancy[level_index + 2])
            )
        for level_index in reversed(range(level_count)):
            gradient = backpropagate_convolution(gradient, level_index, level_index)
            gradient *= 1 - occupancy[level_index + 1]
            gradient = cpu_grid.interpolate_from_grid(gradient, *transfers[level_index])
            if level_index:
                gradient += d_skips[level_index - 1]
        return torch.from_numpy(gradient), flip_filters(torch.from_numpy(d_taps).sum(1)), None
