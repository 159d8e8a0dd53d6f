"""Build a particle initial condition from a TOML file. docs/new-cases.md lists the keys."""

from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AliasChoices, Field, PositiveFloat, ValidationError, model_validator
from scipy.spatial.transform import Rotation

from simgnn.config import DataSettings
from simgnn.data.dataset import Dataset
from simgnn.data.trajectory import MATERIAL, OBSTACLE, Declared, Trajectory
from simgnn.errors import InputError, add_error_context
from simgnn.formats.primitives import Solid, load_stl, make_ball, make_box
from simgnn.scenes.initial_conditions import JITTER
from simgnn.scenes.scene import MAX_COORDINATE_COUNT
from simgnn.schema import FrozenModel, convert_validation_error, read_toml

Vector = Annotated[tuple[float, ...], Field(min_length=2, max_length=3)]


class _Shape(FrozenModel):
    low: Vector | None = None
    high: Vector | None = None
    centre: Vector | None = Field(None, validation_alias=AliasChoices("centre", "center"))
    radius: PositiveFloat | None = None
    stl: Path | None = None
    scale: PositiveFloat = 1.0
    offset: Vector | None = None
    angle: float | Vector = 0.0
    velocity: Vector | None = None
    type: int | str | None = None

    @model_validator(mode="after")
    def _validate_geometry(self) -> Self:
        keys = {key for key in ("low", "high", "centre", "radius", "stl") if getattr(self, key)}
        if keys not in ({"low", "high"}, {"centre", "radius"}, {"stl"}):
            raise ValueError("a shape requires low and high, or centre and radius, or stl")
        return self

    def build_solid(self, directory: Path, spacing: float, dim: int) -> Solid:
        if self.stl is not None:
            solid = load_stl(directory / self.stl, self.scale, dim)
        elif self.radius is not None:
            solid = make_ball(np.array(self.centre), self.radius * self.scale)
        else:
            solid = make_box(np.array(self.low), np.array(self.high), self.scale, spacing)
        return solid.apply_transform(
            _build_rotation(self.angle, dim), np.array(self.offset or [0.0] * dim)
        )


