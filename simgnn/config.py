"""The settings of a training run and their defaults. Presets in `configs/` override some."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from simgnn.errors import InputError, make_unknown_name_error
from simgnn.schema import FrozenModel, read_toml

ArrayRole = Literal["field", "parameter", "total"]
Role = Literal["state", "input", "output", "ignored"]
Width = Annotated[int, Field(gt=0, le=4096, multiple_of=16)]  # SIMD width of the kernels
Fraction = Annotated[float, Field(ge=0, le=1)]
Structure = Literal["degree", "cycles", "laplacian", "anchors"]
Backend = Literal["cells", "torch-cluster"]
DataKind = Literal["particles", "still mesh", "moving solid", "moving sheet"]
_DEFAULTS_BY_KIND: dict[DataKind, dict[str, Any]] = {
    "particles": {},
    "still mesh": {"model.blocks": 3},  # its input features include spatial derivatives
    "moving solid": {"model.history": 2},
    # With a constant noise scale, a cloth model learns to damp physical flutter.
    "moving sheet": {"model.history": 2, "noise.varied": True, "train.unroll_drift": 3.0},
}


def _split_names(names: Any) -> Any:
    return names.replace(",", " ").split() if isinstance(names, str) else names


class DataSettings(FrozenModel):
    dt: PositiveFloat | None = None
    """Time step between frames. Unevenly spaced frames are resampled to it."""
    bounds: list[tuple[float, float]] | None = None
    """Lower and upper bound of each axis, such as `[[0,1],[0,2]]`."""
    periodic: list[bool] | None = None
    """Whether each axis is periodic, such as `[true,false]`."""
    walls: list[tuple[bool, bool]] | None = None
    """Whether the lower and upper boundary of each axis is a wall."""
    radius: PositiveFloat | None = None
    """Connectivity radius recommended by the data. `import` stores `graph.radius` here."""
    prescribed_types: tuple[int, ...] | None = None
    """Kinematic node types, whose motion is prescribed. Static types need not be listed."""
    outside_force: bool | None = None
    """Whether an external force depends on position. If so, absolute position is a node input."""
    part: str | None = None
    """The region, block or particle cloud to read, where a source has several."""
    displacement: str | None = None
    """The vector field that moves a mesh of fixed points, or `none`. By default found by name."""
    time: str | None = None
    """The table column that holds the time, or `none`. By default found by name."""
    join: bool | None = None
    """Whether the series in one directory are parts of one simulation. By default inferred."""
    ignore: Annotated[tuple[str, ...] | None, BeforeValidator(_split_names)] = None
    """Fields not to read, comma-separated."""
    arrays: dict[str, ArrayRole] = Field(default_factory=dict)
    """What a NumPy or HDF5 array is: a `field`, a `parameter` or a `total`. By default inferred."""


# The keys of `DataSettings` that select what a reader reads. The others override its result.
READER_KEYS = frozenset({"part", "displacement", "time", "join", "ignore", "arrays"})


class SourceSettings(FrozenModel):
    """Overrides of a source's metadata and parameters."""

    data: DataSettings = DataSettings()
    parameters: dict[str, float | list[float]] = Field(default_factory=dict)
    """Value of a global input parameter, applied to every trajectory."""


class GraphSettings(FrozenModel):
    radius: PositiveFloat | None = None
    """Connectivity radius, or a mesh's contact radius. By default the source's, else inferred."""
    neighbours: PositiveInt | None = None
    """Target neighbour count of a typical particle. By default 10 in 2D and 16 in 3D."""
    backend: Backend = "cells"
    """Neighbour search backend. Both produce the same edges."""
    self_loops: bool = False
    """Add an edge from each node to itself."""
    ahead: Fraction = 0.5
    """Lookahead, in frames: build the graph on positions extrapolated at constant velocity."""
    prune: bool = True
    """Drop edges between prescribed nodes, and prescribed nodes far from all free nodes."""


