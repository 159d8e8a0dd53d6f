"""One predictor's metrics on one trajectory. A metric that is not measured is omitted, or NaN."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from simgnn.evaluation import metrics
from simgnn.evaluation.accumulator import RelativeErrors, RolloutAccumulator
from simgnn.evaluation.cases import ScoredCase
from simgnn.evaluation.predictors import (
    HORIZON,
    Predictor,
    RolloutChunk,
    Window,
    load_ground_truth,
    split_into_chunks,
)
from simgnn.evaluation.sinkhorn import compute_sinkhorn_divergence
from simgnn.simulator.scenario import Scenario

MetricPath = tuple[str, ...]  # path of a value in the nested result
# Per step of a full rollout: squared errors, energy and momentum.
Curves = dict[MetricPath, np.ndarray]
BEST_CONSTANT = "best_constant"


def predict_best_constant(
    case: ScoredCase, scenario: Scenario, windows: Sequence[Window]
) -> Iterator[RolloutChunk]:
    """Predict each field's ground truth mean over the frames of the window."""
    for window in windows:
        chunk_ranges = split_into_chunks(scenario, *window)
        sums: dict[str, np.ndarray | float] = defaultdict(float)
        counts = dict.fromkeys(case.field_masks, 0)
        for chunk_range in chunk_ranges:
            reference = load_ground_truth(scenario, *chunk_range)
            for name, node_mask in case.field_masks.items():
                mask = metrics.intersect_active_masks(reference, reference) & node_mask
                sums[name] += np.einsum("tnc,tn->c", reference.fields[name], mask)
                counts[name] += int(mask.sum())
        for chunk_range in chunk_ranges:
            reference = load_ground_truth(scenario, *chunk_range)
            fields = {
                name: np.broadcast_to(sums[name] / max(count, 1), reference.fields[name].shape)
                for name, count in counts.items()
            }
            yield replace(reference, fields=fields)


def compute_short_horizon_errors(
    case: ScoredCase, predictor: Predictor, predictor_name: str
) -> Iterator[tuple[MetricPath, float]]:
    """Yield the errors of each of the case's single steps and chunks."""
    scenario = case.scenario
    for windows, horizons in ((case.single_steps, [1]), (case.chunks, [5, HORIZON])):
        for (start, step_count), predicted in zip(
            windows, predictor(scenario, windows), strict=True
        ):
            reference = load_ground_truth(scenario, start, step_count)
            curves = _compute_error_curves(case, predicted, reference, predictor_name)
            for key, curve in curves.items():
                for horizon in horizons:
                    if step_count >= horizon:
                        yield (*key, f"mse{horizon}"), metrics.average_steps(curve[:horizon])
            if windows is case.chunks and scenario.mesh is None and (predictor_name,) in curves:
                for metric, value in _compute_particle_errors(scenario, predicted, reference):
                    yield (predictor_name, metric), value


