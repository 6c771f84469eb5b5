"""Sends each call of attention to the kernel that was chosen for it, in eager and in compiled code."""

from typing import Protocol

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lit_efficient.compat import private
from lit_efficient.core.aside import aside
from lit_efficient.core.attention import sdpa, varlen
from lit_efficient.core.attention.call import Call, Mask
from lit_efficient.core.attention.choice import Chooser, Outcome, Way
from lit_efficient.core.randomness import dropout_rate
from lit_efficient.techniques.attention.journal import Journal
from lit_efficient.techniques.attention.second_derivative import with_second_derivative

_AS_IT_WAS, _FUSED, _REPAIRED = -1, -2, -3


class Router:
    """Pairs a run's ``Chooser``, which picks the kernels, with its ``Journal``, which records them."""

    def __init__(self, chooser: Chooser, journal: Journal) -> None:
        self.chooser, self.journal = chooser, journal
        self.fingerprint = journal.fingerprint


active: list[Router] = []
"""A stack whose last router serves all threads, because backward recomputes blocks on a thread of its own."""


class PackedRow(Protocol):
    """Computes the attention of a block that runs on one packed row. Packing implements it."""

    def attend(self, call: Call) -> Tensor: ...


packed: list[PackedRow | None] = []
"""A stack whose last entry, unless it is ``None``, gets every call of attention ahead of any router."""


def packed_row() -> PackedRow | None:
    return packed[-1] if packed else None


def is_on() -> bool:
    """Whether calls are routed now. They are not in exported, traced or transformed code, nor after the run."""
    if not active or private.is_exporting() or torch.jit.is_tracing():
        return False
    return not private.inside_function_transform()


def attend(call: Call) -> Tensor | None:
    """Return the attention as (rows, heads, queries, size), or ``None`` if the model's own way is as good as any."""
    return _attend_compiled(call) if torch.compiler.is_dynamo_compiling() else _attend_eagerly(call)


@torch.compiler.assume_constant_result
def note_quadratic(reason: str, compiled: bool) -> None:
    """Record that an attention cannot be routed, and so keeps its quadratic memory."""
    active[-1].journal.note(Outcome(None, reason), compiled=compiled)


def note_untouched() -> None:
    if is_on() and not torch.compiler.is_compiling():
        active[-1].journal.note(Outcome("SDPA, as the model calls it", "its tensors or arguments are unusual"))


# Reached from a frame that the compiler gave up on, each function below this would be compiled on its own.
@torch.compiler.disable
def _attend_eagerly(call: Call) -> Tensor | None:
    router = active[-1]
    if call.dropout:
        call = call._replace(dropout=dropout_rate(call.query, call.dropout))
    way = router.chooser.choose(call)
    router.journal.note(way.outcome)
    if _is_as_it_was(way, call):
        return None
    if way.kernel is not None:
        output = varlen.run(way.kernel, call, way.plan)
    elif way.is_repaired:
        output = sdpa.run_repaired(call, way.plan)
    else:
        output = sdpa.run(call) if way.plan is None else sdpa.run_plan(call._replace(masks=()), way.plan)
    # A fused kernel's dropout mask cannot be drawn again.
    if call.was_quadratic and not call.dropout:
        return with_second_derivative(output, call, way.plan)
    return varlen.without_second_derivative(output)


def _is_as_it_was(way: Way, call: Call) -> bool:
    is_changed = way.kernel is not None or way.plan is not None or way.is_repaired or call.was_quadratic
    return way.outcome.kernel is None or not is_changed


def _attend_compiled(call: Call) -> Tensor | None:
    """The way is chosen while tracing, from facts that neither rows nor lengths change, and becomes a constant."""
    router = active[-1]
    query, key, value = call.query, call.key, call.value
    way = _choose_while_tracing(
        router.fingerprint,
        query.device,
        query.dtype,
        (guard_scalar(query.shape[-1]), guard_scalar(value.shape[-1])),
        guard_scalar(query.shape[1] // key.shape[1]),
        tuple((mask.tensor.dtype, mask.tensor.requires_grad) for mask in call.masks),
        guard_scalar(call.dropout),
        call.causal,
        not call.causal or guard_scalar(query.shape[2] == key.shape[2]),
        guard_scalar(query.stride(-1) == 1)
        and guard_scalar(key.stride(-1) == 1)
        and guard_scalar(value.stride(-1) == 1),
        call.was_quadratic,
    )
    if way >= 0:
        return varlen.run(router.chooser.flash[way], call, None)
    if way == _AS_IT_WAS:
        return None
    return sdpa.run_repaired(call, None) if way == _REPAIRED else sdpa.run(call)


@torch.compiler.assume_constant_result
def _choose_while_tracing(
    fingerprint: str,  # only so that the compiler guards on it, and another model or setting is traced anew
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int],
    group: int,
    masks: tuple[tuple[torch.dtype, bool], ...],
    dropout: float,
    causal: bool,
    is_square: bool,
    is_adjacent: bool,
    was_quadratic: bool,
) -> int:
    """Choose for a miniature of the call. Gives the index of a flash-attn kernel, or one of the negative codes."""
    router, keys = active[-1], 8 if is_square else 16

    def blank(heads: int, length: int, size: int) -> Tensor:
        tensor = torch.zeros(1, heads, length, size, dtype=dtype, device=device)
        return tensor if is_adjacent else tensor.mT.contiguous().mT

    with aside(device):
        tensors = blank(2 * group, 8, sizes[0]), blank(2, keys, sizes[0]), blank(2, keys, sizes[1])
        blank_masks = tuple(
            Mask(torch.zeros(1, 1, 8, keys, dtype=kind, device=device, requires_grad=learns)) for kind, learns in masks
        )
        call = Call(*tensors, blank_masks, dropout, causal, None, was_quadratic)
        way = router.chooser.choose(call, compiled=True)
    router.journal.note(way.outcome, compiled=True)
    if way.kernel is not None:
        return router.chooser.flash.index(way.kernel)
    return _AS_IT_WAS if _is_as_it_was(way, call) else _REPAIRED if way.is_repaired else _FUSED
