"""Counts the matrix work of a real step, with torch's own formulas where it has them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from lit_efficient.compat import private
from lit_efficient.core import ambient


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    """Count the whole square of scores, causal or not, as model FLOPs are usually stated."""
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _in_sequences(query: Tensor, bounds: Tensor) -> int:
    return 4 * query[0].numel() * int(bounds.diff().long().square().sum())


def _grouped(left: Tensor, right: Tensor, *_: Any) -> int:
    return 2 * left.numel() * right.shape[-1] // (len(left) if left.ndim > right.ndim else 1)


def _recurrent(inputs: Tensor, *weights: Tensor) -> int:
    return 2 * math.prod(inputs.shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


# What torch does not count, or counts with the recomputation that a fused kernel does in its backward.
_FORMULAS: dict[str, Callable[..., int]] = {
    "addmm_": lambda _, left, right: 2 * left.numel() * right.shape[1],
    "grouped_product": _grouped,
    "_grouped_mm": _grouped,
    "varlen_attention": lambda query, key, value, bounds, *_: _in_sequences(query, bounds),
    "varlen_attention_backward": lambda tensors, bounds, *_: 2 * _in_sequences(tensors[1], bounds),
    "_flash_attention_forward": lambda query, key, value, bounds, *_: _in_sequences(query, bounds),
    "_flash_attention_backward": lambda _, query, *others: 2 * _in_sequences(query, others[4]),
    "_efficient_attention_forward": lambda query, *others: _in_sequences(query[0], others[3]),
    "_efficient_attention_backward": lambda _, query, *others: 2 * _in_sequences(query[0], others[4]),
    "_linear_pointwise": lambda rows, weight, *_: 2 * rows.numel() * len(weight),
    "mkldnn_rnn_layer": lambda *args: _recurrent(*args[:3]),
    "mkldnn_rnn_layer_backward": lambda *args: 2 * _recurrent(*args[:3]),
    "_cudnn_rnn": lambda inputs, weights, *_: _recurrent(inputs, *weights),
    "_cudnn_rnn_backward": lambda inputs, weights, *_: 2 * _recurrent(inputs, *weights),
}
for _kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"):
    _FORMULAS[f"_scaled_dot_product_{_kernel}"] = _attention
    _FORMULAS[f"_scaled_dot_product_{_kernel}_backward"] = lambda _, *args: 2 * _attention(*args)


class FlopCounter(private.PassiveMode):
    """Counts while ``is_counting()``. Recomputation, checks and trials are not the model's work, and never count.

    ``FlopCounterMode`` itself would change the step: it hooks every layer, and turns compiled code eager.
    """

    def __init__(self, is_counting: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self._is_counting = is_counting
        self._formulas = FlopCounterMode(display=False).flop_registry
        self.flops = 0
        self.score_bytes = 0
        """The size of the attention scores that were written out in full."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_recomputed = private.in_backward() and torch.is_grad_enabled()
        is_extra = is_recomputed or ambient.checks or ambient.trials
        if not (is_extra or private.is_higher_order(func)) and self._is_counting():
            self._count(func.overloadpacket, args, kwargs, result)
        return result

    def _count(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = operator.__name__
        try:
            if name in _FORMULAS:
                self.flops += _FORMULAS[name](*args)
            elif operator in self._formulas:
                self.flops += self._formulas[operator](*args, **kwargs, out_val=result)
            elif name in ("_softmax", "_safe_softmax") and result.ndim == 4 and result.shape[2] == result.shape[3]:
                self.score_bytes += result.nbytes
        except (AssertionError, RuntimeError, TypeError, ValueError):
            pass  # a tensor without plain sizes, such as a nested one, is no reason to end a run
