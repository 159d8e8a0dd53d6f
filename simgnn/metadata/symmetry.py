"""Inference of the axis reflections and swaps that are valid for data augmentation."""

from collections.abc import Callable, Iterable

import numpy as np

from simgnn.data.trajectory import Declared, Trajectory
from simgnn.metadata.position_basis import PositionBasis
from simgnn.metadata.schema import DomainMetadata

_TOLERANCE = 0.05  # on a normalized moment
_BLOCK_ROW_COUNT = 2**14  # processed at a time, so that their basis values stay in the CPU's cache


class _SymmetryAccumulator:
    """Accumulates moments of the free nodes' joint distribution of type, position and motion.

    A transformation is a symmetry if it leaves all of them unchanged. Without obstacles, it may
    include a translation along the periodic axes, which a model cannot observe.
    """

    def __init__(self, domain: DomainMetadata) -> None:
        self.domain, self.dim = domain, (dim := len(domain.periodic))
        self.basis = PositionBasis(domain.periodic)
        # The motion columns are the velocity v, the acceleration, v |v| and a constant.
        self.gram_matrix = np.zeros((3 * dim + 1, 3 * dim + 1))
        self.basis_squares = np.zeros(len(self.basis.degrees))
        # By trajectory index and node type: [basis functions, motion columns].
        self.joint_moments: dict[int, dict[int, np.ndarray]] = {}
        self.has_obstacles = False
        self.is_off_center = np.zeros(dim, bool)

    def add_chunk(self, index: int, chunk: Trajectory, free: np.ndarray) -> None:
        """Add a chunk of trajectory `index`, whose free nodes are `free`, [nodes] bool."""
        self.has_obstacles |= not free.all()
        position = chunk.position
        extent = np.stack([position.min(0).min(0), position.max(0).max(0)], 1)
        bounds = np.where(np.isfinite(chunk.box.bounds), chunk.box.bounds, extent)
        center, size = bounds.mean(1), np.ptp(bounds, axis=1)
        mean_position = position.mean(0, dtype=np.float64)
        for node_type in np.unique(chunk.node_type).tolist():
            is_of_type = chunk.node_type == node_type
            self.is_off_center |= (
                np.abs(mean_position[is_of_type].mean(0) - center) > _TOLERANCE * size
            )
            path = position.compress(is_of_type & free, 1)
            velocity = chunk.box.compute_displacements(path)
            x, v, a = (
                values.reshape(-1, self.dim)
                for values in (path[1:-1], velocity[:-1], np.diff(velocity, axis=0))
            )
            for start in range(0, len(x), _BLOCK_ROW_COUNT):
                rows = slice(start, start + _BLOCK_ROW_COUNT)
                coordinates = 2 * (x[rows] - center) / np.where(size > 0, size, 1.0)
                self._add_rows(index, node_type, coordinates.T.copy(), v[rows].T.copy(), a[rows].T)

    def infer_axes(self, gravity: list[float] | None) -> tuple[list[int], list[int]]:
        """Return the mirror axes and the swap axes."""
        domain, identity = self.domain, list(range(self.dim))
        mirror_axes = [
            axis
            for axis in identity
            if self._is_invariant(identity, np.where(np.equal(identity, axis), -1, 1))
            and not self.is_off_center[axis]
            and not (gravity and gravity[axis])
            and domain.walls[axis][0] == domain.walls[axis][1]
        ]
        norms = np.sqrt(np.diag(self.gram_matrix))[:-1].reshape(3, self.dim)

        def is_swappable(first: int, second: int) -> bool:
            order = [{first: second, second: first}.get(axis, axis) for axis in identity]
            return (
                np.allclose(norms[:, first], norms[:, second], rtol=_TOLERANCE, atol=0)
                and domain.periodic[first] == domain.periodic[second]
                and domain.walls[first] == domain.walls[second]
                and self._is_invariant(order, np.ones(self.dim))
            )

        for axis in mirror_axes:
            swap_axes = [other for other in mirror_axes if is_swappable(axis, other)]
            if len(swap_axes) > 1:
                return mirror_axes, swap_axes
        return mirror_axes, []

    def _add_rows(
        self, index: int, node_type: int, x: np.ndarray, v: np.ndarray, a: np.ndarray
    ) -> None:
        """Add coordinates `x` in [-1, 1], velocities and accelerations, each [dim, rows]."""
        motion = np.concatenate([v, a, v * np.abs(v), np.ones((1, x.shape[1]))])
        functions, tables = (
            self.basis.evaluate_functions(x),
            self.joint_moments.setdefault(index, {}),
        )
        self.gram_matrix += motion @ motion.T
        self.basis_squares += np.vecdot(functions, functions)
        tables[node_type] = tables.get(node_type, 0.0) + functions @ motion.T

    def _is_invariant(self, axis_order: list[int], sign: np.ndarray) -> bool:
        """Test the transformation x -> `x[axis_order] * sign`."""
        columns = [block * self.dim + axis for block in range(3) for axis in axis_order] + [-1]
        column_sign = np.append(np.tile(sign, 3), 1)
        rows, row_sign = self.basis.get_permutation(axis_order, sign)
        column_norm, row_norm = (
            np.where(squares > 0, squares, 1.0) ** 0.5
            for squares in (np.diag(self.gram_matrix), self.basis_squares)
        )
        image = self.gram_matrix[columns][:, columns] * np.outer(column_sign, column_sign)
        if (
            np.abs((self.gram_matrix - image) / np.outer(column_norm, column_norm)).max()
            > 2 * _TOLERANCE
        ):
            return False
        differences: dict[int, np.ndarray] = {}  # by node type, summed over the trajectories
        for tables in self.joint_moments.values():
            moments = np.hstack([table / column_norm for table in tables.values()])
            image = np.hstack([
                table[rows][:, columns] * np.outer(row_sign, column_sign / column_norm)
                for table in tables.values()
            ])  # fmt: skip
            if not self.has_obstacles:
                image = self.basis.align_moments(image, moments)
            for node_type, block in zip(
                tables, np.hsplit(moments - image, len(tables)), strict=True
            ):
                differences[node_type] = differences.get(node_type, 0.0) + block / row_norm[:, None]
        return all(np.abs(block).max() <= 2 * _TOLERANCE for block in differences.values())


def infer_symmetry_axes(
    trajectories: Iterable[Trajectory],
    get_free_mask: Callable[[Trajectory], np.ndarray],
    domain: DomainMetadata,
    gravity: list[float] | None,
) -> tuple[list[int], list[int]]:
    """Return the mirror axes and the swap axes that all frames of `trajectories` support."""
    accumulator = _SymmetryAccumulator(domain)
    for index, trajectory in enumerate(trajectories):
        free = get_free_mask(trajectory)
        for chunk in trajectory.iterate_chunks():
            accumulator.add_chunk(index, chunk, free)
            if accumulator.is_off_center.all():
                return [], []
    return accumulator.infer_axes(gravity)


def intersect_declared_axes(
    declarations: Iterable[Declared], dim: int
) -> tuple[list[int], list[int]] | None:
    """Return the mirror and swap axes that all `declarations` have, or None if one omits them."""
    mirror_axes, swap_axes = set(range(dim)), set(range(dim))
    for declared in declarations:
        if declared.mirror_axes is None:
            return None
        mirror_axes &= {*declared.mirror_axes}
        swap_axes &= {*declared.swap_axes}
    return sorted(mirror_axes), sorted(swap_axes) if len(swap_axes) > 1 else []
