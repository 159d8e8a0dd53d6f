"""A self-contained HTML page that plays a trajectory and makes no network requests."""

import base64
import math
import zlib
from dataclasses import asdict
from typing import Any

import jinja2
import numpy as np

from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.printable import escape_unprintable
from simgnn.viz import view_bounds
from simgnn.viz.coloring import CategoricalColoring, ContinuousColoring
from simgnn.viz.meshes import find_visible_cells
from simgnn.viz.panels import PANEL_TITLES, PanelSet
from simgnn.viz.sampling import read_positions
from simgnn.viz.settings import RenderSettings
from simgnn.viz.text import compute_ticks
from simgnn.viz.theme import THEMES

# Limits that keep the browser's drawing time acceptable.
_MAX_PARTICLE_COUNT, _MAX_FACE_COUNT = 20_000, 200_000
# Levels across the longest side. The int16 range covers two side lengths from the center.
_QUANTIZATION_LEVELS = 2**14


def make_template_environment() -> jinja2.Environment:
    """Create a Jinja environment with autoescaping, so names from data files cannot inject HTML."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("simgnn.viz"),
        autoescape=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )


def render_player(
    trajectory: Trajectory, settings: RenderSettings, max_total_nodes: int = 2_000_000
) -> str:
    """Return the HTML page that plays `trajectory`.

    If the node count summed over frames exceeds `max_total_nodes`, frames are subsampled uniformly
    and the page states the stride.
    """
    panel_set = PanelSet.from_trajectory(trajectory, settings, default_error_panel=True)
    notes = list(trajectory.declared.notes)
    camera = panel_set.camera
    spacing = view_bounds.estimate_particle_spacing(panel_set.trajectories[0])
    faces = np.empty((0, 4), int)
    particle_stride = math.ceil(max(t.nodes for t in panel_set.trajectories) / _MAX_PARTICLE_COUNT)
    node_indices = {panel: np.arange(panel.nodes) for panel in panel_set.trajectories}
    if trajectory.cells is not None:
        cell_groups = find_visible_cells(trajectory.build_mesh())
        faces = np.concatenate(
            [cells[:, np.minimum(range(4), cells.shape[1] - 1)] for cells in cell_groups]
        )
        if len(faces) > _MAX_FACE_COUNT:
            raise InputError(
                f"The mesh has {len(faces):,} visible faces, but the HTML player supports at most "
                f"{_MAX_FACE_COUNT:,}. Write an .mp4, or export the trajectory."
            )
        if len(faces):  # otherwise every cell wraps around a periodic axis
            visible_nodes, faces = np.unique(faces, return_inverse=True)
            node_indices = dict.fromkeys(node_indices, visible_nodes)
    elif particle_stride > 1:
        # With one seed, panels of equal size show the same particles.
        node_indices = {
            panel: np.sort(np.random.default_rng(0).permutation(panel.nodes)[::particle_stride])
            for panel in node_indices
        }
        spacing *= particle_stride ** (1 / trajectory.dim)
        notes.append(f"One particle in {particle_stride} is shown.")
    node_count = max(map(len, node_indices.values()))
    stride = max(
        settings.stride,
        math.ceil(node_count * trajectory.frames / max(max_total_nodes, 2 * node_count)),
    )
    frames = sorted({*range(0, trajectory.frames, stride), trajectory.frames - 1})
    notes += [f"One frame in {stride} is shown."] * (stride > 1)

    def encode_positions(panel: Trajectory) -> str:
        stored_frames = [frame for frame in frames if frame < len(panel.position)]
        centered = (
            read_positions(panel, frame)[node_indices[panel]] - camera.region.mean(1)
            for frame in stored_frames
        )
        quantized = np.array(
            [
                (p / camera.size * _QUANTIZATION_LEVELS).round().clip(-32767, 32767)
                for p in centered
            ],
            "<i2",
        )
        if panel.alive is not None:
            quantized[~panel.alive[stored_frames][:, node_indices[panel]]] = -32768
        # Delta encoding gives small values, which compress well.
        return _encode_array(np.diff(quantized, axis=0, prepend=quantized[:1] * 0))

    def encode_colors(panel: Trajectory, coloring: CategoricalColoring | ContinuousColoring) -> str:
        colors = [
            coloring.compute_colors(panel, k)[node_indices[panel]]
            for k in frames
            if k < panel.frames
        ]
        return _encode_array(np.array(colors))

    titles = (
        PANEL_TITLES
        if len(panel_set.trajectories) > 1
        else ["Learned" * bool(trajectory.first_predicted)]
    )
    data = {
        "dim": trajectory.dim, "dt": trajectory.dt, "frames": frames,
        "levels": _QUANTIZATION_LEVELS,
        "fps": settings.fps / math.ceil(stride / settings.stride),
        "first_predicted": trajectory.first_predicted or 0,
        "up": camera.up, "edges": settings.edges,
        "half_extents": (np.ptp(camera.region, axis=1) / camera.size / 2).tolist(),
        "radius": 0.55 * settings.particle_size * (spacing / camera.size or 0.01),
        "faces": _encode_array(faces.astype("<u4")),
        "positions": [encode_positions(t) for t in panel_set.trajectories],
        "theme": asdict(THEMES[settings.theme]),
        "panels": [
            {
                "trajectory_index": panel_set.trajectories.index(panel),
                "node_count": len(node_indices[panel]),
                "colors": encode_colors(panel, coloring),
            }
            for panel, coloring in panel_set.panels
        ],
    }  # fmt: skip
    return (
        make_template_environment()
        .get_template("player.html")
        .render(
            data=data,
            titles=titles[: len(panel_set.panels)],
            notes=notes,
            legends=map(_describe_legend, panel_set.colorings),
        )
    )


def render_notebook_player(trajectory: Trajectory) -> str:
    """Return the player in a sandboxed iframe, so its script cannot access the notebook."""
    page = render_player(trajectory, RenderSettings(theme="light"), max_total_nodes=300_000)
    return make_template_environment().get_template("frame.html").render(page=page)


def _encode_array(values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(values.tobytes(), 3)).decode()


def _describe_legend(coloring: CategoricalColoring | ContinuousColoring) -> dict[str, Any]:
    colors = [f"#{bytes(color).hex()}" for color in coloring.palette.tolist()]
    if isinstance(coloring, CategoricalColoring):
        return {"entries": list(zip(coloring.names, colors, strict=True))}
    low, high = coloring.low, coloring.high
    ticks = [
        (100 * (v - low) / (high - low), label) for v, label in compute_ticks(low, high, 4).items()
    ]
    return {"title": coloring.title, "gradient": ", ".join(colors[::15]), "ticks": ticks}
