"""The meshes of a batch of graphs, as tensors.

What depends on a mesh alone is computed once for that mesh, on the host, and concatenated here.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simgnn.geometry.grid import GridLevel
from simgnn.geometry.mesh import Elements, Mesh
from simgnn.kernels.domain import Domain
from simgnn.kernels.edges import Edges
from simgnn.kernels.grid import Level

_CPU = torch.device("cpu")


class MeshBatch:
    def __init__(self, meshes: Sequence[Mesh], device: torch.device = _CPU) -> None:
        self.meshes, self.device = meshes, device
        self._node_offsets = _compute_offsets([mesh.rest for mesh in meshes])
        self._cache: dict[Hashable, Any] = {}

    def to(self, device: torch.device) -> MeshBatch:
        return MeshBatch(self.meshes, device)

    def gather_rows(self, function: Callable[..., np.ndarray], *arguments: Hashable) -> Tensor:
        """Concatenate `function(mesh, *arguments)` over the meshes. The results are cached."""
        key = (function, *arguments)
        if key not in self._cache:
            self._cache[key] = self._concatenate_arrays(self._map_meshes(*key))
        return self._cache[key]

    def gather_levels(
        self, function: Callable[..., list[GridLevel]], *arguments: Hashable
    ) -> list[Level]:
        """Do as `gather_rows` does, for a function that builds a mesh's grids."""
        key = (function, *arguments)
        if key not in self._cache:
            levels = zip(*self._map_meshes(*key), strict=True)
            self._cache[key] = [self._concatenate_level(grids) for grids in levels]
        return self._cache[key]

    @cached_property
    def edges(self) -> Edges:
        edge_sets = [mesh.edges for mesh in self.meshes]
        senders = [edges.senders for edges in edge_sets]
        row_offsets = [edges.row_offsets[index > 0 :] for index, edges in enumerate(edge_sets)]
        return Edges(
            self._concatenate_arrays(senders, self._node_offsets),
            self._concatenate_arrays([edges.receivers for edges in edge_sets], self._node_offsets),
            self._concatenate_arrays(row_offsets, _compute_offsets(senders)),
        )

    @cached_property
    def rest_position(self) -> Tensor:  # [nodes, rest dim]
        return self._concatenate_arrays([mesh.rest for mesh in self.meshes])

    @cached_property
    def rest_lengths(self) -> Tensor:  # [edges]
        return self._concatenate_arrays([mesh.lengths for mesh in self.meshes])

    @cached_property
    def rest_domain(self) -> Domain:
        node_counts = [len(mesh.rest) for mesh in self.meshes]
        return Domain.from_boxes([mesh.box for mesh in self.meshes], node_counts).to(self.device)

    @cached_property
    def components(self) -> Tensor:  # [nodes]
        return self._concatenate_arrays(
            [mesh.components for mesh in self.meshes], self._node_offsets
        )

    @cached_property
    def elements(self) -> Elements:
        corner_count = max(mesh.cells.shape[1] for mesh in self.meshes)
        corners, *weights = zip(*self._map_meshes(_pad_elements, corner_count), strict=True)
        return Elements(
            self._concatenate_arrays(corners, self._node_offsets),
            *map(self._concatenate_arrays, weights),
        )

    @cached_property
    def spatially_sorted(self) -> tuple[Tensor, MeshBatch]:
        """A node order that keeps neighbors close in memory, and the meshes in that order."""
        orders, meshes = zip(*(mesh.spatially_sorted for mesh in self.meshes), strict=True)
        return self._concatenate_arrays(orders, self._node_offsets).long(), MeshBatch(
            meshes, self.device
        )

    def _map_meshes(self, function: Any, *arguments: Hashable) -> list[Any]:
        key = (function, *arguments)
        for mesh in self.meshes:
            if key not in mesh.cache:
                mesh.cache[key] = function(mesh, *arguments)
        return [mesh.cache[key] for mesh in self.meshes]

    def _concatenate_arrays(
        self, arrays: Sequence[np.ndarray], offsets: Sequence[int] | None = None
    ) -> Tensor:
        """Concatenate `arrays`. If they are indices, add `offsets` to all but the -1 padding."""
        if len(arrays) == 1:
            return torch.from_numpy(arrays[0]).to(self.device)
        values = np.concatenate(arrays)
        if offsets is not None:
            shifts = np.repeat(np.array(offsets, values.dtype), [len(array) for array in arrays])
            values += shifts.reshape(-1, *[1] * (values.ndim - 1)) * (values >= 0)
        return torch.from_numpy(values).to(self.device)

    def _concatenate_level(self, grids: Sequence[GridLevel]) -> Level:
        neighbors = [grid.neighbors for grid in grids]
        offsets = _compute_offsets(neighbors)
        return Level(
            self._concatenate_arrays([grid.corners for grid in grids], offsets),
            self._concatenate_arrays([grid.weights for grid in grids]),
            self._concatenate_arrays(neighbors, offsets),
        )


def _compute_offsets(arrays: Sequence[np.ndarray]) -> list[int]:
    """Return the first row of each array in their concatenation."""
    return list(accumulate(map(len, arrays[:-1]), initial=0))


def _pad_elements(mesh: Mesh, corner_count: int) -> Elements:
    corners, gradients, tangent, fractions = mesh.elements
    if corners.shape[1] == corner_count:
        return mesh.elements
    padding = (0, 0), (0, corner_count - corners.shape[1])
    corners, fractions = np.pad(corners, padding, "edge"), np.pad(fractions, padding)
    return Elements(corners, np.pad(gradients, (*padding, (0, 0))), tangent, fractions)
