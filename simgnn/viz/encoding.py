"""Encode a stream of images as a movie with ffmpeg, with one image in memory at a time."""

import itertools
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image

from simgnn.errors import InputError

_MAX_GIF_FPS = 50  # browsers play a faster GIF at 10 fps
_GIF_COLOR_COUNT = 96  # enough for one colormap and the text; more only increase the file size


def write_mp4(images: Iterator[Image.Image], path: Path, fps: float) -> None:
    """Write H.264 in yuv420p, with color metadata and a leading index for compatibility."""
    options = (
        "-vf scale=out_color_matrix=bt709:out_range=tv,format=yuv420p "
        "-colorspace bt709 -color_primaries bt709 -color_trc bt709 "
        "-c:v libx264 -preset veryfast -crf 19 -movflags +faststart -f mp4"
    )
    _encode_images(images, fps, [*options.split(), _make_file_url(path)])


def write_gif(images: Iterator[Image.Image], path: Path, fps: float) -> None:
    """Write a GIF with one global palette, which prevents flicker."""
    # The palette depends on all frames, so buffer them on disk until it is computed.
    with tempfile.TemporaryDirectory() as directory:
        frames_url = _make_file_url(Path(directory, "frames.mov"))
        palette_url = _make_file_url(Path(directory, "palette.mov"))
        palette_filter = f"palettegen=max_colors={_GIF_COLOR_COUNT}"
        output_options = ["-c:v", "qtrle", frames_url]
        output_options += ["-vf", palette_filter, "-c:v", "png", palette_url]
        _encode_images(images, min(fps, _MAX_GIF_FPS), output_options)
        options = "-lavfi paletteuse=dither=none:diff_mode=rectangle -loop 0 -f gif"
        _run_ffmpeg(["-i", frames_url, "-i", palette_url, *options.split(), _make_file_url(path)])


def _make_file_url(path: Path) -> str:
    # Without the prefix, ffmpeg parses a colon in the file name as a protocol.
    return f"file:{path.absolute()}"


def _encode_images(images: Iterator[Image.Image], fps: float, output_options: list[str]) -> None:
    first_image = next(images)
    input_options = (
        f"-f rawvideo -pix_fmt rgb24 -s {first_image.width}x{first_image.height} -r {fps} -i pipe:0"
    )
    stream = (image.tobytes() for image in itertools.chain([first_image], images))
    _run_ffmpeg([*input_options.split(), *output_options], stream)


def _run_ffmpeg(arguments: list[str], stream: Iterable[bytes] = ()) -> None:
    import imageio_ffmpeg

    try:
        executable = imageio_ffmpeg.get_ffmpeg_exe()
    except RuntimeError:
        raise InputError("ffmpeg was not found. Install it for movies, or write a .png.") from None
    command = [executable, "-y", "-loglevel", "error", *arguments]
    with tempfile.TemporaryFile() as log:  # a full pipe would deadlock both processes
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert process.stdin is not None
        try:
            # If ffmpeg closes the pipe, its log contains the cause.
            with suppress(BrokenPipeError), process.stdin:
                for chunk in stream:
                    process.stdin.write(chunk)
            process.wait()
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            log.seek(0)
            reason = log.read().decode(errors="replace").strip()[-500:]
            raise OSError(
                f"ffmpeg failed to write the movie (exit code {process.returncode}): {reason}"
            )
