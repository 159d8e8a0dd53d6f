"""Interpret solvers' array names as coordinates, identifiers, node types, indices and fields."""

import functools
import hashlib
import math
import re
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from simgnn.data.trajectory import Declared
from simgnn.errors import InputError
from simgnn.formats.assembly.components import VELOCITY_NAMES as VELOCITY_NAMES
from simgnn.formats.assembly.components import find_name as find_name
from simgnn.formats.assembly.components import (
    group_tensor_components,
    group_vector_components,
    normalize_name,
)
from simgnn.formats.assembly.raw_frame import RawFrame

# Each tuple is in order of preference, in the form that `normalize_name` returns.
POSITION_NAMES = (
    "", "position", "positions", "pos", "points", "point", "coordinates", "coordinate", "coords",
    "coord", "location", "r", "p",
)  # fmt: skip
ID_NAMES = (
    "unsortedparticleid", "originalparticleid", "id", "idp", "ids", "particleid", "particleids",
    "pid", "gid", "globalid", "globalids", "globalnodeid", "atomid", "nodeid", "nodenumber",
    "pointid", "uid", "origid", "originalid", "unsortedid", "particle", "particleindex",
    "particleidentifier", "trackid",
)  # fmt: skip
TYPE_NAMES = (
    "nodetype", "particletype", "type", "tag", "materialid", "material", "element", "species",
)  # fmt: skip
# Integers that refer to a solver's data structures. A material or phase number is not among them.
_INDEX_NAME = re.compile(
    r".*(cell|elem|element|face|node|point|vertex|particle|atom|parent|neighbou?r|proc|processor"
    r"|process|rank|cpu|thread|partition|block|bin|grid|mol|molecule|cluster|row|sorted|global"
    r"|local|orig|original)s?(ids?|idx|index|indices|number|no)"
    r"|id(cell|elem|element)|index|idx|cell|celli|elem|element|tag|proc|processor|origproc|rank"
    r"|mol|unnamed0"
)
_DUALSPHYSICS_TYPES = Declared(
    prescribed_types=(0, 1), type_names={0: "fixed", 1: "moving", 2: "floating", 3: "fluid"}
)


def hash_type_name(name: str) -> int:
    """Map a type's `name` to an integer that does not depend on the file's other types."""
    return 100 + zlib.crc32(normalize_label(name).encode(errors="replace")) % 99_900


def normalize_label(label: str) -> str:
    """Map the spellings of a category's `label`, such as `Sand.` and `sand`, to one."""
    return unicodedata.normalize("NFKC", label).casefold().strip(" .")


def build_frame(
    label: str,
    arrays: Mapping[str, np.ndarray],  # each [nodes, ...]
    position: np.ndarray | None = None,
    **attributes: Any,
) -> RawFrame:
    """Build a frame from named `arrays`. `attributes` of `RawFrame` override name inference."""
    fields = {k: v.reshape(len(v), math.prod(v.shape[1:])) for k, v in arrays.items()}
    node_count = len(next(iter(fields.values()), ()) if position is None else position)
    for name, values in fields.items():
        if len(values) != node_count:
            raise InputError(
                f"{label} has {node_count} nodes, but {len(values)} values of '{name}'."
            )
    fields = {k: v.astype(np.float32) if v.dtype == bool else v for k, v in fields.items()}
    notes = _join_components(fields, has_position=position is not None)
    if position is None:
        vector_names = (k for k, v in fields.items() if v.shape[1] in (2, 3))
        position_name = find_name(vector_names, POSITION_NAMES)
        if position_name is None:
            raise InputError(f"{label} has no coordinates (x, y, z) among: {', '.join(arrays)}.")
        position = fields.pop(position_name)
    declared = attributes.pop("declared", None) or Declared()
    scalar_names = [name for name, values in fields.items() if values.shape[1] == 1]
    id_name, type_name = find_name(scalar_names, ID_NAMES), find_name(scalar_names, TYPE_NAMES)
    if id_name and "ids" not in attributes:
        attributes["ids"] = _encode_identifiers(label, fields.pop(id_name)[:, 0])
    if type_name and "node_type" not in attributes and _is_type(type_name, fields[type_name]):
        attributes["node_type"], names = _encode_labels(fields.pop(type_name)[:, 0], hash_type_name)
        declared = declared.model_copy(update={"type_names": names | declared.type_names})
        if id_name and (normalize_name(id_name), normalize_name(type_name)) == ("idp", "type"):
            declared = _DUALSPHYSICS_TYPES.with_notes(*declared.notes)
    if text_names := [name for name, values in fields.items() if values.dtype.kind not in "iuf"]:
        notes.append(f"Left out, since they hold text: {', '.join(text_names)}.")
    fields = {name: values for name, values in fields.items() if name not in text_names}
    if index_names := [name for name in scalar_names if _is_index(name, fields.get(name))]:
        declared = declared.model_copy(update={"derived": (*declared.derived, *index_names)})
        notes.append(f"Not learned, since they are indices: {', '.join(index_names)}.")
    declared = declared.with_notes(*notes) if notes else declared
    return RawFrame(label, position, fields, declared=declared, **attributes)


