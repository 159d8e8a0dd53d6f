"""Geometric primitives whose volume or surface is sampled with particles: boxes, balls and STL."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from simgnn.errors import InputError
from simgnn.scenes.obstacles import (
    Obstacles,
    find_nearest_surface,
    get_sampling_step,
    make_lattice,
    pad_to_3d,
    sample_surface,
    thin_points,
)

_MAX_LATTICE_POINTS = 10**8  # per shape


@dataclass(frozen=True, eq=False)
class Solid:
    """A shape whose `local_*` functions use body coordinates, with the origin at `center`."""

    center: np.ndarray  # [dim]
    half_extent: np.ndarray  # [dim] of the bounding box
    # The signed distance, negative inside: [points, dim] -> [points]
    local_distance: Callable[[np.ndarray], np.ndarray]
    local_surface: Callable[[float], np.ndarray]  # spacing -> [points, dim]
    rotation: np.ndarray  # [dim, dim] whose columns are the body axes

    def apply_transform(self, rotation: np.ndarray, offset: np.ndarray) -> Solid:
        return replace(self, center=self.center + offset, rotation=rotation)

    def compute_distance(self, points: np.ndarray) -> np.ndarray:  # [points, dim] -> [points]
        return (
            self.local_distance((points - self.center) @ self.rotation)
            if len(points)
            else points[:, 0]
        )

    def sample_surface(self, spacing: float) -> np.ndarray:  # [points, dim]
        self._check_lattice_size(get_sampling_step(spacing, len(self.half_extent)))
        return self.local_surface(spacing) @ self.rotation.T + self.center

    def sample_volume(self, spacing: float, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the lattice points, [points, dim], inside the shape and within `low`, `high`."""
        self._check_lattice_size(spacing)
        counts = np.maximum(np.floor(2 * self.half_extent / spacing + 1e-6), 1).astype(int)
        lattice = (make_lattice(counts) - counts / 2) * spacing
        points = lattice[self.local_distance(lattice) < 0] @ self.rotation.T + self.center
        return points[((points > low + spacing / 4) & (points < high - spacing / 4)).all(1)]

    def _check_lattice_size(self, step: float) -> None:
        if np.prod(2 * self.half_extent / step + 1) > _MAX_LATTICE_POINTS:
            extents = ", ".join(f"{extent:.3g}" for extent in 2 * self.half_extent)
            raise InputError(
                f"A shape of size ({extents}) is too large for the spacing. Check its units."
            )


def make_ball(center: np.ndarray, radius: float) -> Solid:
    return _make_rounded_box(center, np.zeros(len(center)), radius)


def make_box(low: np.ndarray, high: np.ndarray, scale: float, spacing: float) -> Solid:
    if (low >= high).any():
        raise InputError(f"low, {low.tolist()}, must be below high, {high.tolist()}, on each axis.")
    half_extent = scale * (high - low) / 2
    radius = min(spacing / 2, half_extent.min())
    return _make_rounded_box((low + high) / 2, half_extent - radius, radius)


def _make_rounded_box(center: np.ndarray, core_half_extent: np.ndarray, radius: float) -> Solid:
    shape = Obstacles(
        np.zeros((1, 3)), np.eye(3)[None], pad_to_3d(core_half_extent[None]), np.array([radius])
    )

    def compute_distance(points: np.ndarray) -> np.ndarray:
        return find_nearest_surface(shape, pad_to_3d(points))[:, 3]

    surface = partial(sample_surface, shape, dim=len(core_half_extent))
    return Solid(
        center, core_half_extent + radius, compute_distance, surface, np.eye(len(core_half_extent))
    )


def load_stl(path: Path, scale: float, dim: int) -> Solid:
    """Load the STL file `path`, or its mid-z section if `dim` is 2. An open mesh has no volume."""
    import pyvista
    from vtkmodules.vtkFiltersModeling import vtkPolyDataPointSampler

    from simgnn.formats.vtk.files import catch_vtk_errors

    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    with catch_vtk_errors(path):
        mesh = pyvista.STLReader(path).read()
    if not mesh.n_cells or not np.isfinite(mesh.points).all():
        raise InputError(f"{path} contains no valid triangles.")
    points = mesh.points.astype(np.float64) * scale
    center, half_extent = (points.max(0) + points.min(0)) / 2, np.ptp(points, axis=0) / 2
    mesh.points, is_closed = points - center, mesh.n_open_edges == 0
    mesh = mesh.compute_normals(auto_orient_normals=is_closed)

    def compute_distance(query_points: np.ndarray) -> np.ndarray:
        cloud = pyvista.PolyData(pad_to_3d(query_points))
        signed_distance = cloud.compute_implicit_distance(mesh)["implicit_distance"]
        return np.array(signed_distance) if is_closed else np.abs(signed_distance)

    def sample_mesh_surface(spacing: float) -> np.ndarray:
        sampler, sampling_step = vtkPolyDataPointSampler(), get_sampling_step(spacing, dim)
        sampler.SetInputData(mesh if dim == 3 else mesh.slice("z", origin=(0, 0, 0)))
        sampler.SetDistance(sampling_step)
        sampler.Update()
        dense_points = np.array(pyvista.wrap(sampler.GetOutput()).points, np.float64)[:, :dim]
        if not len(dense_points):
            raise InputError(f"{path} has an empty section at its middle z, which a 2D case uses.")
        return thin_points(dense_points[np.lexsort(dense_points.T)], spacing - sampling_step / 2)

    return Solid(
        center[:dim], half_extent[:dim], compute_distance, sample_mesh_surface, np.eye(dim)
    )
