"""Evaluation of a simulator on trajectories, against a trivial baseline."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from simgnn.allocator import retain_freed_memory
from simgnn.console import log, show_progress
from simgnn.data.splits import SplitItem
from simgnn.errors import InputError
from simgnn.evaluation.case_errors import (
    BEST_CONSTANT,
    Curves,
    MetricPath,
    compute_rollout_errors,
    compute_short_horizon_errors,
    predict_best_constant,
)
from simgnn.evaluation.cases import ScoredCase, load_scored_case
from simgnn.evaluation.metrics import list_known_boundaries
from simgnn.evaluation.predictors import Predictor, predict_constant_velocity, predict_with_model
from simgnn.metadata.schema import DatasetMetadata
from simgnn.notebook import render_html
from simgnn.simulator.simulator import Simulator

MetricValues = dict[MetricPath, list[float]]
_MSE_METRICS = ("mse1", "mse5", "mse20", "mse_rollout")
_ROLLOUT_METRICS = (
    "kinetic_energy_error", "volume_error", "run_out_error", "crowding", "leaked", "diverged",
)  # fmt: skip
_COMPARED_PREDICTORS = ("model", "baseline")
_RMSE_TO_MSE = {"rmse1": "mse1", "rmse50": "mse50", "rmse_rollout": "mse_rollout"}
# Reductions over trajectories. All other metrics use the mean.
_REDUCTIONS: dict[str, Any] = {"crowding": max, "leaked": sum, "diverged": sum, "stretch": max}
_NO_TRUTH_REASON = (
    "no ground truth: a TOML case, a single frame, a repeated initial state or the rollout of one"
)


class Scores(dict[str, Any]):
    def _repr_html_(self) -> str:
        return render_html("scores", self)


def score_trajectories(
    simulator: Simulator, split_items: Sequence[SplitItem], extend: float = 1.0
) -> tuple[dict[str, Any], list[tuple[SplitItem, Curves]]]:
    """Score `split_items`. Full rollouts run to `extend` times the data's length, for stability.

    Return the scores, and the item and the curves for each of their `trajectories`.
    """
    if not 1 <= extend <= 1000:
        raise InputError(f"extend is {extend}, but must be from 1 to 1000.")
    row_metrics: MetricPath = ("mse_rollout", *_ROLLOUT_METRICS)
    row_metrics += ("mse50", "stretch") if simulator.metadata.mesh else ()
    metric_values: MetricValues = defaultdict(list)
    rows, scored_items, unscored, boundaries = [], [], [], list[str]()
    with show_progress("Evaluating") as report_progress, retain_freed_memory():
        for count, split_item in enumerate(split_items, 1):
            if (case := load_scored_case(simulator, split_item)) is None:
                unscored.append(str(split_item.entry))
            else:
                case_values, curves = _score_case(simulator, case, extend)
                for key, values in case_values.items():
                    metric_values[key] += values
                row = {name: _reduce_metric(case_values, "model", name) for name in row_metrics}
                entry = split_item.entry
                rows.append({"name": str(entry), "origin": entry.origin or None, **row})
                scored_items.append((split_item, curves))
                boundaries += list_known_boundaries(case.scenario, case.free_mask)
            report_progress(count / len(split_items), f"{count} of {len(split_items)} trajectories")
    if unscored:
        names = ", ".join(unscored[:3]) + ", ..." * (len(unscored) > 3)
        if not rows:
            raise InputError(f"There is nothing to score in {names} ({_NO_TRUTH_REASON}).")
        log.warning("Not scored: %s (%s).", names, _NO_TRUTH_REASON)
    return {
        **_reduce_metrics(metric_values, simulator.metadata),
        "protocol": simulator.config.evaluation.protocol or "lagrangebench",
        "boundaries": list(dict.fromkeys(boundaries)),
        "trajectories": rows,
        "unscored": unscored,
    }, scored_items


def _score_case(
    simulator: Simulator, case: ScoredCase, extend: float
) -> tuple[MetricValues, Curves]:
    predictors: dict[str, Predictor] = {
        "model": partial(predict_with_model, simulator.dynamics),
        "baseline": predict_constant_velocity,
    }
    if case.field_masks:
        predictors[BEST_CONSTANT] = partial(predict_best_constant, case)
    metric_values: MetricValues = defaultdict(list)
    curves: Curves = {}
    for name, predictor in predictors.items():
        for key, value in chain(
            compute_short_horizon_errors(case, predictor, name),
            compute_rollout_errors(case, predictor, name, extend, curves),
        ):
            if not math.isnan(value):
                metric_values[key].append(value)
    return metric_values, curves


def _reduce_metrics(metric_values: MetricValues, metadata: DatasetMetadata) -> dict[str, Any]:
    """Nest the reduced metrics. Their order is that of the tables' rows."""

    def reduce_group(
        prefix: MetricPath, metrics: MetricPath, predictors: MetricPath = _COMPARED_PREDICTORS
    ) -> dict[str, Any]:
        return {
            name: {key: _reduce_metric(metric_values, *prefix, name, key) for key in metrics}
            for name in predictors
        }

    motion_metrics: MetricPath = (
        *_MSE_METRICS,
        "sinkhorn",
        "kinetic_energy_mse",
        *_ROLLOUT_METRICS,
    )
    field_metrics: MetricPath = (*_MSE_METRICS, "relative_error")
    if metadata.mesh is not None:
        motion_metrics = (*_RMSE_TO_MSE, "stretch", *motion_metrics)
        field_metrics = (*_RMSE_TO_MSE, *field_metrics, "frequency_error", "swing")
    field_predictors = (*_COMPARED_PREDICTORS, BEST_CONSTANT)
    return {
        **reduce_group((), motion_metrics),
        "fields": {
            name: reduce_group(
                ("fields", name), ("variation_error", *field_metrics), field_predictors
            )
            for name in metadata.get_fields("state", "output")
        },
        "totals": {
            name: reduce_group(("totals", name), ("variation_error", "relative_error"))
            for name in metadata.totals
        },
        "pairs": {
            name: reduce_group(("pairs", name), ("relative_error",)) for name in metadata.pairs
        },
    }


def _reduce_metric(metric_values: MetricValues, *key: str) -> float | None:
    """Return None if the metric was not measured or overflowed, since JSON has no infinity."""
    if key[-1] in _RMSE_TO_MSE:
        mse = _reduce_metric(metric_values, *key[:-1], _RMSE_TO_MSE[key[-1]])
        return None if mse is None else mse**0.5
    if not (values := metric_values.get(key)):
        return None
    result = _REDUCTIONS[key[-1]](values) if key[-1] in _REDUCTIONS else float(np.mean(values))
    return result if math.isfinite(result) else None
