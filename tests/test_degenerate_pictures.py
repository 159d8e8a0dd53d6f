"""Test ticks, labels and pictures of degenerate data."""

import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from synthetic import make_gas, make_heat_trajectory

import simgnn
from simgnn.viz.coloring import make_coloring
from simgnn.viz.text import compute_ticks
from simgnn.viz.theme import THEMES


def test_ticks_number_from_two_to_the_maximum_and_lie_in_the_range():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        width, max_count = 10 ** rng.uniform(-30, 30), int(rng.integers(2, 7))
        low = width * rng.normal() * 10 ** rng.uniform(-1, 9)
        ticks = compute_ticks(low, low + width, max_count)
        assert 2 <= len(set(ticks.values())) == len(ticks) <= max_count
        assert all(-1e-4 < (value - low) / width < 1 + 1e-4 for value in ticks)


@pytest.mark.parametrize(
    ("values", "expected_range"),
    [
        (np.array([False, True]), (0, 1)),
        (np.array([-128, 127], np.int8), (-128, 128)),
        (np.array([330.0, 330.0]), (0, 660)),
        (np.array([1.0, 1 + 2e-16]), (0, 2)),
    ],
)
def test_boolean_integer_and_constant_fields_have_a_color_range(values, expected_range):
    data = replace(make_heat_trajectory(frames=1), fields={"a": np.resize(values, (1, 42))})
    coloring = make_coloring([data], "auto", THEMES["dark"])
    assert (coloring.low, coloring.high) == pytest.approx(expected_range)


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"position": 1e200 * np.eye(2)[None]}, {}),
        ({"fields": {"a": np.array([[1e308, -1e308]])}}, {}),
        ({"dt": 1e308}, {}),
        *(({}, {"particle_size": value}) for value in (0, math.nan, math.inf, 1e308, "x")),
    ],
)
def test_values_too_large_to_draw_raise_input_error(tmp_path, changes, settings):
    data = replace(simgnn.Trajectory(np.eye(2)[None]), **changes)
    with pytest.raises(simgnn.InputError, match=r"too large to draw|particle_size"):
        simgnn.render(data, tmp_path / "a.html", **settings)


def test_smallest_picture_of_a_periodic_box_draws_a_literal_label(tmp_path, monkeypatch):
    name, labels, draw_text = "</b>$\\x$ {{7*7}}\0", [], ImageDraw.ImageDraw.text

    def record_text(draw, position, text, *arguments, **options):
        labels.append(text)
        draw_text(draw, position, text, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_text)
    data = make_gas(frames=2, extras=True)
    data = replace(data, fields={name: data.fields["heat"]})
    simgnn.render(data, tmp_path / "a.png", color=name, width=160)
    with Image.open(tmp_path / "a.png") as image:
        assert image.width == 160 and "</b>$\\x$ {{7*7}}\\x00" in labels
