"""Tries a kernel on a small attention of the kind at hand, forward and backward, before it gets the real one."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lit_efficient.core import log
from lit_efficient.core.aside import aside
from lit_efficient.core.attention import varlen
from lit_efficient.core.attention.call import Call, Window
from lit_efficient.core.attention.kernels import Kernel
from lit_efficient.core.attention.plan import Plan, Side
from lit_efficient.core.devices import is_out_of_memory

# bf16 rounding gives about 0.005, and one key too many in the window about 0.2.
_TOLERANCE = 0.03
_REACH = 9
_QUERY_LENGTHS, _KEY_LENGTHS = (150, 20, 7, 30), (70, 20, 1, 90)
_DENSE_LENGTH = 40


class Kind(NamedTuple):
    """What decides the code that a kernel runs."""

    dtype: torch.dtype
    head_size: int
    group: int
    is_dense: bool
    window: Window
    has_dropout: bool
    is_deterministic: bool


def kind_of(kernel: Kernel, call: Call, plan: Plan | None) -> Kind:
    return Kind(
        call.query.dtype,
        varlen.head_size(call),
        call.query.shape[1] // call.key.shape[1],
        varlen.is_dense(kernel, call, plan),
        Window(*(size and _REACH for size in varlen.kernel_window(call, plan))),
        call.dropout > 0,
        torch.are_deterministic_algorithms_enabled(),
    )


def failure(kernel: Kernel, kind: Kind, device: torch.device) -> str | None:
    """What went wrong, or ``None`` if outputs and gradients agree with the formula."""
    try:
        with aside(device), torch.enable_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            error = _error(kernel, kind, device)
    except Exception as raised:
        if is_out_of_memory(raised):
            raise
        return f"failed in a test call ({log.summary(raised)})"
    return None if error < _TOLERANCE else f"was wrong by {error:.0%} in a test call"


def _error(kernel: Kernel, kind: Kind, device: torch.device) -> float:
    query_lengths: tuple[int, ...]
    query_lengths, key_lengths = [(_DENSE_LENGTH,) * 2] * 2 if kind.is_dense else (_QUERY_LENGTHS, _KEY_LENGTHS)
    if not kernel.has_windows and kind.window.after is not None:
        key_lengths = query_lengths
    if kind.window.after is not None:  # as in a real plan, no query is left without keys
        query_lengths = tuple(map(min, query_lengths, [length + kind.window.after for length in key_lengths]))
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(query_lengths), 2 * kind.group)] * 2 + [(sum(key_lengths), 2)] * 2
    gradient, *inputs = (
        torch.randn(*shape, kind.head_size, generator=generator, device="cpu").to(kind.dtype) for shape in shapes
    )
    scale = 0.9 * kind.head_size**-0.5

    def through_kernel(dropout: float, incoming: Tensor | None) -> list[Tensor]:
        tensors = [each.to(device, copy=True).requires_grad_() for each in inputs]
        if kind.is_dense:
            query, key, value = (each.unflatten(0, (2, -1)) for each in tensors)
            output = kernel.dense(query, key, value, kind.window, scale, dropout).flatten(0, 1)
        else:
            sides = _side(query_lengths, device), _side(key_lengths, device)
            output = kernel.packed(tensors, *sides, kind.window, scale, dropout)
        return [
            output.detach(),
            *torch.autograd.grad(output, tensors, output.detach() if incoming is None else incoming.to(device)),
        ]

    if kind.has_dropout:
        # The output is linear in the values, so these agree only if backward has dropped what forward did.
        output, *_, of_values = (each.cpu().double() for each in through_kernel(0.5, None))
        if not (gap := abs(float((of_values * inputs[2]).sum() / output.square().sum()) - 1)) < _TOLERANCE:
            return gap
    exact = [each.double().requires_grad_() for each in inputs]
    pieces = zip(exact[0].split(query_lengths), exact[1].split(key_lengths), exact[2].split(key_lengths), strict=True)
    output = torch.cat([_by_formula(*piece, kind, scale) for piece in pieces])
    expected = [output.detach(), *torch.autograd.grad(output, exact, gradient.double())]
    pairs = zip(through_kernel(0.0, gradient), expected, strict=True)
    return float(torch.stack([(found.to(wanted) - wanted).norm() / wanted.norm() for found, wanted in pairs]).max())


def _side(lengths: tuple[int, ...], device: torch.device) -> Side:
    return Side(None, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device), max(lengths))


def _by_formula(query: Tensor, key: Tensor, value: Tensor, kind: Kind, scale: float) -> Tensor:
    key, value = key.repeat_interleave(kind.group, 1), value.repeat_interleave(kind.group, 1)
    sees = kind.window.mask(torch.arange(len(key) - len(query), len(key)), torch.arange(len(key)))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), value)
