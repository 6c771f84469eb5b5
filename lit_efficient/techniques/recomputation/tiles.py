"""Runs the layers of a block that treat each token alone, such as its MLP, in tiles of positions."""

import math
from contextlib import suppress
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn

from lit_efficient.core import ambient
from lit_efficient.core.blocks import FEED_FORWARD_METHODS, layers_within
from lit_efficient.core.interception import Forward, intercept, own_forward
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Run
from lit_efficient.techniques.recomputation.cuts import position_cuts, tensors_of
from lit_efficient.techniques.recomputation.room import Means, means
from lit_efficient.techniques.recomputation.sliced_layer import Parts, SlicedLayer

_FEWEST_TOKENS = 128
# The activations of a tile, in multiples of the layer's whole input and output.
_SIZE_OF_A_TILE = 1.5


class Tiles:
    """Intercepts the per-token layers of one block, and runs them in tiles when the current ``Means`` says so."""

    def __init__(self, run: Run, name: str) -> None:
        self._run, self._name, self._is_bound = run, name, False
        self._layers: dict[str, SlicedLayer] = {}
        self.count = 0
        """The most tiles of a call so far."""

    def bind(self) -> None:
        if self._is_bound:
            return
        self._is_bound, block = True, self._run.module.get_submodule(self._name)
        for method in (each for each in FEED_FORWARD_METHODS if hasattr(type(block), each)):
            self._run.lasting.set(block, method, MethodType(self._in_tiles(block, getattr(type(block), method)), block))
        self._bind(self._name, block)

    def _in_tiles(self, block: nn.Module, method: Forward) -> Forward:
        @wraps(method)
        def call(own: nn.Module, *args: Any, **kwargs: Any) -> Any:
            forward = MethodType(method, own)
            is_plain = own is not block or torch.compiler.is_compiling() or ambient.checks
            return forward(*args, **kwargs) if is_plain else self._call(self._name, forward, forward, args, kwargs)

        return call

    def _bind(self, prefix: str, parent: nn.Module) -> None:
        for name, layer in layers_within(prefix, parent).items():
            is_composite = len(list(layer.parameters())) > 1 and any(True for _ in layer.children())
            if is_composite and not isinstance(layer, nn.MultiheadAttention):
                intercept(self._run.lasting, layer, Stage.TILING, partial(self._call, name, own_forward(layer)))
                self._bind(name, layer)

    def _call(self, name: str, bare: Forward, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (tilings := means[-1].tilings if means and means[-1].tiles else None) is None:
            return forward(*args, **kwargs)
        arguments, cuts = (args, kwargs), position_cuts((args, kwargs))
        tokens = math.prod(next(iter(tensors_of(arguments).values())).shape[:-1]) if cuts else 0
        if tokens < 2 * _FEWEST_TOKENS:
            return forward(*args, **kwargs)
        if name not in self._layers:
            self._layers[name] = SlicedLayer(self._run, name, "token")
        if (key := (name, *cuts, tokens)) not in tilings:
            tilings[key] = self._layers[name].slicing(bare, arguments, cuts, math.inf)
        if (found := tilings[key]) is not None:
            length, ratio = found.cut.count(arguments), min(found.row_bytes / found.boundary_bytes, tokens)
            count = min(math.ceil(ratio / _SIZE_OF_A_TILE), tokens // _FEWEST_TOKENS, length)
            self.count = max(self.count, count)
            with suppress(UnsuitableError):
                return self._layers[name].run(forward, arguments, found, Parts(even_sizes(length, count), Means(False)))
        return forward(*args, **kwargs)


def even_sizes(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]
