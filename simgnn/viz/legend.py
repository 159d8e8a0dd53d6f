"""Draw the legend: a colorbar, or a list of node types."""

import numpy as np
from PIL import Image, ImageDraw

from simgnn.viz.coloring import CategoricalColoring, ContinuousColoring
from simgnn.viz.text import TextStyle, compute_ticks
from simgnn.viz.theme import Theme

_HEIGHT = 66
_MAX_ROW_COUNT = 3


def draw_legend(
    coloring: CategoricalColoring | ContinuousColoring,
    width: int,
    theme: Theme,
    text_style: TextStyle,
) -> Image.Image:
    """Draw a right-aligned legend, `width` pixels wide, on the theme's background."""
    image = Image.new("RGB", (width, round(_HEIGHT * text_style.ui_scale)), theme.background)
    if isinstance(coloring, ContinuousColoring):
        _draw_colorbar(image, coloring, theme, text_style)
    else:
        _draw_categories(image, coloring, theme, text_style)
    return image


def _draw_colorbar(
    image: Image.Image, coloring: ContinuousColoring, theme: Theme, text_style: TextStyle
) -> None:
    ui_scale, draw, font = text_style.ui_scale, ImageDraw.Draw(image), text_style.get_font(15)
    length = min(image.width - round(12 * ui_scale), round(380 * ui_scale))
    left, top, bottom = image.width - length, round(29 * ui_scale), round(40 * ui_scale)
    title = text_style.truncate_text(coloring.title, 18, length)
    draw.text((left, 20 * ui_scale), title, theme.text, text_style.get_font(18), anchor="ls")
    bar = Image.fromarray(coloring.palette[None])
    image.paste(bar.resize((length, bottom - top), Image.Resampling.BILINEAR), (left, top))
    for max_count in range(6, 1, -1):  # reduce the tick count until the labels fit
        labels = compute_ticks(coloring.low, coloring.high, max_count)
        label_width = max(map(font.getlength, labels.values()), default=0)
        if max_count * (label_width + 16 * ui_scale) < length:
            break
    for value, label in labels.items():
        x = left + round((value - coloring.low) / (coloring.high - coloring.low) * (length - 1))
        draw.line([x, bottom, x, bottom + 4 * ui_scale], theme.muted_text, max(1, round(ui_scale)))
        half_width = font.getlength(label) / 2
        center = np.clip(x, half_width, image.width - half_width)
        draw.text((center, 61 * ui_scale), label, theme.muted_text, font, anchor="ms")


def _draw_categories(
    image: Image.Image, coloring: CategoricalColoring, theme: Theme, text_style: TextStyle
) -> None:
    ui_scale, draw, font = text_style.ui_scale, ImageDraw.Draw(image), text_style.get_font(17)
    indent, gap = 22 * ui_scale, 24 * ui_scale
    names = [
        text_style.truncate_text(name, 17, min(260 * ui_scale, image.width / 2))
        for name in coloring.names
    ]
    rows: list[list[tuple[str, tuple[int, ...], float]]] = [[]]  # name, color and width
    for name, color in zip(names, coloring.palette.tolist(), strict=True):
        width = indent + font.getlength(name) + gap
        if sum(entry[2] for entry in rows[-1]) + width > image.width - 2 * gap:
            if len(rows) == _MAX_ROW_COUNT:
                rows[-1].append(("…", (), 2 * gap))
                break
            rows.append([])
        rows[-1].append((name, tuple(color), width))
    for index, row in enumerate(rows):
        x = image.width + gap - sum(entry[2] for entry in row)
        y = (20 + 21 * index) * ui_scale
        for name, color, width in row:
            if color:
                draw.text((x, y), "\N{BLACK CIRCLE}", color, font, anchor="ls")
            draw.text((x + indent * bool(color), y), name, theme.text, font, anchor="ls")
            x += width
