"""Checks, on a few rows of a real call, that a layer gives each row the same output and gradient alone."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lit_efficient.core import ambient, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.generators import generator_states
from lit_efficient.core.interception import Forward
from lit_efficient.core.recomputation.forward_state import Arguments
from lit_efficient.core.tf32 import without_tf32
from lit_efficient.slicing.cuts import Axes, Cut, MixesError, find_axes, join, tensors_of, without_caches
from lit_efficient.trials import trial
from lit_efficient.trials.attributes import Holdings
from lit_efficient.trials.gradients import Sketch, distances, length, relative_error, sketch
from lit_efficient.trials.meter import Kind, MemoryMeter, bytes_of
from lit_efficient.trials.randomness import NoRandomness
from lit_efficient.trials.row_mixing import watching_rows
from lit_efficient.trials.snapshot import Snapshot

# For outputs and for each gradient, in which rounding can tip a ReLU.
_TOLERANCES, _TOLERANCES_IN_16_BITS = (1e-4, 2e-3), (2e-2, 2e-1)
# One row alone needs no padding mask, and so may take a leaner path than several.
_SEVERAL_ROWS_ALLOWANCE = 1.1


@dataclass(frozen=True)
class Independence:
    """What a check has shown of a layer."""

    cut: Cut
    axes: Axes
    error: float
    first_writes: frozenset[str]
    """What only its first call writes, such as a table of positions."""
    values_in_a_row: int
    fixed_bytes: float
    row_bytes: float
    """At the peak of forward and backward."""
    boundary_bytes: float
    """Of a row's inputs and outputs, which slices keep."""


def check_independence(
    trainer: Trainer,
    module: LightningModule,
    layer: nn.Module,
    forward: Forward,
    given: Arguments,
    cut: Cut,
    room: float,
) -> Independence:
    """Raises ``MixesError``. It leaves no trace, in the module or in a graph that is being recorded."""
    hooked = private.saved_tensors_are_hooked()
    with (
        trial.trial(trainer, module) as state,
        saved_tensors_hooks(Tensor.detach, Tensor.detach) if hooked else nullcontext(),
        ambient.entered(partial(ambient.rows_in_play, None)),
        without_tf32(),
        NoRandomness(),
        Attachments() as attachments,
    ):
        attachments.set(module, "log", refuse_log)
        # Copies, so that no hook of DDP's or the user's sees these gradients.
        weights = {
            name: each.detach().requires_grad_() for name, each in layer.named_parameters() if each.requires_grad
        }
        generators, check = generator_states(), _Check(module, forward, given, cut, weights)
        found = trial.with_tensors(layer, weights, partial(check.run, room))
        if state.has_seen_writes:
            raise MixesError("it writes to a weight or a large buffer")
        if generator_states() != generators:
            raise MixesError("it draws random numbers that do not belong to one row")
        return found


def refuse_log(*args: Any, **kwargs: Any) -> None:
    raise MixesError("it logs")