class _Obstacle(_Shape):
    spin: float | Vector = 0.0
    path: tuple[tuple[float, ...], ...] = ()

    @property
    def is_moving(self) -> bool:
        return bool(np.any(self.velocity or 0) or np.any(self.spin) or self.path)

    def compute_positions(
        self, points: np.ndarray, center: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Move `points` rigidly about `center` to each of `times`: [times, points, dim]."""
        dim = len(center)
        displacement = np.outer(times, self.velocity or [0.0] * dim)
        if self.path:
            if {len(row) for row in self.path} != {1 + dim} or (
                np.diff(np.array(self.path)[:, 0]) <= 0
            ).any():
                raise InputError(
                    f"Each row of path must have a time and {dim} offsets, in increasing time."
                )
            path_times, *offsets = np.array(self.path).T
            displacement += np.column_stack(
                [np.interp(times, path_times, axis) for axis in offsets]
            )
        rotations = np.array([_build_rotation(np.multiply(self.spin, time), dim) for time in times])
        return (points - center) @ rotations.mT + center + displacement[:, None]


class _CaseSpec(FrozenModel):
    spacing: PositiveFloat
    dt: PositiveFloat | None = None
    frames: Annotated[int, Field(ge=2)] | None = None
    bounds: list[tuple[float, float]] | None = None
    periodic: list[bool] | None = None
    walls: list[tuple[bool, bool]] | None = None
    parameters: dict[str, float | list[float]] = Field(default_factory=dict)
    block: Annotated[list[_Shape], Field(min_length=1)]
    obstacle: list[_Obstacle] = Field(default_factory=list)

    @property
    def dim(self) -> int:
        keys = "low", "high", "centre", "offset", "velocity"
        vectors = [getattr(shape, key) for shape in (*self.block, *self.obstacle) for key in keys]
        sizes = {len(vector) for vector in (*vectors, self.bounds) if vector}
        if len(sizes) > 1:
            raise InputError("Some vectors have 2 axes and others have 3. Use one dimension.")
        return sizes.pop() if sizes else 3


def find_references(path: Path) -> list[Path]:
    spec = _CaseSpec.model_validate(read_toml(path))
    return [path.parent / shape.stl for shape in (*spec.block, *spec.obstacle) if shape.stl]


def open_file(path: Path, settings: DataSettings) -> Dataset:
    table = read_toml(path)
    with add_error_context(path):
        if "spacing" not in table:
            raise InputError(
                "The case needs a spacing. `simgnn inspect RUN` shows a model's spacing."
            )
        try:
            spec = _CaseSpec.model_validate(table)
        except ValidationError as error:
            raise convert_validation_error(error) from None
        return Dataset.from_trajectory(_build_trajectory(spec, path.parent)).with_split("test")


def _build_trajectory(spec: _CaseSpec, directory: Path) -> Trajectory:
    dim, spacing, frame_count = spec.dim, spec.spacing, spec.frames or 1
    is_moving = any(obstacle.is_moving for obstacle in spec.obstacle)
    if is_moving and not (spec.dt and spec.frames):
        raise InputError("A moving obstacle needs dt (the model's time step) and frames.")
    domain = Trajectory(
        np.zeros((1, 1, dim)),
        bounds=_to_optional_array(spec.bounds),
        periodic=_to_optional_array(spec.periodic),
    )
    low, high = domain.box.bounds.T
    solids = [shape.build_solid(directory, spacing, dim) for shape in (*spec.block, *spec.obstacle)]
    point_sets, rng = list[np.ndarray](), np.random.default_rng(0)
    for index, solid in enumerate(solids[: len(spec.block)]):
        points = solid.sample_volume(spacing, low, high)
        for other_solid in solids[:index]:
            points = points[other_solid.compute_distance(points) > 0.4 * spacing]
        for obstacle, other_solid in zip(spec.obstacle, solids[len(spec.block) :], strict=True):
            center = other_solid.center
            displacement = obstacle.compute_positions(center[None], center, np.zeros(1))[0] - center
            points = points[other_solid.compute_distance(points - displacement) > 0.9 * spacing]
        if not len(points):
            raise InputError(
                f"Block {index + 1} is empty: it is too small, out of bounds, or covered by "
                "another shape."
            )
        point_sets.append((points + spacing * rng.uniform(-JITTER, JITTER, points.shape))[None])
    surfaces = [solid.sample_surface(spacing) for solid in solids[len(point_sets) :]]
    point_count = sum(points.size // dim for points in (*point_sets, *surfaces))
    if frame_count * dim * point_count > MAX_COORDINATE_COUNT:
        raise InputError("The case is too large for memory. Increase spacing or reduce frames.")
    times = np.arange(frame_count if is_moving else 1) * (spec.dt or 1.0)
    for obstacle, solid, points in zip(
        spec.obstacle, solids[len(point_sets) :], surfaces, strict=True
    ):
        point_sets.append(obstacle.compute_positions(points, solid.center, times))
    shapes = (*spec.block, *spec.obstacle)
    particle_counts = [points.shape[1] for points in point_sets]
    names = [
        (OBSTACLE if isinstance(s, _Obstacle) else MATERIAL) if s.type is None else str(s.type)
        for s in shapes
    ]
    type_names = list(dict.fromkeys(names))
    position = np.concatenate(
        [np.broadcast_to(p, (len(times), *p.shape[1:])) for p in point_sets], 1
    )
    velocity = np.repeat([shape.velocity or [0.0] * dim for shape in shapes], particle_counts, 0)
    walls = np.isfinite(domain.box.bounds) & ~domain.box.periodic[:, None]
    return Trajectory(
        np.broadcast_to(position, (frame_count, *position.shape[1:])),
        dt=spec.dt or 1.0,
        node_type=np.repeat([type_names.index(name) for name in names], particle_counts),
        fields={"velocity": velocity[None]},
        parameters={name: np.array(value) for name, value in spec.parameters.items()},
        bounds=domain.bounds,
        periodic=domain.periodic,
        walls=_to_optional_array(spec.walls) if spec.walls or not spec.bounds else walls,
        declared=Declared(
            spacing=spacing,
            prescribed_types=tuple({type_names.index(name) for name in names[len(spec.block) :]}),
            type_names=dict(enumerate(type_names)),
            timed=spec.dt is not None,
            sketched=True,
        ),
    )


def _to_optional_array(values: Any) -> np.ndarray | None:
    return None if values is None else np.array(values)


def _build_rotation(degrees: Any, dim: int) -> np.ndarray:  # [dim, dim]
    """Convert `degrees`, an angle about z or a 3D rotation vector, to a rotation matrix."""
    if np.ndim(degrees) and (dim, len(degrees)) != (3, 3):
        raise InputError("angle and spin must be in degrees: a number, or in 3D a rotation vector.")
    vector = degrees if np.ndim(degrees) else [0, 0, degrees]
    return Rotation.from_rotvec(np.array(vector, float), degrees=True).as_matrix()[:dim, :dim]
