"""Lets a model that calls ``torch.utils.checkpoint`` itself be packed. A stand-in takes that function's place.

A checkpoint around a block would call the block again in backward, when the batch's padding is forgotten. So it is
moved inside the packing, where it recomputes the packed row. One inside a block gets the packed attention again.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, tree
from lit_efficient.core.interception import Forward
from lit_efficient.techniques.attention import router

_OPTIONS = ("preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


class OwnCheckpoints:
    """Replaces ``checkpoint`` once ``bind`` is called. ``is_packing`` says whether the running batch has padding."""

    def __init__(self, module: nn.Module, blocks: Iterable[nn.Module], is_packing: Callable[[], bool]) -> None:
        self._module, self._blocks, self._is_packing = module, set(blocks), is_packing
        self._moved: list[Forward] = []
        self._is_bound = False

    def bind(self, attachments: Attachments) -> None:
        if not self._is_bound:
            self._is_bound = True
            owners = (torch.utils.checkpoint, *self._module.modules())
            attachments.replace_references(torch_checkpoint, partial(self._checkpoint), owners)

    def around(self, forward: Forward) -> Forward:
        """A block's ``forward``, in the checkpoint that the model has asked for around this call, if it has."""
        return partial(self._moved[-1], forward) if self._moved else forward

    def _checkpoint(self, function: Forward, *args: Any, use_reentrant: bool | None = None, **kwargs: Any) -> Any:
        # The reentrant kind gives no gradients at all unless an input needs one, and is then left to do so.
        is_usual = use_reentrant is False or any(each.requires_grad for each in tree.found_in(args))
        is_inside = ambient.checks or router.packed_row() is not None
        if not (is_usual and (is_inside or self._is_around_blocks(function))):
            return torch_checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)
        own: Forward = partial(_in_checkpoint, {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs})
        if is_inside:
            return function(*args, **kwargs) if ambient.checks else own(function, *args, **kwargs)
        with ambient.pushed(self._moved, own):
            return function(*args, **kwargs)

    def _is_around_blocks(self, function: Forward) -> bool:
        if private.in_backward() or private.saved_tensors_are_hooked() or private.is_transformed():
            return False
        layers = set(_layers_held_by(function))
        return bool(layers) and layers <= self._blocks and self._is_packing()


def _layers_held_by(function: Any) -> list[nn.Module]:
    """The layer that it is, or those that it is a method, a partial or a closure of."""
    if isinstance(function, partial):
        return [*_layers_held_by(function.func), *tree.found_in((function.args, function.keywords), nn.Module)]
    cells = [each.cell_contents for each in getattr(function, "__closure__", None) or ()]
    owner = getattr(function, "__self__", function)
    return [owner] if isinstance(owner, nn.Module) else tree.found_in(cells, nn.Module)


def _in_checkpoint(options: dict[str, Any], function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    contexts = list(ambient.active)

    def in_contexts(*args: Any) -> Any:
        with Attachments() as attachments:
            for context in contexts if private.in_backward() else ():
                attachments.enter_context(ambient.entered(context))
            return function(*args, **kwargs)

    return torch_checkpoint(in_contexts, *args, use_reentrant=False, **options)
