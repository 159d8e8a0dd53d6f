"""A least-recently-used cache of meshes, so that their derived arrays are computed once."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from simgnn.data.trajectory import Trajectory
from simgnn.geometry.mesh import Mesh

_MAX_NODE_COUNT = 400_000  # over all cached meshes; about 1.5 kB each, with their features


class _MeshCache:
    def __init__(self) -> None:
        self.meshes: OrderedDict[Hashable, Mesh] = OrderedDict()
        self.node_count = 0

    def get_or_build(self, key: Hashable, build: Callable[[], Mesh]) -> Mesh:
        if key in self.meshes:
            self.meshes.move_to_end(key)
            return self.meshes[key]
        self.meshes[key] = mesh = build()
        self.node_count += len(mesh.rest)
        while len(self.meshes) > 1 and self.node_count > _MAX_NODE_COUNT:
            self.node_count -= len(self.meshes.popitem(last=False)[1].rest)
        return mesh


get_or_build_mesh = _MeshCache().get_or_build


def compute_mesh_key(trajectory: Trajectory) -> bytes:
    """Return a digest of everything that defines the trajectory's mesh."""
    digest = hashlib.sha1(usedforsecurity=False)
    for array in (trajectory.rest, trajectory.cells, trajectory.cell_types, trajectory.box.period):
        if array is not None:
            digest.update(f"{array.dtype}{array.shape}".encode() + np.asarray(array).tobytes())
    return digest.digest()


def get_mesh(trajectory: Trajectory) -> Mesh | None:
    """Return the trajectory's mesh. Equal meshes are the same object while they stay cached."""
    if trajectory.cells is None:
        return None
    return get_or_build_mesh(compute_mesh_key(trajectory), trajectory.build_mesh)
