"""Decoding the network's outputs to a prediction in the user's units."""

from collections.abc import Sequence

import torch
from torch import Tensor

from simgnn.features.builder import GraphInput
from simgnn.features.config import FeatureConfig
from simgnn.features.state import AuxiliaryOutputs, Prediction


class OutputDecoder:
    """Node outputs are the acceleration, each predicted field, and three blocks for each total."""

    def __init__(self, config: FeatureConfig) -> None:
        self.config = config
        self._state_widths = [config.dim * config.metadata.predicts_motion]
        self._state_widths += [field.channels for field in config.predicted_fields.values()]
        self._total_widths = [w for n in config.totals.values() for w in (n.width, n.width, 1)]
        self.node_widths = (*self._state_widths, *self._total_widths)
        self.edge_widths = tuple(normalizer.width for normalizer in config.pairs.values())

    def decode_outputs(
        self,
        graph_input: GraphInput,
        node_outputs: Tensor,  # [graph nodes, outputs]
        edge_outputs: Sequence[Tensor] = (),  # for each edge set, [edges, edge outputs]
    ) -> Prediction:
        config, state = self.config, graph_input.state
        node_outputs, auxiliary_outputs = node_outputs.double(), None
        if config.totals or config.pairs:
            widths = [sum(self._state_widths), sum(self._total_widths)]
            node_outputs, total_outputs = node_outputs.split(widths, 1)
            auxiliary_outputs = AuxiliaryOutputs(
                self._decode_totals(graph_input, total_outputs),
                self._decode_pairs(edge_outputs),
                graph_input.get_endpoints() if config.pairs else None,
            )
        motion, *blocks = graph_input.scatter_rows(node_outputs).split(self._state_widths, 1)
        fields = {
            name: state.fields[name] + config.field_changes[name].denormalize(values)
            if field.role == "state"
            else config.fields[name].denormalize(values)
            for (name, field), values in zip(config.predicted_fields.items(), blocks, strict=True)
        }
        for name, mask in config.constant_channels.items():
            fields[name] = torch.where(mask, state.fields[name], fields[name])
        if not config.metadata.predicts_motion:
            return Prediction(torch.zeros_like(state.position), fields, auxiliary_outputs)
        return Prediction(config.acceleration.denormalize(motion), fields, auxiliary_outputs)

    def _decode_totals(self, graph_input: GraphInput, outputs: Tensor) -> dict[str, Tensor]:
        """Pool each total as a sum over the nodes plus a softmax-weighted mean."""
        domain, totals = graph_input.domain, {}
        blocks = iter(outputs.split(self._total_widths, 1) if self.config.totals else ())
        for name, normalizer in self.config.totals.items():
            summands, values, logits = next(blocks), next(blocks), next(blocks)
            weights = (logits - domain.expand_to_nodes(domain.max_by_graph(logits.detach()))).exp()
            weights = weights / domain.expand_to_nodes(domain.sum_by_graph(weights))
            terms = summands / self.config.metadata.mean_node_count + weights * values
            totals[name] = normalizer.denormalize(domain.sum_by_graph(terms))
        return totals

    def _decode_pairs(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        if not self.config.pairs:
            return {}
        blocks = torch.cat(list(outputs)).double().split(list(self.edge_widths), 1)
        return {
            name: normalizer.denormalize(values)
            for (name, normalizer), values in zip(self.config.pairs.items(), blocks, strict=True)
        }
