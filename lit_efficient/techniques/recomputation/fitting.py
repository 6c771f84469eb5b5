"""Keeps a step within the memory limit while it runs, without a trial step beforehand.

A batch no larger than one that has left room to spare runs untouched. In any other, activations are counted as they
come, and the oldest blocks drop theirs when room runs short. If that is not enough, ``ladder`` adds the next means:
parked inputs, tiles, and ever smaller slices. All of this is local to a rank.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.core import ambient, limits, log, steps, tree
from lit_efficient.core.blocks import Layers, find_blocks, layers_within, outer_layers
from lit_efficient.core.budget import budget_of
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.interception import Forward, intercept
from lit_efficient.core.meter import bytes_of
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, Gain, NextStep
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.sizes import show
from lit_efficient.core.steps import TRAINING, Room, Step
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.recomputation.block import RecomputedBlocks
from lit_efficient.techniques.recomputation.ladder import EVERY_MEANS, RUNGS, SLICES, Ladder
from lit_efficient.techniques.recomputation.room import CountedRoom, Means
from lit_efficient.techniques.recomputation.slicer import Slicer, has_activations

_ROOM_TO_SPARE = 1.25
# Of a packed step's memory, this share is taken to go by the padded size.
_PADDED_SHARE = 0.25
_FIRST_PATIENCE = 64


class Fitting(Technique):
    """Starts the run's ``Fitter``. The strategy adds this callback, and so does each one that takes a memory limit."""

    _stage = Stage.FITTING
    _in_evaluation = True

    @override
    def _apply(self, run: Run) -> Report:
        return run.service(Fitter).rows


@dataclass
class _Experience:
    """Records what counting has shown of the memory of one step hook, such as ``training_step``."""

    trained: list[bool]
    ladder: Ladder
    fixed: Footprint = field(default_factory=Footprint)
    room: Room = field(default_factory=Room)
    calls: int = 0
    roomy_size: float = 0
    """Batches up to this size need no counting, as long as their layers get no more than ``roomy_work``."""
    roomy_work: float = math.inf
    bytes_for_work: float = 0
    need: float | None = None
    peak: float | None = None
    ceiling: float = math.inf
    """A cap on the room, set after memory has really run out. It is lifted after ``wait`` calls, as that may pass."""
    wait: int = 0
    patience: int = _FIRST_PATIENCE
    needs_every_means: bool = False
    outcome: str | None = None


