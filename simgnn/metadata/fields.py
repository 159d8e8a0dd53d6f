"""Inference of each node field's role and statistics."""

import re
from collections.abc import Mapping

import numpy as np

from simgnn.config import Role
from simgnn.data.statistics import Moments, RunningMoments
from simgnn.data.trajectory import Trajectory
from simgnn.errors import make_unknown_name_error
from simgnn.metadata.motion_copies import MOTION_COPY, VELOCITY_COPY, MotionComparison
from simgnn.metadata.node_types import NodeTypeSummary
from simgnn.metadata.schema import CONSTANT_REASON, FieldMetadata

_DERIVED_NAME_PATTERN = re.compile(r"^p(_rgh)?$|pressure|stress|mises", re.IGNORECASE)
_IDENTIFIER_NAME_PATTERN = re.compile(
    r"(?i:(^|[^a-z])(g?ids?|idp|idx|index|tag|label)($|[^a-z]))|[a-z](Ids?|IDs?)$"
)
_MAX_IDENTIFIER_RANGE = 4  # in node counts, for a field whose name does not identify it
_ROUNDING_NOISE = 1e-12  # the range of a constant channel, relative to the field's widest one
# Values of `FieldMetadata.reason`, which is stored in statistics.json.
_IDENTIFIER = "an identifier"
_TIME_VARYING = "it changes"


