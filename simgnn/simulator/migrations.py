"""The run directory's format versions, and what it takes to open each earlier one."""

import math
from typing import Any

from simgnn.config import Config, DataKind, load_config
from simgnn.errors import InputError
from simgnn.schema import flatten_keys

VERSION = 5

# By version: the defaults that have since changed, and the values of settings added later.
_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {
        "model.blocks": 5,
        "model.width": 64,
        "model.grid_width": 32,
        "model.surroundings": False,
        "model.elasticity": False,
        "train.rate": 2e-3,
        "train.focus": 0.75,
        "model.long_range": "grid",
    },
    2: {
        "model.elasticity": False,
        "model.blocks": 4,
        "model.history": 4,
        "noise.varied": False,
        "train.unroll_drift": 1.0,
        "model.long_range": "grid",
    },
    3: {"model.long_range": "grid"},
    4: {"model.long_range": "grid"},
    VERSION: {},
}

# Presets that have changed: the stored values that identify a run of the earlier preset, and the
# (earlier, current) value of each changed setting. Such a run resumes with the earlier values.
_PRESET_CHANGES: list[tuple[dict[str, Any], dict[str, tuple[Any, Any]]]] = [
    (  # gns-5-64 and gns-10-128
        {"model.features": "published", "model.mlp_layers": 2, "train.pushforward": None},
        {"train.pushforward": (None, "lagrangebench"), "train.unroll": (0, 3)},
    ),
    (  # meshgraphnets
        {"model.features": "published", "graph.self_loops": False},
        {"noise.normal_only": (None, True), "evaluation.protocol": (None, "meshgraphnets")},
    ),
]

# What versions 1 to 4 used without storing it. These values must never change. A constant that is
# added later gets an entry with the value that stood for it.
_UNSTORED_CONSTANTS: dict[str, Any] = {
    "feature_names": (
        "velocity_history", "wall_proximity", "absolute_position", "fields", "parameters",
        "sph_moments", "rest_nodes", "deformation", "elasticity", "derivatives", "advection",
        "structure", "attention_position", "pair_differences", "rest_edges", "mesh_differences",
        "edge_strain", "node_scalars", "node_vectors", "edge_scalars", "edge_stretch",
        "edge_vectors",
    ),
    "constraint_names": ("momentum", "strain_limit", "obstacles", "walls", "outlets"),
    "mesh_noise_factor": 5.0,
    "min_motion_std": 1e-5,
    "edge_velocity_count": 2,
    "position_harmonics": (1, 2),
    "wall_cutoff": 2.0,
    "sph_moment_scale": 0.5,
    "field_difference_scale": 5.0,
    "mesh_grid_radius": 1.5,
    "mesh_grid_offset": 1 / math.pi,
    "max_speed_factor": 100.0,
    "max_degree": 100.0,
    "max_degree_factor": 10.0,
    "strain_max_iterations": 60,
    "strain_tolerance": 0.02,
    "strain_min_excess": 0.0,
    "obstacle_kernel_width": 0.7,
    "obstacle_contact_distance": 1.15,
    "obstacle_tangential_slack": 0.45,
    "obstacle_min_variance": 0.02,
    "obstacle_max_points": 400,
    "obstacle_max_substeps": 200,
    "mesh_error_scale": 0.12,
    "max_error_accelerations": 30.0,
    "free_surface_density_variation": 0.1,
    "field_error_changes": 2.0,
    "noise_wavelengths": (6.0, 24.0),
}  # fmt: skip
_UNSTORED_FIXED_CONSTANTS: dict[str, Any] = {
    "compression_threshold": 2.0,
    "sph_powers": [4, 6, 10, 16],
}


def migrate_run(header: dict[str, Any], statistics: dict[str, Any]) -> None:
    """Bring the contents of config.json and statistics.json up to the current version, in place."""
    version = header["version"]
    if version not in _DEFAULTS:
        raise InputError(
            f"its format version is {version}, and this simgnn reads versions 1 to {VERSION}. "
            "A run from a newer simgnn needs an upgrade"
        )
    header["settings"] = _DEFAULTS[version] | flatten_keys(header["settings"])
    header["constants"] = _UNSTORED_CONSTANTS | header.get("constants", {})
    header["fixed_constants"] = _UNSTORED_FIXED_CONSTANTS | header.get("fixed_constants", {})
    mesh = statistics.get("mesh")
    if version < 5 and mesh and not mesh["deforms"]:
        mesh["advection_field"] = _find_advection_field_by_name(statistics)


def describe_differences(
    version: int, stored: Config, requested: Config, kind: DataKind
) -> list[str]:
    """Describe each setting that differs, unless a default or a preset chose it both times."""
    configs = stored, requested, load_config(kind=kind)
    old, new, default = (flatten_keys(config.model_dump()) for config in configs)
    unset_keys = {
        key
        for key, old_default in _DEFAULTS[version].items()
        if (old[key], new[key]) == (old_default, default[key])
    }
    for stored_values, changes in _PRESET_CHANGES:
        if stored_values.items() <= old.items():
            unset_keys |= {key for key, values in changes.items() if (old[key], new[key]) == values}
    return [
        f"{key} was {old.get(key)} and is now {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key) and key not in unset_keys
    ]


def _find_advection_field_by_name(statistics: dict[str, Any]) -> str | None:
    """Repeat the choice that the weights of versions 2 to 4 were trained with."""
    vectors = [
        name
        for name, field in statistics["fields"].items()
        if field["role"] in ("state", "input") and len(field["values"]["mean"]) == statistics["dim"]
    ]
    velocities = [name for name in vectors if name.lower() == "u" or "vel" in name.lower()]
    return next(iter(velocities + vectors), None)
