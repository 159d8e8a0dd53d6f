"""Quantities derived from a mesh's cells: edges, components, the boundary and derivative weights.

All are in rest coordinates, so they hold however the mesh moves.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simgnn.geometry.box import Box
from simgnn.geometry.cell_list import build_cell_list
from simgnn.geometry.cell_types import CELL_TYPES, find_boundary_facets, group_by_cell_type
from simgnn.geometry.contacts import filter_contacts
from simgnn.geometry.edges import EdgeArrays
from simgnn.geometry.neighbors import build_radius_graph, label_components


class Elements(NamedTuple):
    """Cells in which a field is linear, as arrays or tensors. Padding has zero weights."""

    corners: Any  # [cells, max corners]
    shape_gradients: Any  # [cells, max corners, rest dim] each corner's weight in the gradient
    tangent: Any  # [cells, rest dim, rest dim] the projection onto the cell
    volume_fractions: Any  # [cells, max corners] the cell's part of the volume around the corner


@dataclass(frozen=True, eq=False)
class Mesh:
    rest: np.ndarray  # [nodes, rest dim] float64
    cells: np.ndarray  # [cells, max corners] padded with -1
    types: np.ndarray  # [cells]
    box: Box  # of the rest coordinates
    # Results that other modules derive from the mesh, which are freed with it.
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def edges(self) -> EdgeArrays:
        """Each side of a cell once in each direction, however many cells share or repeat it."""
        node_count, groups = len(self.rest), group_by_cell_type(self.cells, self.types)
        sides = [cells[:, cell_type.edges].reshape(-1, 2) for cell_type, cells in groups]
        first, second = np.concatenate(sides).T
        keys = np.unique(np.concatenate([first * node_count + second, second * node_count + first]))
        receivers, senders = np.divmod(keys, node_count)
        is_distinct = senders != receivers
        return EdgeArrays.from_pairs(senders[is_distinct], receivers[is_distinct], node_count)

    @cached_property
    def spatially_sorted(self) -> tuple[np.ndarray, Mesh]:
        """A node order that keeps neighbors close in memory, and the mesh in that order."""
        node_count, dim = self.rest.shape
        cell_size = (np.ptp(self.rest, axis=0).max() or 1.0) / node_count ** (1 / dim)
        order = build_cell_list(self.rest, cell_size, self.box.get_layout(node_count)).order
        cells = np.append(np.argsort(order), -1)[self.cells]
        cell_order = np.argsort(cells[:, 0], kind="stable")
        return order, Mesh(self.rest[order], cells[cell_order], self.types[cell_order], self.box)

    @cached_property
    def offsets(self) -> np.ndarray:  # [edges, rest dim]
        edges = self.edges
        return self.box.compute_offset(self.rest[edges.senders], self.rest[edges.receivers])

    @cached_property
    def lengths(self) -> np.ndarray:  # [edges]
        """Positive, even between two coincident nodes."""
        lengths = np.linalg.norm(self.offsets, axis=1)
        return np.maximum(lengths, 1e-6 * (lengths.max(initial=0) or 1.0))

    @cached_property
    def degrees(self) -> np.ndarray:  # [nodes] 0 for a node in no cell
        return np.diff(self.edges.row_offsets)

    @cached_property
    def components(self) -> np.ndarray:  # [nodes] the label of each node's connected component
        return label_components(self.edges.senders, self.edges.receivers, len(self.rest))

    @cached_property
    def boundary(self) -> tuple[np.ndarray, np.ndarray]:  # [nodes] bool, [nodes, rest dim]
        """The boundary nodes and their outward unit normals. A sheet's boundary is its rim."""
        is_boundary, normals = np.zeros(len(self.rest), bool), np.zeros_like(self.rest)
        for dim in range(1, self.rest.shape[1] + 1):
            facets, owners = find_boundary_facets(self.cells, self.types, dim)
            corners = self._compute_corner_offsets(facets, facets)
            outward = -self._compute_corner_offsets(owners, facets).sum(1)
            if dim == 2:  # perpendicular to the side, and of its length
                side = _normalize_rows(corners[:, 1])
                outward = _normalize_rows(outward - side * (outward * side).sum(1, keepdims=True))
                outward *= np.linalg.norm(corners[:, 1], axis=1, keepdims=True)
            elif dim == 3:
                area = np.cross(corners[:, 2], corners[:, 3] - corners[:, 1])
                outward += corners.sum(1) * ((owners >= 0).sum(1) / (facets >= 0).sum(1))[:, None]
                outward = area * np.sign((area * outward).sum(1, keepdims=True))
            facet, corner = np.nonzero(facets >= 0)
            is_boundary[facets[facet, corner]] = True
            np.add.at(normals, facets[facet, corner], outward[facet])
        return is_boundary, _normalize_rows(normals)

    @cached_property
    def stencil(self) -> np.ndarray:  # [edges, rest dim + 1]
        """Weights whose sums over a node's edge differences are the gradient and the Laplacian.

        The gradient is the least-squares one, tangent to the cells. The Laplacian is that of its
        residual, so it is zero for a linear field on any mesh.
        """
        receivers, rank = self.edges.receivers, np.zeros(len(self.rest), int)
        for cell_type, cells in group_by_cell_type(self.cells, self.types):
            rank[cells] = np.maximum(rank[cells], cell_type.dim)
        scaled = self.offsets / self.lengths[:, None] ** 2
        normal_matrix = self.sum_by_receiver(scaled[:, :, None] * self.offsets[:, None])
        values, vectors = np.linalg.eigh(normal_matrix)
        is_tangent = (np.arange(values.shape[1])[::-1] < rank[:, None]) & (values > 1e-6)
        inverse = (vectors * (is_tangent / np.maximum(values, 1e-6))[:, None]) @ vectors.mT
        gradient = np.einsum("eab,eb->ea", inverse[receivers], scaled)
        laplacian = 2 * rank[receivers] / self.degrees[receivers] / self.lengths**2
        linear_part = self.sum_by_receiver(laplacian[:, None] * self.offsets)[receivers]
        return np.column_stack([gradient, laplacian - (linear_part * gradient).sum(1)])

    @cached_property
    def elements(self) -> Elements:
        """Gradients are least-squares fits over a cell's corners, which is exact in a simplex."""
        is_corner = self.cells >= 0
        offsets = self._compute_corner_offsets(self.cells, self.cells)
        offsets -= is_corner[..., None] * (offsets.sum(1) / is_corner.sum(1)[:, None])[:, None]
        values, vectors = np.linalg.eigh(offsets.mT @ offsets)
        rank = np.array([CELL_TYPES[type_id].dim for type_id in self.types.tolist()])[:, None]
        is_spanned = np.arange(values.shape[1])[::-1] < rank
        is_tangent = is_spanned & (values > 1e-8 * values[:, -1:])
        inverse = np.divide(1, values, out=np.zeros_like(values), where=is_tangent)
        volume = np.sqrt(np.where(is_spanned, values * is_tangent, 1).prod(1, keepdims=True))
        volume = volume * is_corner
        corners = np.where(is_corner, self.cells, self.cells[:, :1])
        node_volume = np.bincount(corners.ravel(), volume.ravel())[corners]
        return Elements(
            corners,
            offsets @ (vectors * inverse[:, None]) @ vectors.mT,
            (vectors * is_tangent[:, None]) @ vectors.mT,
            np.divide(volume, node_volume, out=np.zeros_like(volume), where=volume > 0),
        )

    def sum_by_receiver(self, values: np.ndarray) -> np.ndarray:  # [edges, ...] -> [nodes, ...]
        columns = values.reshape(len(values), -1).T
        sums = [np.bincount(self.edges.receivers, column, len(self.rest)) for column in columns]
        return np.stack(sums, 1).reshape(-1, *values.shape[1:])

    def find_contacts(
        self,
        position: np.ndarray,  # [nodes, dim]
        radius: float,
        box: Box,
        min_rest_distance: float = 0.0,
        max_degree: float = np.inf,
    ) -> EdgeArrays:
        """Find the pairs within `radius` that `filter_contacts` keeps."""
        candidates = build_radius_graph(position, radius, box, max_degree)
        layout = self.box.get_layout(len(position))
        return filter_contacts(
            candidates, self.edges, self.components, self.rest, layout, min_rest_distance
        )

    def _compute_corner_offsets(self, corners: np.ndarray, facets: np.ndarray) -> np.ndarray:
        """Return [facets, corners, rest dim] from each facet's first corner, and 0 for padding."""
        offsets = self.box.compute_offset(self.rest[corners], self.rest[facets[:, :1]])
        return offsets * (corners >= 0)[..., None]


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:  # [rows, dim]; a zero row stays zero
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 1e-9 * lengths.max(initial=0), lengths, np.inf)
