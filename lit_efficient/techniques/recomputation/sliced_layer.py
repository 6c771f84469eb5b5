"""Runs one layer in slices of its rows, or in tiles of its positions, and recomputes each in backward.

The block check has to show first that the layer treats those by themselves, and writes nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log, probe, tree
from lit_efficient.core.blocks import batch_norm_in, router_in
from lit_efficient.core.check import check_block
from lit_efficient.core.devices import is_out_of_memory, read_later
from lit_efficient.core.errors import DeferredError, MemoryLimitError, SettingsError
from lit_efficient.core.fingerprint import Findings
from lit_efficient.core.interception import OWN_CHECKPOINT, Arguments, Forward, checkpoint_within, checkpoints_itself
from lit_efficient.core.isolation import UnsuitableError, isolated
from lit_efficient.core.meter import MemoryMeter, bytes_of
from lit_efficient.core.structure import OperatorWatch, require_independent, with_nan
from lit_efficient.core.technique import Run
from lit_efficient.deferred.recipe import refusal
from lit_efficient.techniques.recomputation import call as recomputation
from lit_efficient.techniques.recomputation.cuts import (
    Axes,
    Cut,
    compacted,
    find_axes,
    form_of,
    join,
    tensors_of,
    without_caches,
)
from lit_efficient.techniques.recomputation.forward_state import ForwardState, parents_of
from lit_efficient.techniques.recomputation.room import CountedRoom, Means, means
from lit_efficient.techniques.recomputation.store import Store

# A layer's memory is measured again for rows this many times as large.
_MOST_GROWTH = 1.3
# For the gradients on their way through a slice.
_BACKWARD_ALLOWANCE = 1.3
_WIDENED_SHARE_OF_ROOM = 0.25


@dataclass(frozen=True)
class Slicing:
    """Records what the block check has shown of a layer: how to divide its call, and the memory that a row takes."""

    cut: Cut
    axes: Axes
    error: float
    values_in_a_row: int = 1
    fixed_bytes: float = 0
    row_bytes: float = torch.inf
    """The bytes that each row adds to the peak of forward and backward."""
    boundary_bytes: float = 1
    """The bytes of a row's inputs and outputs, which are kept even in slices."""

    def bytes_of_a_row(self, arguments: Arguments) -> float:
        growth = self.cut.values_in_a_row(arguments) / self.values_in_a_row
        return max(1.0, self.row_bytes * max(growth, growth**2))  # attention may be quadratic


class Parts(NamedTuple):
    """Says how one call is divided: the size of each slice, and which slices are recomputed."""

    sizes: Sequence[int]
    inside: Means
    """How the layers in each slice save memory."""
    kept: int = 0
    """The number of slices at the end that are not recomputed."""
    room: CountedRoom | None = None
    """The room that holds the other slices' activations for as long as they fit. Without one, none are held."""


