"""An explicit numba solver for elastic sheets (linear triangles) and solids (tetrahedra) in 3D.

The material is St Venant-Kirchhoff with Kelvin-Voigt damping. Sheets also have the quadratic
bending energy of Bergou et al. (2006) and aerodynamic pressure. Contact with an optional sphere is
frictionless.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from simgnn.errors import InputError
from simgnn.jit import compile_kernel


class Material(NamedTuple):
    """Material constants. For a sheet, `density` and `modulus` are per unit area."""

    density: float
    modulus: float
    poisson: float = 0.3
    relaxation: float = 0.0  # seconds: damping stress / elastic stress rate
    bending: float = 0.0  # a sheet's flexural rigidity
    bending_relaxation: float = 0.0
    drag: float = 0.0  # per second, on the velocity relative to the wind
    pressure: float = 0.0  # pressure on a sheet / squared normal air speed


class ElasticBody:
    def __init__(
        self,
        rest_position: np.ndarray,  # [nodes, 2] of a sheet, or [nodes, 3] of a solid
        cells: np.ndarray,  # [cells, 3 or 4]
        material: Material,
        is_fixed: np.ndarray,  # [nodes] bool
    ) -> None:
        dim, nu = rest_position.shape[1], material.poisson
        edge_vectors = rest_position[cells[:, 1:]] - rest_position[cells[:, :1]]
        self.volume = np.abs(np.linalg.det(edge_vectors)) / math.factorial(dim)
        inverse_edges = np.linalg.inv(edge_vectors).mT
        # [cells, corners, 3] shape function gradients; the third component is 0 for a sheet
        self.shape_gradients = np.zeros((len(cells), dim + 1, 3))
        self.shape_gradients[..., :dim] = np.concatenate(
            [-inverse_edges.sum(1, keepdims=True), inverse_edges], 1
        )
        self.cells, self.material = cells, material
        node_volume = np.bincount(cells.ravel(), np.repeat(self.volume / (dim + 1), dim + 1))
        self.inverse_mass = ~is_fixed / (material.density * node_volume)
        shear_modulus = material.modulus / (2 + 2 * nu)
        # Lamé parameters; a sheet is in plane stress.
        self.lame = 2 * shear_modulus * nu / (1 - (dim - 1) * nu), shear_modulus
        stiffness = np.einsum(
            "c,cia,cja->cij", self.volume, self.shape_gradients, self.shape_gradients
        )
        rows, columns = np.broadcast_arrays(cells[:, :, None], cells[:, None])
        laplacian = sparse.csr_array((stiffness.ravel(), (rows.ravel(), columns.ravel())))
        # The Laplacian measures curvature only at interior nodes.
        is_interior = np.abs(laplacian @ rest_position).sum(1) < 1e-9
        self.bending_matrix = (
            material.bending * (laplacian * (is_interior / node_volume)) @ laplacian
        ).tocsr()
        # Gershgorin's bound on the highest frequency, with a margin for stiffening under strain.
        bound = 1.5 * (self.lame[0] + 2 * shear_modulus) * abs(laplacian) + abs(self.bending_matrix)
        max_frequency = math.sqrt((bound.sum(1) * self.inverse_mass).max())
        bending_damping = (
            abs(self.bending_matrix).sum(1) * self.inverse_mass
        ).max() * material.bending_relaxation
        damping_ratio = (material.relaxation * max_frequency + bending_damping / max_frequency) / 2
        self.max_time_step = 2 / max_frequency * (math.hypot(1, damping_ratio) - damping_ratio)

    def simulate_frames(
        self,
        position: np.ndarray,  # [nodes, 3] in the first frame, with zero velocity
        dt: float,
        frame_count: int,
        gravity: float = 0.0,  # along -y
        wind: np.ndarray | None = None,  # [3]
        sphere: tuple[np.ndarray, float] | None = None,  # center per frame, and radius
    ) -> tuple[np.ndarray, np.ndarray]:  # [frames, nodes, 3], [frames, nodes]
        """Return the positions and the von Mises stress, averaged over each node's cells."""
        position, velocity = position.astype(np.float64), np.zeros(position.shape)
        centers, radius = sphere or (np.zeros((frame_count, 3)), 0.0)
        positions = np.empty((frame_count, *position.shape), np.float32)
        stresses, strain = np.empty(positions.shape[:2], np.float32), np.zeros((len(self.cells), 6))
        substep_count = math.ceil(dt / self.max_time_step)
        wind_velocity = np.zeros(3) if wind is None else wind
        cell_data = (self.cells, self.shape_gradients, self.volume)
        corner_count = self.cells.shape[1]
        bending_matrix = (
            self.bending_matrix.data,
            self.bending_matrix.indices.astype(np.int64),
            self.bending_matrix.indptr.astype(np.int64),
        )
        adjacent_volume = np.bincount(self.cells.ravel(), self.volume.repeat(corner_count))
        von_mises = np.zeros(len(strain))
        for frame in range(frame_count):
            if frame:
                _run_substeps(
                    position, velocity, strain, von_mises, self.inverse_mass, cell_data,
                    bending_matrix, self.material, self.lame, float(gravity), wind_velocity,
                    centers[frame - 1 :], radius, dt, substep_count,
                )  # fmt: skip
            if not np.abs(position).max() < 1e6:
                raise InputError(
                    f"The elastic solver became unstable at frame {frame}. "
                    "Decrease the load or the speed."
                )
            positions[frame] = position
            stresses[frame] = (
                np.bincount(self.cells.ravel(), (von_mises * self.volume).repeat(corner_count))
                / adjacent_volume
            )
        return positions, stresses


