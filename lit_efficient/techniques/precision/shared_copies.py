"""Has the calls of a layer that a step makes again and again share one 16-bit copy of each weight.

Lightning switches autocast's cache off, since an entry goes stale, or comes from a pass without gradients. Here each
call casts anew, into the same memory, so that backward keeps one copy and not one for each call.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, tree
from lit_efficient.core.interception import Forward, intercept
from lit_efficient.core.order import Stage

_PRODUCTS = {F.linear, F.conv1d, F.conv2d, F.conv3d, torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.mm}
_CELLS = {torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell}
_FEWEST_CALLS = 3


class SharedCopies:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._repeated: list[nn.Module] | None = None
        """The layers that a step calls many times, which are known after the first step."""

    @contextmanager
    def during_step(self) -> Iterator[None]:
        calls, casts, layers = Counter[nn.Module](), _Casts(), self._repeated
        if layers is None:
            layers = [each for each in self._module.modules() if any(map(_is_matrix, each.parameters(recurse=False)))]
        with Attachments() as attachments:
            for layer in layers if not ambient.graphs else ():
                intercept(attachments, layer, Stage.CASTING, partial(self._call, layer, calls, casts), always=True)
            yield
        if self._repeated is None:
            self._repeated = [layer for layer, count in calls.items() if count >= _FEWEST_CALLS]

    def _call(
        self, layer: nn.Module, calls: Counter[nn.Module], casts: "_Casts", forward: Forward, args: Any, kwargs: Any
    ) -> Any:
        if (
            torch.compiler.is_compiling()
            or ambient.checks
            or not torch.is_grad_enabled()
            or private.saved_tensors_are_hooked()
        ):
            return forward(*args, **kwargs)
        calls[layer] += 1
        if private.inside_function_transform() or (self._repeated is None and calls[layer] == 1):
            return forward(*args, **kwargs)
        with casts:
            return forward(*args, **kwargs)


class _Casts(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[tuple[int, int, torch.dtype], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS or func in _CELLS:
            weights = {path: each for path, each in tree.leaves(args).items() if _is_matrix(each)}
            args = tree.replace(args, {path: self._cast(weight) for path, weight in weights.items()})
        return func(*args, **(kwargs or {}))

    def _cast(self, weight: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(weight.device.type):
            return weight
        key = id(weight), private.version(weight), torch.get_autocast_dtype(weight.device.type)
        if key not in self._copies:
            self._copies[key] = torch.empty_like(weight, dtype=key[2])
        return _CastInto.apply(weight, self._copies[key])


class _CastInto(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.data.copy_(weight).data  # through `data`, or earlier calls would find their tensor changed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None


def _is_matrix(value: object) -> bool:
    return type(value) is nn.Parameter and value.dtype == torch.float32 and value.ndim > 1
