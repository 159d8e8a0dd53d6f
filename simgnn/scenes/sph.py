"""Weakly compressible SPH (Adami et al. 2013) in the periodic unit square, in numba.

The equations are JAX-SPH's: a quintic kernel one spacing wide, density by summation, pressure
linear in density, and semi-implicit Euler steps. The rest density is 1.

For speed, each pair is listed once, in a Verlet list over particles sorted by cell. Positions and
velocities are float64, and sums over pairs are float32.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simgnn.errors import InputError
from simgnn.jit import compile_kernel

_SUPPORT = 3.0  # spacings
_SKIN = 0.25  # spacings
_PAIRS_PER_PARTICLE = 32  # neighbor list capacity; a uniform fluid needs 17
_QUINTIC_AREA = 478 * math.pi / 7  # the integral of the unnormalized kernel

float32 = np.float32


class Fluid(NamedTuple):
    """The constants of a simulation."""

    spacing: float
    viscosity: float
    sound_speed: float
    time_step: float  # seconds
    transport: bool = False  # also advect by a background pressure that regularizes the spacing


@dataclass(frozen=True)
class State:
    """The particle state at one time."""

    position: np.ndarray  # [particles, 2]
    velocity: np.ndarray  # [particles, 2], per second
    # Transport velocity minus velocity. It is zero without `Fluid.transport`.
    drift: np.ndarray  # [particles, 2]


def run_steps(state: State, fluid: Fluid, step_count: int) -> State:
    """Return the state after `step_count` steps, with the particle order preserved."""
    particles = np.hstack([state.position, state.velocity, state.drift], dtype=np.float64)
    particle_count = len(particles)
    original_indices = np.arange(particle_count)
    row_offsets = np.empty(particle_count + 1, np.uint32)
    # The search writes each candidate before testing it, so reserve `particle_count` extra entries.
    neighbors = np.empty((_PAIRS_PER_PARTICLE + 1) * particle_count, np.uint32)
    pair_data = np.empty((4, len(neighbors)), float32)
    while step_count:
        particles[:, :2] %= 1.0
        is_subsonic = (np.abs(particles[:, 2:]) < fluid.sound_speed).all()
        is_stable = is_subsonic and np.isfinite(particles).all()
        if is_stable:
            cutoff = (_SUPPORT + _SKIN) * fluid.spacing
            order, cell_offsets = _sort_by_cell(particles, int(1 / cutoff))
            particles = particles.take(order, axis=0)
            original_indices = original_indices.take(order)
        if not is_stable or not _build_neighbor_list(
            particles, cell_offsets, cutoff, row_offsets, neighbors
        ):
            raise InputError(
                f"The SPH simulation became unstable. Increase viscosity ({fluid.viscosity:g}) "
                "or side."
            )
        step_count -= _run_until_rebuild(
            particles, row_offsets, neighbors, pair_data, fluid, step_count
        )
    result = np.empty_like(particles)
    result[original_indices] = particles
    return State(result[:, :2] % 1.0, result[:, 2:4], result[:, 4:])


@compile_kernel()
def _sort_by_cell(particles: np.ndarray, cells_per_side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the permutation [particles] that sorts by cell, and cell offsets [cells + 1]."""
    cell_index = np.empty(len(particles), np.int64)
    cell_offsets = np.zeros(cells_per_side * cells_per_side + 1, np.int64)
    for p in range(len(particles)):
        column, row = int(particles[p, 0] * cells_per_side), int(particles[p, 1] * cells_per_side)
        cell_index[p] = min(row, cells_per_side - 1) * cells_per_side + min(
            column, cells_per_side - 1
        )
        cell_offsets[cell_index[p]] += 1
    for cell in range(cells_per_side * cells_per_side):
        cell_offsets[cell + 1] += cell_offsets[cell]
    order = np.empty(len(particles), np.int64)
    for p in range(len(particles)):
        cell_offsets[cell_index[p]] -= 1
        order[cell_offsets[cell_index[p]]] = p
    return order, cell_offsets


