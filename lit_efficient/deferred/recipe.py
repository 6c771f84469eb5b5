"""Records how to compute a whole padded tensor later, just as the step would have computed it now.

A recipe is one call, whose operands may be the results of other recipes. It holds no packed values, so a chain of them
costs next to no memory. It owns its small operands, and notices when a large one has changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.core.errors import DeferredError
from lit_efficient.core.probe import Probe
from lit_efficient.core.tables import SMALL_TENSOR

Source = Callable[[str], None]
"""A callback that tells a layer which operation has needed its whole result, so that it runs plainly from then on."""


def refusal(what: str, technique: str = "SequencePacking") -> DeferredError:
    return DeferredError(
        f"{technique} cannot serve this step: {what}. Give the strategy `exclude: [{technique}]`, or remove that "
        "callback if you have listed it."
    )


def stale(technique: str = "SequencePacking") -> DeferredError:
    return refusal("a layer's weights or inputs were changed before its result was read", technique)


class Held:
    """A plain tensor that a recipe needs later. It is copied if that is cheap or safer, and else watched for writes."""

    def __init__(self, tensor: Tensor, technique: str = "SequencePacking", *, copies: bool = False) -> None:
        is_weight = isinstance(tensor, nn.Parameter)
        # Without gradients weights are commonly swapped for their averages, and inference tensors have no version.
        copies |= tensor.numel() <= SMALL_TENSOR or tensor.is_inference() or (is_weight and not torch.is_grad_enabled())
        self.tensor, self._technique = tensor.clone() if copies else tensor, technique
        self._version = private.version(self.tensor)
        self._probe = Probe([tensor]) if is_weight and not copies else None
        self._values = None if self._probe is None else self._probe.read()

    def is_stale(self) -> Tensor | bool:
        """Whether the tensor has changed. For a weight this may be a flag on the device, so the host need not wait."""
        if private.version(self.tensor) != self._version:
            return True
        return self._probe is not None and self._values is not None and self._probe.differs(self._values)

    def get(self) -> Tensor:
        if self.is_stale():
            raise stale(self._technique)
        return self.tensor


@dataclass(frozen=True, slots=True)
class View:
    """A deferred operand: the result of a recipe, seen with the shape, strides and offset of ``like``."""

    recipe: "Recipe"
    like: Tensor
    is_detached: bool = False

    def of(self, value: Tensor) -> Tensor:
        return view_of(value.detach() if self.is_detached else value, self.recipe.like, self.like)


def view_of(value: Tensor, own: Tensor, like: Tensor) -> Tensor:
    """Apply to ``value``, which has the shape of ``own``, the view that leads from ``own`` to ``like``."""
    if like is own:
        return value
    flat = value.permute(memory_order(own)).contiguous()
    return flat.as_strided(like.shape, like.stride(), flat.storage_offset() + like.storage_offset())


def memory_order(like: Tensor) -> list[int]:
    """The axes, the outermost in memory first."""
    return sorted(range(like.ndim), key=like.stride, reverse=True)


class Modes:
    """Remembers the gradient mode, inference mode and autocast, so that a later call can run under the same."""

    def __init__(self, device: torch.device) -> None:
        self._is_inference, self._has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._keys, kind = private.excluded_dispatch_keys(), device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False

    @contextmanager
    def entered(self) -> Iterator[None]:
        with (
            torch.inference_mode(self._is_inference),
            private.as_ordinary_code(self._keys),
            torch.set_grad_enabled(self._has_gradients),
            torch.autocast(*self._autocast),
        ):
            yield


class Call:
    """A call of ``func`` that is saved, with its modes, to be made later. ``Held`` and ``View`` replace its tensors.

    ``weights`` are those that ``func`` reads by itself. It then takes stand-ins for them as a first argument.
    """

    def __init__(
        self, func: Callable[..., Any], arguments: Any, device: torch.device, weights: Sequence[Tensor] | None = None
    ) -> None:
        self._func, self._arguments, self._weights, self.device = func, arguments, weights, device
        self.operands: list[Held | View] = tree.found_in(arguments, (Held, View))
        self.modes = Modes(device)

    def inputs(self) -> list[Tensor]:
        """Return the call's input tensors and weights, computing those that are themselves recipes."""
        own = [each.get() if isinstance(each, Held) else each.recipe.value() for each in self.operands]
        return [*own, *(self._weights or ())]

    def run(self, inputs: Sequence[Tensor], **more: Any) -> Any:
        """Make the call on ``inputs()``, or on stand-ins for those."""
        given = iter(inputs)
        with self.modes.entered():
            args, kwargs = tree.mapped(
                lambda each: each.of(next(given)) if isinstance(each, View) else next(given),
                self._arguments,
                (Held, View),
            )
            return self._func(*([] if self._weights is None else [list(given)]), *args, **kwargs, **more)

    def handles(self) -> list[Tensor | None]:
        """What stands for each of ``inputs()`` in the autograd graph, without computing anything."""
        own = [each.tensor if isinstance(each, Held) else each.recipe.handle for each in self.operands]
        return [*own, *(self._weights or ())]


