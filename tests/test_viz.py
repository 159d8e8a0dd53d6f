import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import pytest
from synthetic import make_grid_mesh, make_heat_trajectory

from simgnn.data.trajectory import Declared, Trajectory
from simgnn.errors import InputError
from simgnn.viz import RenderSettings, render, view_bounds
from simgnn.viz.coloring import make_coloring
from simgnn.viz.text import compute_ticks
from simgnn.viz.theme import THEMES, parse_colors

THEME = THEMES["dark"]
LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="other platforms include OpenGL")


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)


def make_falling_particles(dim=2, frame_count=10, gravity_axis=1):
    """Make a block that spreads and falls in a walled unit box, with four static particles."""
    start = np.stack(np.meshgrid(*[np.linspace(0.35, 0.65, 6)] * dim), -1).reshape(-1, dim)
    time = np.linspace(0, 1, frame_count)[:, None, None]
    position = start + 0.4 * time * (start - 0.5) - 0.25 * time**2 * np.eye(dim)[gravity_axis]
    position[:, :4] = start[:4]
    return Trajectory(
        position,
        dt=0.01,
        node_type=np.arange(len(start)) >= 4,
        fields={"heat $|": position[..., 0] * time[..., 0], "flow": position - 0.5},
        bounds=np.tile([0.0, 1.0], (dim, 1)),
        walls=np.ones((dim, 2), bool),
        declared=Declared(type_names={0: "$wall|", 1: "water"}),
    )


def make_drifting_rollout(truth, speed=0.01):
    drift = speed * np.arange(truth.frames)[:, None, None]
    return replace(truth, position=truth.position + drift, reference=truth, first_predicted=1)


def mask_saturated_pixels(image):
    """Mask pixels with a saturated color: particles, but not text, walls or background."""
    return np.ptp(image, axis=-1) > 60


