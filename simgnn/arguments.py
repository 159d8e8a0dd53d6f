"""Conversion of the Python API's arguments to their annotated types."""

import functools
import inspect
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pydantic

from simgnn.errors import InputError

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True)


def _check_path(value: object) -> str | Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("must be a path")
    return value if isinstance(value, str) else Path(value)


PathArgument = Annotated[str | Path, pydantic.BeforeValidator(_check_path)]


def convert_argument(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as `annotation`, such as 100 for 1e2, or raise InputError."""
    try:
        return _get_adapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        reason = (
            error.errors()[0]["msg"].replace("Input should", "must").removeprefix("Value error, ")
        )
        raise InputError(f"{name} is {value!r:.80}, but {reason}.") from None


def convert_arguments[**P, R](*unchecked: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Apply `convert_argument` to a function's arguments, except those named in `unchecked`."""

    def decorate_function(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        @functools.cache
        def resolve_annotation(name: str) -> Any:
            reference = typing.ForwardRef(signature.parameters[name].annotation)
            return typing.evaluate_forward_ref(reference, globals=function.__globals__)

        @functools.wraps(function)
        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            bound = signature.bind(*args, **kwargs)
            for name, value in bound.arguments.items():
                if name not in unchecked:
                    bound.arguments[name] = convert_argument(name, value, resolve_annotation(name))
            return function(*bound.args, **bound.kwargs)

        return call_function

    return decorate_function


@functools.cache
def _get_adapter(annotation: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(annotation, config=_CONFIG)
