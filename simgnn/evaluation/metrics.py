"""Errors of a prediction against the ground truth. docs/evaluation.md defines each metric."""

from collections.abc import Sequence

import numpy as np

from simgnn.data.pairs import Pairs
from simgnn.evaluation.free_surface import compute_occupied_volume, compute_run_out
from simgnn.evaluation.predictors import HORIZON, RolloutChunk
from simgnn.geometry.mesh import Mesh
from simgnn.geometry.neighbors import build_radius_graph
from simgnn.geometry.obstacles import Obstacles
from simgnn.geometry.strain import compute_strains
from simgnn.simulator.scenario import DEFAULT_START_FRAME, Scenario

MESH_HORIZON = 50  # steps in the MeshGraphNets score
_MIN_CYCLE_COUNT = 3


def list_chunks(frame_count: int) -> list[tuple[int, int]]:
    """List LagrangeBench's disjoint chunks as (first predicted frame, step count).

    A trajectory that is too short for a full chunk gives one shorter chunk.
    """
    if frame_count < DEFAULT_START_FRAME + HORIZON:
        start = min(DEFAULT_START_FRAME, frame_count - 1)
        return [(start, frame_count - start)]
    return [
        (start, HORIZON)
        for start in range(
            DEFAULT_START_FRAME, frame_count - HORIZON + 1, DEFAULT_START_FRAME + HORIZON
        )
    ]


def get_predicted_node_mask(scenario: Scenario, field: str) -> np.ndarray:  # [nodes] bool
    return ~np.isin(scenario.trajectory.node_type, scenario.metadata.fields[field].prescribed_types)


def compute_position_errors(
    scenario: Scenario, predicted: RolloutChunk, reference: RolloutChunk
) -> np.ndarray:  # [steps]
    """Compute the squared error, averaged over axes and all nodes. Prescribed nodes add 0."""
    offset = scenario.box.compute_offset(
        predicted.position[: len(reference.position)], reference.position
    )
    return _compute_masked_mse(offset, intersect_active_masks(predicted, reference))


def compute_field_errors(
    name: str, predicted: RolloutChunk, reference: RolloutChunk, node_mask: np.ndarray
) -> np.ndarray:
    """Compute the squared error of field `name` per step, averaged over channels and nodes.

    It is NaN at a step where no node of `node_mask` is active.
    """
    residual = predicted.fields[name][: len(reference.position)] - reference.fields[name]
    mask = intersect_active_masks(predicted, reference) & node_mask
    return np.where(mask.any(1), _compute_masked_mse(residual, mask), np.nan)


def average_steps(curve: np.ndarray) -> float:  # [steps]
    """Return the mean over the steps that are not NaN, or NaN if there are none."""
    measured = curve[~np.isnan(curve)]
    return float(measured.mean()) if measured.size else np.nan


def sum_pair_errors(predicted: Sequence[Pairs], reference: Sequence[Pairs]) -> float:
    """Sum the squared error over all steps, and all pairs that either side lists."""
    # Steps after a divergence count as zero predictions.
    error_squares = sum(np.square(pairs.values, dtype=float).sum() for pairs in reference)
    for predicted_pairs, reference_pairs in zip(predicted, reference, strict=False):
        values = predicted_pairs.values
        reference_values = reference_pairs.get_values(predicted_pairs.index[:, 1:])
        error_squares += (values * (values - 2 * reference_values)).sum()
    return max(error_squares, 0.0)


def intersect_active_masks(
    predicted: RolloutChunk, reference: RolloutChunk
) -> np.ndarray:  # [steps, nodes] bool
    """Return the mask of particles that are active in both chunks. Only these have an error."""
    if predicted.alive is None or reference.alive is None:
        return np.ones(reference.position.shape[:2], bool)
    return predicted.alive[: len(reference.alive)] & reference.alive


def _compute_masked_mse(
    residual: np.ndarray, mask: np.ndarray
) -> np.ndarray:  # [steps, nodes, C] -> [steps]
    squares = np.einsum("tnc,tnc->tn", residual, residual) / residual.shape[2]
    return (squares * mask).sum(1) / np.maximum(mask.sum(1), 1)


