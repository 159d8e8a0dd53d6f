"""Building the network's input graph from a batch of states."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from simgnn.errors import make_unknown_name_error
from simgnn.features import connectivity
from simgnn.features.base import NODES, EdgeGeometry, Feature, FeatureContext, concatenate_columns
from simgnn.features.config import FeatureConfig
from simgnn.features.connectivity import NeighborCache
from simgnn.features.registry import FEATURES
from simgnn.features.state import State
from simgnn.kernels.domain import Domain
from simgnn.kernels.neighbors import sort_spatially
from simgnn.nn.graph import EdgeSet, Graph, GraphSpec

_MIN_SORTED_NODE_COUNT = 30_000  # a smaller graph fits in the CPU's cache in any order
_SORT_INTERVAL = 16  # steps


@dataclass(frozen=True, eq=False)
class GraphInput:
    state: State
    graph: Graph
    domain: Domain  # of the graph's nodes
    node_indices: Tensor | None = None  # [graph nodes] their rows in `state`; None for the identity

    def get_endpoints(self) -> Tensor:  # [edges of all sets, 2]
        """Return each edge's receiver and sender, as rows of `state`."""
        edge_sets = [edge_set.edges for edge_set in self.graph.edge_sets.values()]
        endpoints = torch.cat([torch.stack([e.receivers, e.senders], 1) for e in edge_sets]).long()
        return endpoints if self.node_indices is None else self.node_indices[endpoints]

    def select_rows(self, values: Tensor) -> Tensor:  # [nodes, ...] -> [graph nodes, ...]
        return values if self.node_indices is None else values.index_select(0, self.node_indices)

    def scatter_rows(self, values: Tensor, fill_value: float = 0) -> Tensor:
        """Invert `select_rows`. The nodes outside the graph get `fill_value`."""
        if self.node_indices is None:
            return values
        output = values.new_full((len(self.state.position), *values.shape[1:]), fill_value)
        return output.index_copy(0, self.node_indices, values)


