"""One call of a layer whose saved tensors can be dropped, and are then made again in backward by a second run.

That is what ``torch.utils.checkpoint`` does, but here the choice to drop can wait until room runs short. Also, the
second run starts from the first one's state and leaves no trace, and the two are compared.
"""

import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lit_efficient.compat import private
from lit_efficient.core.devices import read_later
from lit_efficient.core.interception import Forward
from lit_efficient.core.tree import is_plain
from lit_efficient.techniques.recomputation import samples
from lit_efficient.techniques.recomputation.forward_state import ForwardState
from lit_efficient.techniques.recomputation.store import Group, Kept

WRITES = "its forward writes to a weight, a large buffer or a cache in place"
_READS_OUTSIDE = (
    "it reads something outside itself, such as a global variable or generator, that changes before backward"
)


class Policy:
    """What a call keeps beside its inputs. This one keeps nothing."""

    def forward(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def note_saved(self) -> None:
        """Autograd has just saved a tensor."""

    def recomputation(self) -> AbstractContextManager[Any]:
        return nullcontext()


@dataclass(slots=True, weakref_slot=True)
class _Saved:
    """What autograd holds in the place of a tensor."""

    tensor: Tensor | None
    """``None`` while it is dropped."""
    version: int
    count: int
    """Of its values."""
    call: "RecomputedCall | None"
    """The one that can make it again."""
    was_dropped: bool = False


class _AllRemade(BaseException):
    """The rest of the layer saved nothing. Not an ``Exception``, which the code in between might catch."""


class RecomputedCall:
    """Only autograd's graph refers to it, so it and all that it keeps are freed with that.

    ``give_up`` gets the reason when the second run is not the first, and returns the error's message.
    Without a ``policy`` each tensor is dropped as soon as it is saved, and the two runs are not compared.
    """

    def __init__(
        self, forward: Forward, state: ForwardState, group: Group, give_up: Callable[[str], str], policy: Policy | None
    ) -> None:
        self._forward, self._state, self.group, self._give_up, self._policy = forward, state, group, give_up, policy
        self._saved: list[weakref.ref[_Saved]] = []
        self._views: dict[int, Tensor] = {}
        self._sample: samples.Sample | None = None
        self._stops_early = True
        self._inputs: list[Callable[[], Tensor]] = []
        self.was_written: Callable[[], bool] = bool
        """Says in backward whether the first run wrote to a weight, for a host that has not waited to learn that."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The first run. Under a policy, its saved tensors stay until ``drop``."""
        # Copies, since the layer or its caller may change an input in place, as in `x += block(x)`.
        if is_running():  # the call around this one may drop them in turn
            pack, unpack = private.saved_tensor_hooks()
            self._inputs = [partial(unpack, pack(Kept(each).get())) for each in self._state.inputs()]
        else:
            self._inputs = [self.group.keep_input(each).get for each in self._state.inputs()]
        with saved_tensors_hooks(self._pack, _unpack), (self._policy or Policy()).forward():
            output = self._forward(*args, **kwargs)
        self._state.note_return()
        if self._policy is not None:
            views = {at: view for at, view in self._views.items() if _is_unchanged(self._saved[at]())}
            # A last tensor without a gradient, such as a mask, shows in nothing but the output.
            self._stops_early = len(self._saved) - 1 in self._views
            ending = [] if self._stops_early else samples.spread_over(output)
            self._sample, self._views = samples.Sample(views, ending, self.group.device), {}
        return output

    def saved_tensors(self) -> list[Tensor]:
        return [saved.tensor for each in self._saved if (saved := each()) is not None and saved.tensor is not None]

    def drop(self) -> None:
        buffers = self._state.copied_memory()
        for saved in (each() for each in self._saved):
            # A tensor that was changed in place stays, so that backward refuses it as it would have.
            if saved is None or saved.tensor is None or not _is_unchanged(saved):
                continue
            # So does a buffer: a plain backward reads what has been written to its `.data` since.
            if not (buffers and is_plain(saved.tensor) and saved.tensor.untyped_storage().data_ptr() in buffers):
                saved.tensor, saved.was_dropped = None, True

    @private.never_traced
    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(None, private.version(tensor), tensor.numel(), self, self._policy is None)
        if self._policy is not None:
            # An output that its own node saves would keep that node alive for ever.
            saved.tensor = tensor if tensor.grad_fn is None else tensor.detach()
            if samples.is_telling(tensor):
                self._views[len(self._saved)] = samples.diagonal(saved.tensor)
            self._policy.note_saved()
        self._saved.append(weakref.ref(saved))
        return saved

    def run_again(self) -> None:
        """Gives each dropped tensor back to the node that has saved it."""
        if self._state.was_written():
            raise RuntimeError(self._give_up("a tensor of it was modified by an inplace operation before backward"))
        self.group.prefetch()
        second = _SecondRun(self._saved, () if self._sample is None else self._sample.places, self._stops_early)
        try:
            with (
                torch.enable_grad(),
                self._state.restored([get() for get in self._inputs]) as (args, kwargs),
                saved_tensors_hooks(second.pack, _unpack),
                suppress(_AllRemade),
                (self._policy or Policy()).recomputation(),
            ):
                output = self._forward(*args, **kwargs)
                second.views += samples.spread_over(output)
        finally:
            for saved in second.remade:
                saved.tensor = None
        if not second.is_alike or len(second.remade) != len(self._saved):
            raise RuntimeError(self._give_up(_READS_OUTSIDE))
        # An accelerator goes on working meanwhile.
        private.after_backward(partial(_judge, self.was_written, WRITES, self._give_up))
        if self._sample is not None:
            differs = read_later(self._sample.differs(second.views))
            private.after_backward(partial(_judge, differs, _READS_OUTSIDE, self._give_up))


class _SecondRun:
    """Takes the tensors that a second run saves. They come in the order of the first run's."""

    def __init__(self, first: list[weakref.ref[_Saved]], sampled: Container[int], stops_early: bool) -> None:
        self._first, self._sampled, self._stops_early = first, sampled, stops_early
        self.remade: list[_Saved] = []
        self.views: list[Tensor] = []
        self.is_alike = True

    @private.never_traced
    def pack(self, tensor: Tensor) -> _Saved:
        at, own = len(self.remade), _Saved(tensor.detach(), private.version(tensor), tensor.numel(), None)
        self.remade.append(own)
        if at < len(self._first) and (first := self._first[at]()) is not None:
            self.is_alike &= first.count == own.count
            if first.tensor is None:
                first.tensor, first.version = own.tensor, own.version
        if at in self._sampled and is_plain(tensor) and tensor.ndim and own.count:
            self.views.append(samples.diagonal(own.tensor))  # type: ignore[arg-type]
        if self._stops_early and at + 1 == len(self._first):
            raise _AllRemade
        return own


def is_running() -> bool:
    """Whether the running code is directly inside either run of a ``RecomputedCall``."""
    return isinstance(getattr(private.top_pack_hook(), "__self__", None), RecomputedCall | _SecondRun)


def is_recomputed_by_others() -> bool:
    """Whether the model's own checkpointing runs this code twice, and so expects the same work both times."""
    return (private.inside_torch_checkpoint() or private.in_backward()) and not is_running()


def _judge(is_found: Callable[[], bool], obstacle: str, give_up: Callable[[str], str]) -> None:
    if is_found():
        raise RuntimeError(give_up(obstacle))


def _is_unchanged(saved: _Saved | None) -> bool:
    return saved is not None and saved.tensor is not None and saved.version == private.version(saved.tensor)


@private.never_traced
def _unpack(saved: _Saved) -> Tensor:
    if saved.tensor is None and saved.call is not None:
        saved.call.run_again()
    if (tensor := saved.tensor) is None:
        raise RuntimeError(
            "Backward reached a tensor that was made while a layer was recomputed. If a layer or its hooks collect "
            "tensors in a list, empty the list at the start of each step."
        )
    # Autograd leaves this check to whoever hooks its saved tensors.
    if saved.version != private.version(tensor):
        raise RuntimeError(
            "One of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of {tensor.dtype}."
        )
    if saved.was_dropped and private.backward_keeps_graph():  # else autograd frees it
        saved.tensor = None
    return tensor


def activations(saved: list[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """The saved tensors, apart from the weights and autocast's copies of them."""
    own = {each.untyped_storage().data_ptr() for each in weights if is_plain(each)}
    dtypes = {shape: each.dtype for each in weights if is_plain(each) for shape in (each.shape, each.shape[::-1])}
    return [
        tensor
        for tensor in saved
        if type(tensor) is Tensor and is_plain(tensor) and dtypes.get(tensor.shape, tensor.dtype) == tensor.dtype
        if tensor.untyped_storage().data_ptr() not in own
    ]


def bytes_held_by(tensors: list[Tensor]) -> int:
    return sum({(each := tensor.untyped_storage()).data_ptr(): each.nbytes() for tensor in tensors}.values())
