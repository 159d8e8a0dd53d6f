"""Group scalar columns into vectors and tensors by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable

VELOCITY_NAMES = ("velocity", "velocities", "vel", "velo", "u", "v")
_AXIS_SUFFIX = re.compile(r"(.*?)[\s_.:-]*\(?([xyz])\)?", re.IGNORECASE)
_AXIS_PREFIX = re.compile(r"([xyz])[\s_.:-]+(.+)", re.IGNORECASE)
_INDEX_SUFFIX = re.compile(r"(.+?)(?:[_.:]|\[)(\d{1,2})\]?")
_TENSOR_SUFFIX = re.compile(
    r"(.*?)[\s_.:(-]*([xyz]{2}|[XYZ]{2}|[123]{2}|(?<=[_.:])[xyzXYZ123][_.:][xyzXYZ123])\)?"
)
# In `fluxx` and `velocityz`, the first of the two letters belongs to the word.
_VECTOR_WORD = re.compile(r"(flux|box|[dt]ex|ity|body|ary|xyz)[xyz]$", re.IGNORECASE)
_SYMMETRIC_ORDER = ("xx", "yy", "zz", "xy", "yz", "xz")  # as in VTK
_FULL_ORDER = tuple(row + column for row in "xyz" for column in "xyz")
# The stems under which solvers write the shear components of a tensor.
_SHEAR_STEMS = {
    "stress": "tau", "sigma": "tau", "sig": "tau", "strain": "gamma", "epsilon": "gamma",
    "eps": "gamma",
}  # fmt: skip


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_name(names: Iterable[str], candidates: Iterable[str]) -> str | None:
    """Return the element of `names` that normalizes to the earliest of `candidates`, or None."""
    original_names = {normalize_name(name): name for name in names}
    return next((original_names[key] for key in candidates if key in original_names), None)


def group_vector_components(names: Iterable[str]) -> dict[str, list[str]]:
    """Group scalar column `names` by vector name. The vector of x, y and z is named ''."""
    names = [name for name in names if name]
    tensor_names = {name for tensor in group_tensor_components(names).values() for name in tensor}
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if name in tensor_names:
            continue
        if match := _AXIS_PREFIX.fullmatch(name):
            by_stem[match[2]][match[1].lower()] = name
        elif match := _AXIS_SUFFIX.fullmatch(name) or _INDEX_SUFFIX.fullmatch(name):
            by_stem[match[1]][match[2].lower()] = name
    uvw_names = {name.lower(): name for name in names if name.lower() in ("u", "v", "w")}
    if "u" in uvw_names and not find_name(by_stem, VELOCITY_NAMES):
        by_stem["velocity"] = {"xyz"["uvw".index(key)]: name for key, name in uvw_names.items()}
    groups = {}
    for stem, components in by_stem.items():
        keys = sorted(components, key=lambda key: (len(key), key))
        index_ranges = [[str(start + k) for k in range(len(keys))] for start in (0, 1)]
        is_complete = all(key in "xyz" for key in keys) or keys in index_ranges
        is_velocity = stem.lower() == "v" and not find_name(by_stem, ["velocity"])
        vector_name = "velocity" if is_velocity else stem
        if is_complete and len(keys) > 1 and vector_name not in names:
            groups[vector_name] = [components[key] for key in keys]
    return groups


def group_tensor_components(names: Iterable[str]) -> dict[str, list[str | None]]:
    """Group scalar column `names` by tensor name. None stands for a component that is absent.

    The rest of the program recognizes a vector by its 2 or 3 channels, so a tensor with so few
    components gets all 6 or 9.
    """
    names = list(names)
    name_set, by_stem = set(names), defaultdict[str, dict[str, str]](dict)
    for name in names:
        match = _TENSOR_SUFFIX.fullmatch(name)
        if not match or _VECTOR_WORD.search(name):
            continue
        key = normalize_name(match[2])
        # `svars_11` follows `svars_10` in a list.
        if not (key.isdigit() and f"{name[: match.start(2)]}10{name[match.end(2) :]}" in name_set):
            by_stem[match[1]][key.translate(str.maketrans("123", "xyz"))] = name
    for stem in list(by_stem):
        shear_stem = find_name(by_stem, [_SHEAR_STEMS.get(stem.lower(), "?")])
        if shear_stem and all(k[0] != k[1] and k not in by_stem[stem] for k in by_stem[shear_stem]):
            by_stem[stem] |= by_stem.pop(shear_stem)
    groups: dict[str, list[str | None]] = {}
    for stem, components in by_stem.items():
        has_diagonal = any(key[0] == key[1] for key in components)
        # `C12` and `C13` may be isotopes.
        if len(components) < 2 or not (has_diagonal or min(components.values())[-1] not in "123"):
            continue
        if any(key[0] != key[1] and key[::-1] in components for key in components):
            channels = [components.get(key) for key in _FULL_ORDER]
        else:
            channels = [components.get(key, components.get(key[::-1])) for key in _SYMMETRIC_ORDER]
        groups[stem] = [name for name in channels if name] if len(components) > 3 else channels
    return groups
