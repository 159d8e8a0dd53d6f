"""Particle spacing, connectivity radius and neighbor counts, estimated from sampled frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simgnn.config import GraphSettings
from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.trajectory import Declared, Trajectory
from simgnn.errors import InputError
from simgnn.geometry.box import Box
from simgnn.geometry.edges import EdgeArrays
from simgnn.geometry.neighbors import TooManyEdgesError, build_radius_graph

MAX_MEAN_NEIGHBOR_COUNT = 1000
_DEFAULT_NEIGHBOR_COUNTS = {2: 10, 3: 16}  # by dimension
# Fractions of a trajectory's duration, by priority. Many are early, when bodies are in free fall.
_SAMPLE_TIMES = (0, 0.03, 0.7, 0.01, 0.35, 1, 0.02, 0.15, 0.5, 0.05, 0.85, 0.08)


@dataclass(frozen=True, eq=False)
class FrameSample:
    window: Trajectory  # three frames, centered on the sampled one
    free: np.ndarray  # [nodes] bool
    box: Box

    @property
    def position(self) -> np.ndarray:  # [nodes, dim]
        return read_frames_clamped(self.window.position, 1).astype(np.float64)

    def compute_displacements(self) -> np.ndarray:  # [window frames - 1, nodes, dim]
        return self.box.compute_displacements(self.window.position)

    def build_graph(self, radius: float) -> EdgeArrays:
        try:
            return build_radius_graph(self.position, radius, self.box, MAX_MEAN_NEIGHBOR_COUNT)
        except TooManyEdgesError:
            raise InputError(
                f"The radius {radius:.4g} gives particles more than {MAX_MEAN_NEIGHBOR_COUNT} "
                "neighbours on average. Decrease graph.radius."
            ) from None


def sample_frames(trajectory: Trajectory, free: np.ndarray, node_budget: int) -> list[FrameSample]:
    """Sample frames of `trajectory` that contain about `node_budget` nodes in total."""
    times = np.array(_SAMPLE_TIMES[: max(3, node_budget // trajectory.nodes)])
    samples = []
    for start in np.unique((times * max(0, len(trajectory.position) - 3)).astype(int)):
        window = trajectory.window(start, start + 3)
        position = window.position[:].copy()  # a view would keep the other frames in memory
        window = replace(window, position=position, fields={}, parameters={}, totals={}, pairs={})
        samples.append(FrameSample(window, free, trajectory.box))
    return samples


def infer_length_scales(
    samples: Sequence[FrameSample], declared: Declared, settings: GraphSettings
) -> tuple[float, float]:
    """Return the particle spacing and the connectivity radius."""
    dim = samples[0].window.dim
    neighbor_count = settings.neighbours or _DEFAULT_NEIGHBOR_COUNTS[dim]
    spacings, radii = [], []
    for sample in samples[:: 1 + len(samples) // 24]:
        tree = sample.box.build_tree(sample.position)
        query_points = tree.data[sample.free][:: 1 + tree.n // 5000]
        ranks = np.minimum([2 * dim, neighbor_count, neighbor_count + 1], tree.n - 1) + 1
        first_shell, last_included, first_excluded = tree.query(query_points, k=ranks.tolist())[0].T
        spacings.append(first_shell)
        radii.append((last_included + first_excluded) / 2)
    # The shell of 2 x dim neighbors is at one spacing on a lattice, and slightly farther otherwise.
    spacing = declared.spacing or float(np.median(np.concatenate(spacings)))
    # The extra 1% keeps the radius off the lattice distances, where rounding would decide edges.
    radius = 1.01 * float(np.median(np.concatenate(radii)))
    radius = settings.radius or (None if settings.neighbours else declared.radius) or radius
    if not radius:  # one particle, or coincident ones: only the motion gives a length scale
        radius = max(float(np.abs(s.compute_displacements()).max()) for s in samples) or 1.0
    return spacing or radius / 2, radius


def count_neighbors(samples: Sequence[FrameSample], radius: float) -> list[np.ndarray]:
    """Return the neighbor counts within `radius`, as [free nodes] for each sample."""
    return [np.diff(sample.build_graph(radius).row_offsets)[sample.free] for sample in samples]
