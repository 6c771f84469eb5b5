"""One call of a layer under ``torch.utils.checkpoint``, with what that leaves to its user.

torch drops the saved tensors and asks for the second run. Added here: that run starts from the first one's state and
leaves no trace, it is compared with the first, and a call that turns out not to be repeatable keeps its tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError, checkpoint

from lit_efficient.core import private
from lit_efficient.core.devices import read_later
from lit_efficient.core.interception import Forward
from lit_efficient.core.probe import Probe
from lit_efficient.core.tree import is_plain
from lit_efficient.techniques.recomputation import checks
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
    tensor: Tensor | None
    """Until it is dropped."""
    version: int
    restore: Callable[[], Tensor] | None = None


class _AllRemade(BaseException):
    """The rest of the layer saved nothing. Not an ``Exception``, which the code in between might catch."""


class RecomputedCall:
    """Only autograd's graph refers to it, so it and all that it keeps are freed with that.

    ``give_up`` gets the reason when the second run is not the first, and returns the error's message.
    Without a ``policy`` nothing is held for a later ``drop``, and the two runs are not compared.
    """

    def __init__(
        self, forward: Forward, state: ForwardState, give_up: Callable[[str], str], policy: Policy | None
    ) -> None:
        self._forward, self._state, self._give_up, self._policy = forward, state, give_up, policy
        self._saved: list[weakref.ref[_Saved]] = []
        self._telling: dict[int, Tensor] = {}
        self._first: Callable[[], Any] | None = None
        self._stops_early = False
        self.has_written = False
        self.group: Group

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], group: Group, *, is_thorough: bool) -> Any:
        """Under a policy, its saved tensors stay until ``drop``.

        ``is_thorough`` also finds writes through ``.data`` that change only a few values.
        """
        self.group = group
        state, self._first = self._state, partial(self._forward, *args, **kwargs)
        before = checks.checksums(state.uncopied()) if is_thorough else None
        probe = Probe(state.uncopied())
        probed = probe.read()
        inputs, is_nested = state.take_inputs(), is_running()
        # Copies, since the layer or its caller may change an input in place, as in `x += block(x)`.
        keeping = nullcontext() if is_nested else saved_tensors_hooks(group.keep_input, Kept.get)
        with keeping:
            inputs = [Kept(each).get() for each in inputs] if is_nested else inputs
            output = checkpoint(self._run, *inputs, use_reentrant=False, preserve_rng_state=False, early_stop=False)
        # On an accelerator the host does not wait for this, and so learns of it only in backward.
        self._was_changed = read_later(changed := probe.differs(probed))
        self.has_written = state.was_written() or (changed.is_cpu and bool(changed))
        self.has_written |= before is not None and not torch.equal(before, checks.checksums(state.uncopied()))
        self._stops_early &= not is_thorough
        unchanged = {index for index, saved in enumerate(self._saved) if _is_unchanged(saved())}
        views = {index: view for index, view in self._telling.items() if index in unchanged}
        ending = [] if self._stops_early else checks.spread_over(output)
        self._sample, self._sampled = checks.Sample([*views.values(), *ending], group.device), set(views)
        self._telling = {}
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
                saved.tensor = None

    def _run(self, *inputs: Tensor) -> Any:
        first, self._first = self._first, None
        pack, unpack = private.saved_tensor_hooks()
        if first is None:
            return self._run_again(inputs, pack)
        if self._policy is None:  # memory that is freed at once is still in the cache for the next operation
            with saved_tensors_hooks(_Hook(pack), partial(self._restore, unpack)):
                return first()
        with saved_tensors_hooks(_Hook(partial(self._hold, pack, unpack)), _unpack), self._policy.forward():
            return first()

    def _hold(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor], tensor: Tensor) -> _Saved:
        # An output that its own node saves would keep that node alive for ever.
        held = tensor if tensor.grad_fn is None else tensor.detach()
        saved = _Saved(held, private.version(tensor), partial(self._restore, unpack, pack(tensor)))
        # A last tensor without a gradient, such as a mask, shows in nothing but the output.
        self._stops_early = checks.is_telling(tensor)
        if self._stops_early:
            self._telling[len(self._saved)] = checks.diagonal(tensor)
        self._saved.append(weakref.ref(saved))
        assert self._policy is not None
        self._policy.note_saved()
        return saved

    def _restore(self, unpack: Callable[[Any], Tensor], holder: Any) -> Tensor:
        try:
            return unpack(holder)
        except CheckpointError:
            raise RuntimeError(self._give_up(_READS_OUTSIDE)) from None

    def _run_again(self, inputs: tuple[Tensor, ...], pack: Callable[[Tensor], Any]) -> None:
        if self._state.was_written():
            raise RuntimeError(self._give_up("a tensor of it was modified by an inplace operation before backward"))
        remade: list[_Saved] = []
        views: list[Tensor] = []

        def hand_over(tensor: Tensor) -> _Saved:
            if len(remade) in self._sampled and is_plain(tensor) and tensor.ndim and tensor.numel():
                views.append(checks.diagonal(tensor))
            remade.append(_Saved(pack(tensor), private.version(tensor)))
            if self._stops_early and len(remade) == len(self._saved):
                raise _AllRemade
            return remade[-1]

        hooks = (_Hook(pack), Tensor.detach) if self._policy is None else (_Hook(hand_over), _unpack)
        try:
            with (
                self._state.restored(inputs) as (args, kwargs),
                saved_tensors_hooks(*hooks),
                suppress(_AllRemade),
                nullcontext() if self._policy is None else self._policy.recomputation(),
            ):
                output = self._forward(*args, **kwargs)
                views += [] if self._stops_early else checks.spread_over(output)
        finally:
            for saved in remade:
                saved.tensor = None
        # An accelerator goes on working meanwhile.
        private.after_backward(partial(_judge, self._was_changed, WRITES, self._give_up))
        private.after_backward(partial(_judge, read_later(self._sample.differs(views)), _READS_OUTSIDE, self._give_up))


class _Hook:
    """A pack hook by which ``is_running`` knows our calls."""

    def __init__(self, pack: Callable[[Tensor], Any]) -> None:
        self._pack = pack

    @private.never_compiled
    def __call__(self, tensor: Tensor) -> Any:
        return self._pack(tensor)


def is_running() -> bool:
    """Whether the running code is directly inside either run of a ``RecomputedCall``."""
    return private.saved_tensors_are_hooked() and isinstance(private.saved_tensor_hooks()[0], _Hook)


def is_recomputed_by_others() -> bool:
    """Whether the model's own checkpointing runs this code twice, and so expects the same work both times."""
    return (private.inside_torch_checkpoint() or private.in_backward()) and not is_running()


def _judge(is_found: Callable[[], bool], obstacle: str, give_up: Callable[[str], str]) -> None:
    if is_found():
        raise RuntimeError(give_up(obstacle))


def _is_unchanged(saved: _Saved | None) -> bool:
    return saved is not None and saved.tensor is not None and saved.version == private.version(saved.tensor)


@private.never_compiled
def _unpack(saved: _Saved) -> Tensor:
    if saved.tensor is None and saved.restore is not None:
        return saved.restore()
    if saved.tensor is None:
        raise RuntimeError(
            "Backward reached a tensor that was made while a layer was recomputed. If a layer or its hooks collect "
            "tensors in a list, empty the list at the start of each step."
        )
    # Autograd leaves this check to whoever hooks its saved tensors.
    if not _is_unchanged(saved):
        raise RuntimeError(
            "One of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of {saved.tensor.dtype}."
        )
    return saved.tensor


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