class _Check:
    def __init__(
        self, module: LightningModule, forward: Forward, given: Arguments, cut: Cut, weights: dict[str, Tensor]
    ) -> None:
        self._module, self._forward, self._given, self._cut, self._weights = module, forward, given, cut, weights
        self._device = next(iter(tensors_of(given).values())).device

    def run(self, room: float) -> Independence:
        last, before = self._cut.count(self._given) - 1, Snapshot(self._module, self._module.device, with_written=False)
        with MemoryMeter(self._device, None, self._weights.values()) as meter:
            one, injected = self._gradients([0], self._call, torch.zeros_like, _lengths)
        if any(injected.values()):
            raise MixesError("it adds a gradient of its own, as a balancing loss does")
        fixed, timeline = float(meter.timeline[:, Kind.CONSTANT].max()), meter.timeline
        row_bytes = _SEVERAL_ROWS_ALLOWANCE * float((timeline.sum(1) - timeline[:, Kind.CONSTANT]).max())
        first_writes, after = (
            frozenset(before.changes()),
            Snapshot(self._module, self._module.device, with_written=False),
        )

        rows = list(dict.fromkeys([0, last // 2, last] if fixed + 3 * row_bytes <= room else [0, last]))
        with torch.set_grad_enabled(torch.is_grad_enabled() and fixed + len(rows) * row_bytes <= room):
            whole, expected = self._gradients(rows, self._call_watched, _pattern, sketch)
            axes = find_axes(one, whole, len(rows))
            sliced, found = self._gradients(rows, partial(self._call_in_slices, axes), _pattern, sketch)
        if changes := list(after.changes()):
            raise MixesError(f"it changes {changes[0]}")
        error = _compare(sliced, whole, found, expected)
        inputs = [each for each in tensors_of(self._cut.sample(self._given, [0])).values() if each.requires_grad]
        boundary = bytes_of([*inputs, *tensors_of(one).values()], self._device)
        values = self._cut.values_in_a_row(self._given)
        return Independence(self._cut, axes, error, first_writes, values, fixed, row_bytes, boundary)

    def _call(self, arguments: Arguments) -> Any:
        held, versions = Holdings().add({"": arguments}), list(map(private.version, tensors_of(arguments).values()))
        output = self._forward(*arguments[0], **arguments[1])
        if any(held.changes()) or versions != list(map(private.version, tensors_of(arguments).values())):
            raise MixesError("it changes its arguments")
        return output

    def _call_watched(self, arguments: Arguments) -> Any:
        with watching_rows((tree.get(arguments, path), dim) for path, dim in self._cut.dims) as mixing:
            output = self._call(arguments)
        if mixing.found is not None:
            raise MixesError(mixing.found)
        return output

    def _call_in_slices(self, axes: Axes, arguments: Arguments) -> Any:
        sizes = [1, self._cut.count(arguments) - 1]
        return join([without_caches(self._call(each)) for each in self._cut.slices(arguments, sizes)], axes, sizes)

    def _gradients(
        self,
        rows: list[int],
        call: Callable[[Arguments], Any],
        incoming: Callable[[Tensor], Tensor],
        reduce: Callable[[dict[str, Any]], Sketch],
    ) -> tuple[Any, Sketch]:
        """The output without its graph, and the gradients of weights and inputs."""
        arguments, found = self._cut.sample(self._given, rows), {}
        output = call(arguments)
        tensors = tensors_of(output)
        if any(type(each) not in (Tensor, nn.Parameter) for each in tensors.values()):
            raise MixesError("it returns logits that are not computed yet")

        def take(name: str, leaf: Tensor) -> None:
            found.update(reduce({name: leaf.grad}))
            leaf.grad = None

        leaves = self._weights | {str(path): each for path, each in tensors_of(arguments).items() if each.requires_grad}
        if terms := [(each * incoming(each)).sum().float() for each in tensors.values() if each.requires_grad]:
            with Attachments() as attachments:
                for name, leaf in leaves.items():
                    attachments.enter_context(leaf.register_post_accumulate_grad_hook(partial(take, name)))
                with torch.autocast(self._device.type, enabled=False):
                    trial.backward(torch.stack(terms).sum())
        return tree.replace(output, {path: each.detach() for path, each in tensors.items()}), found


def _lengths(gradients: dict[str, Tensor]) -> Sketch:
    return {name: torch.linalg.vector_norm(each.to_dense()).nan_to_num(0, 0, 0) for name, each in gradients.items()}


def _pattern(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).mul(2.4).cos().view(like.shape).to(like.dtype)


def _compare(sliced: Any, whole: Any, found: Sketch, expected: Sketch) -> float:
    """Tensor by tensor."""
    own, known = ({str(path): each for path, each in tensors_of(output).items()} for output in (sliced, whole))
    is_half = any(map(trial.is_coarser, known.values())) or any(
        torch.is_autocast_enabled(each.device.type) for each in known.values()
    )
    for_outputs, for_gradients = _TOLERANCES_IN_16_BITS if is_half else _TOLERANCES
    values = [sketch({name: each.nan_to_num(0, 0, 0) for name, each in side.items()}) for side in (own, known)]
    errors = [relative_error({name: values[0][name]}, {name: values[1][name]}) for name in known]
    floor = 1e-3 * length(expected)
    is_off = (
        gap > for_gradients * max(length({"": expected.get(name, torch.zeros(()))}), floor)
        for name, gap in distances(found, expected).items()
    )
    if max(errors, default=0) > for_outputs or (math.isfinite(floor) and any(is_off)):
        raise MixesError("a row's result depends on the others")
    return relative_error(found, expected) if expected and math.isfinite(floor) else max(errors, default=0)