class SlicedLayer:
    """Checks that a layer can run in slices, and runs it so. ``unit`` is what is divided: ``"row"`` or ``"token"``."""

    def __init__(self, run: Run, name: str, unit: str) -> None:
        self.name, self.layer, self._unit = name, run.module.get_submodule(name), unit
        self._parents, self._store = parents_of(run.module, name), Store(run.trainer.strategy.root_device)
        self._findings: Findings[Slicing] = Findings(self.layer)
        self._was_written: Callable[[], bool] = bool
        self.obstacle: str | None = None
        """Why its last call was not in slices."""

    def slicing(self, forward: Forward, arguments: Arguments, cuts: list[Cut], room: float) -> Slicing | None:
        """Find the first of ``cuts`` that passes the check, if any. ``forward`` has no technique in front of it."""
        if not cuts or arguments[1].get("use_cache"):
            self.obstacle = "its key-value cache is asked for" if cuts else "its arguments show no rows"
            return None
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(self._store.device.type)
        found = self._findings.get(
            (form_of(arguments), *cuts, modes), partial(self._check, forward, arguments, cuts, room)
        )
        if self._findings.fingerprint.hooks and private.outputs_being_collected():
            found = "a hook watches a layer inside it"
        if isinstance(found, Slicing) and found.cut.values_in_a_row(arguments) > _MOST_GROWTH * found.values_in_a_row:
            self._findings.overrule(found := self._measured(forward, arguments, found))
        self.obstacle = found if isinstance(found, str) else None
        return None if isinstance(found, str) else found

    def run(self, forward: Forward, arguments: Arguments, found: Slicing, parts: Parts) -> Any:
        """Run the layer in slices. After an ``UnsuitableError`` it can be called whole, since it writes nothing."""
        fingerprint = self._findings.fingerprint
        before = probe.checksum(fingerprint.tensors)
        try:
            outputs = self._slices(forward, arguments, found.cut, parts)
            was_written = read_later(probe.differs(before, probe.checksum(fingerprint.tensors)))
            # An accelerator does not wait for this, and learns of it in the next call.
            earlier, self._was_written = self._was_written, was_written
            if (was_written if before.is_cpu else earlier)():
                raise self._refusal(recomputation.WRITES)
            return join(outputs, found.axes, parts.sizes)
        except (SettingsError, MemoryLimitError, DeferredError):
            raise
        except Exception as error:
            # A recomputation around it has recorded the slices, and would expect them again.
            if is_out_of_memory(error) or recomputation.is_running() or private.in_backward():
                raise
            self.obstacle = (
                str(error) if isinstance(error, UnsuitableError) else f"a slice fails ({log.summary(error)})"
            )
        self._findings.overrule(self.obstacle)
        raise UnsuitableError(self.obstacle)

    def _slices(self, forward: Forward, arguments: Arguments, cut: Cut, parts: Parts) -> list[Any]:
        fingerprint, sizes = self._findings.fingerprint, parts.sizes
        is_trained = any(each.requires_grad for each in (*fingerprint.weights, *tensors_of(arguments).values()))
        recomputed = (len(sizes) - parts.kept) * (is_trained and torch.is_grad_enabled())
        spans, outputs = [range(*ends) for ends in pairwise([0, *accumulate(sizes)])], []
        checkpointing, versions = (
            list(filter(checkpoints_itself, fingerprint.layers)),
            private.versions(fingerprint.tensors),
        )
        for index, (rows, part) in enumerate(zip(spans, cut.slices(arguments, sizes), strict=True)):
            is_of_rows = self._unit == "row"
            context = (
                partial(ambient.pushed, ambient.slices, ambient.Slice(rows, sum(sizes))) if is_of_rows else nullcontext
            )
            with (
                ambient.entered(context),
                ambient.entered(partial(ambient.pushed, means, parts.inside)),
                Attachments() as attachments,
            ):
                for each in checkpointing:
                    attachments.wrap(each, OWN_CHECKPOINT, partial(checkpoint_within, context))
                is_recomputed = index < recomputed
                output = self._recomputed(forward, part, parts.room) if is_recomputed else forward(*part[0], **part[1])
            if private.versions(fingerprint.tensors) != versions:
                raise self._refusal(recomputation.WRITES)
            outputs.append(compacted(without_caches(output, self._refuse_cache)))
        return outputs

    def _recomputed(self, forward: Forward, arguments: Arguments, room: CountedRoom | None) -> Any:
        group, fingerprint = self._store.new_group(), self._findings.fingerprint
        # Inside another recomputation the inputs are activations, which that one has to be able to drop.
        is_outermost = not recomputation.is_running()
        state = ForwardState(fingerprint, self._parents, arguments, group.device, shares_batch=is_outermost)
        policy = None if room is None else recomputation.Policy()
        call = recomputation.RecomputedCall(forward, state, group, self._give_up, policy)
        if room is not None:
            room.before_layer()
        output = call.run(*arguments)
        if state.was_written():
            raise self._refusal(recomputation.WRITES)
        if room is not None:
            room.after_layer(saved := recomputation.activations(call.saved_tensors(), fingerprint.weights))
            room.hold(call, recomputation.bytes_held_by(saved), is_block=False)
        return output

    def _give_up(self, obstacle: str) -> str:
        return str(self._refusal(obstacle))

    def _refusal(self, obstacle: str) -> DeferredError:
        return refusal(f"slices of {self.name} would give wrong results, as {obstacle}", "GradientCaching")

    def _refuse_cache(self) -> NoReturn:
        what = f"it reads the key-value cache of {self.name}, which slices do not fill without `use_cache=True`"
        raise refusal(what, "GradientCaching")

    def _check(self, forward: Forward, arguments: Arguments, cuts: list[Cut], room: float) -> Slicing | str:
        fingerprint = self._findings.fingerprint
        if fingerprint.has_users_hooks:
            return "a hook watches a layer inside it"
        if any(isinstance(each, Metric) for each in fingerprint.layers):
            return "it holds a metric"
        if any(map(nn.parameter.is_lazy, fingerprint.weights)):
            return "its weights do not exist yet"
        if (obstacle := batch_norm_in(self.layer) or router_in(self.layer)) is not None:
            return obstacle
        may_widen = (
            4 * sum(each.numel() for each in fingerprint.weights if each.itemsize < 4) <= _WIDENED_SHARE_OF_ROOM * room
        )
        reasons = []
        for cut in cuts:
            found = self._check_cut(forward, arguments, cut, may_widen)
            if isinstance(found, Slicing):
                return self._measured(forward, arguments, found)
            if private.HAS_COLLECTING_HOOKS in found and private.install_collecting_hooks(self.layer):
                fingerprint.refresh()
                return self._check(forward, arguments, cuts, room)
            reasons.append(found)
        return reasons[0]

    def _check_cut(self, forward: Forward, arguments: Arguments, cut: Cut, may_widen: bool) -> Slicing | str:
        last = cut.count(arguments) - 1
        axes: Axes = {}

        def call(given: Arguments) -> Any:
            return without_caches(forward(*given[0], **given[1]))

        def by_unit(given: Arguments, chosen: Sequence[int], has_nan: bool) -> list[Tensor]:
            some = cut.sample(given, [each % cut.count(given) for each in chosen])
            poisoned = {path: with_nan(tree.get(some, path), dim) for path, dim in cut.dims[:1] if has_nan}
            leaves = tree.leaves(call(tree.replace(some, poisoned)))
            return [
                leaves[path].movedim(dim, 0).reshape(len(chosen), -1) for path, dim in axes.items() if dim is not None
            ]

        def structure(given: Arguments, watch: OperatorWatch) -> None:
            axes.update(find_axes(call(cut.sample(given, [0])), call(given), cut.count(given)))
            watch.sizes.clear()
            require_independent(partial(by_unit, given), watch, self._unit, 3, 3)

        def in_slices(given: Arguments) -> list[Tensor]:
            sizes = [1, cut.count(given) - 1]
            return tree.tensors(join([call(each) for each in cut.slices(given, sizes)], axes, sizes))

        for rows, has_gradients in (([0, last // 2, last], torch.is_grad_enabled()), ([0, last], False)):
            try:
                with torch.set_grad_enabled(has_gradients):
                    sample = cut.sample(arguments, list(dict.fromkeys(rows)))
                    options: dict[str, Any] = {"structure": structure, "may_widen": may_widen}
                    verdict = check_block(
                        self.layer, sample, lambda given: tree.tensors(call(given)), in_slices, **options
                    )
                return verdict.obstacle or Slicing(cut, axes or self._axes(call, cut, arguments), verdict.error)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return "there is no room to check it"

    def _axes(self, call: Any, cut: Cut, arguments: Arguments) -> Axes:
        """Find the dimensions along which outputs are joined, for when the check was trusted and so has not run."""
        with isolated(self.layer, self._store.device), torch.no_grad():
            return find_axes(call(cut.sample(arguments, [0])), call(cut.sample(arguments, [0, 1])), 2)

    def _measured(self, forward: Forward, arguments: Arguments, found: Slicing) -> Slicing:
        """Measure a row's memory from calls on one row and on two. If not even one fits, a row counts as infinite."""
        peaks, cut, device = [], found.cut, self._store.device
        found = replace(found, values_in_a_row=cut.values_in_a_row(arguments), row_bytes=torch.inf, fixed_bytes=0)
        try:
            for count in (1, 2):
                with isolated(self.layer, device) as isolation, torch.compiler.set_stance("force_eager"):
                    args, kwargs = isolation.take(cut.sample(arguments, range(count)))
                    with MemoryMeter(device) as meter:
                        output = forward(*args, **kwargs)
                    peaks.append(meter.peak)
                    boundary = [*(each for each in tree.tensors(args) if each.requires_grad), *tree.tensors(output)]
                    found = replace(found, boundary_bytes=max(1, bytes_of(boundary, device) / count))
                    del output, boundary
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if not peaks:
            return found
        row = max(peaks[-1] - peaks[0], 0) or peaks[0]
        allowance = _BACKWARD_ALLOWANCE if torch.is_grad_enabled() else 1.1
        return replace(found, row_bytes=allowance * row, fixed_bytes=max(0, peaks[0] - row))
