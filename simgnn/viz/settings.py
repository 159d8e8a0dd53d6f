"""User settings for rendering."""

from typing import Literal

from pydantic import Field, PositiveInt

from simgnn.schema import FrozenModel


class RenderSettings(FrozenModel):
    """Options for rendering a trajectory."""

    color: str = "auto"
    """The quantity that colors the nodes: auto, speed, type, error or a field name."""
    frame: int = -1
    """The frame index for a PNG. Negative indices count from the end."""
    fps: float = Field(30.0, ge=0.1, le=240)
    """Frames per second of a movie. A GIF is limited to 50."""
    stride: PositiveInt = 1
    """The interval between the frames that a movie shows."""
    width: int | None = Field(None, ge=160, le=7680)
    """Width in pixels, rounded up to an even number: by default 1280, or 800 for a GIF."""
    theme: Literal["dark", "light"] = "dark"
    """The color scheme, including the background."""
    up: Literal["auto", "x", "y", "z"] = "auto"
    """The vertical axis in 3D: by default the one along which the final positions are lowest."""
    edges: bool = False
    """Draw a mesh's edges."""
    error_panel: bool | None = None
    """Add a panel with a rollout's error. Enabled by default for meshes and HTML pages."""
    particle_size: float = Field(1.0, gt=0, le=100)
    """Scale factor for the particle diameter, which is proportional to the spacing."""
