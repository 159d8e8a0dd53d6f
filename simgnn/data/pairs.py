"""Edge outputs: values on pairs of nodes, such as contact forces."""

from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from simgnn.errors import InputError


@dataclass(frozen=True, eq=False)
class Pairs:
    """Sparse per-frame values on node pairs. An unlisted pair has the value 0."""

    index: np.ndarray  # [rows, 3] frame, receiver (the node that the value belongs to), sender
    values: np.ndarray  # [rows, channels]
    is_validated: bool = field(
        default=False, repr=False
    )  # already validated, sorted and symmetrized

    def validate_indices(self, name: str, frame_count: int, node_count: int, dim: int) -> Pairs:
        """Validate `index`, and return the pairs sorted and listed in both directions.

        A missing direction is copied from its reverse, and negated like a force if it has `dim`
        channels.
        """
        if (
            self.is_validated
            and self.index[-1:, 0].sum() < frame_count
            and self.index[:, 1].max(initial=0) < node_count
        ):
            return self
        index, values = self.index, self.values[:, None] if self.values.ndim == 1 else self.values
        if index.dtype.kind not in "iu" or values.ndim != 2 or index.shape != (len(values), 3):
            raise InputError(
                f"The pairs '{name}' require an index of (rows, 3) integers and (rows, channels) "
                f"values, but have {index.shape} and {values.shape}."
            )
        out_of_range = ((index < 0) | (index >= [frame_count, node_count, node_count])).any(1)
        if out_of_range.any():
            raise InputError(
                f"The pairs '{name}' list {index[out_of_range][0].tolist()} as a frame and two "
                f"nodes, which is out of range for {frame_count} frames and {node_count} nodes."
            )
        index = np.concatenate([index, index[:, [0, 2, 1]]]).astype(np.int64)
        values = np.concatenate([values, values * (-1.0 if values.shape[1] == dim else 1.0)])
        keys = (index[:, 0] * node_count + index[:, 1]) * node_count + index[:, 2]
        if len(np.unique(keys[: len(keys) // 2])) < len(keys) // 2:
            raise InputError(f"The pairs '{name}' list the same pair twice in a frame.")
        unique_rows = np.unique(keys, return_index=True)[1]
        return Pairs(index[unique_rows], values[unique_rows], True)

    def window(self, start: int, stop: int | None) -> Pairs:
        frames = self.index[:, 0]
        start_row, stop_row = (
            bisect_left(frames, start),
            bisect_left(frames, np.inf if stop is None else stop),
        )
        return Pairs(
            self.index[start_row:stop_row] - [start, 0, 0],
            self.values[start_row:stop_row],
            self.is_validated,
        )

    def select_nodes(self, node_mask: np.ndarray) -> Pairs:  # [nodes] bool
        row_mask, new_indices = node_mask[self.index[:, 1:]].all(1), np.cumsum(node_mask) - 1
        index = np.column_stack([self.index[row_mask, 0], new_indices[self.index[row_mask, 1:]]])
        return Pairs(index, self.values[row_mask], self.is_validated)

    def get_values(self, node_pairs: np.ndarray) -> np.ndarray:  # [pairs, 2] -> [pairs, channels]
        """Look up the values of `node_pairs`. This object must contain a single frame."""
        if not len(self.index):
            return np.zeros((len(node_pairs), self.values.shape[1]))
        keys, query_keys = (
            endpoints.astype(np.int64) @ [2**31, 1] for endpoints in (self.index[:, 1:], node_pairs)
        )
        order = np.argsort(keys, kind="stable")
        rows = order[np.searchsorted(keys, query_keys, sorter=order).clip(max=len(keys) - 1)]
        return self.values[rows] * (keys[rows] == query_keys)[:, None].astype(np.float64)
