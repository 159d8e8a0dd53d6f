"""Convert a simulation cell, given by an origin and edge vectors, to an axis-aligned box."""

import numpy as np

from simgnn.errors import InputError


def convert_cell(
    label: str,
    origin: np.ndarray,  # [dim]
    vectors: np.ndarray,  # [dim, dim], one edge in each row
    is_periodic: np.ndarray,  # [dim] bool, for each edge
) -> tuple[np.ndarray, np.ndarray]:  # bounds [dim, 2] and periodic [dim]
    """Return the cell's bounding box, in which a periodic axis spans exactly one period."""
    extents = np.stack([vectors.clip(None, 0).sum(0), vectors.clip(0, None).sum(0)], 1)
    periodic = np.zeros(len(origin), bool)
    for vector in vectors[is_periodic]:
        axis = np.abs(vector).argmax()
        if (np.abs(vector) > 1e-7 * abs(vector[axis])).sum() > 1:
            raise InputError(f"{label} has a tilted periodic box. It must be rectangular.")
        if not vector.any() or periodic[axis]:
            raise InputError(f"{label} has a periodic box of zero volume.")
        extents[axis], periodic[axis] = sorted((0, vector[axis])), True
    return origin[:, None] + extents, periodic
