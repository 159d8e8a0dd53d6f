"""Composite the image of each frame. Static layers are drawn once."""

from collections.abc import Generator, Iterable
from contextlib import closing

from PIL import Image, ImageDraw

from simgnn.data.trajectory import Trajectory
from simgnn.viz import view_bounds
from simgnn.viz.coloring import CategoricalColoring, ContinuousColoring
from simgnn.viz.layout import Layout
from simgnn.viz.legend import draw_legend
from simgnn.viz.meshes import MeshRenderer
from simgnn.viz.panels import PANEL_TITLES, PanelSet
from simgnn.viz.particles import ParticleRenderer
from simgnn.viz.sampling import read_positions
from simgnn.viz.settings import RenderSettings
from simgnn.viz.text import TextStyle, format_number
from simgnn.viz.theme import THEMES, Theme
from simgnn.viz.walls import draw_box

_TIME_LABEL_WIDTH = 220


def render_frames(
    trajectory: Trajectory, frames: Iterable[int], width: int, settings: RenderSettings
) -> Generator[Image.Image]:
    """Yield an RGB image for each of `frames`. Close the generator to release its window."""
    panel_set = PanelSet.from_trajectory(
        trajectory, settings, default_error_panel=trajectory.cells is not None
    )
    trajectories = panel_set.trajectories
    panels = panel_set.panels
    colorings = panel_set.colorings
    theme = THEMES[settings.theme]
    camera, spacing = panel_set.camera, view_bounds.estimate_particle_spacing(trajectories[0])
    layout = Layout.fit_to_width(camera, len(panels), width, spacing, settings.particle_size)
    back_layer, front_layer = draw_box(trajectory.box, layout.view, theme, layout.ui_scale)
    background = _draw_background(layout, back_layer, colorings, theme)
    front_layers = [front_layer] if front_layer.getbbox() else []
    with closing(_make_renderer(trajectories, layout, settings)) as renderer:
        for frame in frames:
            image = background.copy()
            for (panel, coloring), origin in zip(panels, layout.panel_origins, strict=True):
                layers = front_layers
                if frame < panel.frames:
                    alive = slice(None) if panel.alive is None else panel.alive[frame]
                    colors = coloring.compute_colors(panel, frame)[alive]
                    layers = [
                        renderer.render_frame(read_positions(panel, frame)[alive], colors),
                        *layers,
                    ]
                for layer in layers:
                    image.paste(layer, origin, layer)
            _draw_annotations(image, layout, trajectories[-1], frame, theme)
            yield image


def _make_renderer(
    trajectories: list[Trajectory], layout: Layout, settings: RenderSettings
) -> ParticleRenderer | MeshRenderer:
    if trajectories[-1].cells is None:
        return ParticleRenderer(
            layout.view, layout.radius, max(panel.nodes for panel in trajectories)
        )
    return MeshRenderer(layout.view, trajectories[-1].build_mesh(), settings.edges)


def _draw_background(
    layout: Layout,
    box_layer: Image.Image,
    colorings: list[CategoricalColoring | ContinuousColoring],
    theme: Theme,
) -> Image.Image:
    image = Image.new("RGB", layout.size, theme.background)
    draw, text_style = ImageDraw.Draw(image), TextStyle(layout.ui_scale)
    for title, (x, y) in zip(PANEL_TITLES, layout.panel_origins, strict=False):
        image.paste(box_layer, (x, y), box_layer)
        if len(layout.panel_origins) > 1:
            text_position = (x + layout.view.margin, y - 8 * layout.ui_scale)
            draw.text(
                text_position, title, theme.text, text_style.get_font(23, bold=True), anchor="ls"
            )
    left, top, right = layout.footer
    left += round(_TIME_LABEL_WIDTH * layout.ui_scale)
    legend_width = (right - left) // len(colorings)
    gap = round(30 * layout.ui_scale) * (len(colorings) - 1)
    for index, coloring in enumerate(colorings):
        image.paste(
            draw_legend(coloring, legend_width - gap, theme, text_style),
            (left + index * legend_width + gap, top),
        )
    return image


def _draw_annotations(
    image: Image.Image, layout: Layout, trajectory: Trajectory, frame: int, theme: Theme
) -> None:
    """Draw the time, and label frames that lack ground truth or precede the first prediction."""
    draw, text_style, ui_scale = ImageDraw.Draw(image), TextStyle(layout.ui_scale), layout.ui_scale

    def format_time(frame: int) -> str:
        dt = trajectory.dt
        # A dt such as 0.0025 needs a second significant digit for uniform increments.
        step = dt if float(f"{dt:.0e}") == float(f"{dt:.3e}") else dt / 10
        return f"t = {format_number(frame * dt, step, max(trajectory.frames - 1, 1) * dt)}"

    left, top, _ = layout.footer
    draw.text(
        (left, top + 24 * ui_scale),
        format_time(frame),
        theme.text,
        text_style.get_font(23),
        anchor="ls",
    )
    small_font = text_style.get_font(15)
    draw.text(
        (left, top + 48 * ui_scale), f"frame {frame}", theme.muted_text, small_font, anchor="ls"
    )
    if trajectory.reference is None:
        return
    (width, height) = layout.view.resolution
    (solver_origin, learned_origin, *_) = layout.panel_origins
    if frame >= trajectory.reference.frames:
        note = f"No solver data\nafter {format_time(trajectory.reference.frames - 1)}"
        center = (solver_origin[0] + width / 2, solver_origin[1] + height / 2)
        draw.text(
            center, note, theme.muted_text, text_style.get_font(19), "mm", 8 * ui_scale, "center"
        )
    if frame < (trajectory.first_predicted or 0):
        text_position = (
            learned_origin[0] + layout.view.margin + 120 * ui_scale,
            learned_origin[1] - 8 * ui_scale,
        )
        draw.text(text_position, "given frame", theme.muted_text, small_font, anchor="ls")
