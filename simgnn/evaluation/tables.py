"""Scores formatted as text tables for a terminal, an HTML page or a notebook."""

from collections.abc import Mapping
from typing import Any

from simgnn.printable import escape_unprintable

COLUMN_LABELS = {
    "motion": {"model": "model", "baseline": "constant velocity"},
    "fields": {"model": "model", "baseline": "last frame held", "best_constant": "best constant"},
}
_NOT_MEASURED = "not measured"
_METRIC_LABELS = {
    "variation_error": "error relative to variation",
    "rmse1": "RMSE, one step",
    "rmse50": "RMSE, 50 steps",
    "rmse_rollout": "RMSE, whole rollout",
    "stretch": "maximum strain, ratio to ground truth",
    "mse1": "MSE, one step",
    "mse5": "MSE, 5 steps",
    "mse20": "MSE, 20 steps",
    "mse_rollout": "MSE, whole rollout",
    "relative_error": "error relative to magnitude",
    "frequency_error": "dominant frequency, relative error",
    "swing": "late amplitude, ratio to ground truth",
    "sinkhorn": "Sinkhorn distance",
    "kinetic_energy_mse": "kinetic energy MSE",
    "kinetic_energy_error": "kinetic energy curve, relative error",
    "volume_error": "final volume, relative error",
    "run_out_error": "final run-out, relative error",
    "crowding": "peak density, ratio to ground truth",
    "leaked": "wall or obstacle penetrations",
    "diverged": "rollouts that diverged",
}


def format_tables(scores: Mapping[str, Any]) -> list[list[list[str]]]:
    """Format `scores` as tables of strings. The first row of each table is its header."""
    count = len(scores["trajectories"])
    title = f"{scores['split']}: {count} trajector{'y' if count == 1 else 'ies'}"
    title += f", {len(scores['unscored'])} unscored" * bool(scores["unscored"])
    title += ", MeshGraphNets protocol" * (scores["protocol"] == "meshgraphnets")
    labels = dict(_METRIC_LABELS)
    if scores["boundaries"]:
        labels["leaked"] = f"penetrations of {', '.join(scores['boundaries'])}"
    # Without this row, a reader could assume that no particle leaked.
    required_metrics = ["leaked"] * (scores["model"]["crowding"] is not None)
    tables = [_format_table(title, scores, COLUMN_LABELS["motion"], labels, required_metrics)]
    for name, results in (scores["fields"] | scores["totals"] | scores["pairs"]).items():
        is_measured = any(value is not None for value in results["model"].values())
        required_metrics = ["relative_error"] * (not is_measured)
        tables.append(
            _format_table(name, results, COLUMN_LABELS["fields"], labels, required_metrics)
        )
    return tables


def _format_table(
    title: str,
    results: Mapping[str, Any],
    column_labels: Mapping[str, str],
    row_labels: Mapping[str, str],
    required_metrics: list[str],  # shown even if they were not measured
) -> list[list[str]]:
    columns = {label: results[name] for name, label in column_labels.items() if name in results}
    rows = [
        [row_labels[metric], *(_format_value(metric, c[metric]) for c in columns.values())]
        for metric, value in results["model"].items()
        if value is not None or metric in required_metrics
        if not (metric.startswith("mse") and "rmse1" in results["model"])
    ]
    return [[escape_unprintable(title), *columns], *rows]


def _format_value(metric: str, value: float | None) -> str:
    if value is None or isinstance(value, int):
        return _NOT_MEASURED if value is None else str(value)
    format_spec = (
        ".1%"
        if metric.endswith("_error")
        else ".2f"
        if metric in ("crowding", "stretch", "swing")
        else ".2e"
    )
    return format(value, format_spec)
