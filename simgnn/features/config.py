"""What features and outputs depend on, apart from the state: options and normalizers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simgnn.config import Config
from simgnn.constants import ModelConstants
from simgnn.data.statistics import Moments
from simgnn.metadata.schema import DatasetMetadata, FieldMetadata


@dataclass(frozen=True, eq=False)
class Normalizer:
    mean: Tensor  # [channels] float64
    std: Tensor  # [channels] float64

    @property
    def width(self) -> int:
        return self.mean.shape[0]

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def denormalize(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.mean, values, self.std)


class FeatureConfig:
    """Derives options and normalizers from a run. Its tensors are on `device`."""

    def __init__(
        self,
        metadata: DatasetMetadata,
        settings: Config,
        constants: ModelConstants,
        device: torch.device,
    ) -> None:
        self.metadata, self.settings, self.constants = metadata, settings, constants
        self.device, self.dim, self.fused = device, metadata.dim, settings.model.fused
        self.is_equivariant = metadata.equivariant
        self.is_relative = settings.model.features == "relative" or self.is_equivariant
        self.is_mesh = metadata.mesh is not None
        self.is_deforming = metadata.mesh is not None and metadata.mesh.deforms
        self.rest_dim = self.dim if metadata.mesh is None else metadata.mesh.rest_dim
        # The velocities that the model sees. A static mesh has none.
        self.history = settings.model.history * (self.is_deforming or not self.is_mesh)
        self.edge_history = min(self.history, constants.edge_velocity_count)
        # The published model treats every finite bound as a wall.
        is_bounded = np.isfinite(np.array(metadata.domain.bounds, float)).any(1)
        is_bounded &= ~np.array(metadata.domain.periodic)
        self.has_walls = bool(np.any(metadata.domain.walls if self.is_relative else is_bounded))
        self.input_fields = metadata.get_fields("state", "input")
        self.predicted_fields = metadata.get_fields("state", "output")
        self.node_types = torch.tensor(metadata.node_types).to(device)
        self._build_motion_normalizers()
        self._build_value_normalizers()

    @property
    def edge_set_names(self) -> tuple[str, ...]:
        if self.metadata.mesh is None:
            return ("radius",)
        return ("mesh", "contact") if self.metadata.mesh.contact else ("mesh",)

    @property
    def field_width(self) -> int:
        return sum(field.channels for field in self.input_fields.values())

    @property
    def difference_width(self) -> int:
        """The width of `FeatureContext.differenced_values`."""
        vector_count = self.edge_history + self.metadata.rest_positions
        return (vector_count * self.dim + self.field_width) * self.is_relative

    def to_tensor(self, values: object) -> Tensor:
        return torch.from_numpy(np.array(values, np.float64)).to(self.device)

    def _build_motion_normalizers(self) -> None:
        metadata, noise = self.metadata, self.settings.noise
        velocity, acceleration = metadata.velocity, metadata.acceleration
        self.velocity_noise = noise.std or 0.0
        if noise.std is None:
            self.velocity_noise = noise.relative * acceleration.pool_channels().std[0]
            self.velocity_noise *= self.constants.mesh_noise_factor if self.is_mesh else 1
        min_std = self.constants.min_motion_std * velocity.pool_channels(False).std[0]
        if self.is_relative:
            keeps_mean = ~np.isin(np.arange(self.dim), metadata.mirror_axes)
            keeps_mean &= not self.is_equivariant
            velocity = velocity.pool_channels(keeps_mean)
            acceleration = acceleration.pool_channels(keeps_mean)
        self.velocity = self._make_normalizer(velocity, self.velocity_noise, min_std)
        self.acceleration = self._make_normalizer(acceleration, self.velocity_noise, min_std)
        self.acceleration_scale = float(self.acceleration.std.mean())

    def _build_value_normalizers(self) -> None:
        metadata, field_noise = self.metadata, self.settings.noise.field_std or 0.0
        has_symmetry = bool(metadata.mirror_axes or metadata.swap_axes or self.is_equivariant)

        def make_normalizer(moments: Moments, noise: float = 0.0) -> Normalizer:
            is_vector = has_symmetry and len(moments.mean) == self.dim
            return self._make_normalizer(
                moments.pool_channels(False) if is_vector else moments, noise
            )

        fields = metadata.get_fields("state", "input", "output")
        self.fields = {name: make_normalizer(field.values) for name, field in fields.items()}
        self.field_changes = {
            name: make_normalizer(field.change, field_noise) for name, field in fields.items()
        }
        # By field with constant channels: [channels] bool, which is true on those.
        self.constant_channels = {
            name: self.to_tensor(mask).bool()
            for name, field in self.predicted_fields.items()
            if (mask := self._find_constant_channels(field)).any()
        }
        self.parameters = {name: make_normalizer(m) for name, m in metadata.parameters.items()}
        self.totals = {name: make_normalizer(m) for name, m in metadata.totals.items()}
        self.pairs = {
            name: self._make_normalizer(moments.pool_channels(False))
            for name, moments in metadata.pairs.items()
        }
        if (statistics := metadata.sph_moments) is not None:
            blocks = np.repeat(statistics.whitening, [1, 1, self.dim, self.dim], 0)
            whitening = torch.block_diag(*torch.from_numpy(blocks))
            mean = torch.tensor(statistics.count, dtype=torch.float64)
            self.sph_whitening = whitening.to(self.device)
            self.sph_whitened_mean = (mean @ whitening[: len(mean)]).to(self.device)

    def _find_constant_channels(self, field: FieldMetadata) -> np.ndarray:  # [channels] bool
        """Return the constant channels that no symmetry mixes with another or negates."""
        metadata, mask = self.metadata, np.isin(range(field.channels), field.constant_channels)
        moments = field.values if field.role == "output" else field.change
        return mask & np.equal(*metadata.get_covered_range(moments))

    def _make_normalizer(
        self, moments: Moments, noise: float = 0.0, min_std: float = 0.0
    ) -> Normalizer:
        """Widen the deviation by `noise`. A constant channel gets `min_std`, or else 1."""
        std = np.maximum(np.hypot(moments.std, noise), min_std)
        std = np.where(std > 1e-12 * np.abs(moments.mean), std, 1.0)
        return Normalizer(self.to_tensor(moments.mean), self.to_tensor(std))
