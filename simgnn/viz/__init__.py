"""Render trajectories as movies, images and HTML. PyVista is imported on the first render."""

from simgnn.viz.rendering import render
from simgnn.viz.settings import RenderSettings

__all__ = ["RenderSettings", "render"]
