"""Runs the outermost layers whose rows are independent in slices of rows, each as large as the room allows.

Where a layer mixes its rows, keeps state or holds a hook of the user's, the search goes on inside it.
"""

import math
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from torch import nn

from lit_efficient.compat import private
from lit_efficient.core import ambient, limits, steps, tree
from lit_efficient.core.blocks import Layers, has_weights, layers_within
from lit_efficient.core.devices import traits
from lit_efficient.core.interception import Arguments, Forward, intercept, own_forward
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Run
from lit_efficient.techniques.loss.head import Head
from lit_efficient.techniques.recomputation.cuts import row_cuts
from lit_efficient.techniques.recomputation.room import CountedRoom, Means, means
from lit_efficient.techniques.recomputation.sliced_layer import Parts, SlicedLayer, Slicing
from lit_efficient.techniques.recomputation.tiles import even_sizes

# With no limit to go by: of the rows, and of the free memory.
_USUAL_SHARE, _SHARE_OF_FREE_MEMORY = 1 / 8, 1 / 4
_LEAST_SAVING = 2


class Slicer:
    """Intercepts a run's layers, and slices their calls when the current ``Means`` says so, or if ``is_asked``."""

    def __init__(self, run: Run) -> None:
        self._run, self._device = run, run.trainer.strategy.root_device
        self.is_asked = False
        self.size: int | None = None
        self.named: Layers | None = None
        self._layers: dict[str, SlicedLayer | None] = {}
        self._outer_rows: list[int] = []
        self._free: float | None = None
        self.error = 0.0
        """The largest error that a check has measured between slices and the whole call."""
        self.sliced: dict[str, str] = {}
        self.passed_over: dict[str, str] = {}
        """``sliced`` and ``passed_over`` say for the report how each layer has last run."""

    def bind(self, chosen: Layers) -> None:
        for name, layer in chosen.items():
            if name not in self._layers and (has_activations(layer) or name in (self.named or ())):
                self._layers[name] = None
                intercept(self._run.lasting, layer, Stage.SLICING, partial(self._call, name, layer))

    def _call(self, name: str, layer: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
        share = means[-1].slice_share if means else None
        if (share is None and not self.is_asked) or ambient.slices or not steps.running or private.in_backward():
            return forward(*args, **kwargs)
        if private.saved_tensors_are_hooked() or private.is_transformed():
            return forward(*args, **kwargs)
        sliced = self._layers[name] = self._layers[name] or SlicedLayer(self._run, name, "row")
        room, is_named = steps.running[-1].room, name in (self.named or ())
        cuts = row_cuts((args, kwargs))
        if is_named or not self.ends_in_a_head(layer):
            found = sliced.slicing(own_forward(layer), (args, kwargs), cuts, room.total)
            if found and (found.row_bytes >= _LEAST_SAVING * found.boundary_bytes or is_named):
                with suppress(UnsuitableError):
                    return self._in_slices(sliced, forward, (args, kwargs), found, 0.5 if share is None else share)
        if sliced.obstacle is not None:
            self.passed_over[name] = f"whole, as {sliced.obstacle}"
        self.bind(layers_within(name, layer))
        with ambient.pushed(self._outer_rows, cuts[0].count((args, kwargs))) if cuts else nullcontext():
            return forward(*args, **kwargs)

    def ends_in_a_head(self, layer: nn.Module) -> bool:
        """Whether the layer ends in a wide output head. Slices would join its logits, which could stay deferred."""
        linear = [each for each in private.layers_of(layer) if isinstance(each, nn.Linear)]
        heads: list[Head] = [each for each in self._run.services.get(Head, []) if each.layer in linear]
        found = (each for each in heads if each.layer is linear[-1] or each.tokens_in_a_chunk or "head" in each.name)
        return any(each.layer.out_features > each.layer.in_features for each in found)

    def _in_slices(
        self, layer: SlicedLayer, forward: Forward, arguments: Arguments, found: Slicing, share: float
    ) -> Any:
        rows, row_bytes = found.cut.count(arguments), found.bytes_of_a_row(arguments)
        room = (
            own
            if isinstance(own := steps.running[-1].room, CountedRoom) and (means or self._run.memory_limits)
            else None
        )
        # The outputs exist twice while they are joined, and their gradients do so in backward.
        boundary = 2 * rows * found.boundary_bytes * found.cut.values_in_a_row(arguments) / found.values_in_a_row
        if room is not None:
            free = room.free - boundary - found.fixed_bytes
            # A slice is no faster for being larger than the device needs, and smaller ones are dropped more finely.
            fitting = min(share * free, max(free / 3, traits(self._device).slice_bytes)) / row_bytes
        else:
            self._free = free = self._free or _SHARE_OF_FREE_MEMORY * limits.free_memory(self._device)
            fitting = rows if self.size else min(free / row_bytes, _USUAL_SHARE * rows)
        # An inner layer may take each token of the batch's rows as a row.
        most = self.size * max(1, rows // min(self._outer_rows, default=rows)) if self.size else rows
        count = math.ceil(rows / max(1, int(min(fitting, most))))
        sizes, is_too_large = even_sizes(rows, count), room is not None and (row_bytes > free or share == 0)
        recomputes = is_too_large and bool(means) and means[-1].recomputes
        inside = Means(recomputes, at_once=True, tiles=is_too_large, tilings={})
        # Backward starts with the last slice, so keeping that takes no more than recomputing it would.
        kept, holding = int(room is None and count > 1), None if self.is_asked and self.size else room
        output = layer.run(forward, arguments, found, Parts(sizes, inside, kept, holding))
        if room is not None:
            room.reserve_for_backward(min(room.free, found.fixed_bytes + sizes[0] * row_bytes + boundary / 2))
        is_recomputed = not holding and any(each.requires_grad for each in tree.tensors(output))
        self.sliced[layer.name] = f"{rows} rows in slices of {sizes[0]}" + ", recomputed" * is_recomputed
        self.error = max(self.error, found.error)
        return output


def has_activations(layer: nn.Module) -> bool:
    """Whether a layer keeps activations worth recomputing. A single operation keeps nothing but its inputs."""
    is_torchs = type(layer).__module__.startswith("torch.") and not isinstance(layer, nn.RNNBase)
    is_single = getattr(type(layer), "is_one_operation", False) or isinstance(layer, nn.MultiheadAttention)
    return has_weights(layer) and not (is_single or (is_torchs and not any(True for _ in layer.children())))
