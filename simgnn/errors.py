"""Errors that are reported to users as a message without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, setting or argument is invalid. The command line exits with status 2."""


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[object]) -> InputError:
    """Build an error that lists `valid_names` and suggests the closest match to `name`."""
    names = [str(option) for option in valid_names]
    matches = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    listing = f"Choose from: {', '.join(names)}." if names else "There are none."
    return InputError(f"Unknown {kind} '{name}'.{hint} {listing}")


@contextmanager
def require_package(feature: str, package: str) -> Iterator[None]:
    """Convert an ImportError into an InputError that names the optional `package` to install."""
    try:
        yield
    except ImportError:
        raise InputError(f"{feature} requires an optional package: pip install {package}") from None


@contextmanager
def add_error_context(location: object, unless: object = None) -> Iterator[None]:
    """Prefix errors with `location`, unless the message contains `unless` (default: `location`)."""
    import pydantic  # imported lazily to keep CLI startup fast

    try:
        yield
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        field_path = " ".join(map(str, first_error["loc"]))
        raise InputError(f"{location}: {field_path} {first_error['msg']}.") from None
    except InputError as error:
        raise (
            error if str(unless or location) in str(error) else InputError(f"{location}: {error}")
        ) from None
