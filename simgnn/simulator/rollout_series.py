"""The arrays of one rollout: the source's frames, then the predicted ones, in its precision."""

from dataclasses import replace

import numpy as np

from simgnn.data.lazy_array import is_constant, read_frames_clamped
from simgnn.data.pairs import Pairs
from simgnn.data.trajectory import Declared, Trajectory
from simgnn.kernels.dispatch import to_numpy
from simgnn.simulator.ground_truth import find_ground_truth
from simgnn.simulator.recorder import StateSeries
from simgnn.simulator.scenario import Scenario

Series = dict[str, np.ndarray]  # by path in the native file, such as "fields/heat"


class RolloutSeries:
    """Converts one case's predicted states to rows of its series, and those to a Trajectory."""

    def __init__(self, scenario: Scenario, start: int, is_free: np.ndarray) -> None:
        self.scenario, self.start, self.frame_count = scenario, start, start
        source, metadata = scenario.trajectory, scenario.metadata
        predicted = metadata.get_fields("state", "output")
        # A source may lack an output field. The frames before the start then hold its mean.
        computed = {
            f"fields/{name}": source.fields[name]
            if name in source.fields
            else np.tile(field.values.mean, (1, source.nodes, 1))
            for name, field in predicted.items()
        }
        unpredicted = {name: v for name, v in source.fields.items() if name not in predicted}
        self._velocity_path: str | None = None
        velocity = self._pop_velocity_field(unpredicted)
        if metadata.mesh is None or metadata.mesh.deforms:
            computed["position"] = source.position
            if velocity is not None and velocity.shape[2] >= metadata.dim:
                self._velocity_path = f"fields/{metadata.initial_velocity_field}"
                computed[self._velocity_path] = velocity
        imposed = {f"fields/{name}": unpredicted.pop(name) for name in metadata.forcing_fields}
        imposed |= {f"parameters/{name}": v for name, v in source.parameters.items() if v.ndim == 2}
        self._copied = {path: values for path, values in imposed.items() if len(values) > 1}
        self._constant = {path: values for path, values in imposed.items() if len(values) == 1}
        for name, values in unpredicted.items():
            if name in metadata.get_fields("input") or is_constant(values):
                self._constant[f"fields/{name}"] = values[min(start, len(values)) - 1][None]
        # Each series that grows, up to the start.
        self.initial = {
            path: read_frames_clamped(values, range(start)).astype(
                np.result_type(values, np.float32)
            )
            for path, values in computed.items()
        }
        self.initial |= self._read_copied(range(start)) | self._read_initial_outputs()
        if self._velocity_path and scenario.velocity is not None:
            last_row = self.initial[self._velocity_path][-1, :, : metadata.dim]
            np.copyto(last_row, to_numpy(scenario.velocity), where=is_free[:, None])
        self._last_position = self.initial.get("position", np.empty((1, 0)))[-1:]

    def convert_states(self, states: StateSeries) -> Series:
        """Return the rows that `states`, the next frames, add to each series of `initial`."""
        frames = range(self.frame_count, self.frame_count + len(states.position))
        self.frame_count = frames.stop
        rows = {f"fields/{name}": values for name, values in states.fields.items()}
        rows |= {f"totals/{name}": values for name, values in states.totals.items()}
        rows |= self._read_copied(frames)
        for name, pairs in states.pairs.items():
            rows[f"pairs/{name}/index"] = pairs.index + np.array([frames.start, 0, 0])
            rows[f"pairs/{name}/values"] = pairs.values
        if states.alive is not None:
            rows["alive"] = states.alive
        if "position" in self.initial:
            rows["position"] = position = states.position.astype(self._last_position.dtype)
            if self._velocity_path:
                rows[self._velocity_path] = self._compute_velocity(position, self._velocity_path)
            self._last_position = position[-1:]
        return {path: rows[path].astype(v.dtype, copy=False) for path, v in self.initial.items()}

    def build_trajectory(self, series: Series, declared: Declared) -> Trajectory:
        """Return the rollout with `series`, and with the truth for the frames converted so far."""
        source, box, all_series = (
            self.scenario.trajectory,
            self.scenario.box,
            self._constant | series,
        )

        def get_group(prefix: str) -> Series:
            items = all_series.items()
            return {path.removeprefix(prefix): v for path, v in items if path.startswith(prefix)}

        metadata = self.scenario.metadata
        truth = find_ground_truth(source, metadata)
        names = metadata.get_fields("state") | metadata.get_fields("output")
        predicted = ["position"] * metadata.predicts_motion + [f"fields/{name}" for name in names]
        declared = declared.model_copy(update={"sketched": False, "predicted": tuple(predicted)})
        return replace(
            source,
            declared=declared,
            position=series["position"] if "position" in series else source.position[:1].copy(),
            fields=get_group("fields/"),
            parameters=source.parameters | get_group("parameters/"),
            totals=get_group("totals/"),
            pairs={
                name: Pairs(series[f"pairs/{name}/index"], series[f"pairs/{name}/values"])
                for name in self.scenario.metadata.pairs
            },
            alive=series.get("alive"),
            bounds=box.bounds if np.isfinite(box.bounds).any() else None,
            periodic=box.periodic,
            walls=box.walls,
            first_predicted=self.start,
            reference=replace(truth.window(0, self.frame_count), declared=declared)
            if truth is not None and truth.frames > self.start
            else None,
        )

    def _pop_velocity_field(self, fields: Series) -> np.ndarray | None:
        """Remove and return the field that copies the motion. A rollout computes it anew."""
        metadata = self.scenario.metadata
        name = metadata.initial_velocity_field
        if name in metadata.get_fields("input"):
            return None
        needs_field = self.scenario.velocity is not None and name not in metadata.get_fields(
            "state"
        )
        default = np.zeros_like(self.scenario.trajectory.position[:1]) if needs_field else None
        return fields.pop(name, default)

    def _compute_velocity(self, position: np.ndarray, path: str) -> np.ndarray:
        trajectory, template = self.scenario.trajectory, self.initial[path]
        velocity = np.zeros((len(position), *template.shape[1:]), template.dtype)
        path_so_far = np.concatenate([self._last_position, position])
        displacements = self.scenario.box.compute_displacements(path_so_far)
        velocity[..., : trajectory.dim] = displacements / trajectory.dt
        return velocity

    def _read_copied(self, frames: range) -> Series:
        return {path: read_frames_clamped(values, frames) for path, values in self._copied.items()}

    def _read_initial_outputs(self) -> Series:
        """Return the totals, the pairs and the active mask, up to the start."""
        source, metadata, start = self.scenario.trajectory, self.scenario.metadata, self.start
        series = {}
        for name, moments in metadata.totals.items():
            values = source.totals.get(name, np.array([moments.mean]))
            series[f"totals/{name}"] = read_frames_clamped(values, range(start)).astype(np.float64)
        for name, moments in metadata.pairs.items():
            empty = Pairs(np.empty((0, 3), np.int64), np.empty((0, len(moments.mean)), np.float32))
            pairs = source.pairs.get(name, empty).window(0, start)
            series[f"pairs/{name}/index"], series[f"pairs/{name}/values"] = (
                pairs.index,
                pairs.values,
            )
        if source.alive is not None:
            series["alive"] = source.alive[:start]
        elif metadata.outlets:
            series["alive"] = np.ones((start, source.nodes), bool)
        return series
