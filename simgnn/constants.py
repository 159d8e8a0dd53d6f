"""Tuned constants that are not user settings. Each run stores the values that it was trained with.

A default may be retuned freely: it then applies to new runs only.
"""

import math

from simgnn.schema import FrozenModel


class ModelConstants(FrozenModel):
    feature_names: tuple[str, ...] | None = None
    """The network's inputs, in column order. None selects all that apply to the data."""
    constraint_names: tuple[str, ...] | None = None
    """The constraints, in order of application. None selects all that apply to the data."""

    mesh_noise_factor: float = 5.0
    """Multiplies `noise.relative` on a mesh. With less, a stiff sheet is unstable in a rollout."""
    min_motion_std: float = 1e-5
    """Relative to the velocity's. In free fall the acceleration varies only by rounding."""
    edge_velocity_count: int = 2
    """The number of past velocities whose differences are edge inputs."""
    position_harmonics: tuple[int, ...] = (1, 2)
    """Half periods across the box, or whole periods on a periodic axis."""
    wall_cutoff: float = 2.0
    """In radii. It exceeds the connectivity radius, because a wall sends no messages."""
    sph_moment_scale: float = 0.5
    """Multiplies the whitened SPH moments."""
    field_difference_scale: float = 5.0
    """A field's standard deviation over its typical difference along an edge."""
    mesh_grid_radius: float = 1.5
    """The spacings that count as one radius for a mesh's grids, whatever the contact radius."""
    mesh_grid_offset: float = 1 / math.pi
    """In cells. It is irrational, so that a regular mesh's nodes do not lie on grid lines."""

    max_speed_factor: float = 100.0
    """A rollout has diverged above this multiple of the training data's highest speed."""
    max_degree: float = 100.0
    max_degree_factor: float = 10.0
    """It has also diverged above both `max_degree` and this multiple of the data's mean degree."""
    strain_max_iterations: int = 60
    strain_tolerance: float = 0.02
    """Relative to the allowed range of strain."""
    strain_min_excess: float = 1e-12
    """An edge that was corrected to its limit must not count as violated by rounding."""
    obstacle_kernel_width: float = 0.7
    """Of the Gaussian weights, in spacings."""
    obstacle_contact_distance: float = 1.15
    """In spacings. It exceeds 1, so that one missing obstacle point leaves no hole."""
    obstacle_tangential_slack: float = 0.45
    """How far irregular points shift their mean along a surface. More indicates its edge."""
    obstacle_min_variance: float = 0.02
    obstacle_max_points: int = 400
    obstacle_max_substeps: int = 200
    """With `obstacle_max_points`, enough for a displacement of ten spacings."""

    mesh_error_scale: float = 0.12
    """Multiplies the unit of position error on a mesh, which strains by a few percent at most."""
    max_error_accelerations: float = 30.0
    """The largest unit of position error, in standard deviations of the acceleration."""
    free_surface_density_variation: float = 0.1
    """A material with a free surface has a larger coefficient of variation of its density."""
    field_error_changes: float = 2.0
    """The unit of a field's error, in standard deviations of its change per frame."""
    noise_wavelengths: tuple[float, float] = (6.0, 24.0)
    """The range of a compression wave's length, in spacings."""
    centers_focus: bool = True
    """Without gravity, `train.focus` weights the acceleration's deviation from its mean."""
