"""Select the panels of an image or HTML page: ground truth, prediction and error."""

from dataclasses import dataclass, replace

import numpy as np

from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.viz import view_bounds
from simgnn.viz.camera import Camera
from simgnn.viz.coloring import (
    CategoricalColoring,
    ContinuousColoring,
    make_coloring,
    make_error_coloring,
)
from simgnn.viz.quantities import select_error_quantity
from simgnn.viz.sampling import check_magnitude
from simgnn.viz.settings import RenderSettings
from simgnn.viz.theme import THEMES

PANEL_TITLES = ("Solver", "Learned", "Error")


@dataclass(frozen=True, eq=False)
class PanelSet:
    trajectories: list[Trajectory]  # the ground truth first, if present
    panels: list[tuple[Trajectory, CategoricalColoring | ContinuousColoring]]
    colorings: list[CategoricalColoring | ContinuousColoring]
    camera: Camera

    @classmethod
    def from_trajectory(
        cls, trajectory: Trajectory, settings: RenderSettings, default_error_panel: bool
    ) -> PanelSet:
        """Build the panels. `default_error_panel` applies if `settings.error_panel` is None."""
        if trajectory.reference and trajectory.reference.frames <= (
            trajectory.first_predicted or 0
        ):
            trajectory = replace(trajectory, reference=None)  # it holds only the given frames
        truth, theme = trajectory.reference, THEMES[settings.theme]
        trajectories = [trajectory] if truth is None else [truth, trajectory]
        if trajectories[0].dim != trajectory.dim:
            raise InputError(
                f"The rollout is {trajectory.dim}D, but its ground truth is {trajectories[0].dim}D."
            )
        check_magnitude("The times", np.array([trajectory.frames * trajectory.dt]))
        check_magnitude("The periodic bounds", trajectory.box.bounds[trajectory.box.periodic])
        if trajectory.cells is not None and trajectories[0].nodes != trajectory.nodes:
            raise InputError(
                f"The rollout ({trajectory.nodes} nodes) and its ground truth "
                f"({trajectories[0].nodes} nodes) must use the same mesh."
            )
        colorings = [make_coloring(trajectories, settings.color, theme)]
        panels = [(panel, colorings[0]) for panel in trajectories]
        show_error_by_default = (
            default_error_panel
            and settings.color != "error"
            and select_error_quantity(trajectory, settings.color) is not None
        )
        if show_error_by_default if settings.error_panel is None else settings.error_panel:
            colorings.append(make_error_coloring(trajectory, settings.color, theme))
            panels.append((trajectory, colorings[1]))
        return cls(trajectories, panels, colorings, _make_camera(trajectories, settings.up))


def _make_camera(trajectories: list[Trajectory], up: str) -> Camera:
    region = view_bounds.compute_view_bounds(trajectories)
    if len(region) == 2 or (up == "auto" and trajectories[0].cells is not None):
        return Camera(region)
    longest = max(trajectories, key=lambda panel: panel.frames)
    return Camera(
        region, view_bounds.infer_up_axis(longest, region) if up == "auto" else "xyz".index(up)
    )