@compile_kernel()
def _build_neighbor_list(
    particles: np.ndarray,  # [particles, 6] sorted by cell
    cell_offsets: np.ndarray,
    cutoff: float,
    row_offsets: np.ndarray,  # [particles + 1] output: index of each particle's first pair
    neighbors: np.ndarray,  # [capacity] output: each pair's second particle
) -> bool:
    """List each pair within `cutoff` once. Return False if clustering overflows `neighbors`."""
    cells_per_side = int(math.sqrt(len(cell_offsets)))
    pair_count = row_offsets[0] = 0
    for cell in range(cells_per_side * cells_per_side):
        for p in range(cell_offsets[cell], cell_offsets[cell + 1]):
            if pair_count + len(particles) > len(neighbors):
                return False
            for stencil_index in range(4, 9):  # this cell and four of its eight neighbors
                column = cell % cells_per_side + stencil_index % 3 - 1
                row = cell // cells_per_side + stencil_index // 3 - 1
                x = particles[p, 0] - column // cells_per_side
                y = particles[p, 1] - row // cells_per_side
                neighbor_cell = row % cells_per_side * cells_per_side + column % cells_per_side
                begin = p + 1 if stencil_index == 4 else cell_offsets[neighbor_cell]
                for q in range(np.uint64(begin), np.uint64(cell_offsets[neighbor_cell + 1])):
                    neighbors[np.uint64(pair_count)] = q
                    squared_distance = (x - particles[q, 0]) ** 2 + (y - particles[q, 1]) ** 2
                    pair_count += squared_distance < cutoff**2
            row_offsets[p + 1] = pair_count
    return True


@compile_kernel()
def _run_until_rebuild(
    particles: np.ndarray,  # [particles, 6] position, velocity and drift, updated in place
    row_offsets: np.ndarray,
    neighbors: np.ndarray,
    pair_data: np.ndarray,  # [4, capacity] scratch: offset x and y, kernel, slope / distance
    fluid: Fluid,
    step_count: int,
) -> int:
    """Run up to `step_count` steps, until the neighbor list may be stale. Return the number run."""
    particle_count = len(particles)
    # Columns: velocity x and y, drift x and y, density, pressure, (volume / mass)^2.
    values = np.empty((particle_count, 8), float32)
    # Columns: acceleration x and y, then the acceleration from a unit background pressure.
    sums = np.empty((particle_count, 4), float32)
    displacement = np.zeros((particle_count, 2))
    for step in range(step_count):
        _compute_pair_data(particles, row_offsets, neighbors, pair_data, fluid.spacing)
        _sum_density(row_offsets, neighbors, pair_data[2], values)
        for p in range(particle_count):
            for a in range(4):
                values[p, a], sums[p, a] = particles[p, 2 + a], 0.0
            values[p, 5] = fluid.sound_speed**2 * (values[p, 4] - 1)
            values[p, 6] = 1 / values[p, 4] ** 2
        _sum_forces(row_offsets, neighbors, pair_data, values, float32(fluid.viscosity), sums)
        if fluid.transport:
            _sum_transport(row_offsets, neighbors, pair_data, values, sums)

        max_squared_displacement = 0.0
        for p in range(particle_count):
            for a in range(2):
                particles[p, 2 + a] += fluid.time_step * sums[p, a]
                particles[p, 4 + a] = fluid.time_step / 2 * fluid.sound_speed**2 * sums[p, 2 + a]
                increment = fluid.time_step * (particles[p, 2 + a] + particles[p, 4 + a])
                particles[p, a] += increment
                displacement[p, a] += increment
            max_squared_displacement = max(
                max_squared_displacement, displacement[p, 0] ** 2 + displacement[p, 1] ** 2
            )
        if max_squared_displacement > (_SKIN * fluid.spacing / 2) ** 2:
            return step + 1
    return step_count


@compile_kernel()
def _compute_pair_data(
    particles: np.ndarray,
    row_offsets: np.ndarray,
    neighbors: np.ndarray,
    pair_data: np.ndarray,
    spacing: float,
) -> None:
    """Compute each pair's offset, kernel and kernel slope / distance, the last two times mass."""
    dx, dy, weight, slope = pair_data[0], pair_data[1], pair_data[2], pair_data[3]
    # The box is 2^32 fixed-point units wide, so integer overflow gives the minimum image.
    fixed_point = np.empty((len(particles), 2), np.int32)
    for p in range(len(particles)):
        for a in range(2):
            fixed_point[p, a] = np.int64(particles[p, a] * 2.0**32)
    offset_x, offset_y = dx.view(np.int32), dy.view(np.int32)
    for p in range(len(particles)):
        x, y = fixed_point[p, 0], fixed_point[p, 1]
        for pair in range(row_offsets[p], row_offsets[p + 1]):
            q = neighbors[np.uint64(pair)]
            offset_x[np.uint64(pair)] = x - fixed_point[q, 0]
            offset_y[np.uint64(pair)] = y - fixed_point[q, 1]

    # The arithmetic is in a separate loop without gathers, so that it vectorizes.
    resolution, zero, inverse_spacing = float32(2.0**-32), float32(0), float32(1 / spacing)
    weight_scale, slope_scale = float32(1 / _QUINTIC_AREA), float32(-5 / _QUINTIC_AREA / spacing)
    for pair in range(row_offsets[len(particles)]):
        x_length = resolution * float32(float32(dx[pair]).view(np.int32))
        y_length = resolution * float32(float32(dy[pair]).view(np.int32))
        distance = np.sqrt(x_length * x_length + y_length * y_length)
        outer = max(float32(3) - distance * inverse_spacing, zero)
        middle, inner = max(outer - float32(1), zero), max(outer - float32(2), zero)
        outer4 = (outer * outer) * (outer * outer)
        middle4 = float32(-6) * (middle * middle) * (middle * middle)
        inner4 = float32(15) * (inner * inner) * (inner * inner)
        dx[pair], dy[pair] = x_length, y_length
        weight[pair] = weight_scale * (outer4 * outer + middle4 * middle + inner4 * inner)
        slope[pair] = slope_scale * (outer4 + middle4 + inner4) / (distance + resolution)


