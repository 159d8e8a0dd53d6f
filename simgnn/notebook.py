"""HTML renderers for notebooks, registered per kind of object.

`Trajectory` and `Scores` are below `simgnn.viz` in the import layers, so their `_repr_html_`
methods call this registry. The package root registers the implementations.
"""

from collections.abc import Callable
from typing import Any, Literal

ObjectKind = Literal["trajectory", "scores"]
HtmlRenderer = Callable[[Any], str]

_renderers: dict[ObjectKind, HtmlRenderer] = {}


def register_html_renderer(kind: ObjectKind, renderer: HtmlRenderer) -> None:
    _renderers[kind] = renderer


def render_html(kind: ObjectKind, value: object) -> str:
    return _renderers[kind](value)
