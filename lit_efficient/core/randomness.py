"""Turns randomness off without leaving training mode, which BatchNorm and the user's own branches depend on."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

_DROPOUTS = {
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
    torch.dropout,
    torch.dropout_,
    torch.feature_dropout,
    torch.alpha_dropout,
}
_DROPOUT_RATE_POSITION = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_UNIFORM = {torch.rand, torch.rand_like}
_NORMAL = {torch.randn, torch.randn_like}
_OTHER_DRAWS = {Tensor.uniform_, Tensor.normal_, torch.normal, torch.randint, torch.randint_like}
_OTHER_DRAWS |= {Tensor.bernoulli_, Tensor.bernoulli, torch.bernoulli}
_STRIDES = (0.6180339887, 0.7548776662, 0.5698402910, 0.8191725134)


class NoRandomness(TorchFunctionMode):
    """A mode for comparisons: dropout passes its input through, and draws give one fixed pattern for every row.

    A row then meets the same "noise" in a whole batch and in any micro-batch. Draws that this does not know
    (``randperm``, ``multinomial``) stay random, and so fail a comparison.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _RANDOM:
            return func(*args, **kwargs)
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is dropout_rate:
            return 0.0
        if func is F.rrelu:
            kwargs = {**kwargs, "training": False}
        elif func in _DROPOUT_RATE_POSITION:
            position = _DROPOUT_RATE_POSITION[func]
            if len(args) > position:
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        elif func in _RECURRENT:
            args = tuple(0.0 if isinstance(arg, float) else arg for arg in args)  # the rate is the only float
        elif (draw := _draw_for(func, args, kwargs)) is not None:
            with torch.random.fork_rng(devices=[]):
                result = func(*args, **kwargs)
            with torch.no_grad():
                return result.copy_(draw(_pattern(result)))
        return func(*args, **kwargs)


def dropout_rate(input: Tensor, rate: float) -> float:
    """``rate``, or 0 while randomness is off: for kernels that drop out by themselves, where no mode sees it."""
    return handle_torch_function(dropout_rate, (input,), input, rate) if has_torch_function((input,)) else rate


_RANDOM = {*_DROPOUTS, *_DROPOUT_RATE_POSITION, *_RECURRENT, *_UNIFORM, *_NORMAL, *_OTHER_DRAWS, F.rrelu, dropout_rate}


def is_off(tensor: Tensor) -> bool:
    """Whether the running step, of which ``tensor`` is a part, is one whose result will be compared."""
    return dropout_rate(tensor, 1.0) == 0


def _draw_for(func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[Tensor], Tensor] | None:
    """How to turn uniform numbers into what ``func`` draws, if it is a known draw."""

    def argument(position: int, name: str, default: Any) -> Any:
        return args[position] if len(args) > position else kwargs.get(name, default)

    if func in _UNIFORM:
        return lambda uniform: uniform
    if func in _NORMAL:
        return _normal
    if func is Tensor.uniform_:
        low, high = argument(1, "from", 0.0), argument(2, "to", 1.0)
        return lambda uniform: low + (high - low) * uniform
    if func is Tensor.normal_:
        return lambda uniform: argument(1, "mean", 0.0) + argument(2, "std", 1.0) * _normal(uniform)
    if func is torch.normal:
        return lambda uniform: argument(0, "mean", 0.0) + argument(1, "std", 1.0) * _normal(uniform)
    if func is Tensor.bernoulli_:
        return lambda uniform: uniform < argument(1, "p", 0.5)
    if func in (torch.bernoulli, Tensor.bernoulli):
        return lambda uniform: uniform < argument(1, "p", argument(0, "input", None))
    if func in (torch.randint, torch.randint_like):
        bounds = [arg for arg in args if isinstance(arg, int)]
        high = kwargs["high"] if "high" in kwargs else bounds.pop() if bounds else 1
        low = bounds[0] if bounds else kwargs.get("low", 0)
        return lambda uniform: (low + (high - low) * uniform).floor()
    return None


def _pattern(like: Tensor) -> Tensor:
    """Numbers spread over (0, 1) that depend on neither the row nor any size."""
    # Below every usual keep rate, so that stochastic depth keeps its branch.
    phase = torch.full((), 0.45, device=like.device)
    for axis in range(1, like.ndim):
        steps = torch.arange(like.shape[axis], device=like.device) * _STRIDES[axis % len(_STRIDES)]
        phase = phase + steps.frac().view(-1, *[1] * (like.ndim - axis - 1))
    return phase.frac().clamp(1e-3, 1 - 1e-3)


def _normal(uniform: Tensor) -> Tensor:
    return math.sqrt(2) * torch.erfinv(2 * uniform - 1)
