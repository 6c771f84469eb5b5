"""The tiled policy: inside a checkpointed block, the layers that treat each token alone run in tiles of positions."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lit_efficient.core import ambient
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import layers_within
from lit_efficient.core.interception import Forward, intercept
from lit_efficient.core.order import Stage
from lit_efficient.techniques.recomputation.cuts import MixesError, position_cuts, tensors_of
from lit_efficient.techniques.recomputation.sliced_layer import SlicedLayer

# Where torch's and BERT's blocks, which have no layer for it, compute their feed-forward part.
_METHODS = ("_ff_block", "feed_forward_chunk")
_FEWEST_TOKENS = 128
# The activations of a tile, in multiples of the layer's whole input and output.
_SIZE_OF_A_TILE = 1.5

_is_inside: list[bool] = []


class Tiles:
    """For one block."""

    def __init__(self, trainer: Trainer, module: LightningModule, name: str) -> None:
        self._name, self._block = name, module.get_submodule(name)
        self._new = partial(SlicedLayer, trainer, module, of_batch=False)
        self._layers: dict[str, SlicedLayer] = {}
        self.count = 0
        """The most tiles of a call so far."""

    def attach(self, attachments: Attachments) -> None:
        for method in (each for each in _METHODS if hasattr(self._block, each)):
            attachments.set(self._block, method, self._in_tiles(getattr(self._block, method)))
        self._attach(attachments, self._name, self._block)

    def _in_tiles(self, method: Forward) -> Forward:
        return wraps(method)(lambda *args, **kwargs: self._call(self._name, method, args, kwargs))

    def _attach(self, attachments: Attachments, prefix: str, parent: nn.Module) -> None:
        for name, layer in layers_within(prefix, parent).items():
            if len(list(layer.parameters())) > 1 and any(True for _ in layer.children()):
                intercept(attachments, layer, Stage.TILING, partial(self._call, name))
                self._attach(attachments, name, layer)

    def _call(self, name: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        arguments, cuts = (args, kwargs), position_cuts((args, kwargs))
        tokens = math.prod(next(iter(tensors_of(arguments).values())).shape[:-1]) if cuts else 0
        if tokens < 2 * _FEWEST_TOKENS or _is_inside:
            return forward(*args, **kwargs)
        if name not in self._layers:
            self._layers[name] = self._new(name)
        with suppress(MixesError), ambient.entered(_inside_a_tile):
            found = self._layers[name].independence(forward, arguments, cuts, math.inf)
            if found is not None:
                length, ratio = found.cut.count(arguments), found.row_bytes / found.boundary_bytes
                count = min(math.ceil(ratio / _SIZE_OF_A_TILE), tokens // _FEWEST_TOKENS, length)
                sizes = [length // count + (index < length % count) for index in range(count)]
                self.count = max(self.count, count)
                return self._layers[name].run(forward, arguments, found, sizes, 0)
        return forward(*args, **kwargs)


@contextmanager
def _inside_a_tile() -> Iterator[None]:
    _is_inside.append(True)
    try:
        yield
    finally:
        _is_inside.pop()