def crop_footer(image):
    return image[: -image.shape[1] // 12]  # removes the time label and the legend


def decode_movie(path):
    if path.suffix.lower() == ".gif":
        return iio.imread(path, index=None, mode="RGB").astype(int)
    reader = imageio_ffmpeg.read_frames(str(path))
    metadata = next(reader)
    assert (metadata["codec"], metadata["pix_fmt"][:7]) == ("h264", "yuv420p")
    frames = np.frombuffer(b"".join(reader), np.uint8)
    return frames.reshape(-1, *metadata["size"][::-1], 3).astype(int)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture
def render_png(tmp_path):
    def render_and_read(trajectory, **settings):
        render(trajectory, tmp_path / "picture.png", RenderSettings(width=400, **settings))
        return iio.imread(tmp_path / "picture.png").astype(int)

    return render_and_read


@pytest.mark.parametrize(("name", "dim"), [("a: 100%d.gif", 2), ("a.MP4", 2), ("a.mp4", 3)])
def test_movie_contains_every_frame(tmp_path, capfd, name, dim):
    path, progress = tmp_path / (name.replace(":", "") if os.name == "nt" else name), []
    render(
        make_falling_particles(dim),
        path,
        RenderSettings(width=321),
        lambda *completed: progress.append(completed),
    )
    frames = [crop_footer(frame) for frame in decode_movie(path)]
    assert len(frames) == 10
    assert all((np.abs(frame - frame[0, 0]).max(axis=-1) > 150).sum() > 100 for frame in frames)
    assert (np.abs(np.diff(frames, axis=0)) > 60).any(axis=(1, 2, 3)).all()
    assert progress == [(completed, 10) for completed in range(1, 11)]
    assert list(tmp_path.iterdir()) == [path]
    assert capfd.readouterr().err == ""


def test_strided_movie_shows_varying_field_on_static_nodes(tmp_path):
    moving = make_falling_particles()
    static = Trajectory(moving.position[:1], fields={"heat": moving.fields["heat $|"]})
    render(static, tmp_path / "a.gif", RenderSettings(width=320, stride=3))
    frames = decode_movie(tmp_path / "a.gif")
    assert len(frames) == 4
    assert np.abs(crop_footer(frames[0]) - crop_footer(frames[-1])).max() > 60


def test_particles_are_rendered_at_their_positions(render_png):
    image = crop_footer(render_png(make_falling_particles(), frame=0, color="type"))
    rows, columns = np.nonzero((image == parse_colors(THEME.categories[0])).all(axis=-1))
    # The four static particles are at the lower left.
    assert rows.mean() > 0.6 * len(image)
    assert columns.mean() < 0.5 * image.shape[1]


def test_colorings_and_themes_produce_distinct_images(render_png):
    rollout = make_drifting_rollout(make_falling_particles())
    names = ["speed", "type", "error", "heat $|", "flow"]
    images = [render_png(rollout, color=name) for name in names] + [
        render_png(rollout, theme="light")
    ]
    assert len({crop_footer(image).tobytes() for image in images}) == len(images)


def test_truth_and_prediction_share_camera_and_colors(render_png):
    def compute_panel_difference(speed):
        left, right = np.split(
            crop_footer(
                render_png(make_drifting_rollout(make_falling_particles(), speed), frame=5)
            ),
            2,
            axis=1,
        )
        shift = (
            np.nonzero(mask_saturated_pixels(right))[1].min()
            - np.nonzero(mask_saturated_pixels(left))[1].min()
        )
        return np.abs(np.roll(left, shift, axis=1) - right)[mask_saturated_pixels(right)].max()

    assert compute_panel_difference(0.0) == 0
    assert compute_panel_difference(0.01) > 60


@pytest.mark.parametrize("color", ["speed", "error"])
def test_render_accepts_ground_truth_of_different_length(render_png, color):
    truth = make_falling_particles()
    short = render_png(
        replace(make_drifting_rollout(truth), reference=truth.window(0, 4)), color=color, frame=5
    )
    assert not mask_saturated_pixels(crop_footer(short)[:, :200]).any()
    # The error is undefined without ground truth.
    assert mask_saturated_pixels(crop_footer(short)[:, 200:]).any() == (color == "speed")
    long = render_png(replace(truth.window(0, 4), reference=truth), color=color)
    assert mask_saturated_pixels(crop_footer(long)[:, :200]).any()


@pytest.mark.parametrize(("dim", "scale", "origin"), [(2, 1, 1e6), (3, 1, -1e6), (2, 1e-6, 0)])
def test_image_is_invariant_to_origin_and_scale(render_png, dim, scale, origin):
    original = make_falling_particles(dim)
    transformed = replace(
        original,
        position=original.position * scale + origin,
        bounds=original.bounds * scale + origin,
    )
    assert (
        np.abs(crop_footer(render_png(original)) - crop_footer(render_png(transformed))).max() <= 4
    )


@pytest.mark.parametrize("position", [np.eye(3), np.eye(3)[:, :2], np.zeros((3, 2)), [[1, 2]]])
def test_single_frame_with_few_particles_is_visible(render_png, position):
    assert (
        mask_saturated_pixels(crop_footer(render_png(Trajectory(np.array([position]))))).sum() > 20
    )


def test_outlier_does_not_change_view_bounds_or_color_range(render_png):
    baseline = replace(make_falling_particles(), bounds=None, walls=None)
    position = baseline.position.copy()
    position[5:, 20] = 1e60 * np.arange(1, 6)[:, None]
    with_outlier = replace(baseline, position=position)
    np.testing.assert_allclose(
        view_bounds.compute_view_bounds([with_outlier]), view_bounds.compute_view_bounds([baseline])
    )
    high = [
        make_coloring([trajectory], "speed", THEME).high for trajectory in (baseline, with_outlier)
    ]
    assert high[1] == pytest.approx(high[0], rel=0.05)
    pixel_counts = [
        mask_saturated_pixels(crop_footer(render_png(trajectory, color="type"))).sum()
        for trajectory in (baseline, with_outlier)
    ]
    assert pixel_counts[1] > 0.9 * pixel_counts[0]


def test_speed_and_error_use_minimum_image_convention():
    position = np.array([[[0.95, 0.5], [0.2, 0.2]], [[0.05, 0.5], [0.2, 0.2]]])
    truth = Trajectory(position, dt=0.5, bounds=[[0, 1], [0, 1]], periodic=[True, True])
    speed = make_coloring([truth], "speed", THEME)
    assert speed.high == pytest.approx(0.2)
    assert (speed.compute_colors(truth, 1)[1] == parse_colors(THEME.neutral)).all()
    rollout = replace(truth, position=position - [0.08, 0], reference=truth)
    error = make_coloring([truth, rollout], "error", THEME)
    np.testing.assert_allclose(error.compute_values(rollout, 1), 0.08)


@pytest.mark.parametrize("gravity_axis", [1, 2])
def test_up_axis_matches_gravity_axis(gravity_axis):
    trajectory = make_falling_particles(3, gravity_axis=gravity_axis)
    assert (
        view_bounds.infer_up_axis(trajectory, view_bounds.compute_view_bounds([trajectory]))
        == gravity_axis
    )


def test_ticks_are_round_and_distinct():
    assert list(compute_ticks(0, 0.73, 6).values()) == ["0", "0.2", "0.4", "0.6"]
    assert list(compute_ticks(0, 2.2e-6, 3).values()) == ["0", "1e\u22126", "2e\u22126"]
    assert list(compute_ticks(1e6, 1e6 + 0.1, 2).values()) == ["1000000.0", "1000000.1"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("a.avi", {}, r"\.mp4, \.gif, \.png"),
        ("a.mp4", {"color": "flwo"}, "Did you mean 'flow'"),
        ("a.gif", {"color": "error"}, "truth"),
        ("a.png", {"frame": 10}, "0 to 9"),
    ],
)
def test_invalid_input_preserves_existing_file(tmp_path, name, settings, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(InputError, match=message):
        render(make_falling_particles(), tmp_path / name, RenderSettings(**settings))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_keyboard_interrupt_preserves_existing_file(tmp_path):
    def raise_at_frame_five(completed, total):
        if completed == 5:
            raise KeyboardInterrupt

    (tmp_path / "a.mp4").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        render(
            make_falling_particles(),
            tmp_path / "a.mp4",
            RenderSettings(width=320),
            raise_at_frame_five,
        )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_importing_loads_neither_pyvista_nor_torch():
    result = run_python("import sys, simgnn.viz; print(*sys.modules)")
    assert "simgnn.viz" in result.stdout
    assert not {"pyvista", "vtkmodules", "torch"} & set(result.stdout.split())


@LINUX_ONLY
def test_missing_opengl_error_lists_required_packages(tmp_path: Path):
    for library in ("EGL.so", "EGL.so.1", "OSMesa.so", "OSMesa.so.6", "OSMesa.so.8"):
        (tmp_path / f"lib{library}").touch()  # an empty file shadows the real library
    code = f"""
import pathlib
from simgnn.data.trajectory import Trajectory
from simgnn.viz import RenderSettings, render
render(Trajectory([[[0, 0], [1, 1]]]), pathlib.Path({str(tmp_path / "a.png")!r}), RenderSettings())
"""
    result = run_python(code, LD_LIBRARY_PATH=str(tmp_path))
    assert result.returncode == 1
    for text in ("InputError", "libegl1", "libgl1-mesa-dri", "libosmesa6"):
        assert text in result.stderr.splitlines()[-1]


def test_mesh_cells_are_filled_and_rollout_has_error_panel(render_png):
    truth = make_heat_trajectory()
    heat = truth.fields["heat"]
    rollout = replace(truth, fields={"heat": heat + 0.3 * truth.position[..., 1:]}, reference=truth)
    single_panel, three_panels = crop_footer(render_png(truth)), crop_footer(render_png(rollout))
    rows, columns = np.nonzero(single_panel.sum(2) > 120)
    assert len(rows) > 0.97 * np.ptp(rows) * np.ptp(columns)
    middle_row = (three_panels.sum(2) > 120)[len(three_panels) // 2]
    assert (np.diff(middle_row.astype(int)) == 1).sum() == 3
    assert np.abs(crop_footer(render_png(truth, edges=True)) - single_panel).sum(2).mean() > 0.5


@pytest.mark.parametrize("simplices", [True, False])
def test_volume_mesh_shows_three_distinctly_shaded_faces(render_png, simplices):
    points, cells = make_grid_mesh((3, 3, 3), simplices)
    image = crop_footer(render_png(Trajectory(points[None], cells=cells), color="type"))
    _, counts = np.unique(image[mask_saturated_pixels(image)], axis=0, return_counts=True)
    assert (counts > 0.05 * counts.sum()).sum() == 3
