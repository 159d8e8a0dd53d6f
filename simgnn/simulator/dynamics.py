"""The one step that training, rollouts and evaluation take, on a batch of graphs."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from simgnn.config import Config
from simgnn.constants import ModelConstants
from simgnn.features.builder import FeatureBuilder, GraphInput
from simgnn.features.config import FeatureConfig
from simgnn.features.connectivity import NeighborCache
from simgnn.features.outputs import OutputDecoder
from simgnn.features.state import Prediction, State
from simgnn.metadata.schema import GRAVITY, DatasetMetadata
from simgnn.nn.equivariant import EquivariantNetwork
from simgnn.nn.network import EncodeProcessDecode
from simgnn.simulator.constraints import select_constraints
from simgnn.simulator.forcing import Forcing, ParticleEvents


class Dynamics:
    """Any module that maps a Graph to [nodes, outputs] can be its `network`."""

    def __init__(
        self, metadata: DatasetMetadata, config: Config, constants: ModelConstants | None = None
    ) -> None:
        # Where messages cross every graph, the grid adds only cost: half of a training step.
        is_spanned = metadata.diameter is not None and metadata.diameter <= config.model.blocks
        if config.model.long_range == "auto" and is_spanned:
            config = config.with_changes({"model.long_range": "none"})
        self.metadata, self.config = metadata, config
        self.constants = constants = constants or ModelConstants()
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self._build_pipeline()
        names = {
            "feature_names": self.features.feature_names,
            "constraint_names": tuple(constraint.name for constraint in self.constraints),
        }
        self.constants = constants.model_copy(update=names)
        decoder = self.decoder
        self.graph_spec = self.features.get_graph_spec(decoder.node_widths, decoder.edge_widths)
        network_type = EquivariantNetwork if config.model.is_equivariant else EncodeProcessDecode
        self.network: nn.Module = network_type(self.graph_spec, config.model, config.train.seed)
        self.network.eval()
        self.history = max(1, self.feature_config.history)  # velocities in a State
        velocity = metadata.velocity
        top_speed = max(*map(abs, velocity.low + velocity.high), metadata.radius)
        self.max_speed = constants.max_speed_factor * top_speed  # along any axis, per frame
        typical_limit = constants.max_degree_factor * metadata.mean_neighbor_count
        self.max_degree = max(constants.max_degree, typical_limit)

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        """Move the model to `device`. `dtype` is the network's; states stay in float64."""
        previous_device, self.device, self.dtype = self.device, device, dtype
        self.network.to(device, dtype)
        if device != previous_device:
            self._build_pipeline()

    def step(self, state: State, forcing: Forcing, cache: NeighborCache | None = None) -> State:
        """Return the next state. Raises TooManyEdgesError if the particles have clumped."""
        if state.alive is None:
            graph_input = self.build_graph(state, self.max_degree, cache)
            return self.integrate_prediction(state, self.predict_frame(graph_input), forcing)
        return self.integrate_prediction(state, self._predict_active_graphs(state, cache), forcing)

    def build_graph(
        self, state: State, max_degree: float = math.inf, cache: NeighborCache | None = None
    ) -> GraphInput:
        return self.features.build_graph(state, self.dtype, max_degree, cache)

    def predict_frame(self, graph_input: GraphInput) -> Prediction:
        """Run the network, decode its outputs and constrain the acceleration."""
        if isinstance(self.network, EncodeProcessDecode):
            node_outputs, edge_outputs = self.network.compute_outputs(graph_input.graph)
        else:
            node_outputs, edge_outputs = self.network(graph_input.graph), {}
        prediction = self.decoder.decode_outputs(
            graph_input, node_outputs, [*edge_outputs.values()]
        )
        acceleration = prediction.acceleration
        for constraint in self.constraints:
            acceleration = constraint.project_acceleration(graph_input, acceleration)
        return Prediction(acceleration, prediction.fields, prediction.auxiliary_outputs)

    def integrate_prediction(self, state: State, prediction: Prediction, forcing: Forcing) -> State:
        """Advance positions by semi-implicit Euler, take the fields, and impose `forcing`."""
        position, velocity = self._integrate_motion(state, prediction.acceleration, forcing)
        fields = dict(state.fields)
        for name, values in prediction.fields.items():
            mask = state.free_fields[name]
            mask = mask if state.alive is None else mask & state.alive
            fields[name] = torch.where(mask[:, None], values, fields.get(name, values))
        for name, values in forcing.fields.items():
            fields[name] = torch.where(forcing.field_masks[name][:, None], values, fields[name])
        state = replace(
            state,
            position=position,
            velocity=torch.cat([state.velocity[1:], velocity[None]]),
            fields=fields,
            parameters=state.parameters | forcing.parameters,
            gravity=self._get_gravity(state, forcing),
            auxiliary_outputs=prediction.auxiliary_outputs,
        )
        for constraint in self.constraints:
            state = constraint.update_state(state)
        return state if forcing.events is None else _apply_events(state, forcing.events)

    def _build_pipeline(self) -> None:
        self.feature_config = FeatureConfig(self.metadata, self.config, self.constants, self.device)
        self.features = FeatureBuilder(self.feature_config)
        self.decoder = OutputDecoder(self.feature_config)
        self.constraints = select_constraints(self.feature_config)

    def _get_gravity(self, state: State, forcing: Forcing) -> Tensor | None:  # [graphs, dim]
        gravity = forcing.parameters.get(GRAVITY)
        if gravity is None or not self.metadata.accepts_gravity:
            return state.gravity
        return (
            gravity * self.metadata.dt**2
            if gravity.shape[1] == self.metadata.dim
            else state.gravity
        )

    def _integrate_motion(
        self, state: State, acceleration: Tensor, forcing: Forcing
    ) -> tuple[Tensor, Tensor]:  # position and velocity, each [nodes, dim]
        domain = state.domain
        imposed_position, imposed_velocity = state.position, state.position.new_zeros(())
        if forcing.position is not None:
            mask = forcing.position_mask[:, None]
            state = replace(state, free=state.free & ~forcing.position_mask)
            imposed_position = torch.where(mask, forcing.position, state.position)
            imposed_velocity = domain.compute_offset(imposed_position, state.position)
        if not self.metadata.predicts_motion:
            return imposed_position, imposed_velocity.expand_as(imposed_position)
        is_predicted = state.moving[:, None]
        unconstrained = torch.where(
            is_predicted, state.velocity[-1] + acceleration, imposed_velocity
        )
        # A diverged value skips the constraints, which must neither hide it nor receive NaN.
        is_bounded = unconstrained.abs() <= self.max_speed
        velocity = torch.where(is_bounded, unconstrained, 0)
        for constraint in self.constraints:
            velocity = constraint.project_velocity(state, velocity)
        velocity = torch.where(is_bounded & is_predicted, velocity, unconstrained)
        position = domain.wrap_position(state.position + velocity)
        return torch.where(is_predicted, position, imposed_position), velocity

    def _predict_active_graphs(self, state: State, cache: NeighborCache | None) -> Prediction:
        """Predict only the graphs that still have a free particle. The others' totals are 0."""
        is_active = state.domain.sum_by_graph(state.moving) > 0
        if not is_active.any():
            return Prediction(torch.zeros_like(state.position), {})
        assert state.alive is not None
        node_mask = state.domain.expand_to_nodes(is_active)
        graph_input = self.build_graph(
            replace(state, alive=state.alive & node_mask), self.max_degree, cache
        )
        prediction = self.predict_frame(graph_input)
        fields = {
            name: torch.where(node_mask[:, None], values, state.fields.get(name, values))
            for name, values in prediction.fields.items()
        }
        if (outputs := prediction.auxiliary_outputs) is not None:
            totals = {name: values * is_active[:, None] for name, values in outputs.totals.items()}
            outputs = replace(outputs, totals=totals)
        return Prediction(prediction.acceleration, fields, outputs)


def _apply_events(state: State, events: ParticleEvents) -> State:
    assert state.alive is not None
    mask = events.entering[:, None]
    return replace(
        state,
        alive=state.alive & ~events.removed | events.entering,
        position=torch.where(mask, events.position, state.position),
        velocity=torch.where(mask, events.velocity, state.velocity),
        fields={
            name: torch.where(mask, events.fields.get(name, values), values)
            for name, values in state.fields.items()
        },
    )
