"""Data augmentation by mirroring and swapping axes, with one symmetry for each graph of a batch."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from simgnn.data.mesh_cache import get_or_build_mesh
from simgnn.features.state import State, map_tensors
from simgnn.geometry.box import Box
from simgnn.geometry.mesh import Mesh
from simgnn.kernels.domain import Domain
from simgnn.kernels.mesh_batch import MeshBatch
from simgnn.simulator.forcing import Forcing
from simgnn.simulator.scenario import Scenario
from simgnn.training.targets import Targets


class SymmetryGroup:
    """Element i maps a vector v to `v[axis_orders[i]] * signs[i]`. Element 0 is the identity."""

    def __init__(self, dim: int, mirror_axes: list[int], swap_axes: list[int]) -> None:
        permutations = itertools.permutations(swap_axes)
        reflections = itertools.product([1.0, -1.0], repeat=len(mirror_axes))
        elements = list(itertools.product(permutations, reflections))
        self.axis_orders = np.tile(np.arange(dim), (len(elements), 1))
        self.signs = np.ones((len(elements), dim))
        self.axis_orders[:, swap_axes] = [permutation for permutation, _ in elements]
        self.signs[:, mirror_axes] = [reflection for _, reflection in elements]
        self._boxes: WeakKeyDictionary[Box, dict[int, Box]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.signs)

    def transform_box(self, box: Box, index: int) -> Box:
        images = self._boxes.get(box) or self._boxes.setdefault(box, {})
        if index not in images:
            images[index] = box.apply_symmetry(self.axis_orders[index], self.signs[index])
        return images[index]

    def transform_mesh(self, mesh: Mesh, mesh_key: bytes | None, index: int) -> Mesh:
        """Transform the rest shape, unless it is a sheet's flat coordinates."""
        order, sign = self.axis_orders[index], self.signs[index]
        if index == 0 or mesh.rest.shape[1] != len(order):
            return mesh

        def build_image() -> Mesh:
            rest = np.ascontiguousarray(mesh.rest[:, order] * sign)
            return Mesh(rest, mesh.cells, mesh.types, mesh.box.apply_symmetry(order, sign))

        return get_or_build_mesh((mesh_key, order.tobytes(), sign.tobytes()), build_image)


class BatchSymmetry:
    """Whatever has as many channels as there are axes transforms as a vector."""

    def __init__(
        self,
        group: SymmetryGroup,
        indices: Sequence[int],  # each graph's element of `group`
        scenarios: Sequence[Scenario],
        device: torch.device,
    ) -> None:
        self.group, self.indices, self.scenarios = group, indices, scenarios
        self.axis_order = torch.from_numpy(group.axis_orders[indices]).to(device)  # [graphs, dim]
        self.sign = torch.from_numpy(group.signs[indices]).to(device)
        boxes = [group.transform_box(s.box, i) for s, i in zip(scenarios, indices, strict=True)]
        node_counts = [scenario.node_count for scenario in scenarios]
        self.domain = domain = Domain.from_boxes(boxes, node_counts).to(device)
        node_symmetry = map(domain.expand_to_nodes, (self.axis_order, self.sign))
        self._on_nodes = partial(map_tensors, function=partial(_transform_vectors, *node_symmetry))
        self._on_graphs = partial(
            map_tensors, function=partial(_transform_vectors, self.axis_order, self.sign)
        )

    def transform_state(self, state: State) -> State:
        mesh = state.mesh
        if mesh is not None:
            keys = (scenario.mesh_key for scenario in self.scenarios)
            arguments = zip(mesh.meshes, keys, self.indices, strict=True)
            mesh = MeshBatch([self.group.transform_mesh(*row) for row in arguments], mesh.device)
        return replace(
            state,
            position=self._on_nodes(state.position),
            velocity=self._on_nodes(state.velocity),
            fields=self._on_nodes(state.fields),
            rest_position=self._on_nodes(state.rest_position),
            parameters=self._on_graphs(state.parameters),
            grid_origin=self._on_graphs(state.grid_origin),
            gravity=self._on_graphs(state.gravity),
            domain=self.domain,
            mesh=mesh,
        )

    def transform_targets(self, targets: Targets) -> Targets:
        pairs = {}
        for name, listed in targets.pairs.items():
            graphs = self.domain.graph_index[listed.endpoints[:, 0]]
            values = _transform_vectors(self.axis_order[graphs], self.sign[graphs], listed.values)
            pairs[name] = replace(listed, values=values)
        return replace(
            targets,
            position=self._on_nodes(targets.position),
            next_position=self._on_nodes(targets.next_position),
            fields=self._on_nodes(targets.fields),
            totals=self._on_graphs(targets.totals),
            pairs=pairs,
        )

    def transform_forcing(self, forcing: Forcing) -> Forcing:
        if (events := forcing.events) is not None:
            events = replace(
                events,
                position=self._on_nodes(events.position),
                velocity=self._on_nodes(events.velocity),
                fields=self._on_nodes(events.fields),
            )
        return replace(
            forcing,
            position=self._on_nodes(forcing.position),
            fields=self._on_nodes(forcing.fields),
            parameters=self._on_graphs(forcing.parameters),
            events=events,
        )


def _transform_vectors(axis_order: Tensor, sign: Tensor, values: Tensor) -> Tensor:
    """Transform `values`, [..., rows, channels]. The other two are [rows or 1, dim]."""
    if values.shape[-1] != sign.shape[1]:
        return values
    return values.gather(-1, axis_order.expand_as(values)) * sign
