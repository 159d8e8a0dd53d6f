"""Inference of `DatasetMetadata` from training trajectories, which are read one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simgnn.config import Config
from simgnn.console import log
from simgnn.data.holdout import MIN_FRAME_COUNT
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.metadata.advection import infer_advection_field
from simgnn.metadata.clearance import infer_clearance
from simgnn.metadata.coverage import measure_element_size_range
from simgnn.metadata.diameter import measure_diameter
from simgnn.metadata.fixed_nodes import describe_fixed_nodes
from simgnn.metadata.frame_statistics import FrameStatistics, compute_frame_statistics
from simgnn.metadata.gravity import infer_gravity
from simgnn.metadata.length_scales import (
    FrameSample,
    count_neighbors,
    infer_length_scales,
)
from simgnn.metadata.mesh import infer_mesh_properties
from simgnn.metadata.node_types import NodeTypeSummary, classify_node_types
from simgnn.metadata.open_boundaries import ConstantNodeWindows
from simgnn.metadata.periodicity import PeriodicTrajectories
from simgnn.metadata.schema import (
    GRAVITY,
    DatasetMetadata,
    DomainMetadata,
    MeshMetadata,
    SphMomentStatistics,
)
from simgnn.metadata.sph_moments import compute_sph_statistics
from simgnn.metadata.symmetry import infer_symmetry_axes, intersect_declared_axes
from simgnn.metadata.walls import infer_domain


@dataclass(frozen=True, eq=False)
class _Discretization:
    """The properties that are inferred differently for particles and for meshes."""

    spacing: float
    radius: float
    neighbor_counts: np.ndarray  # [sampled nodes]
    domain: DomainMetadata
    mesh: MeshMetadata | None = None
    neighbor_count_range: tuple[float, float] | None = None
    gravity: list[float] | None = None
    sph_moments: SphMomentStatistics | None = None


def infer_metadata(trajectories: Sequence[Trajectory], config: Config) -> DatasetMetadata:
    """Measure all metadata from `trajectories`. Statistics stored with the data are never used."""
    trajectories = PeriodicTrajectories(trajectories)
    windows = ConstantNodeWindows(trajectories)
    if not windows:
        raise InputError(
            f"No particle is active for {MIN_FRAME_COUNT} consecutive frames, which an "
            "acceleration requires."
        )
    type_summary, first_window = classify_node_types(windows), windows[0]
    declared, is_mesh = first_window.declared, first_window.cells is not None
    _check_motion(type_summary, is_mesh)
    statistics = compute_frame_statistics(windows, first_window, type_summary, config)
    if is_mesh:
        discretization = _infer_mesh_discretization(windows, type_summary, statistics, config)
    else:
        discretization = _infer_particle_discretization(windows, type_summary, statistics, config)
    domain, gravity = trajectories.update_domain(discretization.domain), discretization.gravity
    outside_force = any(declaration.outside_force for declaration in type_summary.declarations)

    if outside_force and None in np.ravel(np.array(domain.bounds, object)):
        raise InputError(
            "A position-dependent force (data.outside_force) needs finite data.bounds, but they "
            f"are {domain.bounds}."
        )
    # Outlets and position-dependent forces are fixed in space, so they break every symmetry.
    depends_on_position = bool(windows.outlets) or outside_force
    mirror_axes, swap_axes = list[int](), list[int]()
    if not depends_on_position:
        if declared_axes := intersect_declared_axes(type_summary.declarations, first_window.dim):
            mirror_axes, swap_axes = declared_axes
        # The data does not show how a field transforms: vorticity changes sign, heat does not.
        elif not is_mesh and statistics.is_motion_only:
            mirror_axes, swap_axes = infer_symmetry_axes(
                windows, type_summary.get_free_mask, domain, gravity
            )
    if config.model.is_equivariant:
        if depends_on_position:
            raise InputError(
                "The `equivariant` model supports neither outlets nor position-dependent forces."
            )
        if type_summary.has_free_types and gravity is None and GRAVITY not in statistics.parameters:
            log.warning(
                "No gravity was inferred from the data, and the `equivariant` model has no "
                "preferred direction without it. If there is gravity, specify it, as in "
                "--set 'parameters.gravity=[0,-9.8]'."
            )
        overshoot = np.full((first_window.dim, 2), np.max(domain.overshoot))
        domain = domain.with_changes({"overshoot": overshoot.tolist()})

    samples, spacing = _apply_domain(statistics.samples, domain), discretization.spacing
    fixed_nodes = None
    if type_summary.partly_fixed_types:
        fixed_nodes = describe_fixed_nodes(
            windows, type_summary.partly_fixed_types, spacing, type_summary.max_delay
        )
    return DatasetMetadata(
        dim=first_window.dim,
        dt=first_window.dt,
        max_frame_count=windows.max_frame_count,
        radius=discretization.radius,
        spacing=spacing,
        mean_neighbor_count=float(discretization.neighbor_counts.mean()),
        isolated_fraction=float((discretization.neighbor_counts == 0).mean()),
        domain=domain,
        node_types=type_summary.node_types,
        prescribed_types=type_summary.prescribed_types,
        kinematic_types=type_summary.kinematic_types,
        partly_fixed_types=type_summary.partly_fixed_types,
        velocity=statistics.velocity,
        acceleration=statistics.acceleration,
        gravity=gravity,
        mirror_axes=mirror_axes,
        swap_axes=swap_axes,
        fields=statistics.fields,
        velocity_field=statistics.velocity_field,
        parameters=statistics.parameters,
        forcing_fields=[name for name, role in config.fields.items() if role == "input"],
        rest_positions=not is_mesh and first_window.rest_position is not None,
        sph_moments=discretization.sph_moments,
        clearance=infer_clearance(windows, type_summary.get_free_mask, spacing),
        mesh=discretization.mesh,
        type_names=declared.type_names,
        uses_absolute_position=outside_force,
        has_particle_events=windows.has_particle_events,
        outlets=windows.outlets,
        totals=statistics.totals,
        pairs=statistics.pairs,
        mean_node_count=float(np.mean(statistics.node_counts)),
        neighbor_count_range=discretization.neighbor_count_range,
        equivariant=config.model.is_equivariant,
        diameter=measure_diameter(samples, discretization.radius, max(statistics.node_counts)),
        fixed_nodes=fixed_nodes,
        element_size_range=measure_element_size_range(
            trajectories, type_summary.prescribed_types, spacing
        ),
    )


def _check_motion(type_summary: NodeTypeSummary, is_mesh: bool) -> None:
    if type_summary.max_frame_count < MIN_FRAME_COUNT:
        raise InputError(
            f"Too few frames: the longest trajectory has {type_summary.max_frame_count}, and an "
            f"acceleration requires {MIN_FRAME_COUNT}."
        )
    if not type_summary.has_free_types and not is_mesh:
        raise InputError(
            "There is no motion to learn: every node is stationary or prescribed. To learn fields "
            "on stationary nodes, provide the mesh's `cells`."
        )


def _infer_particle_discretization(
    windows: Sequence[Trajectory],
    type_summary: NodeTypeSummary,
    statistics: FrameStatistics,
    config: Config,
) -> _Discretization:
    spacing, radius = infer_length_scales(statistics.samples, windows[0].declared, config.graph)
    domain = infer_domain(windows, type_summary.get_free_mask, spacing)
    samples = _apply_domain(statistics.samples, domain)
    neighbor_counts = count_neighbors(samples, radius)
    mean_counts = [float(counts.mean()) for counts in neighbor_counts]
    acceleration_scale = statistics.acceleration.pool_channels().std[0]
    velocity_scale = statistics.velocity.pool_channels(False).std[0]
    velocity_floor = max(0.1 * acceleration_scale, 1e-6 * velocity_scale)
    return _Discretization(
        spacing=spacing,
        radius=radius,
        neighbor_counts=np.concatenate(neighbor_counts),
        domain=domain,
        neighbor_count_range=(min(mean_counts), max(mean_counts)),
        gravity=infer_gravity(
            samples, windows, type_summary.get_free_mask, domain.get_box, statistics.parameters,
            spacing, radius, acceleration_scale,
        ),
        sph_moments=compute_sph_statistics(samples, spacing, radius, velocity_floor),
    )  # fmt: skip


def _infer_mesh_discretization(
    windows: Sequence[Trajectory],
    type_summary: NodeTypeSummary,
    statistics: FrameStatistics,
    config: Config,
) -> _Discretization:
    predicts_fields = any(
        field.role in ("state", "output") and field.prescribed_types != type_summary.node_types
        for field in statistics.fields.values()
    )
    if not type_summary.has_free_types and not predicts_fields:
        raise InputError("There is nothing to learn: no node moves freely, and no field changes.")
    mesh, spacing, radius, degrees = infer_mesh_properties(
        statistics.samples, windows, type_summary.get_free_mask, type_summary.has_motion, config
    )
    if not mesh.deforms:
        dim = statistics.samples[0].window.dim
        advection_field = infer_advection_field(windows, statistics.fields, dim)
        mesh = mesh.with_changes({"advection_field": advection_field})
    domain = infer_domain(windows, type_summary.get_free_mask, spacing)
    return _Discretization(
        spacing=spacing, radius=radius, neighbor_counts=degrees, domain=domain, mesh=mesh
    )


def _apply_domain(samples: Sequence[FrameSample], domain: DomainMetadata) -> list[FrameSample]:
    """Return `samples` with boxes that include the inferred walls of `domain`."""
    return [replace(sample, box=domain.get_box(sample.window)) for sample in samples]