def measure_oscillation(predicted: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Compare the dominant frequency and amplitude of a field, such as in vortex shedding.

    Both arguments are [steps, nodes, channels]. The result is empty unless `reference` oscillates
    for at least _MIN_CYCLE_COUNT cycles.
    """
    frequency, amplitude = _find_dominant_oscillation(predicted)
    reference_frequency, reference_amplitude = _find_dominant_oscillation(reference)
    if reference_frequency * len(reference) < _MIN_CYCLE_COUNT or not reference_amplitude:
        return {}
    return {
        "frequency_error": abs(frequency / reference_frequency - 1),
        "swing": amplitude / reference_amplitude,
    }


def _find_dominant_oscillation(
    series: np.ndarray,
) -> tuple[float, float]:  # [steps, nodes, channels]
    """Return the dominant frequency in cycles per frame, and the second half's temporal std."""
    windowed = (series - series.mean(0)).reshape(len(series), -1) * np.hanning(len(series))[:, None]
    # The summed spectrum is the transform of the summed autocorrelation: cheap to zero-pad.
    autocorrelation = np.fft.irfft(
        np.square(np.abs(np.fft.rfft(windowed, 2 * len(windowed), axis=0))).sum(1)
    )
    power = np.fft.rfft(
        np.append(autocorrelation[0] / 2, autocorrelation[1 : len(windowed)]), 128 * len(windowed)
    ).real
    amplitude = float(series[len(series) // 2 :].var(0).mean() ** 0.5)
    return int(power.argmax()) / (128 * len(windowed)), amplitude


def compute_kinetic_energy(scenario: Scenario, position: np.ndarray) -> np.ndarray:  # [frames - 1]
    """Follow LagrangeBench: use the particle volume as the mass, and omit the factor 1/2."""
    metadata = scenario.metadata
    squares = np.square(scenario.box.compute_displacements(position) / metadata.dt).sum((1, 2))
    return metadata.spacing**metadata.dim * squares


def compute_momentum(scenario: Scenario, position: np.ndarray) -> np.ndarray:  # [frames - 1, dim]
    """Compute the total momentum, with the same mass as `compute_kinetic_energy`."""
    metadata = scenario.metadata
    return (
        metadata.spacing**metadata.dim
        * np.einsum("tna->ta", scenario.box.compute_displacements(position))
        / metadata.dt
    )


def compute_mean_neighbor_count(scenario: Scenario, points: np.ndarray) -> float:  # [nodes, dim]
    """Compute the mean particle count within the connectivity radius, including self."""
    return 1 + (
        len(points)
        and len(build_radius_graph(points, scenario.metadata.radius, scenario.box)) / len(points)
    )


def compute_max_strain(
    scenario: Scenario, mesh: Mesh, position: np.ndarray
) -> float:  # [frames, nodes, dim]
    """Compute the maximum strain over all edges and frames, relative to the rest lengths."""
    return max(float(compute_strains(mesh, frame, scenario.box).max()) for frame in position)


def list_known_boundaries(scenario: Scenario, free_mask: np.ndarray) -> list[str]:
    """Name the walls and obstacles that `find_penetrations` tests."""
    names = [
        f"{('lower', 'upper')[side]} {'xyz'[axis]}"
        for axis, side in np.argwhere(scenario.box.walls)
    ]
    names += ["obstacles"] * _has_solid_obstacles(scenario, free_mask)
    return names if free_mask.any() else []


def _has_solid_obstacles(scenario: Scenario, free_mask: np.ndarray) -> bool:
    return scenario.metadata.clearance is not None and not free_mask.all()


def find_penetrations(
    scenario: Scenario, position: np.ndarray, free_mask: np.ndarray
) -> np.ndarray:  # [free nodes]
    """Mask particles that entered a solid obstacle or passed a wall limit by half a spacing."""
    metadata, free_position = scenario.metadata, position.compress(free_mask, axis=1)
    limits = metadata.domain.get_limits(scenario.box, metadata.spacing / 2)
    penetrated = (
        (free_position.min(0) < limits[:, 0]) | (free_position.max(0) > limits[:, 1])
    ).any(1)
    if _has_solid_obstacles(scenario, free_mask):
        for frame, displacement in enumerate(scenario.box.compute_displacements(position)):
            obstacles = Obstacles(
                position[frame + 1, ~free_mask],
                displacement[~free_mask],
                metadata.spacing,
                scenario.box,
            )
            penetrated |= obstacles.find_crossings(free_position[frame], displacement[free_mask])
    return penetrated


def compute_shape_errors(
    scenario: Scenario, predicted: np.ndarray, reference: np.ndarray
) -> dict[str, float]:
    """Compute relative errors of the free particles' shape. Arrays are [free nodes, dim]."""
    metadata = scenario.metadata
    measurements = {
        "volume_error": [
            compute_occupied_volume(points, scenario.box, metadata.spacing)
            for points in (predicted, reference)
        ]
    }
    if metadata.gravity is not None and any(metadata.gravity):
        gravity_direction = np.array(metadata.gravity) / np.linalg.norm(metadata.gravity)
        measurements["run_out_error"] = [
            compute_run_out(points, scenario.box, gravity_direction)
            for points in (predicted, reference)
        ]
    return {
        name: abs(value / reference_value - 1)
        for name, (value, reference_value) in measurements.items()
        if reference_value
    }
