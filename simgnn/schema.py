"""Immutable, validated models whose fields are overridden through dotted keys."""

import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Self

import pydantic

from simgnn.errors import InputError, make_unknown_name_error


class FrozenModel(pydantic.BaseModel):
    """Base of settings groups and stored records. Field docstrings become field descriptions."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,  # an alias is the key in stored files
    )

    def with_changes(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes` applied. Keys may be dotted (`graph.radius`) or nested."""
        values = self.model_dump()
        for key, value in flatten_keys(changes).items():
            group, table, name = self, values, key
            while "." in name and isinstance(
                vars(group).get(name.split(".")[0]), FrozenModel | dict
            ):
                prefix, name = name.split(".", 1)
                child, table = vars(group)[prefix], table[prefix]
                if isinstance(child, dict):  # keys are user-defined and may contain dots
                    break
                group = child
            else:
                if name not in table or isinstance(table[name], dict):
                    raise make_unknown_name_error("setting", key, self.describe_fields())
            table[name] = value
        try:
            return self.model_validate(values)
        except pydantic.ValidationError as error:
            raise convert_validation_error(error) from None

    def describe_fields(self) -> dict[str, tuple[Any, str]]:
        """Map each dotted key to its value and description."""
        rows: dict[str, tuple[Any, str]] = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, FrozenModel):
                rows |= {f"{name}.{key}": row for key, row in value.describe_fields().items()}
            else:
                key = f"{name}.NAME" if isinstance(value, dict) else name
                rows[key] = (value, " ".join((field.description or "").split()))
        return rows


def convert_validation_error(error: pydantic.ValidationError) -> InputError:
    """Convert the first failure in `error` to an InputError. List indices are reported 1-based."""
    first_error = error.errors()[0]
    key = ".".join(
        str(component + 1 if isinstance(component, int) else component)
        for component in first_error["loc"]
    )
    if first_error["type"] in ("missing", "extra_forbidden"):
        return InputError(
            f"The setting {key} is {'missing' if first_error['type'] == 'missing' else 'unknown'}."
        )
    detail = f" {key} = {first_error['input']!r}" if key else "s"
    return InputError(
        f"Invalid setting{detail}: {first_error['msg'].removeprefix('Value error, ')}."
    )


def read_toml(file: Path | Traversable) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{file} is not valid UTF-8 TOML: {error}.") from None


def flatten_keys(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the `nested` mappings into one dictionary with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{subkey}": leaf for subkey, leaf in flatten_keys(value).items()}
        else:
            flat[key] = value
    return flat


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A value that is not valid TOML is taken as a string."""
    changes = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"Invalid setting '{assignment}': expected KEY=VALUE.")
        try:
            changes[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            changes[key.strip()] = text.strip()
    return changes
