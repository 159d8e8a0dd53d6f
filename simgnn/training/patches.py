"""Cutting a patch out of a large sample, with a halo that is an input but has no loss."""

import numpy as np

from simgnn.config import Config
from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.trajectory import Trajectory
from simgnn.metadata.schema import DatasetMetadata


def extract_patch(
    window: Trajectory,
    frame: int,
    metadata: DatasetMetadata,
    config: Config,
    rng: np.random.Generator,
) -> tuple[Trajectory, np.ndarray]:  # the patch, and its core: [patch nodes] bool
    """Select the `train.patch` nodes nearest a random one, and all whose messages reach them."""
    box, core_size = metadata.domain.get_box(window), config.train.patch
    position = read_frames_clamped(window.position, frame).astype(np.float64)
    offset = box.compute_offset(position, position[rng.integers(window.nodes)])
    distance = np.sqrt(np.einsum("na,na->n", offset, offset))
    core_radius = np.partition(distance, core_size - 1)[core_size - 1]
    is_core = distance <= core_radius
    halo_width = config.model.blocks * metadata.radius
    halo_width += metadata.sph_moments.cutoff if metadata.sph_moments else 0.0
    if len(window.position) > 1 and frame:  # the graph is built ahead of the frame
        displacement = box.compute_displacements(window.position[frame - 1 : frame + 1])
        halo_width += 2 * np.abs(displacement).max()
    if window.cells is None:
        in_patch = distance <= core_radius + halo_width
        return window.select_nodes(in_patch), is_core[in_patch]
    cells, in_patch = window.cells, np.append(is_core, False)  # the last entry is for the padding
    if metadata.mesh and metadata.mesh.contact:
        in_patch[:-1] |= distance <= core_radius + halo_width
    for _ in range(config.model.blocks + 2):  # two more rings, for derivatives and the boundary
        in_patch[cells[in_patch[cells].any(1)]], in_patch[-1] = True, False
    return window.select_nodes(in_patch[:-1]), is_core[in_patch[:-1]]
