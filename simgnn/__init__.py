"""Learn a physics simulator from trajectories.

Public names are imported lazily to keep the command line's startup time low.
"""

import importlib
from typing import TYPE_CHECKING, Any

from simgnn import notebook

if TYPE_CHECKING:
    from simgnn.api import (
        adopt,
        evaluate,
        export,
        fit,
        generate,
        inspect,
        open_dataset,
        render,
        save,
        train,
    )
    from simgnn.data.dataset import Dataset
    from simgnn.data.pairs import Pairs
    from simgnn.data.remeshing import on_one_mesh
    from simgnn.data.trajectory import Declared, Trajectory
    from simgnn.errors import InputError
    from simgnn.nn.processors import register_processor
    from simgnn.simulator.forcing import Forcing
    from simgnn.simulator.simulator import Simulator
    from simgnn.simulator.stepper import DivergedError, Stepper

__all__ = [
    "Dataset", "Declared", "DivergedError", "Forcing", "InputError", "Pairs", "Simulator",
    "Stepper", "Trajectory", "adopt", "evaluate", "export", "fit", "generate", "inspect",
    "on_one_mesh", "open_dataset", "register_processor", "render", "save", "train",
]  # fmt: skip
_MODULE_BY_NAME = {
    "Dataset": "data.dataset",
    "Declared": "data.trajectory",
    "DivergedError": "simulator.stepper",
    "Forcing": "simulator.forcing",
    "InputError": "errors",
    "Pairs": "data.pairs",
    "register_processor": "nn.processors",
    "Simulator": "simulator.simulator",
    "Stepper": "simulator.stepper",
    "Trajectory": "data.trajectory",
    "on_one_mesh": "data.remeshing",
}


def __getattr__(name: str) -> Any:
    if name == "api":
        return importlib.import_module("simgnn.api")
    if name not in __all__:
        raise AttributeError(f"module 'simgnn' has no attribute '{name}'")
    return getattr(importlib.import_module(f"simgnn.{_MODULE_BY_NAME.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__


def _render_trajectory_html(trajectory: Any) -> str:
    from simgnn.viz.player import render_notebook_player

    return render_notebook_player(trajectory)


def _render_scores_html(scores: Any) -> str:
    from simgnn.viz.report import render_notebook_scores

    return render_notebook_scores(scores)


# Importing any submodule runs this file first, so the renderers are always registered.
notebook.register_html_renderer("trajectory", _render_trajectory_html)
notebook.register_html_renderer("scores", _render_scores_html)
