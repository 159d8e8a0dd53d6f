"""Message aggregations other than the sum, which the fused kernels implement."""

import torch
from torch import Tensor, nn

from simgnn.kernels.mlp import sum_messages
from simgnn.nn.layers import ParameterFactory

_HEAD_COUNT = 4


class Aggregation(nn.Module):
    """Mean, max or attention aggregation. A node with no messages gets zeros."""

    def __init__(self, factory: ParameterFactory, kind: str, width: int) -> None:
        super().__init__()
        self.kind = kind
        self.score = factory.create_matrix(width, _HEAD_COUNT) if kind == "attention" else None

    @classmethod
    def create_optional(cls, factory: ParameterFactory, width: int) -> Aggregation | None:
        """Return the module for `factory.aggregation`, or None for the sum."""
        if factory.aggregation in (None, "sum"):
            return None
        return cls(factory, str(factory.aggregation), width)

    def forward(
        self,
        messages: Tensor,  # [edges, width]
        receivers: Tensor,  # [edges]
        node_count: int,
    ) -> Tensor:  # [nodes, width]
        def sum_by_receiver(values: Tensor) -> Tensor:
            return sum_messages(values, receivers, node_count)

        def max_by_receiver(values: Tensor) -> Tensor:
            zeros = values.new_zeros(node_count, values.shape[1])
            indices = receivers[:, None].expand_as(values)
            return zeros.scatter_reduce(0, indices, values, "amax", include_self=False)

        if self.kind == "max":
            return max_by_receiver(messages)
        if self.score is None:
            return sum_by_receiver(messages) / sum_by_receiver(
                torch.ones_like(messages[:, :1])
            ).clamp(min=1)
        scores = messages @ self.score
        weights = (scores - max_by_receiver(scores.detach()).index_select(0, receivers)).exp()
        weights = weights / sum_by_receiver(weights).index_select(0, receivers)
        return sum_by_receiver(
            (messages.unflatten(1, (_HEAD_COUNT, -1)) * weights[..., None]).flatten(1)
        )