class FieldAccumulator:
    """Accumulates, chunk by chunk, the statistics that determine each field's role."""

    def __init__(
        self,
        first_trajectory: Trajectory,
        type_summary: NodeTypeSummary,
        configured_roles: Mapping[str, Role],
    ) -> None:
        fields = first_trajectory.fields
        for name in configured_roles:
            if name not in fields:
                raise make_unknown_name_error("field", name, fields)
        self.type_summary, self.configured_roles = type_summary, configured_roles
        self.is_mesh = first_trajectory.cells is not None
        self.declared_derived = first_trajectory.declared.derived
        self.value_moments = {name: RunningMoments(v.shape[2]) for name, v in fields.items()}
        self.change_moments = {name: RunningMoments(v.shape[2]) for name, v in fields.items()}
        # A reason to ignore a field must hold in every trajectory.
        self.ignore_reasons = {name: [_IDENTIFIER, VELOCITY_COPY, MOTION_COPY] for name in fields}
        self.comparisons: dict[str, MotionComparison] = {}  # of the current trajectory
        # By field and node type on which it never changes: the moments of its values.
        self.type_moments = {
            name: {k: RunningMoments(values.shape[2]) for k in type_summary.constant_types[name]}
            for name, values in fields.items()
        }

    def add_chunk(
        self,
        chunk: Trajectory,
        free: np.ndarray,  # [nodes] bool
        displacements: np.ndarray,  # [frames - 1, free nodes, dim]
        overlaps: bool,  # whether the first two frames were added with the previous chunk
    ) -> None:
        """Add a chunk of a trajectory. Call `finish_trajectory` after the last chunk."""
        for name, values in chunk.fields.items():
            constant_types = self.type_summary.constant_types[name]
            predicted = ~np.isin(chunk.node_type, constant_types)
            self.value_moments[name].add_values(values[2 * overlaps :])
            changes = np.diff(values[overlaps:, predicted].astype(float), axis=0)
            self.change_moments[name].add_values(changes)
            for node_type, moments in self.type_moments[name].items():
                moments.add_values(values[0, chunk.node_type == node_type])
            reasons = self.ignore_reasons[name]
            if _IDENTIFIER in reasons and (
                constant_types != self.type_summary.node_types
                or not _is_identifier(name, values[0])
            ):
                reasons.remove(_IDENTIFIER)
            if {VELOCITY_COPY, MOTION_COPY} & {*reasons} and (free.any() or self.is_mesh):
                comparison = self.comparisons.setdefault(name, MotionComparison(chunk.dim))
                comparison.add_chunk(values, chunk, free, displacements)

    def finish_trajectory(self) -> None:
        for name, comparison in self.comparisons.items():
            valid = [_IDENTIFIER, *comparison.find_ignore_reasons()]
            self.ignore_reasons[name] = [r for r in self.ignore_reasons[name] if r in valid]
        self.comparisons = {}

    def infer_roles(self) -> dict[str, FieldMetadata]:
        fields = {}
        for name, moments in self.value_moments.items():
            values, constant_types = moments.get_moments(), self.type_summary.constant_types[name]
            role: Role
            if name in self.configured_roles:
                role, reason = self.configured_roles[name], "as set"
            elif name in self.declared_derived:
                role, reason = "ignored", "the solver works it out from the rest"
            elif values.low == values.high:
                role, reason = "ignored", CONSTANT_REASON
            # A field that only starts with the velocity has further channels, so it is used.
            elif self.ignore_reasons[name] not in ([], [VELOCITY_COPY]):
                role, reason = "ignored", self.ignore_reasons[name][0]
            elif constant_types == self.type_summary.node_types:
                role, reason = "input", "it never changes"
            else:
                role, reason = "state", _TIME_VARYING
            fields[name] = FieldMetadata(
                role=role,
                reason=reason,
                values=values,
                change=self.change_moments[name].get_moments(),
                prescribed_types=constant_types,
            )
        # A solver derives these fields from its state. Without other state, they are the state.
        derived_names = [
            name
            for name, field in fields.items()
            if self.is_mesh and field.reason == _TIME_VARYING and _DERIVED_NAME_PATTERN.search(name)
        ]
        state_count = sum(field.role == "state" for field in fields.values())
        if self.type_summary.has_motion or state_count > len(derived_names):
            for name in derived_names:
                fields[name] = fields[name].with_changes(
                    {"role": "output", "reason": "by its name"}
                )
        return {name: self._find_constant_values(name, field) for name, field in fields.items()}

    def find_velocity_field(self) -> str | None:
        names = (name for name, reasons in self.ignore_reasons.items() if VELOCITY_COPY in reasons)
        return next(names, None)

    def _find_constant_values(self, name: str, field: FieldMetadata) -> FieldMetadata:
        """Return `field` with the channels and, for an output, the node types that are held."""
        value_range = np.subtract(field.values.high, field.values.low)
        is_uniform = value_range <= _ROUNDING_NOISE * value_range.max()
        # Unlike a physical quantity of small magnitude, rounding noise changes in every frame.
        is_uniform &= (value_range == 0) | (2 * np.array(field.change.std) > field.values.std)
        is_held = is_uniform
        if field.role == "state":
            is_held = is_uniform | (np.abs([field.change.low, field.change.high]).max(0) == 0)
        changes: dict[str, object] = {
            "values": _collapse_channels(field.values, is_uniform, field.values.mean),
            "change": _collapse_channels(field.change, is_uniform, 0.0),
            "constant_channels": np.flatnonzero(is_held).tolist(),
        }
        if field.role == "output":
            # An output is never read, so it is held only where one value fits all training data.
            is_learned = field.prescribed_types == self.type_summary.node_types
            values = {
                node_type: moments.low.tolist()
                for node_type, moments in self.type_moments[name].items()
                if not is_learned and (moments.low == moments.high).all()
            }
            changes |= {"prescribed_types": list(values), "prescribed_values": values}
        return field.model_copy(update=changes)


def _is_identifier(name: str, values: np.ndarray) -> bool:  # [nodes, channels]
    """Distinct integers are not enough: every float32 above 2^24, such as a modulus, is one."""
    column = values[:, 0].astype(np.float64)
    if values.shape[1] > 1 or (column % 1).any() or len(np.unique(column)) < max(3, len(column)):
        return False
    is_dense = np.ptp(column) <= _MAX_IDENTIFIER_RANGE * len(column)
    return bool(is_dense or _IDENTIFIER_NAME_PATTERN.search(name))


def _collapse_channels(
    moments: Moments, mask: np.ndarray, value: list[float] | float
) -> Moments:  # [channels] bool
    """Return `moments` as if the channels in `mask` had been exactly `value`."""
    changes = {
        k: np.where(mask, value, getattr(moments, k)).tolist() for k in ("mean", "low", "high")
    }
    return moments.with_changes(changes | {"std": np.where(mask, 0.0, moments.std).tolist()})