class ModelSettings(FrozenModel):
    processor: str = "gated"
    """`gated`, `interaction`, `gcn`, `sage`, `gat`, `gin`, `equivariant` or a registered name."""
    aggregation: Literal["sum", "mean", "max", "attention"] | None = None
    """Message aggregation function. By default `sum`, or `mean` for `sage`."""
    structure: Annotated[tuple[Structure, ...], BeforeValidator(_split_names)] = ()
    """Structural encodings, comma-separated: any of `degree`, `cycles`, `laplacian`, `anchors`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout probability for each block's residual update during training."""
    mlp_layers: Annotated[int, Field(ge=2, le=8)] = 3
    """Linear layers in each MLP of the `interaction` processor."""
    edge_update: Literal["added", "doubled"] = "added"
    """`doubled` reproduces a bug in CB-Geo's gns, for weights that were trained with it."""
    blocks: Annotated[int, Field(gt=0, le=100)] = 4
    """Number of message-passing blocks. By default 3 for a static mesh."""
    width: Width = 32
    """Dimension of the node latent vectors."""
    edge_width: Width = 16
    """Dimension of the edge embeddings of a gated block."""
    history: Annotated[int, Field(ge=1, le=5)] = 4
    """Number of past velocities in the model's input. By default 2 for a moving mesh."""
    features: Literal["relative", "published"] = "relative"
    """`relative` adds relative velocities to the edge features and normalises isotropically."""
    surroundings: bool = True
    """Add SPH moments (smoothed position and velocity sums within about 3 spacings) as inputs."""
    elasticity: bool = True
    """Add cell strains and the resulting elastic forces as node inputs on a moving mesh."""
    long_range: Literal["auto", "grid", "attention", "none"] = "auto"
    """Long-range module. `auto` is `grid`, or `none` if the blocks alone span every graph."""
    slices: Width = 32
    """Number of slices (node groups that attend to each other) of the `attention` module."""
    grid_cell: PositiveFloat = 1.5
    """Cell size of the finest grid, in connectivity radii."""
    grid_levels: Annotated[int, Field(ge=1, le=12)] = 4
    """Number of grid levels. Each level doubles the cell size."""
    grid_width: Width = 16
    """Number of feature channels on the grid."""
    conserve_momentum: bool = True
    """Constrain free bodies to accelerate at exactly the data's gravity, if they do in the data."""
    confine: bool = True
    """Enforce non-penetration at walls, and at obstacles that no training particle penetrates."""
    fused: bool = True
    """Use the fused CPU kernels instead of their torch reference implementations."""
    triton: bool = False
    """On a GPU, use the gated block's Triton kernel. It has not been run on one."""

    @property
    def is_equivariant(self) -> bool:
        return self.processor == "equivariant"

    @property
    def uses_grid(self) -> bool:
        return self.long_range in ("auto", "grid") and not self.is_equivariant

    @model_validator(mode="after")
    def _check_equivariance(self) -> Self:
        if self.is_equivariant and "anchors" in self.structure:
            raise ValueError(
                "model.structure=anchors is axis-aligned, so it is incompatible with "
                "model.processor=equivariant"
            )
        return self


class NoiseSettings(FrozenModel):
    std: NonNegativeFloat | None = None
    """Noise scale of the last input velocity, in length per frame. Overrides `noise.relative`."""
    relative: NonNegativeFloat = 0.1
    """Velocity noise as a fraction of the acceleration's standard deviation. 5 times for a mesh."""
    varied: bool = False
    """Scale each sample's velocity noise by a uniform random factor. Default for a moving sheet."""
    fields: NonNegativeFloat = 0.15
    """State field noise, as a fraction of the field's typical change per frame."""
    field_std: NonNegativeFloat | None = None
    """State field noise in the field's units. Overrides `noise.fields`."""
    normal_only: bool | None = None
    """Add noise only to node type 0 (MeshGraphNets' normal nodes), if that type is predicted."""
    jitter: NonNegativeFloat = 0.2
    """Maximum random displacement per particle, in spacings. Reduced for near-uniform density."""
    wave: NonNegativeFloat = 0.2
    """Maximum strain of a random compression wave."""
    displaced: Fraction = 0.3
    """Probability of applying `noise.jitter` and `noise.wave` to a sample."""
    pull: Fraction = 0.2
    """Fraction of the position error that the target corrects, plus the full velocity error."""


