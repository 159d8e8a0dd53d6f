"""Render a trajectory to a file."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from PIL import Image

from simgnn.atomic_write import write_atomically
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.viz.compositor import render_frames
from simgnn.viz.encoding import write_gif, write_mp4
from simgnn.viz.player import render_player
from simgnn.viz.settings import RenderSettings

_DEFAULT_WIDTHS = {".mp4": 1280, ".gif": 800, ".png": 1280}


def render(
    trajectory: Trajectory,
    path: Path,
    settings: RenderSettings,
    on_frame: Callable[[int, int], None] | None = None,
) -> None:
    """Write a movie, an image or an HTML page, depending on the suffix of `path`.

    A rollout is shown next to its ground truth. `on_frame` receives the completed and total frame
    counts. On failure, `path` is unchanged.
    """
    suffix = path.suffix.lower()
    if suffix == ".html":
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(render_player(trajectory, settings), encoding="utf-8")
        return
    if suffix not in _DEFAULT_WIDTHS:
        raise make_unknown_name_error("output format", path.suffix, [*_DEFAULT_WIDTHS, ".html"])
    frames = range(0, trajectory.frames, settings.stride)
    if suffix == ".png":
        if not -trajectory.frames <= settings.frame < trajectory.frames:
            last_frame = trajectory.frames - 1
            raise InputError(
                f"frame={settings.frame} is out of range: the frames are 0 to {last_frame}."
            )
        frame = settings.frame % trajectory.frames
        frames = range(frame, frame + 1)

    def report_progress(images: Iterator[Image.Image]) -> Iterator[Image.Image]:
        for completed_count, image in enumerate(images, start=1):
            if on_frame is not None:
                on_frame(completed_count, len(frames))
            yield image

    width = settings.width or _DEFAULT_WIDTHS[suffix]
    with (
        closing(render_frames(trajectory, frames, width, settings)) as images,
        write_atomically(path) as temporary_path,
    ):
        if suffix == ".png":
            next(report_progress(images)).save(temporary_path, "PNG")
        else:
            write_movie = write_gif if suffix == ".gif" else write_mp4
            write_movie(report_progress(images), temporary_path, settings.fps)