class Recipe:
    """Computes one whole tensor on demand, by making ``call``. ``pick`` takes it out of what the call returns."""

    def __init__(
        self, call: Call, like: Tensor, sources: tuple[Source, ...] = (), pick: Callable[[Any], Tensor] | None = None
    ) -> None:
        self._call: Call | None = call
        self._pick, self.like, self.modes = pick, like, call.modes
        self._value: Tensor | None = None
        self.sources = dict.fromkeys(sources)
        """The callbacks of all layers that have to run padded to compute it, those of its operands included."""
        for each in call.operands:
            self.sources |= each.recipe.sources if isinstance(each, View) else {}
        self.handle: Tensor | None = None
        """A tensor without data that stands for it in the autograd graph, for uses that bypass the rules."""

    def connect(self) -> "Recipe":
        assert self._call is not None
        self.handle = _Recomputed.apply(self._call, self._pick, self.like, *self._call.handles())
        return self

    def set(self, value: Tensor) -> "Recipe":
        self._value, self._call = value, None
        return self

    def value(self) -> Tensor:
        pending = [self]  # not by recursion, since a chain is as long as the model is deep
        while pending:
            call = pending[-1]._call
            missing = (
                [each.recipe for each in call.operands if isinstance(each, View) and each.recipe._call] if call else []
            )
            if missing:
                pending += missing
            elif (recipe := pending.pop())._call is not None and call is not None:
                result = call.run(call.inputs())
                recipe.set(result if recipe._pick is None else recipe._pick(result))
        assert self._value is not None
        return self._value


class _Recomputed(torch.autograd.Function):
    """A recipe's autograd node, which takes no memory. If a gradient reaches it, it makes the padded call for that."""

    @staticmethod
    def forward(ctx: Any, call: Call, pick: Any, like: Tensor, *handles: Tensor | None) -> Tensor:
        ctx.call, ctx.pick = call, pick
        return torch.empty_strided(like.shape, [0] * like.ndim, dtype=like.dtype, device=call.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.call.modes.entered():
            # Views, at which the search for gradients ends.
            inputs = [each.view_as(each) if each.requires_grad else each for each in ctx.call.inputs()]
            output = ctx.call.run(inputs)
            output = output if ctx.pick is None else ctx.pick(output)
        return None, None, None, *gradients_of(output, inputs, gradient)


def gradients_of(output: Tensor, inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor | None]:
    """The gradients of ``inputs``, for use in an autograd function's backward. Second derivatives work through it."""
    trained = [each for each in inputs if each.requires_grad]
    options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
    found = iter(torch.autograd.grad(output, trained, gradient, **options))
    return [next(found) if each.requires_grad else None for each in inputs]
