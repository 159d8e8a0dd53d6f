"""Incompressible flow of density 1 on triangles, with scikit-fem's Taylor-Hood elements.

Steps are BDF2 with extrapolated convection and an incremental pressure correction, in the form that
needs no projected velocity (Guermond, Minev and Shen 2006). Convection by a steady base flow is
implicit, which allows longer steps, and no matrix is refactorized until the base flow changes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu


class FlowSolver:
    """A flow with prescribed velocity on the boundary, except for zero pressure at the outlet."""

    def __init__(
        self,
        points: np.ndarray,  # [nodes, 2]
        triangles: np.ndarray,  # [triangles, 3]
        is_outlet: Callable[[np.ndarray], np.ndarray],  # takes positions [points, 2]
        viscosity: float,
        time_step: float,
    ) -> None:
        import skfem
        from skfem.models import laplace, mass

        mesh = skfem.MeshTri(points.T.copy(), triangles.T.copy())
        quadratic = skfem.Basis(mesh, skfem.ElementTriP2(), intorder=4)
        linear = quadratic.with_element(skfem.ElementTriP1())
        boundary_facets = mesh.boundary_facets()
        outlet = is_outlet(mesh.p[:, mesh.facets[:, boundary_facets]].mean(1).T)
        self.dirichlet_dofs = quadratic.get_dofs(boundary_facets[~outlet]).all()
        self.dof_positions = quadratic.doflocs.T  # [velocity nodes, 2], mesh vertices first
        self.time_step, self.mass = time_step, mass.assemble(quadratic) / (2 * time_step)
        self.stokes = 3 * self.mass + viscosity * laplace.assemble(quadratic)
        self.poisson_solver = _DirichletSolver(
            laplace.assemble(linear), linear.get_dofs(boundary_facets[outlet]).all()
        )
        # With values and derivatives at the quadrature points, convection is a few sparse products.
        value_matrix, *derivative_matrices = (
            _build_interpolation_matrix(quadratic, axis) for axis in (None, 0, 1)
        )
        self.value_matrix, self.derivative_matrices = value_matrix, derivative_matrices
        self.quadrature_matrix = (value_matrix.T * quadratic.dx.ravel()).tocsr()
        weighted = _build_interpolation_matrix(linear, None).T * linear.dx.ravel()
        self.divergence = sparse.hstack(
            [weighted @ matrix for matrix in derivative_matrices], "csr"
        )
        self.gradient = self.divergence.T.tocsr()
        self.velocity = self.previous_velocity = self.load = np.zeros_like(self.dof_positions)
        self.pressure = self.pressure_increment = self.previous_increment = np.zeros(len(points))
        # Prescribed by the caller.
        self.boundary_velocity = np.zeros((len(self.dirichlet_dofs), 2))
        self.set_base_flow(self.velocity)

    def set_base_flow(self, base_velocity: np.ndarray) -> None:  # [velocity nodes, 2]
        """Set the base flow. The stable time step grows as the flow approaches `base_velocity`."""
        self.base_velocity = self.value_matrix @ base_velocity
        u, v = self.base_velocity.T[..., None]
        convection = self.quadrature_matrix @ (
            self.derivative_matrices[0] * u + self.derivative_matrices[1] * v
        )
        self.momentum_solver = _DirichletSolver(
            (self.stokes + convection).tocsr(), self.dirichlet_dofs
        )

    def run_steps(self, step_count: int) -> None:
        """Advance by `step_count` time steps, or by none if the flow has already diverged."""
        lift = self.momentum_solver.coupling @ self.boundary_velocity
        for _ in range(step_count if np.isfinite(self.pressure[0]) else 0):
            extrapolated = 2 * self.velocity - self.previous_velocity
            perturbation = self.value_matrix @ extrapolated
            (du_dx, du_dy) = (matrix @ extrapolated for matrix in self.derivative_matrices)
            perturbation -= self.base_velocity
            pressure = self.pressure + (4 * self.pressure_increment - self.previous_increment) / 3
            load = self.mass @ (4 * self.velocity - self.previous_velocity) - lift
            load -= self.quadrature_matrix @ (
                perturbation[:, :1] * du_dx + perturbation[:, 1:] * du_dy
            )
            load += (self.gradient @ pressure).reshape(2, -1).T
            self.load = load
            self.previous_velocity = self.velocity
            self.velocity = self.momentum_solver.solve_system(load)
            self.velocity[self.dirichlet_dofs] = self.boundary_velocity
            source = self.divergence @ self.velocity.T.ravel() * (-1.5 / self.time_step)
            self.previous_increment = self.pressure_increment
            self.pressure_increment = self.poisson_solver.solve_system(source)
            self.pressure = self.pressure + self.pressure_increment

    def compute_boundary_forces(self) -> np.ndarray:  # [Dirichlet nodes, 2]
        """Return the fluid's force on each Dirichlet node: the momentum equation's residual."""
        lift = self.momentum_solver.coupling @ self.boundary_velocity
        return (self.load + lift - self.momentum_solver.matrix @ self.velocity)[self.dirichlet_dofs]


class _DirichletSolver:
    """An LU solver for a structurally symmetric system whose `fixed_dofs` are zero."""

    def __init__(self, matrix: sparse.spmatrix, fixed_dofs: np.ndarray) -> None:
        self.free_dofs = np.setdiff1d(np.arange(matrix.shape[0]), fixed_dofs)
        self.matrix, self.coupling = matrix, matrix[:, fixed_dofs]
        free_block = matrix[self.free_dofs][:, self.free_dofs].tocsc()
        self.factors = splu(free_block, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})

    def solve_system(self, load: np.ndarray) -> np.ndarray:
        solution = np.zeros_like(load)
        solution[self.free_dofs] = self.factors.solve(load.take(self.free_dofs, 0))
        return solution


def _build_interpolation_matrix(basis: Any, derivative: int | None) -> sparse.csr_array:
    """Build the [quadrature points, DOFs] matrix of basis values, or of one `derivative`."""
    fields = [function[0] for function in basis.basis]
    values = np.array([f if derivative is None else f.grad[derivative] for f in fields])
    rows = np.broadcast_to(np.arange(basis.dx.size).reshape(basis.dx.shape), values.shape)
    columns = np.broadcast_to(basis.element_dofs[:, :, None], values.shape)
    return sparse.csr_array((values.ravel(), (rows.ravel(), columns.ravel())))