class Fitter:
    """Wraps each step of a run, decides whether to count its activations, and learns from the count what it needs."""

    def __init__(self, run: Run) -> None:
        self._run, self.budget = run, budget_of(run)
        self._device, self._weights = self.budget.device, private.weights_of(run.module)
        self._excluded = getattr(run.trainer.strategy, "exclude", ())
        self._is_sharded = lockstep_of(run.trainer) is not None
        self._known: dict[str, _Experience] = {}
        self._is_bound = self._is_inside = False
        self._now: _Experience | None = None
        self._work = 0.0
        self.relief = 0.0
        """The bytes that a leaner optimizer could still free, before the first update."""
        self.movable = 0.0
        """The bytes that offloading could still free, before the next batch."""
        self.is_cramped = False
        """Whether the last counted training step has needed slices."""
        self.least = Footprint()
        """The least that the last counted training step needs, if that is more than the limit leaves."""
        run.steps.add(run.attachments, Stage.FITTING, self._around_step)
        if not run.module.automatic_optimization:
            run.attachments.enter_context(register_optimizer_step_pre_hook(partial(self._pause, True)))
            run.attachments.enter_context(register_optimizer_step_post_hook(partial(self._pause, False)))
            run.attachments.wrap(run.trainer.strategy, "backward", self._manual_backward)

    def after_shortage(self, hook: str) -> None:
        """Note that the step has run out of memory. Its next call uses every means; later ones leave more room."""
        self._run.is_plain_step = False
        if (known := self._known.get(hook)) is not None:
            known.needs_every_means, known.roomy_size = True, 0

    def need(self, hook: str) -> float | None:
        """The bytes of activations that the last counted call of that step would take with nothing recomputed."""
        return self._known[hook].need if hook in self._known else None

    def footprint(self, hook: str) -> Footprint | None:
        """Return the memory that the last counted call of that step took, or ``None`` if no call was counted."""
        known = self._known.get(hook)
        return None if known is None or known.peak is None else replace(known.fixed, activations=known.peak)

    def forget(self) -> None:
        """Discard what was learnt, because another technique has changed what a step needs."""
        self._known.clear()
        self.least, self.is_cramped = Footprint(), False

    def rows(self) -> list[tuple[str, str]]:
        need, limit = self.footprint(TRAINING), self.budget.limit
        if need is None:
            return []
        outcome, allowed = self._known[TRAINING].outcome, "allowed" if limit.is_users else "free"
        rows = [
            ("memory", f"about {need} of {limit}"),
            Gain("", f"trains in about {show(need.total)} of {show(limit.most)} {allowed}"),
        ]
        if outcome is None:
            return rows
        more = "a higher `memory_limit`, or " * limit.is_users
        advice = f"{more}micro-batches would spare the recomputation: `callbacks+: [{{class_path: MicroBatching}}]`"
        return [Applied("activations", outcome), *rows, *[NextStep("", advice)] * self.budget.could_split]

    def _experience(self, hook: str) -> _Experience:
        """Return the step's record. It starts afresh when weights are frozen or unfrozen, as that changes the need."""
        if hook not in self._known or self._known[hook].trained != [each.requires_grad for each in self._weights]:
            self._weights = private.weights_of(self._run.module)
            self._known[hook] = _Experience([each.requires_grad for each in self._weights], Ladder(self._run))
        return self._known[hook]

    def _around_step(self, step: Step, call: Callable[[], Any]) -> Any:
        if ambient.trials or self._run.is_plain_step:
            return call()
        known, size = self._experience(step.hook), _size_of(step.batch)
        self._now, self._work, known.ladder.highest, known.calls, step.room = known, 0, 0, known.calls + 1, known.room
        try:
            if 0 < size <= known.roomy_size or (known.roomy_size and 0 < size * _share(step) <= known.roomy_size):
                output = call()
            elif not self.budget.asked and not known.needs_every_means and self._is_tiny(known, size):
                known.roomy_size = size
                output = call()
            else:
                room = self._count(step, known)
                with room.meter or nullcontext():
                    output = call()
            if isinstance(step.room, CountedRoom):
                self._learn(step, step.room, known, size)
            return output
        finally:
            self._now = None
            if isinstance(step.room, CountedRoom):
                step.room.close()

    def _is_tiny(self, known: _Experience, size: int) -> bool:
        """Whether the step would fit even if each value of the batch left an activation for each weight."""
        values = size + sum(each.numel() for each in self._weights if not nn.parameter.is_lazy(each))
        return known.ceiling == math.inf and 0 < 16 * size * values <= self.budget.limit.usable

    def _count(self, step: Step, known: _Experience) -> CountedRoom:
        budget, limit, is_training = self.budget, self.budget.limit, step.hook == TRAINING
        # Lazy weights, state and other callbacks' copies show in the first steps.
        is_due = known.peak is None or known.calls.bit_count() == 1
        held = budget.held() if is_due else known.fixed
        if is_due:
            fixed = budget.fixed()
            batch = max(budget.whole_batch, bytes_of(tree.tensors(step.batch), self._device))
            batch *= self._device.type != "cuda"  # the allocator has counted it
            known.fixed = replace(
                fixed, gradients=fixed.gradients if is_training else held.gradients, other=fixed.other + batch
            )
            update = replace(known.fixed, optimizer=known.fixed.optimizer + budget.for_update() * is_training)
            if update.total - self.relief > limit.most:
                raise budget.error(f"Before any activations, {'training' if is_training else step.hook}", update)
        known.wait -= 1
        if known.wait == 0:
            known.ceiling = math.inf
            known.ladder.forget()
        total = min(limit.usable - known.fixed.total, known.ceiling)
        known.room = Room(total)
        room = step.room = CountedRoom(self._device, total, partial(self._give_up, step.hook, known))
        room.for_checks = max(0, known.fixed.total - held.total)
        if step.module.automatic_optimization and not (self._run.accumulates or budget.whole_batch):
            room.freed_for_backward = known.fixed.gradients / budget.copies_of_gradients
        room.recomputes_from = 0 if budget.asked or known.ceiling < math.inf else total / 4
        self._bind()
        return room

    def _bind(self) -> None:
        if self._is_bound or self._is_sharded:  # sharded ranks have to run the same passes
            return
        self._is_bound, run = True, self._run
        for name, layer in outer_layers(run.module).items():
            if has_activations(layer):
                intercept(run.lasting, layer, Stage.OUTERMOST, partial(self._call, name, layer))
        slicer = run.service(Slicer)
        slicer.bind(outer_layers(run.module) if slicer.named is None else slicer.named)
        if "ActivationCheckpointing" not in self._excluded:
            blocks = run.service(RecomputedBlocks)
            for name in _recomputable(run.module) if blocks.named is None else blocks.named:
                if not slicer.ends_in_a_head(run.module.get_submodule(name)):  # its logits could not be deferred
                    blocks.bound(name)

    def _give_up(self, hook: str, known: _Experience, need: float) -> None:
        """Raise if the limit cannot be kept. While the device has memory the step goes on, to show its whole need."""
        if need + known.fixed.total - self.movable > self.budget.limit.most and limits.free_memory(self._device) < need:
            raise self._error(hook, replace(known.fixed, activations=need))

    def _error(self, hook: str, need: Footprint) -> Exception:
        slicer = self._run.services.get(Slicer)
        whole = [f"{name} is {why}" for name, why in slicer.passed_over.items()] if slicer and not slicer.sliced else []
        return self.budget.error(f"Nothing fits. With every means{f' ({whole[0]})' if whole else ''}, `{hook}`", need)

    def _learn(self, step: Step, room: CountedRoom, known: _Experience, size: float) -> None:
        if step.hook == TRAINING:
            room.before_backward()
        least = replace(known.fixed, activations=room.least)
        if least.total - self.relief - self.movable > self.budget.limit.most:
            raise self._error(step.hook, least)
        if step.hook == TRAINING:
            self.least, self.is_cramped = least, known.ladder.highest >= SLICES
        known.need, known.peak = room.peak + room.dropped_bytes, min(room.peak, max(room.total, room.least))
        if known.needs_every_means:
            known.ceiling, known.wait = max(room.peak, min(known.ceiling, known.need) / 2), known.patience
            known.needs_every_means, known.patience = False, 4 * known.patience
        spare = math.sqrt(max(room.total, 0) / (_ROOM_TO_SPARE * max(known.need, 1)))  # attention may be quadratic
        is_tight = known.ladder.highest or room.dropped_bytes or room.uncounted or known.ceiling < math.inf
        is_roomy = spare >= 1 and not is_tight
        if is_roomy or room.uncounted:
            known.roomy_size = max(known.roomy_size, size * _share(step) * spare) * is_roomy
        if is_roomy and self._work:
            known.roomy_work, known.bytes_for_work = self._work * spare, known.need / self._work
        outcome = self._describe(room, RUNGS[known.ladder.highest])
        if outcome is not None and known.outcome is None and (self._run.has_reported or step.hook != TRAINING):
            log.info(f"lit_efficient: to fit in memory, `{step.hook}` now runs with {outcome}.")
        known.outcome = outcome or known.outcome

    def _describe(self, room: CountedRoom, level: Means) -> str | None:
        slicer = self._run.services.get(Slicer)
        slices = list(slicer.sliced.items())[:2] if slicer and level.slice_share is not None else []
        parts = [f"{how} for `{name}`" for name, how in slices]
        parts += [f"{room.dropped_blocks} of {room.blocks} blocks recomputed"] * bool(room.dropped_blocks)
        parts += ["inputs parked on the host"] * bool(room.parked or level.at_once)
        parts += ["per-token layers in tiles"] * (level.tiles and not slices)
        return ", ".join(parts) or None

    def _call(
        self, name: str, layer: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        known = self._now
        if self._is_inside or known is None or private.in_backward():
            return forward(*args, **kwargs)
        step, given = steps.running[-1], tree.found_in((args, kwargs))
        size, before = _size_of(given[:1] or args) * _share(step), self._work
        self._work = self._work + size if torch.is_grad_enabled() else max(self._work, size)
        is_late = not isinstance(step.room, CountedRoom)
        # With a limit on a CPU, nothing else would notice that the step has begun to do more with the same batch.
        if is_late and self.budget.asked and self._work > known.roomy_work:
            self._count(step, known).uncounted = max(1, before * known.bytes_for_work)
        self._is_inside, room = True, step.room
        try:
            if not isinstance(room, CountedRoom):
                return forward(*args, **kwargs)
            lowest = EVERY_MEANS * known.needs_every_means
            # Slices are sized before their call, so they serve a layer that cannot be called again.
            may_be_short = self.budget.asked and (known.need or math.inf) > room.total
            with (room.meter if room.uncounted else None) or nullcontext():
                rungs = lowest, max(lowest, SLICES * bool(may_be_short))
                return known.ladder.call(name, layer, forward, (args, kwargs), size, room, rungs)
        finally:
            self._is_inside = False

    def _pause(self, is_paused: bool, *args: Any) -> None:
        if steps.running and isinstance(room := steps.running[-1].room, CountedRoom):
            room.is_paused = is_paused

    def _manual_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._now is not None and isinstance(room := steps.running[-1].room, CountedRoom):
            room.before_backward()
            if (least := replace(self._now.fixed, activations=room.least)).total > self.budget.limit.most:
                raise self._error(TRAINING, least)
        return backward(*args, **kwargs)


def _share(step: Step) -> float:
    return _PADDED_SHARE + (1 - _PADDED_SHARE) * step.real_share()


def _size_of(batch: Any) -> int:
    """Count the values in a batch's tensors, including those inside an object of the user's own, such as a graph."""
    leaves = tree.found_in(batch) or [
        each for leaf in tree.leaves(batch).values() for each in (leaf, *getattr(leaf, "__dict__", {}).values())
    ]
    return sum([each.numel() for each in leaves if isinstance(each, torch.Tensor)])


def _recomputable(module: nn.Module) -> Layers:
    """Find the layers to recompute: the repeated blocks, or else the outermost sibling layers that keep activations."""
    if found := find_blocks("blocks", None, module):
        return found
    found = {name.lstrip("."): each for name, each in layers_within("", module).items() if has_activations(each)}
    while len(found) == 1:
        inner = {
            name: each for name, each in layers_within(*next(iter(found.items()))).items() if has_activations(each)
        }
        if not inner:
            break
        found = inner
    return found
