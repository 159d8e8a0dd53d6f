"""Human-readable descriptions of the inferred metadata."""

import numpy as np

from simgnn.console import log
from simgnn.metadata.schema import DatasetMetadata, MeshMetadata


def format_metadata(metadata: DatasetMetadata) -> dict[str, str]:
    """Describe `metadata` with one line per topic. The keys are public JSON."""
    axes, domain = "xyz"[: metadata.dim], metadata.domain
    axis_descriptions = []
    for axis, periodic, walls, bounds in zip(
        axes, domain.periodic, domain.walls, domain.bounds, strict=True
    ):
        sides = [
            f"wall at {bound:.6g}" if is_wall else "open"
            for is_wall, bound in zip(walls, bounds, strict=True)
        ]
        text = f"periodic from {bounds[0]:.6g} to {bounds[1]:.6g}" if periodic else ", ".join(sides)
        axis_descriptions.append(f"{axis}: {text}")
    type_labels = dict.fromkeys(metadata.node_types, "free")
    type_labels |= dict.fromkeys(metadata.partly_fixed_types, "free, except stationary nodes")
    type_labels |= dict.fromkeys(metadata.prescribed_types, "prescribed")
    lines = {
        "box": "; ".join(axis_descriptions),
        "node types": "; ".join(
            f"{_format_node_types(metadata, [node_type])}: {label}"
            for node_type, label in type_labels.items()
        ),
        "radius": f"{metadata.radius:.4g} ({metadata.mean_neighbor_count:.1f} neighbours on "
        f"average; spacing {metadata.spacing:.4g})",
    }
    if metadata.mesh is not None:
        lines = _format_mesh(metadata, metadata.mesh, lines)
    if metadata.gravity is not None:
        vector = ", ".join(f"{component / metadata.dt**2:.5g}" for component in metadata.gravity)
        lines["gravity"] = f"({vector}); the acceleration of all free bodies in the data"
    if metadata.clearance is not None:
        lines["obstacles"] = "solid: free particles never penetrate prescribed ones in the data"
    if metadata.uses_absolute_position:
        lines["outside force"] = "learned from each particle's absolute position"
    if metadata.has_particle_events:
        lines["come and go"] = "particles are inserted or removed as the data specifies"
    for outlet in metadata.outlets:
        side = f"{'above' if outlet.sign > 0 else 'below'} {axes[outlet.axis]}"
        lines[f"outlet {side}"] = f"particles leave {side} = {outlet.offset:.6g}"
    symmetries = [f"mirror {axes[axis]}" for axis in metadata.mirror_axes]
    if metadata.swap_axes:
        symmetries.append("swap " + " and ".join(axes[axis] for axis in metadata.swap_axes))
    if symmetries:
        lines["symmetries"] = ", ".join(symmetries)
    for name, field in metadata.fields.items():
        lines[f"field {name}"] = f"{field.role} ({field.reason})"
        if field.role in ("state", "output") and field.prescribed_types:
            node_types = _format_node_types(metadata, field.prescribed_types)
            lines[f"field {name}"] += f"; prescribed on types {node_types}"
        if field.role in ("state", "output") and field.constant_channels:
            channels = ", ".join(map(str, field.constant_channels))
            lines[f"field {name}"] += f"; constant in channels {channels}"
    groups = {"parameter": metadata.parameters, "total": metadata.totals, "pairs": metadata.pairs}
    for prefix, group in groups.items():
        for name, moments in group.items():
            ranges = zip(moments.low, moments.high, strict=True)
            lines[f"{prefix} {name}"] = ", ".join(
                f"{low:.4g} to {high:.4g}" for low, high in ranges
            )
    return lines


def _format_node_types(metadata: DatasetMetadata, node_types: list[int]) -> str:
    names = metadata.type_names
    return ", ".join(f"{k} ({names[k]})" if k in names else str(k) for k in node_types)


def _format_mesh(
    metadata: DatasetMetadata, mesh: MeshMetadata, common_lines: dict[str, str]
) -> dict[str, str]:
    motion = "deforming" if mesh.deforms else "static"
    lines = {
        "mesh": f"{', '.join(mesh.shapes)} cells; {motion}; median edge {metadata.spacing:.4g}"
    }
    if mesh.unused_nodes:
        lines["unused nodes"] = f"{mesh.unused_nodes} belong to no cell and have no mesh edges"
    if mesh.collapsed_cells:
        lines["collapsed cells"] = (
            f"{mesh.collapsed_cells} repeat a node and are reduced to their distinct nodes"
        )
    if mesh.contact:
        lines["contact"] = f"within {metadata.radius:.4g}"
    if np.any(metadata.domain.walls) or any(metadata.domain.periodic):
        lines["box"] = common_lines["box"]
    if mesh.deforms:
        lines["node types"] = common_lines["node types"]
    else:
        lines["node types"] = _format_node_types(metadata, metadata.node_types)
    return lines


def warn_if_isolated(metadata: DatasetMetadata) -> None:
    if metadata.mesh is None and metadata.isolated_fraction > 0.5:
        log.warning(
            "The radius %.4g leaves %.0f%% of the particles isolated (%.2f neighbours on average). "
            "Increase graph.radius.",
            metadata.radius,
            100 * metadata.isolated_fraction,
            metadata.mean_neighbor_count,
        )
