"""Sort a trajectory's named arrays into node fields, parameters and totals.

A rollout reads a parameter's true value at every frame, and never reads a total. So a series with
one value for each frame is a parameter only if it cannot respond to the state.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from simgnn.config import ArrayRole, DataSettings
from simgnn.errors import InputError
from simgnn.formats.assembly.columns import ID_NAMES, TYPE_NAMES, find_name
from simgnn.formats.text.table_clock import STEP_NAMES, TIME_NAMES

_MAX_VECTOR_LENGTH = 16  # of a constant parameter; a longer array is a series at other times
_NODE_NAMES = (
    *ID_NAMES, *TYPE_NAMES, "types", "mass", "masses", "m", "radius", "radii", "diameter", "volume",
    "density", "rho", "charge", "charges", "materialproperty",
)  # fmt: skip
_RESPONSE_WORDS = re.compile(
    r"\b(\w*energy|energies|ke|pe|e_?(kin|pot|tot)|kinetic|potential|enstrophy|entropy|momentum"
    r"|dissipation|drag|lift|cd|cl|reaction|contacts?|collisions?|residuals?|errors?|loss|total|sum"
    r"|mean|avg|average|max|min|rms|std|count|com|centroid|center|centre|front|runout|probes?"
    r"|sensors?|measured|response|outputs?|outflow|outlet|discharge|cfl|courant|msd)\b"
)
_FORCING_WORDS = re.compile(
    r"\b(g|gravity|forcing|controls?|actions?|actuation|inputs?|drive|driving|applied|prescribed"
    r"|imposed|external|ext|context|setpoint|command|inflow|bc)\b"
    r"|\b(inlet|lid|wall|piston|belt|drum) (velocity|speed|rpm)\b|\bbody force\b"
)


@dataclass
class SortedArrays:
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # [frames or 1, nodes, C]
    parameters: dict[str, np.ndarray] = field(default_factory=dict)  # [], [C] or [frames, C]
    totals: dict[str, np.ndarray] = field(default_factory=dict)  # [frames, C]
    notes: list[str] = field(default_factory=list)


def pop_times(
    arrays: dict[str, np.ndarray], frame_count: int, settings: DataSettings
) -> np.ndarray | None:  # [frames]
    """Remove the array of frame times from `arrays`, and return it."""
    series = {
        name: values.ravel().astype(np.float64)
        for name, values in arrays.items()
        if values.size == frame_count and values.shape[:1] in ((), (frame_count,))
        if values.dtype.kind in "iuf"
    }
    name: str | None = settings.time
    if name is None:
        name = find_name(series, TIME_NAMES) or ("t" if "t" in series else None)
        # `T` is usually a temperature.
        is_clock = "T" in series and frame_count > 2 and (np.diff(series["T"]) > 0).all()
        if not name and is_clock and series["T"][0] <= np.diff(series["T"]).max():
            name = "T"
    elif name not in series and name.lower() != "none":
        raise InputError(f"data.time={name} must name an array of {frame_count} frame times.")
    if name not in series:
        return None
    del arrays[name]
    return series[name]


def sort_arrays(
    arrays: Mapping[str, np.ndarray],
    position: np.ndarray,  # [frames or 1, nodes, dim]
    frame_count: int,
    settings: DataSettings,
) -> SortedArrays:
    """Assign each of `arrays` by its shape, its name and its values, or name it as left out."""
    result, node_count = SortedArrays(), position.shape[1]
    series = {}
    for name, values in arrays.items():
        if name in (settings.ignore or ()):
            result.notes.append(f"'{name}' is left out, as data.ignore requests.")
            continue
        is_numeric = values.dtype.kind in "biuf"
        role = settings.arrays.get(name)
        is_static = values.shape[:1] == (node_count,)
        is_series = frame_count > 1 and values.shape[:1] == (frame_count,)
        is_vector = values.shape == position.shape[2:] and _FORCING_WORDS.search(_split_words(name))
        values = values.astype(np.float32) if values.dtype == bool else values
        if not values.size or not is_numeric:
            result.notes.append(f"'{name}' is left out, since it contains no numbers.")
        elif is_vector and not role:
            result.parameters[name] = values
        elif values.shape[:2] in ((frame_count, node_count), (1, node_count)) and role in (
            None,
            "field",
        ):
            result.fields[name] = values.reshape(len(values), node_count, -1)
        elif (
            is_static
            and role in (None, "field")
            and (
                role
                or not is_series
                or find_name([name], _NODE_NAMES)
                or (values == values[0]).all()
            )
        ):
            result.fields[name] = values.reshape(1, node_count, -1)
        elif role == "field":
            raise InputError(
                f"'{name}' has shape {values.shape}, so it is no field of {node_count} nodes."
            )
        elif is_series and (role or values.size <= _MAX_VECTOR_LENGTH * frame_count):
            series[name] = arrays[name].reshape(frame_count, -1)
        elif role == "total":
            result.totals[name] = values.reshape(1, -1)
        elif role or _is_constant_parameter(name, values, frame_count):
            result.parameters[name] = values.ravel() if values.ndim else values
        else:
            result.notes.append(
                f"'{name}' is left out: its {values.dtype.name} values of shape {values.shape} are "
                f"not one for each of the {frame_count} frames or {node_count} nodes."
            )
    for name, values in series.items():
        if name not in settings.arrays and find_name(
            [name], (*TIME_NAMES, *STEP_NAMES, "steps", "frames", "timesteps", "dt")
        ):
            result.notes.append(f"'{name}' is left out, since it belongs to the solver's clock.")
            continue
        role = settings.arrays.get(name) or _infer_series_role(
            name, values, position, result.fields
        )
        if role == "total":
            result.totals[name] = values * 1.0
            result.notes.append(
                f"'{name}' has one value for each frame, and is predicted as a total."
            )
        else:
            result.parameters[name] = values * 1.0
            result.notes.append(f"'{name}' has one value for each frame, and is read as an input.")
    return result


def _split_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_\d]+", " ", name).lower()


def _is_constant_parameter(name: str, values: np.ndarray, frame_count: int) -> bool:
    """Return false for what may be a series at other times, such as one value for each step."""
    if values.size == 1:
        return True
    is_near_frame_count = len(values) > 3 and abs(len(values) - frame_count) < 2
    is_response = _RESPONSE_WORDS.search(_split_words(name))
    return values.size <= _MAX_VECTOR_LENGTH and not is_near_frame_count and not is_response


def _infer_series_role(
    name: str,
    values: np.ndarray,  # [frames, channels]
    position: np.ndarray,
    fields: Mapping[str, np.ndarray],
) -> ArrayRole:
    words = _split_words(name)
    is_response, is_forcing = _RESPONSE_WORDS.search(words), _FORCING_WORDS.search(words)
    if is_response and not is_forcing:
        return "total"
    series = values.astype(np.float64)
    changes = np.diff(series, axis=0).any(1)
    if changes.any() and _follows_state(series, position, fields) and not is_forcing:
        return "total"
    # A response holds a value exactly only if it is a count or a flag.
    is_switched = (
        values.dtype.kind == "f"
        and not (changes[1:] & changes[:-1]).any()
        and changes.mean() < 0.25
    )
    may_be_field = len(values) == position.shape[1]
    if not is_response and (is_forcing or not changes.any() or (is_switched and not may_be_field)):
        return "parameter"
    field_hint = f", or data.arrays.{name}=field if it has one for each node" * may_be_field
    raise InputError(
        f"'{name}' has one value for each of the {len(values)} frames, and may drive the motion "
        f"or result from it. Set data.arrays.{name}=parameter if it is an input, or "
        f"data.arrays.{name}=total if it is to be predicted{field_hint}."
    )


def _follows_state(
    series: np.ndarray, position: np.ndarray, fields: Mapping[str, np.ndarray]
) -> bool:
    """Return whether a channel of `series` is a linear function of a statistic of the state."""
    if len(series) < 5 or not np.isfinite(series).all():
        return False
    series = series[:, np.ptp(series, axis=0) > 0]
    centered = (series - series.mean(0)) / series.std(0)
    for statistic in _iterate_statistics([position, *fields.values()], len(series)):
        statistic = statistic[:, statistic.std(0) > 1e-12 * np.abs(statistic).max(0)]
        correlation = (
            centered.T @ ((statistic - statistic.mean(0)) / statistic.std(0)) / len(series)
        )
        # Any two ramps are correlated.
        is_curved = np.abs(np.diff(centered, 2, axis=0)).max(0) > 1e-5
        if (np.abs(correlation[is_curved]) > 1 - 1e-6).any():
            return True
    return False


def _iterate_statistics(arrays: list[np.ndarray], frame_count: int) -> Iterator[np.ndarray]:
    for values in arrays:
        if len(values) == frame_count and values.dtype.kind == "f":
            squares = np.square(values, dtype=np.float64).sum(2, keepdims=True)
            for nodes in (values, squares, np.sqrt(squares)):
                yield np.hstack([nodes.mean(1, np.float64), nodes.min(1), nodes.max(1)])
