"""The pass over all frames that measures the moments of motion, fields and parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from simgnn.config import Config
from simgnn.data.holdout import MIN_FRAME_COUNT
from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.statistics import Moments, RunningMoments
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.metadata.fields import FieldAccumulator
from simgnn.metadata.length_scales import (
    FrameSample,
    sample_frames,
)
from simgnn.metadata.node_types import NodeTypeSummary
from simgnn.metadata.schema import (
    FieldMetadata,
)

_SAMPLED_TRAJECTORY_COUNT = 16  # for the estimates that do not need all the data
_SAMPLED_NODE_COUNT = 200_000  # in all sampled frames together


@dataclass(frozen=True, eq=False)
class FrameStatistics:
    """The result of the pass over all frames, which particles and meshes share."""

    velocity: Moments
    acceleration: Moments
    fields: dict[str, FieldMetadata]
    velocity_field: str | None
    parameters: dict[str, Moments]
    totals: dict[str, Moments]
    pairs: dict[str, Moments]
    node_counts: list[int]  # of each window
    samples: list[FrameSample]  # with the boxes that the source declares

    @property
    def is_motion_only(self) -> bool:
        uses_fields = any(field.role != "ignored" for field in self.fields.values())
        return not (uses_fields or self.parameters or self.totals or self.pairs)


def compute_frame_statistics(
    windows: Sequence[Trajectory],
    first_window: Trajectory,
    type_summary: NodeTypeSummary,
    config: Config,
) -> FrameStatistics:
    dim, predicts_motion = first_window.dim, type_summary.has_free_types
    velocity, acceleration = RunningMoments(dim), RunningMoments(dim)
    parameters = {
        name: RunningMoments(np.atleast_1d(values).shape[-1])
        for name, values in first_window.parameters.items()
    }
    totals = _create_output_moments(first_window.totals, config)
    pairs = _create_output_moments({k: v.values for k, v in first_window.pairs.items()}, config)
    output_names = {*first_window.totals, *first_window.pairs}
    field_roles = {name: role for name, role in config.fields.items() if name not in output_names}
    fields = FieldAccumulator(first_window, type_summary, field_roles)
    sampled_indices = np.unique(
        np.linspace(0, len(windows) - 1, _SAMPLED_TRAJECTORY_COUNT).astype(int)
    )
    samples, node_counts = list[FrameSample](), list[int]()
    for index, window in enumerate(windows):
        if window.frames < MIN_FRAME_COUNT:
            continue
        free = type_summary.get_free_mask(window)
        is_usable = free.any() or not predicts_motion
        is_sampled = is_usable and (index in sampled_indices or not samples)
        for chunk_index, chunk in enumerate(window.iterate_chunks()):
            overlaps = chunk_index > 0
            free_position = read_frames_clamped(
                chunk.position.compress(free, 1), range(chunk.frames)
            )
            displacements = free_displacements = chunk.box.compute_displacements(free_position)
            if not predicts_motion:  # prescribed motion is still an input that needs normalization
                displacements = chunk.box.compute_displacements(chunk.position)
            accelerations = np.diff(displacements, axis=0)
            velocity.add_values(displacements[overlaps:])
            acceleration.add_values(accelerations)
            fields.add_chunk(chunk, free, free_displacements, overlaps)
        fields.finish_trajectory()
        for name, moments in parameters.items():
            moments.add_values(np.atleast_2d(window.parameters[name]))
        for name, moments in (totals | pairs).items():
            moments.add_values(window.totals[name] if name in totals else window.pairs[name].values)
        node_counts.append(window.nodes)
        if is_sampled:
            samples += sample_frames(window, free, _SAMPLED_NODE_COUNT // len(sampled_indices))
    return FrameStatistics(
        velocity=velocity.get_moments(),
        acceleration=acceleration.get_moments(),
        fields=fields.infer_roles(),
        velocity_field=fields.find_velocity_field(),
        parameters={name: moments.get_moments() for name, moments in parameters.items()},
        totals={name: moments.get_moments() for name, moments in totals.items()},
        pairs={name: moments.get_moments() for name, moments in pairs.items()},
        node_counts=node_counts,
        samples=samples,
    )


def _create_output_moments(
    outputs: Mapping[str, np.ndarray],  # global or edge outputs, each [rows, channels]
    config: Config,
) -> dict[str, RunningMoments]:
    """Create an empty accumulator for each of the `outputs` that `config` does not ignore."""
    moments = {}
    for name, values in outputs.items():
        role = config.fields.get(name, "output")
        if role == "output":
            moments[name] = RunningMoments(values.shape[1])
        elif role != "ignored":
            raise InputError(
                f"fields.{name} is '{role}', but '{name}' is not a node field and can only be an "
                "output or ignored."
            )
    return moments
