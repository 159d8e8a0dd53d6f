"""Properties of the training meshes: edge length, contact, strain range and defects."""

from collections.abc import Callable, Sequence

import numpy as np

from simgnn.config import Config
from simgnn.data.lazy_array import iterate_chunks
from simgnn.data.mesh_cache import get_mesh
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.geometry.cell_types import group_by_cell_type
from simgnn.geometry.neighbors import TooManyEdgesError
from simgnn.geometry.strain import compute_strains
from simgnn.metadata.length_scales import MAX_MEAN_NEIGHBOR_COUNT, FrameSample
from simgnn.metadata.schema import MeshMetadata

_DEFAULT_CONTACT_RADIUS = 1.5  # in spacings
_MAX_INEXTENSIBLE_STRAIN_RANGE = 0.5


def infer_mesh_properties(
    samples: Sequence[FrameSample],
    trajectories: Sequence[Trajectory],
    get_free_mask: Callable[[Trajectory], np.ndarray],
    deforms: bool,
    config: Config,
) -> tuple[MeshMetadata, float, float, np.ndarray]:
    """Return the mesh metadata, the spacing, the contact radius and each sampled node's degree."""
    meshes = [mesh for sample in samples if (mesh := get_mesh(sample.window)) is not None]
    unique_meshes = list(dict.fromkeys(meshes))
    lengths = np.concatenate([mesh.lengths for mesh in unique_meshes])
    if not len(lengths):
        raise InputError("The mesh has no edges: every cell is collapsed to a single node.")
    spacing, first_window = float(np.median(lengths)), samples[0].window
    radius = (
        config.graph.radius or first_window.declared.radius or _DEFAULT_CONTACT_RADIUS * spacing
    )
    has_contact = False
    for sample, mesh in zip(samples, meshes, strict=True) if deforms else ():
        try:
            edges = mesh.find_contacts(
                sample.position, radius, sample.box, 2 * radius, MAX_MEAN_NEIGHBOR_COUNT
            )
        except TooManyEdgesError:
            raise InputError(
                f"The contact radius {radius:.4g} gives nodes more than {MAX_MEAN_NEIGHBOR_COUNT} "
                "neighbours on average. Decrease graph.radius."
            ) from None
        has_contact |= len(edges) > 0
    groups = [
        group for mesh in unique_meshes for group in group_by_cell_type(mesh.cells, mesh.types)
    ]
    is_sheet = max(cell_type.dim for cell_type, _ in groups) < first_window.dim
    metadata = MeshMetadata(
        rest_dim=unique_meshes[0].rest.shape[1],
        deforms=deforms,
        contact=has_contact or (deforms and config.graph.radius is not None),
        shapes=sorted({cell_type.name for cell_type, _ in groups}),
        unused_nodes=sum(int((mesh.degrees == 0).sum()) for mesh in unique_meshes),
        collapsed_cells=sum(
            int((np.diff(np.sort(cells)) == 0).any(1).sum()) for _, cells in groups
        ),
        strain=_infer_strain_limits(trajectories, get_free_mask) if is_sheet and deforms else None,
    )
    return metadata, spacing, radius, np.concatenate([mesh.degrees for mesh in unique_meshes])


def _infer_strain_limits(
    trajectories: Sequence[Trajectory], get_free_mask: Callable[[Trajectory], np.ndarray]
) -> tuple[float, float] | None:
    """Return the range of edge strain at free nodes, or None for an extensible sheet."""
    low, high = np.inf, -np.inf
    for trajectory in trajectories:
        mesh, box = get_mesh(trajectory), trajectory.box
        assert mesh is not None
        is_free_edge = get_free_mask(trajectory)[mesh.edges.receivers]
        for chunk in iterate_chunks(trajectory.position) if is_free_edge.any() else ():
            for position in chunk.astype(np.float64):
                strains = compute_strains(mesh, position, box)[is_free_edge]
                low, high = min(low, strains.min()), max(high, strains.max())
            if high - low >= _MAX_INEXTENSIBLE_STRAIN_RANGE:
                return None
    return (float(low), float(high)) if low <= high else None
