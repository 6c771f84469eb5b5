"""One call of a block, whose saved tensors are dropped after forward and made again when backward asks for one.

``torch.utils.checkpoint`` drops each tensor at once, before anything is known about the call. Here they are held until
the block returns, so that a call that turns out not to be repeatable can still keep them.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lit_efficient.core import private
from lit_efficient.core.interception import Forward
from lit_efficient.techniques.checkpointing.checks import glimpse
from lit_efficient.techniques.checkpointing.forward_state import ForwardState
from lit_efficient.techniques.checkpointing.selective_policy import DearResults
from lit_efficient.techniques.checkpointing.store import Group, is_plain


class _AllRemade(Exception):
    """Ends a recomputation early: the rest of the block saved nothing."""


class _Slot:
    """What autograd holds in the place of a saved tensor."""

    __slots__ = ("__weakref__", "source", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.source: Recomputation | None = None
        # An output that its own node saves would keep that node alive for ever.
        self.tensor: Tensor | None = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = private.version(tensor)


class Recomputation:
    """Only the slots in autograd's graph refer to it, so it and all that it keeps are freed with them."""

    def __init__(
        self, name: str, forward: Forward, moment: ForwardState, group: Group, dear: DearResults | None
    ) -> None:
        self._name, self._forward, self._moment, self._group, self._dear = name, forward, moment, group, dear
        self._slots: list[weakref.ref[_Slot]] = []
        self._forms: list[Any] = []
        self._remade = 0
        self._stops_early = False
        self._scratch: list[_Slot] = []
        self.on_output: Callable[[Any, list[Tensor]], None] | None = None
        """If set, the next recomputation runs the whole block, and shows this its output and its ``glimpses``."""
        self.glimpses: list[Tensor] | None = None
        """If a list, a few values of each saved activation. They show a difference that a kept result would hide, so
        the checked recomputation can use those results."""

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Run the block's forward inside. After that, the list holds what it saved."""
        saved: list[Tensor] = []
        with saved_tensors_hooks(self._pack, _unpack), self._dear or nullcontext():
            yield saved
        saved += [slot.tensor for slot in self._live_slots() if slot.tensor is not None]

    def drop(self) -> None:
        buffers = self._moment.copied_memory()
        for slot in self._live_slots():
            # A saved tensor that was changed in place stays, so that backward refuses it as it would have.
            if slot.tensor is None or slot.version != private.version(slot.tensor):
                continue
            # So does a buffer: a plain backward reads what has been written to its `.data` since.
            if not (buffers and is_plain(slot.tensor) and slot.tensor.untyped_storage().data_ptr() in buffers):
                slot.tensor, slot.source = None, self

    def refill(self) -> None:
        if self._moment.was_written():
            raise RuntimeError(
                f"A weight, buffer or cache of {self._name} was modified by an inplace operation between forward and "
                "backward, so ActivationCheckpointing cannot recompute the block. Call backward before that change."
            )
        on_output, self.on_output = self.on_output, None
        self._remade, self._stops_early = 0, on_output is None
        self._group.prefetch()
        may_reuse = on_output is None or self.glimpses is not None
        reusing = self._dear.reusing() if self._dear is not None and may_reuse else nullcontext()
        self.glimpses = [] if on_output is not None and self.glimpses is not None else None
        try:
            hooks = saved_tensors_hooks(self._repack, _unpack)
            with self._moment.relived() as (args, kwargs), hooks, suppress(_AllRemade), reusing:
                output = self._forward(*args, **kwargs)
        finally:
            for slot in self._scratch:
                slot.tensor = None
            self._scratch.clear()
        self._require(self._remade == len(self._slots))
        if on_output is not None:
            on_output(output, self.glimpses or [])

    @private.never_compiled
    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(tensor)
        self._slots.append(weakref.ref(slot))
        self._forms.append(_form(tensor))
        self._glimpse(tensor)
        if self._dear is not None:
            self._dear.all_so_far_are_needed()
        return slot

    @private.never_compiled
    def _repack(self, tensor: Tensor) -> _Slot:
        self._require(self._remade < len(self._slots) and self._forms[self._remade] == _form(tensor))
        slot = self._slots[self._remade]()
        self._remade += 1
        self._glimpse(tensor)
        self._scratch.append(scratch := _Slot(tensor))
        if slot is not None and slot.source is not None:
            slot.tensor, slot.version = scratch.tensor, scratch.version
        if self._stops_early and self._remade == len(self._slots):
            raise _AllRemade
        return scratch

    def _glimpse(self, tensor: Tensor) -> None:
        # What needs no gradient may be a kernel's workspace, with any values in it.
        if self.glimpses is not None and tensor.requires_grad and is_plain(tensor):
            self.glimpses.append(glimpse(tensor))

    def _live_slots(self) -> list[_Slot]:
        return [slot for reference in self._slots if (slot := reference()) is not None]

    def _require(self, is_alike: bool) -> None:
        if not is_alike:
            raise RuntimeError(
                f"{self._name} did other work when ActivationCheckpointing ran it again, so it depends on something "
                "outside itself and its arguments. Pass that as an argument, or name other layers with `blocks`."
            )


@private.never_compiled
def _unpack(slot: _Slot) -> Tensor:
    if slot.tensor is None and slot.source is not None:
        slot.source.refill()
    if slot.tensor is None:
        raise RuntimeError(
            "Backward reached a tensor that was made while ActivationCheckpointing ran a block again. If a block or "
            "its hooks collect tensors in a list, empty the list at the start of each step."
        )
    tensor = slot.tensor
    # Autograd leaves this check to whoever hooks its saved tensors.
    if private.version(tensor) != slot.version:
        raise RuntimeError(
            "One of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {_form(tensor)[0]}."
        )
    if slot.source is not None:
        slot.tensor = None
    return tensor


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return None if tensor.is_nested else list(tensor.shape), tensor.dtype
