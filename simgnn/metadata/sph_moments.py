"""Statistics of the particles' SPH moments."""

from collections.abc import Sequence

import numpy as np

from simgnn.geometry.sph_moments import POWERS, compute_sph_moments
from simgnn.metadata.length_scales import FrameSample
from simgnn.metadata.schema import SphMomentStatistics

_CUTOFF_IN_SPACINGS = {2: 3.0, 3: 2.5}  # by dimension: about 30 and 65 neighbors
_MAX_CUTOFF_IN_RADII = 2.2
_MAX_PARTICLES_PER_FRAME = 2000


def compute_sph_statistics(
    samples: Sequence[FrameSample], spacing: float, radius: float, velocity_floor: float
) -> SphMomentStatistics:
    """Fit the normalization. Relative velocities below `velocity_floor` per frame are noise."""
    dim = samples[0].window.dim
    cutoff = min(_CUTOFF_IN_SPACINGS[dim] * spacing, _MAX_CUTOFF_IN_RADII * radius)
    moments = []
    for sample in samples:
        stride = 1 + sample.free.sum() // _MAX_PARTICLES_PER_FRAME
        mask = sample.free & (np.cumsum(sample.free) % stride == 0)
        velocity = sample.compute_displacements()[0]
        layout = sample.box.get_layout(len(mask))
        moments.append(compute_sph_moments(sample.position, velocity, cutoff, layout, mask)[mask])
    weight_sum, radial_velocity, offset, relative_velocity = np.split(
        np.concatenate(moments), [1, 2, 2 + dim], axis=1
    )
    mean_weight_sum = weight_sum.mean((0, 1))
    # Vector components are pooled, so that the normalization commutes with rotations.
    groups = (
        (weight_sum - mean_weight_sum, 1e-3),
        (radial_velocity, velocity_floor),
        (offset, 1e-3),
        (relative_velocity, velocity_floor),
    )
    return SphMomentStatistics(
        cutoff=cutoff,
        count=mean_weight_sum.tolist(),
        density_variation=float(weight_sum[:, 0, 0].std() / mean_weight_sum[0]),
        whitening=[
            _compute_whitening_matrix(sums.reshape(-1, len(POWERS)), std_floor)
            for sums, std_floor in groups
        ],
    )


def _compute_whitening_matrix(
    sums: np.ndarray,  # [samples, powers]
    std_floor: float,
) -> list[list[float]]:  # [powers, powers]
    """Decorrelate `sums`: they are nearly collinear, and forces depend on their differences."""
    covariance = sums.T @ sums / len(sums) + (std_floor or 1.0) ** 2 * np.eye(len(POWERS))
    std = np.sqrt(np.diag(covariance))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(std, std))
    return ((eigenvectors / np.sqrt(eigenvalues + 1e-3)) @ eigenvectors.T / std[:, None]).tolist()