class FeatureBuilder:
    """Computes the features that the run names, or else all of `FEATURES` that apply."""

    def __init__(self, config: FeatureConfig) -> None:
        self.config, registered = config, {feature.name: feature for feature in FEATURES}
        names = config.constants.feature_names
        for name in names or ():
            if name not in registered:
                raise make_unknown_name_error("feature", name, registered)
        features = [registered[name] for name in (registered if names is None else names)]
        targets = (NODES, *config.edge_set_names)
        features = [
            feature
            for feature in features
            if set(feature.targets) & set(targets)
            and not (config.is_equivariant and feature.transformation == "axis-dependent")
            and feature.get_width(config)
        ]
        self.feature_names = tuple(feature.name for feature in features)
        if config.is_equivariant:  # whose network expects the vectors last
            features.sort(key=lambda feature: feature.transformation == "vector")
        self._columns: dict[str, list[tuple[Feature, int]]] = {
            target: [(f, f.get_width(config)) for f in features if target in f.targets]
            for target in targets
        }

    def get_graph_spec(self, outputs: tuple[int, ...], edge_outputs: tuple[int, ...]) -> GraphSpec:
        config, metadata = self.config, self.config.metadata

        def count_columns(target: str) -> int:
            return sum(width for _, width in self._columns[target])

        def count_vectors(target: str) -> int:
            widths = [w for f, w in self._columns[target] if f.transformation == "vector"]
            return sum(widths) // config.dim * config.is_equivariant

        return GraphSpec(
            dim=config.dim if config.is_equivariant else config.rest_dim,
            node_inputs=count_columns(NODES),
            node_type_count=len(metadata.node_types) + bool(metadata.partly_fixed_types),
            edge_inputs={name: count_columns(name) for name in config.edge_set_names},
            outputs=outputs,
            edge_outputs=edge_outputs,
            normalize_inputs=config.is_mesh,
            node_vectors=count_vectors(NODES),
            edge_vectors=count_vectors(config.edge_set_names[0]),
        )

    def build_graph(
        self,
        state: State,
        dtype: torch.dtype,
        max_degree: float = math.inf,
        cache: NeighborCache | None = None,
    ) -> GraphInput:
        """Raises TooManyEdgesError if a graph's mean degree would exceed `max_degree`."""
        if not state.position.is_cpu or max(state.domain.node_counts) < _MIN_SORTED_NODE_COUNT:
            return self._assemble_graph(self.connect_nodes(state, dtype, max_degree, cache))
        if state.mesh is None:
            order, mesh = self._get_spatial_order(state, cache or NeighborCache()), None
        else:
            order, mesh = state.mesh.spatially_sorted
        context = self.connect_nodes(state.select_nodes(order, mesh), dtype, max_degree, cache)
        graph_input = self._assemble_graph(context)
        return replace(graph_input, state=state, node_indices=graph_input.select_rows(order))

    def connect_nodes(
        self,
        state: State,
        dtype: torch.dtype,
        max_degree: float = math.inf,
        cache: NeighborCache | None = None,
    ) -> FeatureContext:
        """Find the edges, and the nodes that the graph needs."""
        config, metadata = self.config, self.config.metadata
        # Looking ahead shows a collision in the frame in which the model has to respond to it.
        position = torch.add(state.position, state.velocity[-1], alpha=config.settings.graph.ahead)
        edge_sets, in_graph = {}, None
        if state.mesh is not None:
            edge_sets["mesh"] = EdgeGeometry(state.mesh.edges, state.position, metadata.spacing)
        if (name := config.edge_set_names[-1]) != "mesh":
            role = connectivity.assign_roles(config, state)
            edges = connectivity.find_nearby_pairs(config, state, position, role, max_degree, cache)
            edge_sets[name] = EdgeGeometry(edges, position, metadata.radius)
        if state.mesh is None and config.is_equivariant:
            in_graph = state.alive
        elif state.mesh is None and role.min() < 1:
            in_graph = (role > 0) | (edges.row_offsets.diff() > 0)
        return FeatureContext(config, state, position, edge_sets, in_graph, dtype)

    def _assemble_graph(self, context: FeatureContext) -> GraphInput:
        config, state, position = self.config, context.state, context.position
        node_columns = self._compute_columns(context, NODES)
        one_hot = state.node_type[:, None] == config.node_types
        if config.metadata.partly_fixed_types:
            one_hot = torch.cat([one_hot, ~state.free[:, None]], 1)
        edge_sets = {
            name: EdgeSet(geometry.edges, self._compute_columns(context, name, geometry))
            for name, geometry in context.edge_sets.items()
        }
        domain, node_indices = state.domain, None
        if context.in_graph is not None:
            node_indices = context.in_graph.nonzero()[:, 0]
            domain = domain.select_nodes(node_indices)
            node_columns, one_hot, position = (
                rows.index_select(0, node_indices) for rows in (node_columns, one_hot, position)
            )
            edge_sets = {
                name: EdgeSet(edge_set.edges.select_nodes(context.in_graph), edge_set.features)
                for name, edge_set in edge_sets.items()
            }
        model, dtype, levels = config.settings.model, context.dtype, []
        if model.uses_grid and state.mesh is not None:
            levels = connectivity.get_mesh_grids(config, state.mesh, dtype)
        elif model.uses_grid:
            origin = state.grid_origin
            levels = connectivity.build_particle_grids(config, position, origin, domain, dtype)
        node_counts = domain.node_counts if model.long_range == "attention" else ()
        graph = Graph(node_columns, one_hot.to(dtype), edge_sets, levels, node_counts)
        return GraphInput(state, graph, domain, node_indices)

    def _compute_columns(
        self, context: FeatureContext, target: str, *edge_set: EdgeGeometry
    ) -> Tensor:  # [rows, width]
        columns = []
        for feature, width in self._columns[target]:
            values = feature.compute(context, *edge_set)
            if values.shape[1] != width:
                raise ValueError(
                    f"The feature '{feature.name}' declares width {width}, but computes "
                    f"{values.shape[1]} columns."
                )
            columns.append(values.to(context.dtype))
        return concatenate_columns(columns or [context.position[:, :0].to(context.dtype)])

    def _get_spatial_order(self, state: State, cache: NeighborCache) -> Tensor:  # [nodes]
        if cache.spatial_order is None or cache.step_count % _SORT_INTERVAL == 0:
            radius = self.config.metadata.radius
            cache.spatial_order = sort_spatially(state.position, radius, state.domain)
        cache.step_count += 1
        return cache.spatial_order
