"""Directed edges as NumPy arrays. `kernels.edges.Edges` holds the same as tensors."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class EdgeArrays:
    """Edges sorted by receiver. An edge's vector is the sender's value minus the receiver's."""

    senders: np.ndarray  # [edges] int32
    receivers: np.ndarray  # [edges] int32, ascending
    row_offsets: np.ndarray  # [nodes + 1] int64: the first edge that each node receives

    @classmethod
    def from_pairs(cls, senders: np.ndarray, receivers: np.ndarray, node_count: int) -> EdgeArrays:
        order = np.argsort(receivers, stable=True)
        senders, receivers = senders[order].astype(np.int32), receivers[order].astype(np.int32)
        node_indices = np.arange(node_count + 1, dtype=np.int32)
        return cls(senders, receivers, np.searchsorted(receivers, node_indices))

    @property
    def node_count(self) -> int:
        return len(self.row_offsets) - 1

    def __len__(self) -> int:
        return len(self.senders)
