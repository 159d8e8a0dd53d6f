"""Compute the pixel positions of the panels, titles, time label and legends."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from simgnn.viz.camera import Camera, View

# In pixels at the reference width.
_REFERENCE_WIDTH, _MAX_HEIGHT = 1280, 960
_MARGIN, _GAP, _TITLE_HEIGHT, _FOOTER_HEIGHT, _MIN_FOOTER_WIDTH = 40, 28, 40, 104, 620
_MAX_RADIUS = 14
_MIN_RADIUS = 0.75  # in output pixels; smaller particles flicker as they move
_MIN_STACKED_ASPECT = 2.0


@dataclass(frozen=True, eq=False)
class Layout:
    """The layout of an image. All lengths are in pixels from the top left corner."""

    size: tuple[int, int]  # both even, as H.264 requires
    ui_scale: float  # image width / _REFERENCE_WIDTH
    view: View
    radius: float  # particle radius
    panel_origins: list[tuple[int, int]]  # top left corners
    footer: tuple[int, int, int]  # left, top and right

    @classmethod
    def fit_to_width(
        cls, camera: Camera, panel_count: int, width: int, spacing: float, particle_size: float
    ) -> Self:
        """Maximize the panel size within `width`. `particle_size` scales the particle radius."""
        width += width % 2
        ui_scale = width / _REFERENCE_WIDTH
        scene_size = np.ptp(camera.screen_bounds, axis=1)  # [2] width and height
        grid = np.array(
            [1, panel_count]
            if scene_size[0] > _MIN_STACKED_ASPECT * scene_size[1]
            else [panel_count, 1]
        )
        title_height = _TITLE_HEIGHT if panel_count > 1 else 0
        available_size = np.array(
            [_REFERENCE_WIDTH - 2 * _MARGIN, _MAX_HEIGHT - _MARGIN - _FOOTER_HEIGHT]
        )
        # Width and height available to each panel.
        max_panel_size = (
            (available_size - _GAP * (grid - 1)) / grid - (0, title_height)
        ) * ui_scale

        # Neighbors overlap slightly, spheres more than discs, so that a liquid looks opaque.
        natural_radius = (
            (0.52 if camera.dim == 2 else 0.58)
            * spacing
            / camera.size
            * (max_panel_size / scene_size).min()
        )
        radius = particle_size * min(natural_radius or np.inf, _MAX_RADIUS * ui_scale)
        radius = max(min(radius, max_panel_size.min() / 8), _MIN_RADIUS)
        margin = round(1.25 * radius + 3 * ui_scale)
        view = View(camera, ((max_panel_size - 2 * margin) / scene_size).min(), margin)

        pitch = np.add(view.resolution, (_GAP * ui_scale, (_GAP / 2 + title_height) * ui_scale))
        total_size = view.resolution + pitch * (grid - 1)
        first_origin = np.array(
            [(width - total_size[0]) / 2, (_MARGIN * 0.75 + title_height) * ui_scale]
        )
        origins = [first_origin + pitch * cell for cell in np.ndindex(*grid)]
        inset = round(min(first_origin[0] + margin, (width - _MIN_FOOTER_WIDTH * ui_scale) / 2))
        bottom = first_origin[1] + total_size[1]
        return cls(
            size=(width, 2 * round((bottom + _FOOTER_HEIGHT * ui_scale) / 2)),
            ui_scale=ui_scale,
            view=view,
            radius=radius,
            panel_origins=[(round(x), round(y)) for x, y in origins],
            footer=(inset, round(bottom + 14 * ui_scale), width - inset),
        )
