"""Decouples a module's attribute names from its keys in saved weights and checkpoints."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn


class StoredKeyModule(nn.Module):
    """A module whose `state_dict` and `load_state_dict` use the keys in `stored_keys`.

    `named_parameters` still uses the attribute names. Optimizer state is stored by parameter index,
    so the order in which a module registers parameters is also part of the file format.
    """

    stored_keys: ClassVar[dict[str, str]] = {}  # attribute name -> stored key

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_rename_on_save)
        self.register_load_state_dict_pre_hook(_rename_on_load)


def _rename_on_save(module: StoredKeyModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename_keys(state, prefix, module.stored_keys)


def _rename_on_load(module: StoredKeyModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename_keys(state, prefix, {key: name for name, key in module.stored_keys.items()})


def _rename_keys(state: dict[str, Any], prefix: str, new_names: Mapping[str, str]) -> None:
    """Rename the first component after `prefix` in each key, preserving the order of those keys."""
    for key in [key for key in state if key.startswith(prefix)]:
        name, dot, suffix = key.removeprefix(prefix).partition(".")
        state[prefix + new_names.get(name, name) + dot + suffix] = state.pop(key)
