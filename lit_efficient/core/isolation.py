"""Lets the block check call a block without lasting effects, on stand-ins for its weights and copies of the rest.

A stand-in is a new tensor, so no hook of DDP's or the user's sees its gradient. It shares the weight's memory, unless
it is cast to more bits.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, sites, steps, tree
from lit_efficient.core.copier import Copier, swap_attributes
from lit_efficient.core.generators import remember_generators
from lit_efficient.core.gradients import is_coarser
from lit_efficient.core.interception import OWN_CHECKPOINT, Arguments, no_checkpoint
from lit_efficient.core.tables import ATOMS, SMALL_TENSOR, Tables

_ARGUMENT_DEPTH = 3


class UnsuitableError(Exception):
    """A technique cannot act on this block. The message says why, in words that follow "as"."""


class Isolation:
    """Holds the stand-ins and copies of one block, and finds what a call has changed. It widens floats to ``dtype``.

    With ``wakes_zeros``, small weights and buffers that are all zero get other values, so that a branch shows which
    training would open only later.
    """

    def __init__(self, block: nn.Module, dtype: torch.dtype | None, undoing: Attachments, *, wakes_zeros: bool) -> None:
        self._dtype, self._wakes_zeros = dtype, wakes_zeros
        self.layers, self._has_logged = private.layers_of(block), False
        self.leaves: list[Tensor] = []
        """The stand-ins that get gradients, in an order that is the same for every isolation of the same call."""
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._addresses: list[tuple[Tensor, int]] = []
        self._arguments: list[tuple[Tensor, int]] = []
        copier = Copier(self._stand_in, {}, undoing)
        self.attributes = {layer: copier.attributes_of_layer(vars(layer), 1) for layer in self.layers}

    def take(self, arguments: Arguments) -> Arguments:
        """Copies of a call's arguments, cut off from the step's graph."""
        args, kwargs = Copier(self._argument, {}).copy(arguments, _ARGUMENT_DEPTH)
        holder = nn.Module()
        vars(holder).update({f"argument {key}": each for key, each in (*enumerate(args), *kwargs.items())})
        self._before += _with_copies([holder])
        return args, kwargs

    @property
    def writable(self) -> list[Tensor]:
        """The copies of small buffers and of arguments."""
        return [each for each, _ in (*self._copies, *self._arguments)]

    def note_log(self, *args: Any, **kwargs: Any) -> None:
        self._has_logged = True

    def note_state(self) -> None:
        self._before = _with_copies(self.layers)

    def written(self) -> str | None:
        """Says what the block has changed since ``note_state``, if anything."""
        if self._has_logged:
            return "the logs"
        for layer, name, table, before in self._before:
            changed = [key for key in _differences(table, before) if not _is_bookkeeping(layer, name or key)]
            if changed:
                own = name if name and name not in private.TABLES_OF_A_CALL else changed[0]
                return "an argument" if layer not in self.layers else f"its attribute `{own}`"
        if any(not torch.equal(each.nan_to_num(), values.nan_to_num()) for each, values in self._copies):
            return "a buffer"
        if any(each.data_ptr() != address for each, address in self._addresses):
            return "a weight"
        return "an argument" if any(private.version(each) != known for each, known in self._arguments) else None

    def _stand_in(self, tensor: Tensor, depth: int) -> Tensor:
        if not tree.is_plain(tensor):
            if tensor.requires_grad:
                raise UnsuitableError(f"it holds a {type(tensor).__name__}, which cannot be copied")
            return tensor
        is_weight, is_small = isinstance(tensor, nn.Parameter), tensor.numel() <= SMALL_TENSOR
        values = self._widened(tensor.detach())
        if self._wakes_zeros and is_small and values.is_floating_point() and is_weight and not values.any():
            values = (0.1 * torch.arange(1, values.numel() + 1, device=values.device).cos()).view_as(values).to(values)
        elif is_small and not tensor.requires_grad and not is_weight:
            is_factor = self._wakes_zeros and values.is_floating_point() and values.numel() == 1 and not values.any()
            self._copies.append((values := values + 0.1 if is_factor else values.clone(), values.clone()))
        stand_in = (
            nn.Parameter(values, tensor.requires_grad) if is_weight else values.requires_grad_(tensor.requires_grad)
        )
        self.leaves += [stand_in] * tensor.requires_grad
        self._addresses += [(stand_in, stand_in.data_ptr())] * is_weight
        return stand_in

    def _argument(self, tensor: Tensor, depth: int) -> Tensor:
        if not tree.is_plain(tensor):
            raise UnsuitableError(f"it is given a {type(tensor).__name__}, which cannot be copied")
        leaf = self._widened(tensor.detach())
        if 0 in leaf.stride() and not tensor.requires_grad:  # a copy of an expanded mask would be large
            return leaf
        if tensor.requires_grad and torch.is_grad_enabled():
            self.leaves.append(leaf.requires_grad_())
        self._arguments.append((copy := leaf.clone(), private.version(copy)))  # no leaf, so it may be written
        return copy

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if self._dtype is not None and is_coarser(tensor, self._dtype) else tensor


@contextmanager
def isolated(
    block: nn.Module, device: torch.device, dtype: torch.dtype | None = None, *, wakes_zeros: bool = False
) -> Iterator[Isolation]:
    """Inside, the block can be called with no lasting effect, as long as it writes only ``Isolation.writable``."""
    with Attachments() as attachments:
        # Outside inference mode, so that writes to tensors show in their versions.
        has_gradients = torch.is_grad_enabled()
        attachments.enter_context(torch.inference_mode(False))
        attachments.enter_context(torch.set_grad_enabled(has_gradients))
        attachments.enter_context(private.without_saved_tensor_hooks())
        attachments.enter_context(ambient.pushed(ambient.checks, None))
        attachments.callback(remember_generators(device))
        isolation = Isolation(block, dtype, attachments, wakes_zeros=wakes_zeros)
        for attributes in isolation.attributes.values():
            attributes.update({OWN_CHECKPOINT: no_checkpoint} if OWN_CHECKPOINT in attributes else {})
        swap_attributes(attachments, isolation.attributes)
        for table in private.hook_tables(isolation.layers):
            if hidden := {key: hook for key, hook in table.items() if sites.are_users([getattr(hook, "hook", hook)])}:
                attachments.callback(table.update, hidden)
                for key in hidden:
                    del table[key]
        if steps.running:
            attachments.set(steps.running[-1].module, "log", isolation.note_log)
        isolation.note_state()
        yield isolation


def _with_copies(layers: list[nn.Module]) -> list[tuple[nn.Module, str, Any, Any]]:
    return [(*each, dict(each[2]) if isinstance(each[2], dict) else list(each[2])) for each in Tables(layers).short]


def _differences(table: Any, before: Any) -> list[Any]:
    if not isinstance(table, dict):
        return [] if len(table) == len(before) and all(map(operator.is_, table, before)) else ["an item"]
    absent = object()
    pairs = {key: (table.get(key, absent), before.get(key, absent)) for key in (*table, *before)}
    return [key for key, (now, old) in pairs.items() if now is not old and not (type(now) in ATOMS and now == old)]


def _is_bookkeeping(layer: nn.Module, name: Any) -> bool:
    """Whether a changed attribute is harmless: ``weight_norm``, pruning, RNNs and our layers reset some each call."""
    if str(name).startswith("_flat_weight") or type(layer).__module__.startswith("lit_efficient."):
        return True
    return any(isinstance(getattr(layer, f"{name}{suffix}", None), nn.Parameter) for suffix in ("_g", "_orig"))