def compute_rollout_errors(
    case: ScoredCase,
    predictor: Predictor,
    predictor_name: str,
    extend: float,
    output_curves: Curves,
) -> Iterator[tuple[MetricPath, float]]:
    """Yield the metrics of a full rollout, and store its per-step curves in `output_curves`."""
    scenario, start, is_dynamic = case.scenario, case.start, predictor_name != BEST_CONSTANT
    step_count = scenario.frame_count - start
    rollout_step_count = round(extend * scenario.frame_count) - start if is_dynamic else step_count
    predicted_rollout = RolloutAccumulator(case, rollout_step_count, step_count)
    reference_rollout = RolloutAccumulator(case, step_count, step_count)
    curves: dict[MetricPath, list[np.ndarray]] = defaultdict(list)
    relative_errors = RelativeErrors(case)
    for predicted, chunk_range in zip_longest(
        predictor(scenario, [(start, rollout_step_count)]),
        split_into_chunks(scenario, start, step_count),
    ):
        if is_dynamic:
            predicted_rollout.add_chunk(predicted)
        if chunk_range is None:
            continue
        reference = load_ground_truth(scenario, *chunk_range)
        for key, curve in _compute_error_curves(case, predicted, reference, predictor_name).items():
            curves[key].append(curve)
        relative_errors.add_chunk(predicted, reference)
        if is_dynamic:
            reference_rollout.add_chunk(reference)
    for key, segments in curves.items():
        output_curves[key] = curve = np.concatenate(segments)
        yield (*key, "mse_rollout"), metrics.average_steps(curve)
        if scenario.mesh is not None and step_count >= metrics.MESH_HORIZON:
            yield (*key, "mse50"), metrics.average_steps(curve[: metrics.MESH_HORIZON])
    for kind, name, metric, value in relative_errors.iterate_metrics():
        yield (kind, name, predictor_name, metric), value
    if not is_dynamic:
        return
    yield (predictor_name, "diverged"), int(predicted.diverged)
    for name, reference_samples in reference_rollout.field_samples.items():
        samples = map(np.concatenate, (predicted_rollout.field_samples[name], reference_samples))
        for metric, value in metrics.measure_oscillation(*samples).items():
            yield ("fields", name, predictor_name, metric), value
    if case.free_mask.any():
        for name, rollout in ((predictor_name, predicted_rollout), ("truth", reference_rollout)):
            output_curves["energy", name] = rollout.energy
            output_curves["momentum", name] = rollout.momentum
        for metric, value in _compute_motion_errors(predicted_rollout, reference_rollout):
            yield (predictor_name, metric), value


def _compute_error_curves(
    case: ScoredCase, predicted: RolloutChunk, reference: RolloutChunk, predictor_name: str
) -> Curves:
    """Compute the squared error of each predicted quantity at each step."""
    curves: Curves = {
        ("fields", name, predictor_name): metrics.compute_field_errors(
            name, predicted, reference, node_mask
        )
        for name, node_mask in case.field_masks.items()
    }
    if case.free_mask.any() and predictor_name != BEST_CONSTANT:
        errors = metrics.compute_position_errors(case.scenario, predicted, reference)
        # Prescribed nodes copy the truth, so a step without a free one measures nothing.
        is_measured = (metrics.intersect_active_masks(predicted, reference) & case.free_mask).any(1)
        curves[predictor_name,] = np.where(is_measured, errors, np.nan)
    return curves


def _compute_particle_errors(
    scenario: Scenario, predicted: RolloutChunk, reference: RolloutChunk
) -> Iterator[tuple[str, float]]:
    chunks = predicted, reference
    for step in range(len(reference.position)):
        points, reference_points = (chunk.get_active_positions(step) for chunk in chunks)
        if len(points) and len(reference_points):
            yield "sinkhorn", compute_sinkhorn_divergence(points, reference_points, scenario.box)
    if len(reference.position) > 1:
        energies = (metrics.compute_kinetic_energy(scenario, chunk.position) for chunk in chunks)
        yield "kinetic_energy_mse", float(np.square(np.subtract(*energies)).mean())


def _compute_motion_errors(
    predicted: RolloutAccumulator, reference: RolloutAccumulator
) -> Iterator[tuple[str, float]]:
    scenario, reference_energy = predicted.scenario, reference.energy
    if reference_energy.any():
        residual = predicted.energy[: len(reference_energy)] - reference_energy
        error = np.linalg.norm(residual) / np.linalg.norm(reference_energy)
        yield "kinetic_energy_error", float(error)
    if reference.max_strain > 0:
        yield "stretch", predicted.max_strain / reference.max_strain
    if metrics.list_known_boundaries(scenario, predicted.free_mask):
        yield "leaked", int(predicted.penetrated.sum())
    if scenario.mesh is None:
        positions = predicted.final_position, reference.final_position
        for name, value in metrics.compute_shape_errors(scenario, *positions).items():
            yield name, float(value)
        yield "crowding", predicted.max_neighbor_count / reference.max_neighbor_count
