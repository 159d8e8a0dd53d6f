"""Conservation of momentum for bodies that touch nothing."""

import torch
from torch import Tensor

from simgnn.features.builder import GraphInput
from simgnn.kernels.free_bodies import label_free_bodies
from simgnn.simulator.constraints.base import Constraint


class MomentumConservation(Constraint):
    """Accelerates each free body's center of mass by exactly the data's gravity."""

    name = "momentum"

    def is_applicable(self) -> bool:
        return self.config.settings.model.conserve_momentum and self.metadata.gravity is not None

    def project_acceleration(self, graph_input: GraphInput, acceleration: Tensor) -> Tensor:
        state = graph_input.state
        assert state.gravity is not None
        is_free = state.free if state.core is None else state.free & state.core
        position, velocity, is_free = map(
            graph_input.select_rows, (state.position.detach(), state.velocity[-1].detach(), is_free)
        )
        edges, radius = graph_input.graph.edge_sets["radius"].edges, self.metadata.radius
        body = label_free_bodies(edges, position, velocity, is_free, graph_input.domain, radius)
        if body.max() < 0:
            return acceleration
        row = graph_input.scatter_rows(body, -1) + 1  # row 0 collects the nodes of no free body
        weight = acceleration.new_ones(len(row)) if state.mass is None else state.mass
        weight = weight / weight.new_zeros(len(row) + 1).index_add(0, row, weight).take(row)
        # Transposed, because index_add is much faster along the last axis for few channels.
        means = acceleration.new_zeros(acceleration.shape[1], len(row) + 1)
        means = means.index_add(1, row, acceleration.T * weight).index_select(1, row).T
        corrected = acceleration - means + state.domain.expand_to_nodes(state.gravity)
        return torch.where(row[:, None] > 0, corrected, acceleration)
