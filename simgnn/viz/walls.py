"""Draw the box: solid lines for walls, dashed lines for periodic sides, none for open sides."""

import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from simgnn.geometry.box import Box
from simgnn.viz.camera import View
from simgnn.viz.theme import Theme

Side = tuple[int, int]  # axis, and 0 for the lower bound or 1 for the upper bound


def draw_box(
    box: Box, view: View, theme: Theme, ui_scale: float
) -> tuple[Image.Image, Image.Image]:
    """Return two panel-sized RGBA layers: one behind the particles and one in front of them."""
    camera = view.camera
    is_closed = box.walls | box.periodic[:, None]
    # Treat a side far outside the view bounds as open.
    is_closed &= np.abs(box.bounds - camera.region) < camera.size
    bounds = np.where(is_closed, box.bounds, camera.region)
    # Pillow has no anti-aliasing, so supersample and then downscale.
    supersampling = 4 if max(view.resolution) < 2000 else 2
    layers = [
        Image.new("RGBA", (view.resolution[0] * supersampling, view.resolution[1] * supersampling))
        for _ in range(2)
    ]
    back_draw, front_draw = (ImageDraw.Draw(layer) for layer in layers)

    def project_corners(*sides: Side) -> np.ndarray:  # [corners, 2] pixels shared by `sides`
        ends = [bounds[axis] for axis in range(camera.dim)]
        for axis, end in sides:
            ends[axis] = ends[axis][end : end + 1]
        return view.project_points(np.array(list(itertools.product(*ends))))[0] * supersampling

    def is_front_facing(axis: int, end: int) -> bool:
        return camera.dim == 3 and (camera.eye[axis] > bounds[axis, end]) == bool(end)

    def fill_quad(quad: np.ndarray, color: str | tuple[int, ...]) -> None:  # quad: [4, 2]
        back_draw.polygon(quad[[0, 1, 3, 2]].ravel().tolist(), fill=color)

    wall_color = ImageColor.getrgb(theme.wall)
    if camera.dim == 2 and is_closed.sum() >= 3:
        fill_quad(project_corners(), theme.floor)
    for axis, end in np.argwhere(box.walls & is_closed).tolist() if camera.dim == 3 else []:
        if not is_front_facing(axis, end):
            fill_quad(
                project_corners((axis, end)),
                (*wall_color, 44 if axis == camera.up else 14 + 4 * axis),
            )

    for sides in _iterate_box_edges(camera.dim):
        if not any(is_closed[side] for side in sides):
            continue
        start, stop = project_corners(*sides)
        is_front_edge = any(is_front_facing(*side) for side in sides)
        draw = front_draw if is_front_edge else back_draw
        if any(box.walls[side] and is_closed[side] for side in sides):
            width, opacity = (2.4, 255) if camera.dim == 2 else (1.4, 170 if is_front_edge else 120)
            _draw_line(draw, start, stop, (*wall_color, opacity), width * ui_scale * supersampling)
        else:
            dash_count = max(
                1, round(np.linalg.norm(stop - start) / (12 * ui_scale * supersampling))
            )
            for dash in np.linspace(start, stop, 2 * dash_count).reshape(dash_count, 2, 2):
                _draw_line(
                    draw, dash[0], dash[1], (*wall_color, 130), 1.2 * ui_scale * supersampling
                )
    return layers[0].reduce(supersampling), layers[1].reduce(supersampling)


def _iterate_box_edges(dim: int) -> Iterator[tuple[Side, ...]]:
    """Yield each edge of a box as its adjacent sides: one side in 2D, two in 3D."""
    for axes in itertools.combinations(range(dim), dim - 1):
        for ends in itertools.product((0, 1), repeat=dim - 1):
            yield tuple(zip(axes, ends, strict=True))


def _draw_line(
    draw: ImageDraw.ImageDraw,
    start: np.ndarray,  # [2]
    stop: np.ndarray,  # [2]
    color: tuple[int, ...],
    width: float,
) -> None:
    draw.line([*start, *stop], fill=color, width=max(1, round(width)))
    radius = max(width - 1, 0) / 2
    for end in (start, stop):  # round caps fill the joints
        draw.ellipse([*(end - radius), *(end + radius)], fill=color)
