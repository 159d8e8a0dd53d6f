"""Render an evaluation as one HTML page.

Charts contain only fixed labels. Names from data files go in the captions, which are escaped.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simgnn.data.splits import SplitItem
from simgnn.errors import InputError
from simgnn.evaluation.case_errors import Curves
from simgnn.evaluation.cases import load_scored_case
from simgnn.evaluation.metrics import average_steps
from simgnn.evaluation.tables import COLUMN_LABELS, format_tables
from simgnn.metadata.formatting import format_metadata
from simgnn.simulator.simulator import Simulator
from simgnn.simulator.stepper import DivergedError
from simgnn.training.logs import read_log
from simgnn.viz.player import make_template_environment, render_player
from simgnn.viz.settings import RenderSettings

# Limit on nodes x frames for the worst trajectory's rollout, which is stored in memory.
_MAX_ROLLOUT_NODES = 2 * 10**7
_COLORS = "#1f5fb4", "#e8822f", "#7d8796"


def render_notebook_scores(scores: Mapping[str, Any]) -> str:
    return (
        make_template_environment().get_template("tables.html").render(tables=format_tables(scores))
    )


def render_report(
    simulator: Simulator,
    scores: Mapping[str, Any],
    scored_items: Sequence[tuple[SplitItem, Curves]],  # one for each of the scores' trajectories
) -> str:
    metadata, rows = simulator.metadata, scores["trajectories"]
    curves = [trajectory_curves for _, trajectory_curves in scored_items]
    fields = [*metadata.get_fields("state"), *metadata.get_fields("output")]
    quantities = {
        caption: prefix
        for caption, prefix in [("Position", ()), *((f"Field {k}", ("fields", k)) for k in fields)]
        if any((*prefix, "model") in trajectory_curves for trajectory_curves in curves)
    }
    primary_key = (*next(iter(quantities.values()), ()), "model")
    errors = [average_steps(c[primary_key]) if primary_key in c else np.nan for c in curves]
    sort_keys = [
        (row["diverged"], np.nan_to_num(error, nan=-1))
        for row, error in zip(rows, errors, strict=True)
    ]
    worst_index = sort_keys.index(max(sort_keys))
    sections = {
        "Learning": _plot_training_curves(simulator.run_directory),
        "Error against horizon": {
            f"{caption}, over all trajectories": _plot_error_by_horizon(curves, key_prefix)
            for caption, key_prefix in quantities.items()
        },
        "Conserved quantities, in the worst trajectory": _plot_conserved_quantities(
            curves[worst_index], metadata.dt
        ),
    }
    case = load_scored_case(simulator, scored_items[worst_index][0])
    assert case is not None
    source, start = case.scenario.trajectory, case.start
    try:
        step_count = min(source.frames - start, max(1, _MAX_ROLLOUT_NODES // source.nodes))
        rollout = simulator.rollout(source, step_count, start)
    except DivergedError as error:
        rollout = error.trajectory.with_notes(str(error))
    try:
        player_context = {
            "page": render_player(rollout, RenderSettings(theme="light"), max_total_nodes=500_000)
        }
    except InputError as error:
        player_context = {"player_error": str(error)}
    template = make_template_environment().get_template("report.html")
    return template.render(
        run=simulator.run_directory.name if simulator.run_directory else "a simulator",
        findings=format_metadata(metadata),
        tables=format_tables(scores),
        sections=sections,
        worst=rows[worst_index]["name"],
        **player_context,
    )


def _plot_training_curves(run_directory: Path | None) -> dict[str, str]:
    log = read_log(run_directory) if run_directory else {}
    titles = {"loss": "Training loss", "valid_mse20": "Validation error over 20 steps"}
    return {
        titles[name]: _plot_lines({"": np.transpose(points)}, "seconds", logarithmic=True)
        for name, points in log.items()
        if points
    }


def _plot_error_by_horizon(curves: Sequence[Curves], key_prefix: tuple[str, ...]) -> str:
    lines = {}
    for predictor, label in COLUMN_LABELS["fields" if key_prefix else "motion"].items():
        series = [
            trajectory_curves[*key_prefix, predictor]
            for trajectory_curves in curves
            if (*key_prefix, predictor) in trajectory_curves
        ]
        max_length = max(map(len, series))
        padded = [
            np.pad(values, (0, max_length - len(values)), constant_values=np.nan)
            for values in series
        ]
        means = np.ma.masked_invalid(padded).mean(0).filled(np.nan)
        lines[label] = np.array([np.arange(1, max_length + 1), means**0.5])
    return _plot_lines(lines, "steps", "RMSE", logarithmic=True)


def _plot_conserved_quantities(curves: Curves, dt: float) -> dict[str, str]:
    if ("energy", "model") not in curves:
        return {}
    sources, charts = {"model": "model", "truth": "solver"}, {}
    for quantity, names in (
        ("energy", ["Kinetic energy"]),
        ("momentum", [f"Momentum along {a}" for a in "xyz"]),
    ):
        columns = {
            label: np.atleast_2d(curves[quantity, predictor].T)
            for predictor, label in sources.items()
        }
        for index, name in enumerate(names[: len(columns["model"])]):
            lines = {
                k: np.array([dt * np.arange(v.shape[1]), v[index]]) for k, v in columns.items()
            }
            charts[name] = _plot_lines(lines, "time since the start")
    return charts


def _plot_lines(
    lines: Mapping[str, np.ndarray], x_label: str, y_label: str = "", logarithmic: bool = False
) -> str:
    """Plot `lines`, each [2, points], and return a base64-encoded SVG."""
    from matplotlib.figure import Figure

    figure, buffer = Figure((5.4, 2.9), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    for (label, (x, y)), color in zip(lines.items(), _COLORS, strict=False):
        axes.plot(x, y, label=label, color=color, marker="o" if len(x) < 12 else None)
    has_positive_values = any((np.isfinite(y) & (y > 0)).any() for _, y in lines.values())
    axes.set(
        xlabel=x_label,
        ylabel=y_label,
        yscale="log" if logarithmic and has_positive_values else "linear",
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if len(lines) > 1:
        axes.legend(frameon=False)
    figure.savefig(buffer, format="svg")
    return base64.b64encode(buffer.getvalue()).decode()
