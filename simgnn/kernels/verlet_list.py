"""Reusing a neighbor search for as long as the result stays exact (Verlet 1967)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from simgnn.kernels.domain import Domain
from simgnn.kernels.edges import Edges
from simgnn.kernels.neighbors import filter_by_distance

_SKIN = 0.15  # radii
_MIN_LIFETIME = 3  # frames; a wider search that lasts for fewer costs more than it saves
_COOLDOWN = 8  # frames for which points that were too fast are not measured again


class VerletList:
    """Pairs within the radius plus a skin. None is missed until a point moves half the skin."""

    def __init__(self) -> None:
        self._reference: tuple[Tensor, Tensor] | None = None  # position and role at the last search
        self._candidates: Edges | None = None
        self._cooldown = 0

    def find_edges(
        self,
        position: Tensor,  # [nodes, dim] float64
        radius: float,
        domain: Domain,
        role: Tensor,  # [nodes]
        search: Callable[[float], Edges],  # finds the pairs within a given cutoff
    ) -> Edges:
        if self._cooldown:
            self._cooldown -= 1
            return search(radius)
        position, skin, max_displacement = position.detach(), _SKIN * radius, math.inf
        if self._reference is not None and torch.equal(role, self._reference[1]):
            offset = domain.compute_offset(position, self._reference[0])
            max_displacement = float(torch.linalg.vector_norm(offset, dim=1).max())
        if self._candidates is None or not 2 * max_displacement < skin:
            lifetime = _MIN_LIFETIME if self._candidates is None else 0.5
            is_worthwhile = 2 * max_displacement * lifetime < skin
            self._reference = position.clone(), role
            self._candidates = search(radius + skin) if is_worthwhile else None
            if max_displacement < math.inf and not is_worthwhile:
                self._reference, self._cooldown = None, _COOLDOWN
        if self._candidates is None:
            return search(radius)
        return filter_by_distance(self._candidates, position, radius, domain)
