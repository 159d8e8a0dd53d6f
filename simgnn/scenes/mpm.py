"""MLS-MPM (Hu et al. 2018) for water and sand in a closed box, in 2D and 3D.

Gravity points along -y, and stresses are divided by the rest density. Arrays have three coordinates
in 2D too. The kernels take the dimension from the length of the tuple `cell_size`, a compile-time
constant in numba, so the loops are unrolled for each dimension.

Grid nodes are at cell centers, with one layer of ghost nodes outside each wall.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simgnn.errors import InputError
from simgnn.jit import compile_kernel
from simgnn.scenes.obstacles import Obstacles, find_nearest_surface, make_lattice, pad_to_3d
from simgnn.scenes.particle_shifting import shift_particles

_STEPS_PER_SHIFT = 6
_DENSITY_TOLERANCE = 0.02  # the approximate noise of the grid's density estimate
_MAX_STEPS_PER_FRAME = 100_000


@dataclass(frozen=True)
class Material:
    """Material constants. Water sets `viscosity`, and sand sets `friction_angle`."""

    sound_speed: float
    viscosity: float = 0.0  # kinematic
    friction_angle: float = 0.0  # degrees
    floor_friction: float = 0.0  # Coulomb coefficient; other walls and obstacles are frictionless


class _Constants(NamedTuple):
    time_step: float  # seconds
    gravity: float
    sound_speed: float
    bulk_viscosity: float
    viscosity: float
    shear_modulus: float
    cone_slope: float  # maximum deviatoric stress norm / pressure
    floor_friction: float
    density_relaxation: float  # fraction of the density error removed per step
    volume_fraction: float  # particle volume / cell volume


class _Particles(NamedTuple):
    position: np.ndarray  # [particles, 3]
    velocity: np.ndarray  # [particles, 3]
    gradient: np.ndarray  # [particles, 3, 3] of the velocity: APIC's affine matrix
    density: np.ndarray  # [particles] relative to the rest density
    shear: np.ndarray  # [particles, 3, 3] elastic deviatoric stress
    stress: np.ndarray  # [particles, 3, 3]


def simulate_frames(
    position: np.ndarray,  # [particles, dim]
    velocity: np.ndarray,  # [particles, dim], per second
    material: Material,
    obstacles: Obstacles,
    *,
    size: np.ndarray,  # [dim]; the box starts at the origin
    spacing: float,
    gravity: float,
    dt: float,
    frame_count: int,
) -> np.ndarray:  # [frames, particles, dim] float32
    """Return the positions in each frame. Frame 0 is `position`."""
    particle_count, dim = position.shape
    cell_counts = np.maximum(np.round(size / (2 * spacing)), 2).astype(int)
    cell_size = size / cell_counts
    constants = _compute_constants(material, cell_size, spacing, gravity, dt)
    shifts_per_frame = round(dt / constants.time_step / _STEPS_PER_SHIFT)

    matrices = np.zeros((3, particle_count, 3, 3))
    particles = _Particles(
        pad_to_3d(position),
        pad_to_3d(velocity),
        matrices[0],
        np.ones(particle_count),
        matrices[1],
        matrices[2],
    )
    # Velocities lag positions by half a step, which makes free fall exact.
    particles.velocity[:, 1] += gravity * constants.time_step / 2
    shape = (*(cell_counts + 2), 1)[:3]
    grid = np.zeros((*shape, 4))
    surface = find_nearest_surface(
        obstacles, pad_to_3d((make_lattice(cell_counts + 2) - 1) * cell_size)
    )
    normal = np.where(surface[:, 3:] < 0, surface[:, :3], 0.0).reshape(*shape, 3)
    cell_size_tuple = tuple(cell_size.tolist())

    positions = np.empty((frame_count, particle_count, dim), np.float32)
    positions[0] = position
    for frame in range(1, frame_count):
        for _ in range(shifts_per_frame):
            if not _run_substeps(particles, grid, normal, cell_size_tuple, constants):
                raise InputError(
                    f"The simulation became unstable before frame {frame}: particles exceeded "
                    f"sound_speed={material.sound_speed:g}. Increase sound_speed."
                )
            shift_particles(
                particles.position, obstacles, size, spacing, dt / shifts_per_frame, gravity
            )
        positions[frame] = particles.position[:, :dim]
    return positions


def _compute_constants(
    material: Material, cell_size: np.ndarray, spacing: float, gravity: float, dt: float
) -> _Constants:
    dim = len(cell_size)
    min_cell_size = float(cell_size.min())
    sound_speed = float(material.sound_speed)
    # This value damps sound waves within one or two frames, and does not resist isochoric flow.
    bulk_viscosity = 0.75 * sound_speed * min_cell_size
    # An isolated particle has the stiffest mode, with this wave number.
    wave_number = 2 * math.sqrt(dim) / min_cell_size
    damping = (bulk_viscosity + 2 * material.viscosity) * wave_number**2 / 2
    max_time_step = 1.8 / (damping + math.hypot(damping, sound_speed * wave_number))
    if dt > _MAX_STEPS_PER_FRAME * max_time_step:
        raise InputError(
            f"A frame would take {dt / max_time_step:.3g} solver steps (limit: "
            f"{_MAX_STEPS_PER_FRAME:,}). Decrease dt, sound_speed or viscosity, "
            "or increase spacing."
        )
    time_step = dt / (math.ceil(dt / max_time_step / _STEPS_PER_SHIFT) * _STEPS_PER_SHIFT)
    sine = math.sin(math.radians(material.friction_angle))
    return _Constants(
        time_step=time_step,
        gravity=float(gravity),
        sound_speed=sound_speed,
        bulk_viscosity=bulk_viscosity,
        viscosity=float(material.viscosity),
        shear_modulus=0.4 * sound_speed**2,
        cone_slope=dim * math.sqrt(2 / 3) * 2 * sine / (3 - sine),  # Klar et al. 2016
        floor_friction=float(material.floor_friction),
        density_relaxation=0.5 * time_step * math.sqrt(gravity / spacing),
        volume_fraction=float(spacing**dim / cell_size.prod()),
    )


@compile_kernel()
def _run_substeps(
    particles: _Particles,
    grid: np.ndarray,  # [x, y, z, 4] momentum and mass, then velocity and density
    normal: np.ndarray,  # [x, y, z, 3] of the obstacle at a node; zero elsewhere
    cell_size: tuple[float, ...],
    constants: _Constants,
) -> bool:
    """Run the steps between two particle shifts. Return False if they were unstable."""
    for _ in range(_STEPS_PER_SHIFT):
        _update_stress(particles, cell_size, constants)
        _scatter_to_grid(particles, grid, cell_size, constants)
        _update_nodes(grid, normal, constants)
        for axis in range(len(cell_size)):
            _collide_with_walls(grid, axis, constants.floor_friction)
        if not _gather_from_grid(particles, grid, cell_size, constants):
            return False
    return True


@compile_kernel()
def _update_stress(
    particles: _Particles, cell_size: tuple[float, ...], constants: _Constants
) -> None:
    """Compute the stress: non-negative pressure, plus viscous or Drucker-Prager shear stress."""
    dim, time_step = len(cell_size), constants.time_step
    _, _, gradient, density, shear, stress = particles
    for p in range(len(density)):
        divergence = 0.0
        for a in range(dim):
            divergence += gradient[p, a, a]
        # The density may fall below 1. Separated material must then recompact before it bears load,
        # which prevents sand from gaining volume.
        density[p] *= 1 - time_step * divergence
        elastic_pressure = constants.sound_speed**2 * (density[p] - 1)
        pressure = max(elastic_pressure - constants.bulk_viscosity * divergence, 0.0)

        for a in range(dim):  # temporarily store twice the deviatoric strain rate
            for b in range(dim):
                stress[p, a, b] = gradient[p, a, b] + gradient[p, b, a]
            stress[p, a, a] -= 2 * divergence / dim
        if constants.cone_slope > 0:
            # Elastic strains are small, so the Hencky strain follows the Jaumann rate. The yield
            # cone depends only on invariants, so no singular value decomposition is needed.
            squared_norm = 0.0
            for a in range(dim):
                for b in range(dim):
                    rate = constants.shear_modulus * stress[p, a, b]
                    for c in range(dim):
                        rate += (gradient[p, a, c] - gradient[p, c, a]) * shear[p, c, b] / 2
                        rate += (gradient[p, b, c] - gradient[p, c, b]) * shear[p, c, a] / 2
                    stress[p, a, b] = shear[p, a, b] + time_step * rate
                    squared_norm += stress[p, a, b] ** 2
            scale = min(constants.cone_slope * pressure / (math.sqrt(squared_norm) + 1e-100), 1.0)
        else:
            scale = constants.viscosity * min(density[p], 1.0)
        for a in range(dim):
            for b in range(dim):
                shear[p, a, b] = stress[p, a, b] = scale * stress[p, a, b]
            stress[p, a, a] -= pressure


@compile_kernel(forceinline=True)
def _compute_stencil(
    coordinate: float, cell_size: float, node_count: int
) -> tuple[np.uint64, float, tuple[float, float, float]]:
    """Return the first of three stencil nodes on an axis, its offset and the B-spline weights."""
    # Until the next shift, a particle may be outside the box by a rounding error.
    first_node = min(max(int(coordinate / cell_size), 0), node_count - 3)
    t = min(max(coordinate / cell_size - first_node, 0.0), 1.0)
    weights = (1 - t) ** 2 / 2, 0.5 + t * (1 - t), t**2 / 2
    return np.uint64(first_node), -(t + 0.5) * cell_size, weights


@compile_kernel()
def _scatter_to_grid(
    particles: _Particles, grid: np.ndarray, cell_size: tuple[float, ...], constants: _Constants
) -> None:
    """Transfer mass, momentum and the stress impulse from the particles to `grid`."""
    dim, (position, velocity, gradient, _, _, stress) = len(cell_size), particles
    flat = grid.reshape(grid.size)
    for index in range(len(flat)):
        flat[index] = 0.0
    for p in range(len(position)):
        i0, x0, wx = _compute_stencil(position[p, 0], cell_size[0], grid.shape[0])
        j0, y0, wy = _compute_stencil(position[p, 1], cell_size[1], grid.shape[1])
        k0, z0, wz = np.uint64(0), 0.0, (1.0, 0.0, 0.0)
        if dim == 3:
            k0, z0, wz = _compute_stencil(position[p, 2], cell_size[-1], grid.shape[2])
        for a in range(dim + 1):
            # Each channel is linear in a node's offset from the particle; mass comes last.
            channel, base, sx, sy, sz = 3, constants.volume_fraction, 0.0, 0.0, 0.0
            if a < dim:
                impulse = 4 * constants.time_step
                sx = base * (gradient[p, a, 0] - impulse / cell_size[0] ** 2 * stress[p, a, 0])
                sy = base * (gradient[p, a, 1] - impulse / cell_size[1] ** 2 * stress[p, a, 1])
                if dim == 3:
                    sz = base * (gradient[p, a, 2] - impulse / cell_size[-1] ** 2 * stress[p, a, 2])
                channel, base = a, base * velocity[p, a] + sx * x0 + sy * y0 + sz * z0
            for i in range(3):
                for j in range(3):
                    row = base + sx * cell_size[0] * i + sy * cell_size[1] * j
                    for k in range(3 if dim == 3 else 1):
                        node = i0 + np.uint64(i), j0 + np.uint64(j), k0 + np.uint64(k), channel
                        grid[node] += wx[i] * wy[j] * wz[k] * (row + sz * cell_size[-1] * k)


@compile_kernel()
def _update_nodes(grid: np.ndarray, normal: np.ndarray, constants: _Constants) -> None:
    """Convert momentum to velocity, add gravity and remove velocity into obstacles."""
    nodes, normals = grid.reshape(grid.size // 4, 4), normal.reshape(grid.size // 4, 3)
    for node in range(len(nodes)):
        if nodes[node, 3] > 0:
            for a in range(3):
                nodes[node, a] /= nodes[node, 3]
            nodes[node, 1] -= constants.gravity * constants.time_step
            normal_velocity = 0.0
            for a in range(3):
                normal_velocity += nodes[node, a] * normals[node, a]
            for a in range(3):
                nodes[node, a] -= min(normal_velocity, 0.0) * normals[node, a]


@compile_kernel()
def _collide_with_walls(grid: np.ndarray, axis: int, floor_friction: float) -> None:
    """Apply a mirror boundary condition at both walls of `axis` to approaching material.

    A wall lies midway between a ghost node and its interior neighbor. Opposite normal velocities at
    the two stop particles exactly at the wall, and summing their masses completes the density.
    """
    nodes, node_count = grid.reshape(grid.size // 4, 4), grid.shape[axis]
    stride = 1
    for inner_axis in range(axis + 1, 3):
        stride *= grid.shape[inner_axis]
    for start in range(0, len(nodes), node_count * stride):
        for first_node in range(start, start + stride):
            for wall in range(2):
                inward, ghost = 1 - 2 * wall, first_node + wall * (node_count - 1) * stride
                interior = ghost + inward * stride
                if nodes[ghost, 3] == 0:
                    continue
                mass = nodes[ghost, 3] + nodes[interior, 3]
                ghost_fraction = nodes[ghost, 3] / mass
                nodes[ghost, 3] = nodes[interior, 3] = mass
                approach_speed = -inward * (nodes[ghost, axis] + nodes[interior, axis])
                if approach_speed <= 0:
                    continue
                normal_velocity = nodes[interior, axis] + inward * ghost_fraction * approach_speed
                nodes[ghost, axis] = nodes[interior, axis] = squared_norm = 0.0
                for a in range(3):
                    nodes[interior, a] += ghost_fraction * (nodes[ghost, a] - nodes[interior, a])
                    squared_norm += nodes[interior, a] ** 2
                friction = floor_friction if axis == 1 and wall == 0 else 0.0
                speed_loss = friction * 2 * ghost_fraction * (1 - ghost_fraction) * approach_speed
                tangential_scale = max(1 - speed_loss / (math.sqrt(squared_norm) + 1e-100), 0.0)
                for a in range(3):
                    nodes[ghost, a] = nodes[interior, a] = tangential_scale * nodes[interior, a]
                nodes[ghost, axis], nodes[interior, axis] = -normal_velocity, normal_velocity


@compile_kernel()
def _gather_from_grid(
    particles: _Particles, grid: np.ndarray, cell_size: tuple[float, ...], constants: _Constants
) -> bool:
    """Interpolate velocities and advect the particles. Return False if one is supersonic or NaN."""
    dim, (position, velocity, gradient, density, _, _) = len(cell_size), particles
    for p in range(len(position)):
        i0, x0, wx = _compute_stencil(position[p, 0], cell_size[0], grid.shape[0])
        j0, y0, wy = _compute_stencil(position[p, 1], cell_size[1], grid.shape[1])
        k0, z0, wz = np.uint64(0), 0.0, (1.0, 0.0, 0.0)
        if dim == 3:
            k0, z0, wz = _compute_stencil(position[p, 2], cell_size[-1], grid.shape[2])
        for a in range(dim):
            mean = mx = my = mz = 0.0  # mean and first moments, in cells from the first node
            for i in range(3):
                for j in range(3):
                    for k in range(3 if dim == 3 else 1):
                        node = i0 + np.uint64(i), j0 + np.uint64(j), k0 + np.uint64(k), a
                        term = wx[i] * wy[j] * wz[k] * grid[node]
                        mean, mx, my, mz = mean + term, mx + term * i, my + term * j, mz + term * k
            if not abs(mean) < constants.sound_speed:
                return False
            velocity[p, a] = mean
            position[p, a] += constants.time_step * mean
            gradient[p, a, 0] = 4 / cell_size[0] * (mx + mean * x0 / cell_size[0])
            gradient[p, a, 1] = 4 / cell_size[1] * (my + mean * y0 / cell_size[1])
            if dim == 3:
                gradient[p, a, 2] = 4 / cell_size[-1] * (mz + mean * z0 / cell_size[-1])

        # Density integrated from the divergence drifts, so relax it toward the grid's estimate.
        # That estimate is too low next to an empty node, where it only bounds the true density.
        mean, min_mass, max_mass = 0.0, 1.0, 0.0
        for i in range(3):
            for j in range(3):
                for k in range(3 if dim == 3 else 1):
                    mass = grid[i0 + np.uint64(i), j0 + np.uint64(j), k0 + np.uint64(k), 3]
                    mean += wx[i] * wy[j] * wz[k] * mass
                    min_mass, max_mass = min(min_mass, mass), max(max_mass, mass)
        max_density = min(mean + max(0.4 - min_mass, 0.0), max_mass)
        target_density = min(max(density[p], mean - _DENSITY_TOLERANCE), max_density)
        density[p] += constants.density_relaxation * (target_density - density[p])
    return True
