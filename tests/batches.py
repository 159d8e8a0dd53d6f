"""Batches of graphs for the tests of kernels and networks."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch

from simgnn.geometry.box import Box
from simgnn.kernels.domain import Domain
from simgnn.simulator.scenario import Scenario, ScenarioBatch


def load_state(dynamics, trajectories, frame):
    batch = ScenarioBatch([Scenario(dynamics.metadata, data) for data in trajectories])
    return batch.load_state([frame] * len(trajectories), dynamics.history)


def make_box(size, periodic):
    """Return a box from the origin to `size`, with walls on the axes that are not `periodic`."""
    periodic = np.array(periodic)
    bounds = np.column_stack([np.zeros(len(periodic)), np.broadcast_to(size, len(periodic))])
    return Box(bounds, periodic, np.stack([~periodic] * 2, 1))


def make_random_batch(periodic, node_counts=(90, 0, 25, 1, 40, 60, 0)):
    """Return positions and their Domain. The boxes overlap, and the first and sixth are equal.

    With a radius of 0.12, the third box has axes of one and two cells, and the fifth of two.
    """
    sizes = np.array(
        [[1, 1, 1], [2, 2, 2], [0.2, 0.3, 0.5], [1, 2, 1], [0.3, 0.7, 0.25], [1, 1, 1], [3, 3, 3]]
    )[:, : len(periodic)]
    position = np.repeat(sizes, node_counts, 0)
    position *= np.random.default_rng(0).random(position.shape)
    boxes = [make_box(size, periodic) for size in sizes]
    return torch.from_numpy(position), Domain.from_boxes(boxes, node_counts)


@contextmanager
def use_torch_searches():
    """Run on the CPU the searches that other devices run."""
    with ExitStack() as stack:
        for module in ("neighbors", "grid_levels", "free_bodies"):
            stack.enter_context(patch(f"simgnn.kernels.{module}.has_cpu_kernel", lambda _: False))
        yield


def list_edge_pairs(edges):
    """Return the sorted receiver and sender of each edge, after checking the row offsets."""
    receivers = edges.receivers.numpy()
    assert (np.diff(receivers) >= 0).all()
    assert (np.repeat(np.arange(edges.node_count), edges.row_offsets.diff()) == receivers).all()
    return sorted(zip(receivers.tolist(), edges.senders.tolist(), strict=True))
