"""Basis functions of the position in a box, and how symmetries transform their moments."""

import itertools
from functools import cached_property

import numpy as np

_MAX_DEGREE = 8  # of the functions of one coordinate
_MAX_MIXED_DEGREE = 4  # the total degree of those of several
_SHIFT_COUNT = 128  # per period


class PositionBasis:
    """Products of one function per axis, whose parity is that of its degree.

    On a periodic axis, degrees 2k - 1 and 2k are the sine and cosine of harmonic k. On another they
    are Chebyshev polynomials, which also resolve a thin layer at a side of the box.
    """

    def __init__(self, periodic: list[bool]) -> None:
        self.periodic = periodic
        degrees = np.array(list(itertools.product(range(_MAX_DEGREE + 1), repeat=len(periodic))))
        total_degree = (degrees + degrees % 2 * periodic).sum(1)
        is_included = (total_degree <= _MAX_MIXED_DEGREE) | (np.count_nonzero(degrees, 1) == 1)
        self.degrees = degrees[is_included]  # [functions, dim]

    def evaluate_functions(self, coordinates: np.ndarray) -> np.ndarray:  # [functions, rows]
        """Evaluate the basis at `coordinates`, [dim, rows] in [-1, 1]."""
        values = np.ones((len(self.degrees), coordinates.shape[1]))
        for x, is_periodic, degrees in zip(coordinates, self.periodic, self.degrees.T, strict=True):
            if is_periodic:
                harmonics = np.arange(1, _MAX_DEGREE // 2 + 1)[:, None]
                angles = (np.pi * harmonics * x).astype(np.float32)  # whose sine is vectorized
                factors = np.stack([np.sin(angles), np.cos(angles)], 1).reshape(_MAX_DEGREE, -1)
            else:
                factors = np.polynomial.chebyshev.chebvander(x.clip(-1, 1), _MAX_DEGREE).T[1:]
            for row in np.flatnonzero(degrees).tolist():
                values[row] *= factors[degrees[row] - 1]
        return values

    def get_permutation(self, axis_order: list[int], sign: np.ndarray) -> tuple[list, np.ndarray]:
        """Return the rows and signs that map moments to those of `x[axis_order] * sign`."""
        degrees = self.degrees.tolist()
        rows = [degrees.index(row) for row in self.degrees[:, axis_order].tolist()]
        return rows, np.prod(sign**self.degrees, axis=1)

    def align_moments(self, moments: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Translate `moments`, [functions, columns], along the periodic axes to match `target`."""
        for matrices in 2 * self._shift_matrices:  # two sweeps of coordinate ascent
            moments = matrices[np.tensordot(matrices, target @ moments.T).argmax()] @ moments
        return moments

    @cached_property
    def _shift_matrices(self) -> list[np.ndarray]:  # per periodic axis: [shifts, functions] x 2
        shifts, matrices = np.arange(_SHIFT_COUNT) * 2 * np.pi / _SHIFT_COUNT, []
        for axis in np.flatnonzero(self.periodic).tolist():
            degree, invariants = self.degrees[:, axis], self.degrees.copy()
            invariants[:, axis] = (degree + 1) // 2
            is_coupled = (invariants[:, None] == invariants).all(2)
            angle = shifts[:, None, None] * invariants[:, axis, None]
            rotation = np.where(
                degree[:, None] == degree, np.cos(angle), np.sin(angle) * (degree - degree[:, None])
            )
            matrices.append(rotation * is_coupled)
        return matrices