@compile_kernel()
def _sum_density(
    row_offsets: np.ndarray, neighbors: np.ndarray, weight: np.ndarray, values: np.ndarray
) -> None:
    for p in range(len(values)):
        values[p, 4] = 66 / _QUINTIC_AREA  # self-contribution
    for p in range(len(values)):
        total = float32(0)
        for pair in range(np.uint64(row_offsets[p]), np.uint64(row_offsets[p + 1])):
            total += weight[pair]
            values[neighbors[pair], 4] += weight[pair]
        values[p, 4] += total


@compile_kernel()
def _sum_forces(
    row_offsets: np.ndarray,
    neighbors: np.ndarray,
    pair_data: np.ndarray,
    values: np.ndarray,
    viscosity: float,
    sums: np.ndarray,
) -> None:
    """Sum pressure and viscous accelerations: Adami's equation 8 without its transport term."""
    dx, dy, slope = pair_data[0], pair_data[1], pair_data[3]
    for p in range(len(values)):
        u, v = values[p, 0], values[p, 1]
        density, pressure, volume = values[p, 4], values[p, 5], values[p, 6]
        total_x = total_y = float32(0)
        for pair in range(np.uint64(row_offsets[p]), np.uint64(row_offsets[p + 1])):
            q = neighbors[pair]
            pair_pressure = (values[q, 4] * pressure + density * values[q, 5]) / (
                density + values[q, 4]
            )
            scale = (volume + values[q, 6]) * slope[pair]
            x = scale * (viscosity * (u - values[q, 0]) - pair_pressure * dx[pair])
            y = scale * (viscosity * (v - values[q, 1]) - pair_pressure * dy[pair])
            total_x, total_y = total_x + x, total_y + y
            sums[q, 0] -= x
            sums[q, 1] -= y
        sums[p, 0] += total_x
        sums[p, 1] += total_y


@compile_kernel()
def _sum_transport(
    row_offsets: np.ndarray,
    neighbors: np.ndarray,
    pair_data: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the drift's momentum flux (equation 8) and the background pressure (equation 13)."""
    dx, dy, slope = pair_data[0], pair_data[1], pair_data[3]
    for p in range(len(values)):
        u, v, drift_x, drift_y = values[p, 0], values[p, 1], values[p, 2], values[p, 3]
        density, volume = values[p, 4], values[p, 6]
        total_x = total_y = background_x = background_y = float32(0)
        for pair in range(np.uint64(row_offsets[p]), np.uint64(row_offsets[p + 1])):
            q = neighbors[pair]
            scale = (volume + values[q, 6]) * slope[pair]
            x, y = scale * dx[pair], scale * dy[pair]
            weight_p = float32(0.5) * density * (drift_x * x + drift_y * y)
            weight_q = float32(0.5) * values[q, 4] * (values[q, 2] * x + values[q, 3] * y)
            flux_x = weight_p * u + weight_q * values[q, 0]
            flux_y = weight_p * v + weight_q * values[q, 1]
            total_x, total_y = total_x + flux_x, total_y + flux_y
            background_x, background_y = background_x - x, background_y - y
            sums[q, 0] -= flux_x
            sums[q, 1] -= flux_y
            sums[q, 2] += x
            sums[q, 3] += y
        sums[p, 0] += total_x
        sums[p, 1] += total_y
        sums[p, 2] += background_x
        sums[p, 3] += background_y