@compile_kernel()
def _run_substeps(
    position: np.ndarray,  # [nodes, 3]; this and the next three are updated in place
    velocity: np.ndarray,
    strain: np.ndarray,  # [cells, 6]
    von_mises: np.ndarray,  # [cells]
    inverse_mass: np.ndarray,  # [nodes] 0 for fixed nodes
    cell_data: tuple,
    bending_matrix: tuple,
    material: Material,
    lame: tuple,
    gravity: float,
    wind: np.ndarray,
    centers: np.ndarray,  # [2 or more, 3] sphere center at the start and end of the frame
    radius: float,
    dt: float,
    substep_count: int,
) -> None:
    time_step = dt / substep_count
    force = np.empty_like(position)
    (weights, columns, row_offsets) = bending_matrix
    for substep in range(substep_count):
        force[:] = 0
        _add_elastic_forces(
            position, strain, von_mises, cell_data, lame, material.relaxation / time_step, force
        )
        if material.pressure:
            _add_aerodynamic_forces(
                position, velocity, cell_data[0], wind, material.pressure, force
            )
        for node in range(len(position)):
            for entry in range(row_offsets[node], row_offsets[node + 1] if material.bending else 0):
                for a in range(3):
                    force[node, a] -= weights[entry] * (
                        position[columns[entry], a]
                        + material.bending_relaxation * velocity[columns[entry], a]
                    )
        center = centers[0] + (centers[1] - centers[0]) * (substep + 1) / substep_count
        for node in range(len(position)):
            if not inverse_mass[node]:
                continue
            squared_distance = 0.0
            for a in range(3):
                acceleration = (
                    inverse_mass[node] * force[node, a]
                    + material.drag * wind[a]
                    - gravity * (a == 1)
                )
                velocity[node, a] = (velocity[node, a] + time_step * acceleration) / (
                    1 + time_step * material.drag
                )
                position[node, a] += time_step * velocity[node, a]
                squared_distance += (position[node, a] - center[a]) ** 2
            if squared_distance < radius**2:
                for a in range(3):
                    correction = (position[node, a] - center[a]) * (
                        radius / math.sqrt(squared_distance) - 1
                    )
                    position[node, a] += correction
                    velocity[node, a] += correction / time_step


