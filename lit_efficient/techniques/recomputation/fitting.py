"""Keeps a step within the memory limit from the inside, with no trial.

A batch no larger than one that has left room to spare runs untouched. In any other, activations are counted as they
come, and the oldest blocks drop theirs when room runs short. If that is not enough, the call of the outermost layer is
made again with the next means: parked inputs, tiles, and ever smaller slices. All of this is local to a rank.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from typing_extensions import override

from lit_efficient.core import ambient, limits, log, private, sites, steps, tree
from lit_efficient.core.blocks import Layers, find_blocks, layers_within, outer_layers, talks_to_other_ranks
from lit_efficient.core.budget import budget_of
from lit_efficient.core.devices import is_out_of_memory, release_memory
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.interception import Forward, intercept, is_cache
from lit_efficient.core.meter import bytes_of
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, Gain, NextStep
from lit_efficient.core.saved_state import Contents, SavedState
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.sizes import show
from lit_efficient.core.steps import TRAINING, Step
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.deferred.tensor import Deferred
from lit_efficient.techniques.recomputation.block import CallAgainError, RecomputedBlocks
from lit_efficient.techniques.recomputation.room import CountedRoom, Means, ShortageError, means
from lit_efficient.techniques.recomputation.slicer import Slicer, has_activations

# From the cheapest to the dearest. The second adds only parking, which a CPU does not have.
_LADDER = (
    Means(),
    Means(at_once=True),
    Means(tiles=True),
    *(Means(tiles=True, slice_share=share) for share in (1 / 2, 1 / 8, 0)),
)
_PARKING, _SLICES, _EVERY_MEANS = 1, 3, len(_LADDER) - 1
_ROOM_TO_SPARE = 1.25
# A layer that keeps more than this of the room, with all dropped that can be, leaves too little for what follows it.
_MOST_KEPT_SHARE = 0.6
# The need for a means holds for inputs down to this share of the one that showed it.
_LIKE_SIZE = 0.8
# Of a packed step's memory, this share is taken to go by the padded size.
_PADDED_SHARE = 0.25
_FIRST_PATIENCE = 64


class Fitting(Technique):
    """Brought by the strategy, and by each callback that takes a memory limit."""

    _stage = Stage.FITTING
    _in_evaluation = True

    @override
    def _apply(self, run: Run) -> Report:
        return run.service(Fitter).rows


@dataclass
class _Experience:
    """What the counted calls of one of the four steps have shown."""

    fixed: Footprint
    calls: int = 0
    roomy_size: float = 0
    """Batches up to this size need no counting, as long as their layers get no more than ``roomy_work``."""
    roomy_work: float = math.inf
    bytes_for_work: float = 0
    need: float | None = None
    peak: float | None = None
    levels: dict[Hashable, list[tuple[float, int]]] = field(default_factory=dict)
    """By layer: sizes of input, each with the rung of the ladder that it has needed."""
    ceiling: float = math.inf
    """What a real shortage has shown of the room. It is lifted again after ``wait`` calls, as a shortage may pass."""
    wait: int = 0
    patience: int = _FIRST_PATIENCE
    needs_every_means: bool = False
    outcome: str | None = None


class Fitter:
    def __init__(self, run: Run) -> None:
        self._run, self.budget = run, budget_of(run)
        self._device, self._weights = self.budget.device, private.weights_of(run.module)
        self._excluded = getattr(run.trainer.strategy, "exclude", ())
        self._is_sharded = lockstep_of(run.trainer) is not None
        self._known: dict[str, tuple[Hashable, _Experience]] = {}
        self._contents: dict[nn.Module, Contents] = {}
        self._is_bound = self._is_inside = False
        self._now: _Experience | None = None
        self._work = self._levels = 0.0
        self.relief = 0.0
        """The bytes that a leaner optimizer could still free, before the first update."""
        self.least = Footprint()
        """The least that the last counted training step needs, if that is more than the limit leaves."""
        run.steps.add(run.attachments, Stage.FITTING, self._around_step)
        if not run.module.automatic_optimization:
            run.attachments.enter_context(register_optimizer_step_pre_hook(partial(self._pause, True)))
            run.attachments.enter_context(register_optimizer_step_post_hook(partial(self._pause, False)))
            run.attachments.wrap(run.trainer.strategy, "backward", self._manual_backward)

    def after_shortage(self, hook: str) -> None:
        """Memory has really run out in that step. Its next call uses every means, and later ones leave more room."""
        if hook in self._known:
            known = self._known[hook][1]
            known.needs_every_means, known.roomy_size = True, 0

    def need(self, hook: str) -> float | None:
        """The bytes of activations that the last counted call of that step would take with nothing recomputed."""
        return self._known[hook][1].need if hook in self._known else None

    def footprint(self, hook: str) -> Footprint | None:
        """Of the last counted call of that step."""
        known = self._known[hook][1] if hook in self._known else None
        return known and known.peak is not None and replace(known.fixed, activations=known.peak) or None

    def forget(self) -> None:
        """Another technique has changed what a step needs."""
        self._known.clear()

    def rows(self) -> list[tuple[str, str]]:
        need, limit = self.footprint(TRAINING), self.budget.limit
        if need is None:
            return []
        outcome, allowed = self._known[TRAINING][1].outcome, "allowed" if limit.is_users else "free"
        rows = [
            ("memory", f"about {need} of {limit}"),
            Gain("", f"trains in about {show(need.total)} of {show(limit.most)} {allowed}"),
        ]
        if outcome is None:
            return rows
        more = "a higher `memory_limit`, or " * limit.is_users
        advice = f"{more}micro-batches would spare the recomputation: `callbacks+: [{{class_path: MicroBatching}}]`"
        return [Applied("activations", outcome), *rows, NextStep("", advice)]

    def _experience(self, hook: str) -> _Experience:
        """Unfrozen layers bring gradients, state and activations, so nothing that was learnt before them holds."""
        signature = [each.requires_grad for each in self._weights]
        if hook not in self._known or self._known[hook][0] != signature:
            self._weights = private.weights_of(self._run.module)
            self._known[hook] = [each.requires_grad for each in self._weights], _Experience(Footprint())  # type: ignore[assignment]
        return self._known[hook][1]

    def _around_step(self, step: Step, call: Callable[[], Any]) -> Any:
        if ambient.trials:
            return call()
        known, size = self._experience(step.hook), _size_of(step.batch)
        self._now, self._work, self._levels, known.calls = known, 0, 0, known.calls + 1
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
        """Whether it would fit if each value of the batch left a value for each weight."""
        values = size + sum(each.numel() for each in self._weights if not nn.parameter.is_lazy(each))
        return known.ceiling == math.inf and 0 < 16 * size * values <= self.budget.limit.usable

    def _count(self, step: Step, known: _Experience) -> CountedRoom:
        budget, limit, is_training = self.budget, self.budget.limit, step.hook == TRAINING
        # Lazy weights, state and other callbacks' copies show in the first steps.
        is_due = known.peak is None or known.calls.bit_count() == 1
        held = budget.held() if is_due else known.fixed
        if is_due:
            fixed = budget.fixed()
            batch = bytes_of(tree.tensors(step.batch), self._device) * (self._device.type != "cuda")
            known.fixed = replace(
                fixed, gradients=fixed.gradients if is_training else held.gradients, other=fixed.other + batch
            )
            update = replace(known.fixed, optimizer=known.fixed.optimizer + budget.for_update() * is_training)
            if update.total - self.relief > limit.most:
                raise budget.error(f"Before any activations, {'training' if is_training else step.hook}", update)
        known.wait -= 1
        if known.wait == 0:
            known.ceiling, known.levels = math.inf, {}
        total = min(limit.usable - known.fixed.total, known.ceiling)
        room = step.room = CountedRoom(self._device, total, partial(self._give_up, step.hook, known))
        room.for_checks = max(0, known.fixed.total - held.total)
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
        if "ActivationCheckpointing" not in self._excluded:
            blocks = run.service(RecomputedBlocks)
            for name in _recomputable(run.module) if blocks.named is None else blocks.named:
                blocks.bound(name)

    def _give_up(self, hook: str, known: _Experience, need: float) -> None:
        """With memory to spare the step goes on, so that the error can give its whole need."""
        if need + known.fixed.total > self.budget.limit.most and limits.free_memory(self._device) < need:
            raise self._error(hook, replace(known.fixed, activations=need))

    def _error(self, hook: str, need: Footprint) -> Exception:
        slicer = self._run.services.get(Slicer)
        whole = [f"{name} is {why}" for name, why in slicer.passed_over.items()] if slicer and not slicer.sliced else []
        return self.budget.error(f"Nothing fits. With every means{f' ({whole[0]})' if whole else ''}, `{hook}`", need)

    def _learn(self, step: Step, room: CountedRoom, known: _Experience, size: float) -> None:
        room.before_backward() if step.hook == TRAINING else None
        least = replace(known.fixed, activations=room.least)
        if least.total - self.relief > self.budget.limit.most:
            raise self._error(step.hook, least)
        self.least = least if step.hook == TRAINING else self.least
        known.need, known.peak = room.peak + room.dropped_bytes, min(room.peak, max(room.total, room.least))
        if known.needs_every_means:
            known.ceiling, known.wait = max(room.peak, min(known.ceiling, known.need) / 2), known.patience
            known.needs_every_means, known.patience = False, 4 * known.patience
        spare = math.sqrt(max(room.total, 0) / (_ROOM_TO_SPARE * max(known.need, 1)))  # attention may be quadratic
        is_roomy = spare >= 1 and not (self._levels or room.dropped_bytes or room.uncounted or known.ceiling < math.inf)
        known.roomy_size = (
            max(known.roomy_size, size * _share(step) * spare)
            if is_roomy
            else 0
            if room.uncounted
            else known.roomy_size
        )
        if is_roomy and self._work:
            known.roomy_work, known.bytes_for_work = self._work * spare, known.need / self._work
        outcome = self._describe(room)
        if outcome is not None and known.outcome is None and (self._run.has_reported or step.hook != TRAINING):
            log.info(f"lit_efficient: to fit in memory, `{step.hook}` now runs with {outcome}.")
        known.outcome = outcome or known.outcome

    def _describe(self, room: CountedRoom) -> str | None:
        slicer, level = self._run.services.get(Slicer), _LADDER[int(self._levels)]
        slices = list(slicer.sliced.items())[:2] if slicer and level.slice_share is not None else []
        parts = [f"{name} on {how}" for name, how in slices]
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
            with (room.meter if room.uncounted else None) or nullcontext():
                return self._fitted(name, layer, partial(forward, *args, **kwargs), (args, kwargs), size, room, known)
        finally:
            self._is_inside = False

    def _fitted(
        self,
        name: str,
        layer: nn.Module,
        call: Callable[[], Any],
        arguments: Any,
        size: float,
        room: CountedRoom,
        known: _Experience,
    ) -> Any:
        """Climbs the ladder until the call fits."""
        needs = known.levels.setdefault((name, torch.is_grad_enabled()), [])
        level = max((level for least, level in needs if size >= _LIKE_SIZE * least), default=0)
        level = _EVERY_MEANS if known.needs_every_means else level
        state = self._saved_state(layer, arguments)
        if state is None and self.budget.asked and (known.need or math.inf) > room.total:
            level = max(level, _SLICES)  # slices are sized before their call, and cost little where there is room
        while True:
            room.may_stop, least = state is not None and level < _EVERY_MEANS, room.least
            try:
                output = self._call_with(_LADDER[level], call, room)
                tensors = tree.found_in(arguments)
                has_rows = (
                    bool(tensors)
                    and type(tensors[0]) is not Deferred
                    and tensors[0].ndim > 1
                    and not tensors[0].is_nested
                    and len(tensors[0]) > 1
                )
                if room.may_stop and level < _SLICES and has_rows and torch.is_grad_enabled() and room.dropped_bytes:
                    if room.free < (1 - _MOST_KEPT_SHARE) * room.total and state is not None and state.is_complete:
                        level, output = _SLICES - 1, None
                        raise ShortageError("out of memory: the layer leaves too little room")
                self._levels = max(self._levels, level * (state is not None or bool(room.dropped_bytes)))
                return output
            except CallAgainError:
                pass
            except Exception as error:
                if not (is_out_of_memory(error) and state is not None and level < _EVERY_MEANS):
                    raise
                if not state.is_complete:
                    raise self.budget.error(
                        f"{name}, which writes to a weight or an input,", known.fixed, log.summary(error)
                    ) from None
                if not isinstance(error, ShortageError):  # the room is smaller than it seemed
                    room.drop_all()
                level += 2 if level + 1 == _PARKING and isinstance(error, ShortageError) else 1
                needs.append((size, level))
            finally:
                room.may_stop = False
            assert state is not None
            state.restore()
            release_memory()
            room.start_again(least)

    def _call_with(self, own: Means, call: Callable[[], Any], room: CountedRoom) -> Any:
        if own.slice_share is not None and "GradientCaching" in self._excluded:
            own = own._replace(slice_share=None)
        if own.slice_share is not None:
            slicer = self._run.service(Slicer)
            slicer.bind(slicer.named or outer_layers(self._run.module))
        if own != _LADDER[0]:
            room.recomputes_from = 0
        layers = room.layers
        with ambient.entered(partial(ambient.pushed, means, own)):
            output = call()
        if torch.is_grad_enabled() and room.layers == layers:
            room.after_layer([])
        return output

    def _saved_state(self, layer: nn.Module, arguments: Any) -> SavedState | None:
        """``None`` if the layer's call cannot be made again without a hook, a cache or another rank noticing."""
        if layer not in self._contents:
            self._contents[layer] = Contents(layer)
        contents = self._contents[layer]
        if sites.are_users(private.call_hooks(contents.layers[1:])) or any(map(is_cache, arguments[1].values())):
            return None
        if private.saved_tensors_are_hooked() or private.is_transformed():
            return None
        if self._run.trainer.world_size > 1 and talks_to_other_ranks(layer):
            return None
        if any(map(nn.parameter.is_lazy, contents.weights)):
            del self._contents[layer]
            return None
        plain = [each for each in tree.found_in(arguments) if type(each) is not Deferred]
        return SavedState(contents, [self._run.module, *contents.layers], self._device, plain)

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
    """The values in its tensors, also in those of an object of the user's own, such as a graph."""
    leaves = tree.found_in(batch) or [
        each for leaf in tree.leaves(batch).values() for each in (leaf, *getattr(leaf, "__dict__", {}).values())
    ]
    return sum([each.numel() for each in leaves if isinstance(each, torch.Tensor)])


def _recomputable(module: nn.Module) -> Layers:
    """The repeated blocks, or without any the largest children."""
    if found := find_blocks("blocks", None, module):
        return found
    found = {name.lstrip("."): each for name, each in layers_within("", module).items() if has_activations(each)}
    while len(found) == 1 and len(
        inner := {
            name: each for name, each in layers_within(*next(iter(found.items()))).items() if has_activations(each)
        }
    ):
        found = inner
    return found
