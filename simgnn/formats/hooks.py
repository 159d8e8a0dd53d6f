"""References to functions by name, so that a reader's libraries load only when it is used."""

import importlib
from typing import Any

# A function as "module:name", where a leading dot means this package. It can be pickled.
type Hook = str


def resolve_hook(hook: Hook) -> Any:
    module, _, name = hook.partition(":")
    return getattr(importlib.import_module(module, __package__), name)


def call_hook(hook: Hook, *arguments: Any) -> Any:
    return resolve_hook(hook)(*arguments)
