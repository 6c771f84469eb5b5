"""Keeps the user's forward hooks inside a block from reporting twice when the block is recomputed.

A hook that only looks is left out of the second run. If any has changed what the block computes, all run again.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import sites, tree
from lit_efficient.core.generators import generator_states


class UsersHooks:
    """Wraps the user's hooks for one call of a block. Copies of the hooks taken meanwhile keep the wrappers."""

    def __init__(self, inner: list[nn.Module], device: torch.device, attachments: Attachments) -> None:
        self._device, self._is_first_run, self._only_look = device, True, True
        tables = [table for layer in inner for table in private.forward_hook_tables(layer) if table]
        found = [(table, key, hook) for table in tables for key, hook in table.items() if sites.are_users([hook])]
        for table, key, hook in found:
            table[key] = partial(self._call, hook)
            attachments.callback(_put_back, table, key, hook)
        attachments.callback(setattr, self, "_is_first_run", False)
        self.are_any = bool(found)

    def _call(self, hook: Callable[..., Any], layer: nn.Module, *given: Any) -> Any:
        if not self._is_first_run and self._only_look:
            return None
        attributes, before = list(vars(layer).values()), self._marks(layer, given)
        # What it saves for backward is not recomputed, so the second run may do without it.
        with private.without_saved_tensor_hooks():
            result = hook(layer, *given)
        is_same = len(attributes) == len(vars(layer)) and all(map(operator.is_, attributes, vars(layer).values()))
        self._only_look &= result is None and is_same and self._marks(layer, given) == before
        return result

    def _marks(self, layer: nn.Module, given: Any) -> Any:
        tensors = [*tree.tensors(given), *layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        return list(map(id, tensors)), private.versions(tensors), generator_states(self._device)


def _put_back(table: dict[int, Any], key: int, hook: Callable[..., Any]) -> None:
    if key in table:  # a hook may remove itself
        table[key] = hook
