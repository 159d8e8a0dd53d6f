"""Building the long-range path's grids around a batch of points."""

import numpy as np
import torch
from torch import Tensor

from simgnn.geometry import grid
from simgnn.kernels import torch_search
from simgnn.kernels.dispatch import has_cpu_kernel, to_numpy
from simgnn.kernels.grid import Level


def build_grid_levels(
    coordinates: Tensor,  # [points, dim] float64, in cells of the finest grid
    cell_counts: Tensor,  # [graphs, dim] int64, along each periodic axis; 0 on the others
    graph_index: Tensor,  # [points]
    level_count: int,
    dtype: torch.dtype,  # of the weights
) -> list[Level]:
    """Build `level_count` grids for each graph, each with cells twice as wide as the last."""
    arguments = coordinates.detach(), cell_counts, graph_index
    if has_cpu_kernel(coordinates):
        points, counts, graphs = map(to_numpy, arguments)
        levels = _build_levels_with_numba(points, counts, graphs, level_count, dtype)
    else:
        levels = _build_levels_with_torch(*arguments, level_count, dtype)
    if coordinates.requires_grad:
        weights = torch_search.compute_linear_weights(coordinates).to(dtype)
        levels[0] = Level(levels[0].corners, weights, levels[0].neighbors)
    return levels


def _build_levels_with_numba(
    coordinates: np.ndarray,
    cell_counts: np.ndarray,
    graph_index: np.ndarray,
    level_count: int,
    dtype: torch.dtype,
) -> list[Level]:
    levels = []
    for _ in range(level_count):
        level, cells, graph_index = grid.build_grid(coordinates, cell_counts, graph_index)
        corners, weights, neighbors = map(torch.from_numpy, vars(level).values())
        levels.append(Level(corners, weights.to(dtype), neighbors))
        coordinates, cell_counts = cells / 2, cell_counts // 2
    return levels


def _build_levels_with_torch(
    coordinates: Tensor,
    cell_counts: Tensor,
    graph_index: Tensor,
    level_count: int,
    dtype: torch.dtype,
) -> list[Level]:
    levels = []
    for _ in range(level_count):
        corners, weights, neighbors, cells, graph_index = torch_search.build_grid(
            coordinates, cell_counts, graph_index
        )
        levels.append(Level(corners, weights.to(dtype), neighbors))
        coordinates, cell_counts = cells.double() / 2, cell_counts // 2
    return levels
