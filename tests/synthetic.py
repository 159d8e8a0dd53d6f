"""Small synthetic systems with known dynamics, and untrained simulators for them."""

from dataclasses import replace

import numpy as np
import torch

from simgnn import Declared, Simulator, Trajectory
from simgnn.config import load_config
from simgnn.data.splits import SplitPlan
from simgnn.metadata.infer import infer_metadata

SMALL_MODEL = {
    "model.history": 5,
    "model.blocks": 2,
    "model.width": 32,
    "model.long_range": "grid",
    "model.grid_levels": 2,
    "train.batch_edges": 1500,
}
CUTOFF, STIFFNESS = 0.25, 0.004


def make_gas(seed=0, side=6, frames=30, dim=2, extras=False):
    """Simulate soft spheres in a periodic unit box, with a linear repulsion within CUTOFF.

    `side` is the particle count per axis. `extras` adds fixed nodes, a field and a parameter.
    """
    rng = np.random.default_rng(seed)
    lattice = (np.indices([side] * dim).reshape(dim, -1).T + 0.5) / side
    position = lattice + rng.normal(0, 0.02, lattice.shape)
    is_fixed = (np.arange(len(lattice)) < 4) & extras
    velocity = rng.normal(0, 0.005, lattice.shape) * ~is_fixed[:, None]
    heat = np.where(is_fixed, 2.0, rng.random(len(lattice)))
    positions, heat_frames = [], []
    for _ in range(frames):
        positions.append(position % 1)
        heat_frames.append(heat)
        offset = position[None] - position[:, None]
        offset -= offset.round()
        distance = np.linalg.norm(offset, axis=2) + np.eye(len(position))
        overlap = np.maximum(0, 1 - distance / CUTOFF)
        acceleration = -(STIFFNESS * (overlap / distance)[..., None] * offset).sum(1)
        velocity = velocity + acceleration * ~is_fixed[:, None]
        position = position + velocity
        heat = heat + 0.05 * (overlap * (heat[None] - heat[:, None])).sum(1) * ~is_fixed
    return Trajectory(
        np.array(positions),
        dt=0.1,
        node_type=is_fixed.astype(int),
        fields={"heat": np.array(heat_frames)} if extras else {},
        parameters={"label": np.array(float(seed % 3))} if extras else {},
        bounds=np.tile([0.0, 1.0], (dim, 1)),
        periodic=np.ones(dim, bool),
        declared=Declared(radius=CUTOFF),
    )


def make_falling_block(seed=0, frames=30, gravity=-1e-3, floor=None, speed=0.01, dim=2):
    """Simulate a ballistic block of particles that bounces at y = `floor`. Declare no metadata."""
    rng = np.random.default_rng(seed)
    position = np.indices([6] * dim).reshape(dim, -1).T * 0.02 + 0.2
    position = position + rng.normal(0, 0.002, position.shape)
    velocity = rng.normal(0, speed, dim) + rng.normal(0, speed / 100, position.shape)
    positions = []
    for _ in range(frames):
        positions.append(position)
        velocity = velocity + np.eye(dim)[1] * gravity
        position = position + velocity
        if floor is not None:
            is_below_floor = position[:, 1] < floor
            position[is_below_floor, 1], velocity[is_below_floor, 1] = (
                floor,
                -0.3 * velocity[is_below_floor, 1],
            )
    return Trajectory(np.array(positions))


def make_untrained_simulator(trajectories, preset="default", dtype=torch.float32, **changes):
    """Build a simulator with random weights. `changes` are settings, with `__` for the dot."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    config = load_config(preset, (SMALL_MODEL if preset == "default" else {}) | changes)
    simulator = Simulator(
        infer_metadata(trajectories, config), config, SplitPlan(fingerprint="", spans={})
    )
    simulator.dynamics.to(torch.device("cpu"), dtype)
    return simulator


class ExactForceNetwork(torch.nn.Module):
    """Replaces the network of `simulator` with `acceleration(graph)`, in length per frame²."""

    def __init__(self, simulator, acceleration):
        super().__init__()
        self.scale, self.acceleration = simulator.dynamics.feature_config.acceleration, acceleration
        simulator.dynamics.network = self

    def forward(self, graph):
        return self.scale.normalize(self.acceleration(graph))


def make_grid_mesh(counts, simplices=False, jitter=0.0, seed=0):
    """Return points and cells of a unit square or cube: quads, hexahedra or `simplices`."""
    dim = len(counts)
    points = np.indices(counts).reshape(dim, -1).T / (np.array(counts) - 1)
    is_interior = ((points > 0) & (points < 1)).all(1, keepdims=True)
    points = points + is_interior * np.random.default_rng(seed).uniform(
        -jitter, jitter, points.shape
    )
    quad_corners = [(0, 0), (1, 0), (1, 1), (0, 1)]
    corners = (
        quad_corners if dim == 2 else [(*corner, z) for z in (0, 1) for corner in quad_corners]
    )
    cell_origins = np.indices(np.array(counts) - 1).reshape(dim, -1).T
    cells = np.ravel_multi_index((cell_origins[:, None] + corners).T, counts).T
    if simplices:
        simplex_corners = [[0, 1, 2], [0, 2, 3]]
        if dim == 3:
            simplex_corners = [
                [0, a, b, 6] for a, b in zip([1, 2, 3, 7, 4, 5], [2, 3, 7, 4, 5, 1], strict=True)
            ]
        cells = cells[:, simplex_corners].reshape(-1, dim + 1)
    return points, cells


def make_heat_trajectory(seed=0, counts=(7, 6), simplices=True, frames=20):
    """Build two decaying heat modes on a static mesh. Node type 1 (x = 0) has zero heat."""
    points, cells = make_grid_mesh(counts, simplices, 0.03, seed)
    modes = np.sin(np.pi * points[:, :1] * [0.5, 1.5]) * np.cos(np.pi * points[:, 1:2] * [0, 1])
    amplitudes = np.random.default_rng(seed).uniform(0.5, 1.5, 2)
    heat = amplitudes * np.exp(-np.arange(frames)[:, None] * [0.01, 0.13]) @ modes.T
    return Trajectory(
        points[None],
        node_type=(points[:, 0] == 0).astype(int),
        fields={"heat": heat, "pressure": heat**2 + 0.1 * heat[:, -1:]},
        cells=cells,
    )


def permute_nodes(trajectory, seed=0):
    """Shuffle nodes, cells and triangle corners. Return the result and the node permutation."""
    rng = np.random.default_rng(seed)
    order, cells = rng.permutation(trajectory.nodes), trajectory.cells
    if cells is not None:
        cell_order = rng.permutation(len(cells))
        cells = np.append(np.argsort(order), -1)[cells[cell_order]]
        cells = rng.permuted(cells, axis=1) if cells.shape[1] == 3 else cells
    rest_position, cell_types = trajectory.rest_position, trajectory.cell_types
    shuffled = replace(
        trajectory,
        position=trajectory.position[:, order],
        node_type=trajectory.node_type[order],
        fields={name: values[:, order] for name, values in trajectory.fields.items()},
        rest_position=None if rest_position is None else rest_position[order],
        cells=cells,
        cell_types=None if cell_types is None else cell_types[cell_order],
    )
    return shuffled, order
