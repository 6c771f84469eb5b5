"""The calls that a step makes of its outermost layers, which show a real step outgrowing its trials in time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.core import ambient, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import outer_layers
from lit_efficient.core.interception import Forward, intercept
from lit_efficient.core.order import Stage

Call = tuple[str, bool]
"""A layer's name, and whether gradients are on."""
Workload = Mapping[Call, float]
"""The values that go in: summed over the calls that keep activations, and else of the largest call."""


class OutgrownError(BaseException):
    """The step is about to do more than its memory was predicted for. Not an ``Exception``, which it might catch."""


@contextmanager
def watching(module: nn.Module, most: Workload | None = None) -> Iterator[Workload]:
    """Raises ``OutgrownError`` before a call that ``most`` does not cover."""
    seen: dict[Call, float] = {}
    inside: list[str] = []

    def call(name: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or inside or private.in_backward():
            return forward(*args, **kwargs)
        with private.unseen_by_modes():
            tensors = [each for each in tree.leaves((args, kwargs)).values() if type(each) is Tensor]
            # Of the first tensor and of images: masks grow faster than the memory that they stand for.
            values = sum(
                each.numel() for at, each in enumerate(tensors) if not at or (each.ndim > 3 and each.shape[1] > 1)
            )
        key = name, torch.is_grad_enabled()
        seen[key] = seen.get(key, 0) + values if key[1] else max(seen.get(key, 0), values)
        if most is not None and seen[key] > most.get(key, -1) and ambient.can_be_undone[-1]:
            raise OutgrownError(key)
        inside.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            inside.pop()

    with Attachments() as attachments:
        for name, layer in outer_layers(module).items():
            intercept(attachments, layer, Stage.METERING, partial(call, name))
        yield seen