@compile_kernel(inner=True)
def _add_elastic_forces(
    position: np.ndarray,
    strain: np.ndarray,
    von_mises: np.ndarray,
    cell_data: tuple,
    lame: tuple,
    damping: float,  # relaxation time in steps
    force: np.ndarray,
) -> None:
    corners, shape_gradients, volume = cell_data
    is_solid = corners.shape[1] == 4
    for cell in range(len(corners)):
        u = v = w = (0.0, 0.0, 0.0)  # the deformation gradient's columns
        for k in range(corners.shape[1]):
            x = _get_row(position, corners[cell, k])
            u = _add_scaled(u, shape_gradients[cell, k, 0], x)
            v = _add_scaled(v, shape_gradients[cell, k, 1], x)
            w = _add_scaled(w, shape_gradients[cell, k, 2], x)
        current_strain = (
            _compute_dot(u, u) - 1,
            _compute_dot(v, v) - 1,
            _compute_dot(w, w) - is_solid,
            _compute_dot(u, v),
            _compute_dot(u, w),
            _compute_dot(v, w),
        )
        for k in range(6):  # twice the Green strain, temporarily including the damping term
            strain[cell, k] = current_strain[k] + damping * (current_strain[k] - strain[cell, k])
        e, bulk = strain[cell], lame[0] * (strain[cell, 0] + strain[cell, 1] + strain[cell, 2]) / 2
        uu = lame[1] * e[0] + bulk
        vv = lame[1] * e[1] + bulk
        ww = (lame[1] * e[2] + bulk) * is_solid
        uv, uw, vw = lame[1] * e[3], lame[1] * e[4], lame[1] * e[5]
        differences = (uu - vv) ** 2 + (vv - ww) ** 2 + (ww - uu) ** 2
        von_mises[cell] = math.sqrt(differences / 2 + 3 * (uv * uv + uw * uw + vw * vw))
        for k in range(6):
            strain[cell, k] = current_strain[k]
        for k in range(corners.shape[1]):
            a = shape_gradients[cell, k, 0]
            b = shape_gradients[cell, k, 1]
            c = shape_gradients[cell, k, 2]
            traction = uu * a + uv * b + uw * c, uv * a + vv * b + vw * c, uw * a + vw * b + ww * c
            for axis in range(3):
                force_density = (
                    u[axis] * traction[0] + v[axis] * traction[1] + w[axis] * traction[2]
                )
                force[corners[cell, k], axis] -= volume[cell] * force_density


@compile_kernel(inner=True)
def _add_aerodynamic_forces(
    position: np.ndarray,
    velocity: np.ndarray,
    corners: np.ndarray,
    wind: np.ndarray,
    pressure: float,
    force: np.ndarray,
) -> None:
    """Add pressure on each triangle, proportional to the air speed times its normal component."""
    for cell in range(len(corners)):
        origin, relative_wind = _get_row(position, corners[cell, 0]), (wind[0], wind[1], wind[2])
        a = _add_scaled(_get_row(position, corners[cell, 1]), -1.0, origin)
        b = _add_scaled(_get_row(position, corners[cell, 2]), -1.0, origin)
        normal = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
        for k in range(3):
            relative_wind = _add_scaled(relative_wind, -1 / 3, _get_row(velocity, corners[cell, k]))
        magnitude = (
            pressure
            / 6
            * _compute_dot(relative_wind, normal)
            * math.sqrt(_compute_dot(relative_wind, relative_wind) / _compute_dot(normal, normal))
        )
        for k in range(3):
            for axis in range(3):
                force[corners[cell, k], axis] += magnitude * normal[axis]


@compile_kernel(inline="always")
def _get_row(vectors: np.ndarray, row: int) -> tuple:
    return vectors[row, 0], vectors[row, 1], vectors[row, 2]


@compile_kernel(inner=True)
def _add_scaled(x: tuple, factor: float, y: tuple) -> tuple:
    return x[0] + factor * y[0], x[1] + factor * y[1], x[2] + factor * y[2]


@compile_kernel(inner=True)
def _compute_dot(x: tuple, y: tuple) -> float:
    return x[0] * y[0] + x[1] * y[1] + x[2] * y[2]