def unify_type_columns(frames: Sequence[RawFrame]) -> Sequence[RawFrame]:
    """Make a column that is a field in some of `frames` a field in all, instead of the node type.

    A `species` fraction that starts as 0 or 1 looks like a type in the first frame.
    """
    untyped_frame = next((frame for frame in frames if frame.node_type is None), None)
    name = untyped_frame and find_name(untyped_frame.fields, TYPE_NAMES)
    if not untyped_frame or not name:
        return frames
    dtype = untyped_frame.fields[name].dtype
    return [
        frame
        if frame.node_type is None or name in frame.fields
        else replace(
            frame,
            node_type=None,
            fields=frame.fields | {name: frame.node_type[:, None].astype(dtype)},
        )
        for frame in frames
    ]


@functools.lru_cache(16)
def _group_components(names: tuple[str, ...]) -> tuple[dict[str, list], dict[str, list]]:
    """Return the vectors and tensors among `names`, which every frame of a source repeats."""
    return group_vector_components(names), group_tensor_components(names)


def _join_components(fields: dict[str, np.ndarray], has_position: bool) -> list[str]:
    """Replace the components in `fields` by vectors and tensors, and return notes on the latter."""
    names = tuple(k for k, v in fields.items() if v.shape[1] == 1 and v.dtype.kind in "iuf")
    (vectors, tensors), notes = _group_components(names), []
    for name, components in vectors.items():
        if name not in fields and (name or not has_position):
            fields[name] = np.hstack([fields.pop(component) for component in components])
    for stem, components in tensors.items():
        name = stem if stem and stem not in fields else f"{stem}_tensor".lstrip("_")
        if name not in fields:
            zeros = np.zeros_like(fields[next(filter(None, components))])
            fields[name] = np.hstack([fields.pop(key) if key else zeros for key in components])
            channels = ", ".join(key or "0" for key in components)
            notes.append(f"'{name}' is a tensor with the channels {channels}.")
    return notes


def _is_integral(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return values.dtype.kind in "iu"
    return bool((np.abs(values) < 2**62).all() and (values == np.rint(values)).all())


def _is_index(name: str, values: np.ndarray | None) -> bool:
    return values is not None and _has_index_name(name) and _is_integral(values)


@functools.lru_cache(1024)
def _has_index_name(name: str) -> bool:
    return bool(_INDEX_NAME.fullmatch(normalize_name(name)))


def _is_type(name: str, values: np.ndarray) -> bool:
    """Return whether `values` are categories, unlike a fraction or a `tag` for each node."""
    if values.dtype.kind not in "iuf":
        return True
    is_index = _has_index_name(name) and len(np.unique(values)) == len(values) > 8
    return _is_integral(values) and not is_index


def _encode_identifiers(label: str, values: np.ndarray) -> np.ndarray:
    ids, names = _encode_labels(values, _hash_identifier)
    if 0 < len(names) < len(ids):  # a later error could name only the hash
        codes, counts = np.unique(ids, return_counts=True)
        name = names[codes[counts.argmax()]]
        raise InputError(f"{label} has the identifier {name} more than once.")
    return ids


def _encode_labels(values: np.ndarray, hash_label: Any) -> tuple[np.ndarray, dict[int, str]]:
    """Return `values` as integers, and the original labels if they had to be hashed."""
    if _is_integral(values):
        return values.astype(np.int64), {}
    if values.dtype.kind == "S":
        values = np.strings.decode(values, errors="replace")
    labels, inverse = np.unique(values.astype(str), return_inverse=True)
    codes = [hash_label(label) for label in labels.tolist()]
    return np.array(codes, np.int64)[inverse], dict(zip(codes, labels.tolist(), strict=True))


def _hash_identifier(label: str) -> int:
    digest = hashlib.blake2b(label.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest) >> 2
