"""Color themes and colormaps."""

from dataclasses import dataclass

import numpy as np
from PIL import ImageColor

COLORMAP_SIZE = 256


@dataclass(frozen=True)
class Theme:
    """A color scheme. Every colormap contrasts with `background`, so all values stay visible."""

    background: str
    floor: str  # fill color of the box
    wall: str
    text: str
    muted_text: str
    neutral: str  # obstacles and nodes without a value
    sequential: tuple[str, ...]
    error: tuple[str, ...]
    diverging: tuple[str, ...]
    categories: tuple[str, ...]


_CATEGORIES = (
    *("#3d9be9", "#f2a33c", "#3fbf8f", "#e8607a", "#a583e8"),
    *("#d9cf4a", "#52cfe0", "#b9805a", "#ee9fd3", "#86a63f"),
)

THEMES = {
    "dark": Theme(
        background="#0e1219",
        floor="#151b26",
        wall="#8793a8",
        text="#eef2f8",
        muted_text="#98a3b6",
        neutral="#59616f",
        sequential=("#2a4cb0", "#237fd6", "#25b2dc", "#6fdcc8", "#cdf2b4", "#fffbdc"),
        error=("#4a4190", "#8a3f9e", "#cb477f", "#f5744f", "#fdb552", "#fdf3b0"),
        diverging=("#2f6be0", "#7fb4f0", "#ecebe8", "#f5a273", "#de4138"),
        categories=_CATEGORIES,
    ),
    "light": Theme(
        background="#ffffff",
        floor="#f4f6f9",
        wall="#4b5565",
        text="#161b24",
        muted_text="#5d6879",
        neutral="#b9bfc8",
        sequential=("#1f2f7a", "#1f5fb4", "#1795b8", "#35bb94", "#9bd356", "#f3d321"),
        error=("#332a78", "#762f8f", "#b93a7c", "#e95c4d", "#f7972f", "#f5cf35"),
        diverging=("#1d4fb8", "#6ba3e5", "#d5d3d0", "#ee9462", "#c22b2b"),
        categories=_CATEGORIES,
    ),
}


def parse_colors(*colors: str) -> np.ndarray:  # [colors, 3] uint8
    return np.array([ImageColor.getrgb(color) for color in colors], np.uint8)


def make_colormap(stops: tuple[str, ...]) -> np.ndarray:  # [COLORMAP_SIZE, 3] uint8
    """Interpolate a colormap linearly through the equally spaced colors `stops`."""
    sample_positions = np.linspace(0, len(stops) - 1, COLORMAP_SIZE)
    channels = [
        np.interp(sample_positions, np.arange(len(stops)), channel)
        for channel in parse_colors(*stops).T
    ]
    return np.stack(channels, axis=1).round().astype(np.uint8)
