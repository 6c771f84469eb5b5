"""``GradientCaching``."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from typing_extensions import override

from lit_efficient.core import layers, private
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import Layers, describe, find_blocks, has_weights, layers_within, outer_layers
from lit_efficient.core.devices import traits
from lit_efficient.core.errors import size_or_auto
from lit_efficient.core.interception import Forward, handlers_of, intercept
from lit_efficient.core.order import Stage
from lit_efficient.techniques.recomputation.forward_state import Arguments
from lit_efficient.core.report import Applied
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.technique import STEPS, Report, Run, Technique
from lit_efficient.techniques.recomputation.cuts import MixesError, row_cuts
from lit_efficient.techniques.recomputation.independence import Independence
from lit_efficient.techniques.recomputation.sliced_layer import SlicedLayer
from lit_efficient.techniques.batching.slicing import SliceBudget, Slicer
from lit_efficient.core import limits

_TARGETS = "GradientCaching's `targets`"
# With no limit to go by: of the rows, and of the free memory.
_USUAL_SHARE, _SHARE_OF_FREE_MEMORY = 1 / 8, 1 / 4
_SHARE_OF_A_SLICE = 1 / 3
_LEAST_SAVING = 2


class GradientCaching(Technique):
    """Runs the outermost layers whose rows are independent in slices of rows, and recomputes them in backward.

    The step sees the whole batch, once. So any loss is exact, in-batch negatives too, at the memory of one slice.

    Example::

        Trainer(callbacks=[GradientCaching(size=16)])

    Args:
        size: The most rows in a slice. ``"auto"`` takes what fits ``memory_limit``, and without one an eighth.
        targets: Class names or name patterns of the layers. ``None`` finds them.
    """

    _stage = Stage.CACHING
    _in_evaluation = True

    def __init__(self, *, size: int | str = "auto", targets: str | list[str] | None = None) -> None:
        self.size: int | Literal["auto"] = size_or_auto("GradientCaching's `size`", size)
        self._patterns = layers.patterns(_TARGETS, targets)
        self.targets = targets

    @override
    def _apply(self, run: Run) -> Report:
        is_asked = self._origin != "strategy"
        if lockstep_of(run.trainer) is not None:
            return partial(self._nothing, "sharded ranks have to run as many passes") if is_asked else list
        named = None if self._patterns is None else find_blocks(_TARGETS, self._patterns, run.module)
        slicer = run.services[Slicer] = LayerSlicer(run, named, None if self.size == "auto" else self.size, is_asked)
        for name in STEPS:
            run.attachments.wrap(run.trainer.strategy, name, slicer.step)
        return partial(self._report, slicer)

    def _report(self, slicer: "LayerSlicer") -> list[tuple[str, str]]:
        if not slicer.sliced:
            return self._nothing(slicer.outcome()) if slicer.is_asked else []
        groups: dict[str, Layers] = {}
        for name, outcome in (slicer.sliced | slicer.passed_over).items():
            groups.setdefault(outcome, {})[name] = slicer.module.get_submodule(name)
        rows = [(describe(group) if len(group) > 1 else next(iter(group)), text) for text, group in groups.items()]
        shown = (Applied(*row) if row[1] in slicer.sliced.values() else row for row in rows)
        return [*shown, ("slices", f"error {slicer.error:.1e} against their rows together")]

    def _nothing(self, reason: str) -> list[tuple[str, str]]:
        self._warn_no_effect(reason)
        return [("layers", f"whole: {reason}")]


class LayerSlicer(Slicer):
    def __init__(self, run: Run, named: Layers | None, size: int | None, is_asked: bool) -> None:
        self._run, self.module, self._named, self._size, self.is_asked = run, run.module, named, size, is_asked
        self._device = run.trainer.strategy.root_device
        self._layers: dict[str, SlicedLayer] = {}
        self._budget: SliceBudget | None = None
        if is_asked and not run.memory_limits:
            room = _SHARE_OF_FREE_MEMORY * limits.free_memory(self._device) if size is None else math.inf
            self.room_for_checks = room
            self._budget = SliceBudget(room, keeps=False, share=_USUAL_SHARE if size is None else 1.0)
        self._is_inside, self._room_to_keep = False, 0.0
        self._calls = self._last_call = 0
        self._room_for_size = 0.0
        """The most that a slice of the user's size has needed."""
        self._why_off: str | None = None
        self.error = 0.0
        """The largest that a check has measured."""
        self.sliced: dict[str, str] = {}
        self.passed_over: dict[str, str] = {}
        """Of the last step, by layer."""

    @override
    @contextmanager
    def within(self, budget: SliceBudget | None) -> Iterator[None]:
        with Attachments() as attachments:
            attachments.set(self, "_budget", budget)
            yield

    @override
    def switch_off(self, reason: str) -> None:
        self._why_off = reason

    @override
    def outcome(self) -> str:
        if self.sliced:
            return "; ".join(f"{name}: {text}" for name, text in list(self.sliced.items())[:2])
        obstacles = [f"{name} is {text}" for name, text in self.passed_over.items()]
        return self._why_off or next(iter(obstacles), "the batch fits, or no layer has activations worth recomputing")

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.largest_slice, self.could_be_smaller, self.sliced, self.passed_over = 0.0, False, {}, {}
        if (budget := self._budget) is None or self._why_off is not None:
            return step(*args, **kwargs)
        # A slice is no faster for being larger than the device needs, while a kept one saves its recomputation.
        slice_room = min(budget.room, max(_SHARE_OF_A_SLICE * budget.room, traits(self._device).slice_bytes))
        slice_room = min(slice_room, self._room_for_size or math.inf) if budget.keeps else budget.room
        self._room_to_keep = budget.room - slice_room if budget.keeps and math.isfinite(budget.room) else 0.0
        self._calls, self._last_call = 0, self._calls
        with Attachments() as attachments:
            self._attach(
                attachments, self._named or outer_layers(self.module), SliceBudget(slice_room, share=budget.share)
            )
            return step(*args, **kwargs)

    def _attach(self, attachments: Attachments, chosen: Layers, budget: SliceBudget) -> None:
        for name, layer in chosen.items():
            if Stage.SLICING not in handlers_of(layer) and (_has_activations(layer) or name in (self._named or ())):
                intercept(attachments, layer, Stage.SLICING, partial(self._call, name, budget))

    def _call(self, name: str, budget: SliceBudget, forward: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_inside or private.in_backward():
            return forward(*args, **kwargs)
        if (
            private.saved_tensors_are_hooked()
            or private.inside_function_transform()
            or private.inside_custom_function()
        ):
            return forward(*args, **kwargs)
        if name not in self._layers:
            self._layers[name] = SlicedLayer(self._run.trainer, self.module, name, of_batch=True)
        layer, arguments = self._layers[name], (args, kwargs)
        with Attachments() as attachments, suppress(MixesError):
            attachments.set(self, "_is_inside", True)
            found = layer.independence(forward, arguments, row_cuts(arguments), self.room_for_checks)
            if found and (found.row_bytes >= _LEAST_SAVING * found.boundary_bytes or name in (self._named or ())):
                return self._in_slices(layer, forward, arguments, found, budget)
        if layer.obstacle is not None:
            self.passed_over[name] = f"whole, as {layer.obstacle}"
        with Attachments() as attachments:
            self._attach(attachments, layers_within(name, layer.layer), budget)
            return forward(*args, **kwargs)

    def _in_slices(
        self, layer: SlicedLayer, forward: Forward, arguments: Arguments, found: Independence, budget: SliceBudget
    ) -> Any:
        rows, growth = found.cut.count(arguments), found.cut.values_in_a_row(arguments) / found.values_in_a_row
        row_bytes = max(1.0, found.row_bytes * max(growth, growth**2))  # attention may be quadratic
        keeps_activations = torch.is_grad_enabled() and any(each.requires_grad for each in layer.layer.parameters())
        if self._size is not None:
            self._room_for_size = max(self._room_for_size, found.fixed_bytes + (self._size + 0.5) * row_bytes)
        fitting = min((budget.room - found.fixed_bytes) / row_bytes, self._size or rows, budget.share * rows)
        count = math.ceil(rows / max(1, int(fitting)))
        sizes = [rows // count + (index < rows % count) for index in range(count)]
        kept = min(count, int(self._room_to_keep / (row_bytes * sizes[0]))) if torch.is_grad_enabled() else count
        self._room_to_keep -= kept * sizes[0] * row_bytes * torch.is_grad_enabled()
        self._calls += torch.is_grad_enabled()
        if self._calls == self._last_call and not self._run.memory_limits and count > 1:
            kept = max(kept, 1)  # backward starts with it, so keeping it takes no more than recomputing it would
        self.largest_slice = max(self.largest_slice, found.fixed_bytes + sizes[0] * row_bytes)
        self.could_be_smaller |= sizes[0] > 1
        output = layer.run(forward, arguments, found, sizes, kept)
        again = f", {count - kept} of {count} recomputed" * keeps_activations
        self.sliced[layer.name] = f"{rows} rows in slices of {sizes[0]}{again}"
        self.error = max(self.error, found.error)
        return output


def _has_activations(layer: nn.Module) -> bool:
    """A single operation keeps nothing but its inputs."""
    is_torchs = type(layer).__module__.startswith("torch.") and not isinstance(layer, nn.RNNBase)
    is_single = getattr(type(layer), "is_one_operation", False) or (
        is_torchs and not any(True for _ in layer.children())
    )
    return has_weights(layer) and not is_single
