"""Random initial conditions: non-overlapping particle blocks and obstacles in a box."""

import math
from dataclasses import dataclass

import numpy as np

from simgnn.errors import InputError
from simgnn.scenes.obstacles import (
    Obstacles,
    find_nearest_surface,
    make_lattice,
    pad_to_3d,
    sample_surface,
)

JITTER = 0.15  # in spacings; breaks the lattice symmetry with a negligible density change
_OBSTACLE_CLEARANCE = 4  # in spacings; prevents particles from jamming in a gap
_MAX_ATTEMPTS = 200


@dataclass(frozen=True)
class InitialConditions:
    """The initial geometry of one trajectory."""

    blocks: list[np.ndarray]  # each [particles, dim]
    obstacles: Obstacles
    surface: np.ndarray  # [points, dim] static particles that represent the obstacles


def sample_initial_conditions(
    size: np.ndarray,  # [dim]
    spacing: float,
    volume_range: tuple[float, float],
    max_obstacle_count: int,
    margin: float,  # fraction of each horizontal side left empty at both ends
    rng: np.random.Generator,
) -> InitialConditions:
    """Sample up to `max_obstacle_count` obstacles and one or two blocks.

    The total volume of the blocks is within `volume_range`.
    """
    dim = len(size)
    low = margin * size * (np.arange(dim) != 1)
    for attempt in range(_MAX_ATTEMPTS):
        # Reuse the counts for 20 attempts; otherwise rejection would bias toward low counts.
        if attempt % 20 == 0:
            block_count, obstacle_count = rng.integers(1, 3), rng.integers(max_obstacle_count + 1)
        weights = rng.uniform(1, 2, block_count)
        volumes = rng.uniform(*volume_range) * weights / weights.sum()
        obstacles, obstacle_list = Obstacles.make_empty(), []
        for _ in range(obstacle_count):
            obstacle = _sample_obstacle(low, size - low, spacing, obstacles, rng)
            if obstacle is not None:
                obstacles = obstacles.concatenate_with(obstacle)
                obstacle_list.append(obstacle)
        blocks: list[np.ndarray] = []
        for block_volume in volumes:
            block = _sample_block(low, size - low, spacing, block_volume, obstacles, blocks, rng)
            if block is None:
                break
            blocks.append(block)
        else:
            surfaces = [sample_surface(obstacle, spacing, dim) for obstacle in obstacle_list]
            return InitialConditions(
                blocks, obstacles, np.concatenate([np.zeros((0, dim)), *surfaces])
            )
    raise InputError(
        f"Blocks with a volume of {volume_range[0]:g} to {volume_range[1]:g} do not fit a box "
        f"of size {size.tolist()}. Increase size, or decrease volume or obstacles."
    )


def _sample_obstacle(
    low: np.ndarray,  # [dim]
    high: np.ndarray,  # [dim]
    spacing: float,
    existing_obstacles: Obstacles,
    rng: np.random.Generator,
) -> Obstacles | None:
    """Sample a sphere or a ramp in the lower half of the box, in the path of falling material."""
    dim, scale = len(low), (high - low).min()
    for _ in range(_MAX_ATTEMPTS):
        # Material on the two sides of a thinner obstacle would share grid nodes.
        half_extents, radius = np.zeros(3), 1.5 * spacing
        if rng.random() < 0.5:
            radius = max(2.5 * spacing, rng.uniform(0.07, 0.14) * scale)
        else:
            half_extents[0:dim:2] = rng.uniform(0.1, 0.2, dim - 1) * scale
        tilt = math.radians(rng.uniform(15, 45))
        heading = rng.uniform(0, 2 * math.pi)
        horizontal = np.array([math.cos(heading), 0, math.sin(heading) * (dim - 2)])
        horizontal /= np.linalg.norm(horizontal)
        slope = math.cos(tilt) * horizontal + [0, math.sin(tilt), 0]
        lateral = np.cross(horizontal, [0, 1, 0])
        axes = np.stack([slope, np.cross(lateral, slope), lateral])
        obstacle = Obstacles(np.zeros((1, 3)), axes[None], half_extents[None], np.array([radius]))

        padded_extents = obstacle.compute_half_bounds()[0, :dim] + _OBSTACLE_CLEARANCE * spacing
        min_center, max_center = low + padded_extents, high - padded_extents
        max_center[1] = min(max_center[1], max(min_center[1], 0.4 * high[1]))
        if (min_center > max_center).any():
            continue
        center = rng.uniform(min_center, max_center)
        is_separated = (
            np.abs(existing_obstacles.center[:, :dim] - center)
            > existing_obstacles.compute_half_bounds()[:, :dim] + padded_extents
        )
        if is_separated.any(axis=1).all():
            return obstacle._replace(center=pad_to_3d(center[None]))
    return None


def _sample_block(
    low: np.ndarray,  # [dim]
    high: np.ndarray,  # [dim]
    spacing: float,
    volume: float,
    obstacles: Obstacles,
    existing_blocks: list[np.ndarray],  # each [particles, dim]
    rng: np.random.Generator,
) -> np.ndarray | None:  # [particles, dim]
    for _ in range(_MAX_ATTEMPTS // 10):
        aspect = np.exp(rng.uniform(-0.35, 0.35, len(low)))
        side_lengths = aspect * (volume / aspect.prod()) ** (1 / len(low))
        lattice_shape = np.maximum(np.round(side_lengths / spacing), 1).astype(int)
        free_length = high - low - lattice_shape * spacing
        if (free_length < 0).any():
            continue
        corner = low + rng.uniform(0, free_length)
        padded_low, padded_high = corner - spacing, corner + (lattice_shape + 1) * spacing
        if any(
            ((padded_low < block.max(0)) & (block.min(0) < padded_high)).all()
            for block in existing_blocks
        ):
            continue
        points = corner + spacing * make_lattice(lattice_shape)
        if find_nearest_surface(obstacles, pad_to_3d(points))[:, 3].min() > spacing:
            return points + spacing * rng.uniform(-JITTER, JITTER, points.shape)
    return None
