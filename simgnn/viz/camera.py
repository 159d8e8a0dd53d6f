"""Projection from world coordinates to pixels, in float64.

OpenGL uses float32, so it receives only pixel coordinates, which do not depend on the origin.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_AZIMUTH, _ELEVATION = np.radians(28), np.radians(20)
_EYE_DISTANCE = 3.2  # from the region's center, in units of its longest side


@dataclass(frozen=True, eq=False)
class Camera:
    """An orthographic camera for a 2D `region`, or an elevated perspective camera for a 3D one."""

    region: np.ndarray  # [dim, 2] lower and upper bounds
    up: int = 1  # index of the vertical axis

    @property
    def dim(self) -> int:
        return len(self.region)

    @cached_property
    def size(self) -> float:
        """The longest side of `region`, which is the unit of screen coordinates."""
        return float(np.ptp(self.region, axis=1).max())

    @cached_property
    def eye(self) -> np.ndarray:  # [3] in world coordinates; 3D only
        return self.region.mean(axis=1) + self._axes[2] * _EYE_DISTANCE * self.size

    @cached_property
    def screen_bounds(self) -> np.ndarray:  # [2, 2] lower and upper bounds
        screen, _ = self.project_points(np.array(list(itertools.product(*self.region))))
        return np.stack([screen.min(axis=0), screen.max(axis=0)], axis=1)

    def project_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [points, dim]
        """Return screen coordinates [points, 2] (x right, y up) and magnifications [points].

        The magnification increases toward the eye, and is 0 behind it.
        """
        centered = (points - self.region.mean(axis=1)) / self.size
        if self.dim == 2:
            return centered, np.ones(len(points))
        # Unlike a matrix product, einsum starts no BLAS threads.
        rotated = np.einsum("pd,ad->pa", centered, self._axes)
        depth = _EYE_DISTANCE - rotated[:, 2]
        magnification = _EYE_DISTANCE / np.where(depth > 0.2 * _EYE_DISTANCE, depth, np.inf)
        return rotated[:, :2] * magnification[:, None], magnification

    @cached_property
    def _axes(self) -> np.ndarray:  # [3, 3] unit vectors: right, up and toward the eye
        vertical = np.eye(3)[self.up]
        horizontal_axes = [axis for axis in range(3) if axis != self.up]
        first_length, second_length = np.ptp(self.region, axis=1)[horizontal_axes]
        # Align the longer horizontal side with the width of the image.
        lateral = np.eye(3)[horizontal_axes[int(second_length > 1.25 * first_length)]]
        front = np.cos(_AZIMUTH) * np.cross(lateral, vertical) + np.sin(_AZIMUTH) * lateral
        backward = np.cos(_ELEVATION) * front + np.sin(_ELEVATION) * vertical
        right = np.cross(vertical, front)
        return np.stack([right, np.cross(backward, right), backward])


@dataclass(frozen=True, eq=False)
class View:
    """The viewport that maps the screen coordinates of `camera` to the pixels of one panel."""

    camera: Camera
    zoom: float  # pixels per unit of screen coordinates
    margin: int  # pixels around the region, for particles and walls on its boundary

    @cached_property
    def resolution(self) -> tuple[int, int]:  # width, height
        width, height = np.ptp(self.camera.screen_bounds, axis=1) * self.zoom + 2 * self.margin
        return round(width), round(height)

    def project_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [points, dim]
        """Project like `Camera.project_points`, but to pixels from the panel's top left corner."""
        screen, magnification = self.camera.project_points(points)
        offset = (screen - self.camera.screen_bounds.mean(axis=1)) * (self.zoom, -self.zoom)
        return offset + np.divide(self.resolution, 2), magnification

    def compute_depth(self, magnification: np.ndarray) -> np.ndarray:  # [points]
        """Return the depth toward the eye, in pixels.

        The depth is linear in `magnification`, so planar faces stay planar.
        """
        return ((magnification - 1) * _EYE_DISTANCE * self.zoom).clip(
            -3 * max(self.resolution), 2 * max(self.resolution)
        )
