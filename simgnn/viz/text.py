"""Fonts, number formatting and ticks. Pillow parses no markup, so names are drawn verbatim."""

import math
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import distribution

from PIL import ImageFont

from simgnn.printable import escape_unprintable


@dataclass(frozen=True)
class TextStyle:
    """Fonts with sizes specified for an image 1280 pixels wide."""

    ui_scale: float  # image width / 1280

    def get_font(self, size: float, bold: bool = False) -> ImageFont.FreeTypeFont:
        return _load_font(size * self.ui_scale, bold)

    def truncate_text(self, text: str, size: float, max_width: float) -> str:
        """Collapse `text` to one line and truncate it to `max_width` pixels."""
        text = escape_unprintable(" ".join(text.split()))[:200]
        while len(text) > 1 and self.get_font(size).getlength(text) > max_width:
            text = text[:-2] + "…"
        return text


@lru_cache(maxsize=32)
def _load_font(size: float, bold: bool) -> ImageFont.FreeTypeFont:
    # Matplotlib bundles this font, so the output is identical on every machine. Importing the
    # package would require a writable configuration directory.
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    path = str(distribution("matplotlib").locate_file(f"matplotlib/mpl-data/fonts/ttf/{name}"))
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def format_number(value: float, step: float, max_magnitude: float) -> str:
    """Format `value` with the precision of `step` and a notation chosen by `max_magnitude`."""
    step_exponent, max_exponent = _compute_exponent(step), _compute_exponent(max_magnitude)
    if max_exponent in range(-3, 6) or (max_exponent >= 6 and max_exponent - step_exponent > 3):
        text = f"{value:.{max(-step_exponent, 0)}f}"
    else:
        precision = max(_compute_exponent(abs(value)) - step_exponent, 0)
        mantissa, _, exponent = f"{value:.{precision}e}".partition("e")
        text = f"{mantissa}e{int(exponent)}" if value else "0"
    return text.replace("-", "\N{MINUS SIGN}")


def compute_ticks(low: float, high: float, max_count: int) -> dict[float, str]:
    """Map 2 to `max_count` equally spaced round values in [`low`, `high`] to their labels."""
    power = 10.0 ** _compute_exponent((high - low) / max_count)
    candidates = [
        (step, range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1))
        for step in (power / 2, power, 2 * power, 5 * power, 10 * power, 20 * power)
    ]
    candidates = [(step, multiples) for step, multiples in candidates if len(multiples) >= 2]
    # If no step has few enough multiples, skip some of the largest step's.
    step, multiples = next((c for c in candidates if len(c[1]) <= max_count), candidates[-1])
    multiples = multiples[:: math.ceil(len(multiples) / max_count)]
    max_magnitude = max(abs(low), abs(high))
    return {k * step: format_number(k * step, step, max_magnitude) if k else "0" for k in multiples}


def _compute_exponent(value: float) -> int:
    # The tolerance gives 0.00099999993, a float32 approximation of 0.001, the exponent -3.
    return math.floor(math.log10(value) + 1e-6) if value else 0