class TrainSettings(FrozenModel):
    optimizer: Literal["soap", "adam"] = "soap"
    """SOAP is Adam in the eigenbasis of each matrix's gradients."""
    rate: Annotated[float, Field(gt=0, le=1e6)] = 6e-3
    """Peak learning rate."""
    schedule: Literal["fitted", "published", "lagrangebench"] = "fitted"
    """`fitted` decays the rate to 0 over the budget; the others tenfold per 5M and 100k steps."""
    weight_decay: Annotated[float, Field(ge=0, le=1e6)] = 0.01
    """Decoupled weight decay."""
    clip: NonNegativeFloat = 1.0
    """Maximum gradient norm; 0 disables clipping."""
    batch_edges: PositiveInt = 8000
    """Maximum edge count of a batch. A batch always has at least one sample."""
    batch_examples: Annotated[int, Field(gt=0, le=10**6)] = 32
    """Maximum number of samples in a batch."""
    patch: PositiveInt = 100_000
    """Maximum node count of a sample. A larger one is cropped to this size, plus a halo."""
    field_weight: NonNegativeFloat = 0.1
    """Loss weight of each other output, relative to the acceleration or a static mesh's state."""
    total_weight: NonNegativeFloat = 0.01
    """Loss weight of each global output (`totals`). One value per sample gives noisy gradients."""
    unroll: NonNegativeInt = 12
    """Maximum pushforward steps: later in training, the model's own rollouts become inputs."""
    pushforward: Literal["buffered", "lagrangebench"] | None = None
    """By default `buffered`. `lagrangebench` unrolls up to 3 steps on its published schedule."""
    unroll_share: Fraction = 0.5
    """Fraction of samples that are pushforward states, once pushforward has started."""
    unroll_drift: PositiveFloat = 1.0
    """RMS position error, in spacings, that ends a pushforward rollout. Default 3 for a sheet."""
    focus: Fraction = 0.9
    """Fraction of samples drawn by importance sampling, weighted by squared acceleration."""
    starts: Fraction = 0.03
    """Fraction of samples from a trajectory's initial frames, whose history is incomplete."""
    calibration: PositiveInt = 48
    """Number of samples used to fit a mesh's input normalisers before the first step."""
    augment: bool = True
    """Augment with axis reflections and permutations, if declared or detected as symmetries."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Random seed for weight initialisation, batch sampling and noise."""


class EvaluationSettings(FrozenModel):
    protocol: Literal["lagrangebench", "meshgraphnets"] | None = None
    """The frames and nodes that `evaluate` scores for this run. By default `lagrangebench`."""


class Config(SourceSettings):
    graph: GraphSettings = GraphSettings()
    model: ModelSettings = ModelSettings()
    noise: NoiseSettings = NoiseSettings()
    train: TrainSettings = TrainSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    fields: dict[str, Role] = Field(default_factory=dict)
    """A field's role: `state`, prescribed `input`, `output` only, or `ignored` (totals too)."""


def load_config(
    source: str | Path = "default",
    changes: Mapping[str, Any] | None = None,
    kind: DataKind = "particles",
) -> Config:
    """Load the preset or TOML file `source`.

    Precedence, from lowest to highest: the defaults for `kind`, `source`, `changes`.
    """
    presets = {
        entry.name.removesuffix(".toml"): entry
        for entry in resources.files("simgnn.configs").iterdir()
        if entry.name.endswith(".toml")
    }
    file = presets.get(str(source), Path(source))
    if not file.is_file():
        if Path(source).suffix:
            raise InputError(f"The configuration file {source} does not exist.")
        raise make_unknown_name_error("preset", source, sorted(presets))
    return (
        Config()
        .with_changes(_DEFAULTS_BY_KIND[kind])
        .with_changes(read_toml(file))
        .with_changes(changes or {})
    )
