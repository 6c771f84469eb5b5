"""The gradient check: runs rows in a trial with randomness off, and compares two such runs tensor by tensor."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lit_efficient.core import private, tree
from lit_efficient.core.ambient import Context
from lit_efficient.core.devices import Number
from lit_efficient.core.generators import generator_states
from lit_efficient.core.sites import Site
from lit_efficient.techniques.batching.denominators import LossReading, read_loss
from lit_efficient.techniques.batching.evaluation import evaluate
from lit_efficient.techniques.batching.join_rules import JoinRules
from lit_efficient.techniques.batching.joining import distance
from lit_efficient.techniques.batching.layout import Layout, MicroBatch
from lit_efficient.techniques.batching.plainness import WRITES, PlainWatch
from lit_efficient.techniques.batching.recording import Recorder, Recording
from lit_efficient.techniques.batching.tracing import OnResult, StepTrace
from lit_efficient.techniques.batching.weighting import Weighting
from lit_efficient.techniques.batching import trial
from lit_efficient.techniques.batching.attributes import held_values
from lit_efficient.core.budget import Budget
from lit_efficient.core.gradients import Sketch, distances, length, relative_error, sketch, take_gradients
from lit_efficient.core.meter import MemoryMeter
from lit_efficient.core.randomness import NoRandomness
from lit_efficient.techniques.batching.trial_steps import Failure, Step, attempt, loss_of

ROUNDING = 2e-5
"""A relative error up to this is rounding in any model, so no noise has to be measured."""

# Of the whole gradient. Some tensors, such as a key's bias, have a gradient that is nothing but rounding.
_NEGLIGIBLE = 1e-7
_NOISE_ALLOWANCE = 5
_MOST_NOISE = 0.05
_SKETCHES_IN_A_CHECK = 5


@dataclass
class MicroBatchReplay:
    micro_batch: MicroBatch
    loss: Tensor | None = None
    """``None`` if the step skipped these rows."""
    reading: LossReading = field(default_factory=LossReading)
    gradient: Sketch = field(default_factory=dict)
    weights: dict[Weighting | None, Number] = field(default_factory=dict)
    """Filled in later; the recorded values refer to it."""
    tripped: str | None = None
    course: set[Hashable] = field(default_factory=set)
    scalars: dict[str, list[float]] = field(default_factory=dict)
    """Of an unsplit call: what its lines have computed, which shows a term whose factor is still zero."""

    def note(self, site: Site, result: Tensor) -> None:
        if type(result) is Tensor and not result.ndim and result.is_floating_point():
            self.scalars.setdefault(f"the value at {site}", []).append(float(result.detach()))

    def weight(self, rule: Weighting) -> float:
        return 0.0 if self.loss is None else float(rule(self.micro_batch, self.loss, self.reading))


@dataclass
class Replay:
    parts: list[MicroBatchReplay]
    recording: Recording
    state: Sketch
    """The weights and buffers that the steps wrote to, as they left them."""
    attributes: dict[str, Any]
    """The other tensors and numbers that they stored on the module, metrics' included."""
    wrote_weights: bool
    drew_random_numbers: bool
    watch: PlainWatch | None
    again: Callable[[float], "Replay | Failure"] = field(init=False)
    """Repeats it with another scale of the loss."""
    rerounded: "Replay | None" = None

    @property
    def gradient(self) -> Sketch:
        return self.parts[0].gradient

    @property
    def traits(self) -> set[Hashable]:
        forms = (part.reading.form for part in self.parts)
        return {*self.recording.parts, *forms, *(self.watch.traits if self.watch else ())}

    @property
    def is_complete(self) -> bool:
        """Whether every micro-batch gave a loss."""
        return all(part.loss is not None for part in self.parts)

    @property
    def has_gradient(self) -> bool:
        """Whether the first micro-batch gave one that another can be compared with."""
        loss = self.parts[0].loss
        return loss is not None and bool(loss.isfinite().all()) and 0 < length(self.gradient) < math.inf

    def values(self) -> dict[str, Any]:
        """All but the gradient that a step on one micro-batch gave, by a name for messages."""
        recorded = {str(key): parts[0].value for key, parts in self.recording.joinable().items()}
        return {"the loss": self.parts[0].loss, **recorded, **self.state, **self.attributes, **self.parts[0].scalars}


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    error: float
    """The relative distance of the whole gradient; if the check failed, of ``culprit``."""
    culprit: str = "the gradient"
    partly_equal: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.passed:
            return f"gradient error {self.error:.1e}"
        return f"it changes {self.culprit}" + f", by {percent(self.error)}" * math.isfinite(self.error)


class GradientCheck:
    """For one step. It works in full precision where the model has the room and the kernels for that.

    Its trials are stopped where they would pass the limit of ``budget``, so callers offer samples in falling sizes.
    """

    def __init__(
        self, trainer: Trainer, recorder: Recorder, step: Step, budget: Budget | None, *, trains: bool = True
    ) -> None:
        self._trainer, self._recorder, self._step, self._budget = trainer, recorder, step, budget
        self.module: LightningModule = recorder.module
        self.trains = trains
        self.full_precision = trains or "16" not in str(trainer.precision)
        self.dtype = torch.float32
        """Of full precision. In 64 bits, rounding tips no ReLU."""
        self.as_plain: Context = nullcontext
        """Around the reference: switches off what is to be checked."""

    @property
    def rounding(self) -> float:
        """The relative difference in a logged value that precision explains."""
        return 5 * ROUNDING if self.full_precision else 2e-2

    @property
    def room(self) -> float:
        """The bytes that a trial may take."""
        if (budget := self._budget) is None:
            return math.inf
        sketches = _SKETCHES_IN_A_CHECK * budget.bytes_of_a_sketch * self.trains
        return budget.limit.usable - budget.held_now().total - budget.batch_bytes - sketches

    def reference(self, sample: Layout, groups: Sequence[range] | None = None) -> Replay | Failure:
        """The sample as one batch. This settles the precision for the replays that it is compared with."""
        self.full_precision |= self.trains
        replay = partial(self.replay, sample, groups, within=self.as_plain)
        outcome = replay()
        if isinstance(outcome, Failure) and self.dtype != torch.float32:
            self.dtype = torch.float32
            outcome = replay()
        if isinstance(outcome, Failure) and self.full_precision and "16" in str(self._trainer.precision):
            self.full_precision = False
            outcome = replay()
        return outcome

    def around(self, wrapper: Callable[[Step, Any], Any]) -> "GradientCheck":
        """For the step inside ``wrapper(step, batch)``."""
        other = copy.copy(self)
        other._step = partial(wrapper, self._step)
        return other

    def replay(
        self,
        sample: Layout,
        groups: Sequence[range] | None = None,
        on_result: OnResult | None = None,
        within: Context = nullcontext,
    ) -> Replay | Failure:
        """With ``groups``, even one, the calls are recorded and watched as micro-batches."""
        packing = sample.packing

        def again(scale: float) -> Replay | Failure:
            micro_batches = sample.micro_batches(groups or [range(sample.count)])
            earlier, sample.packing = sample.packing, packing
            run = partial(self._run, rows=sample.count, is_split=groups is not None, on_result=on_result)
            with within():
                outcome = attempt(partial(self._metered, run, micro_batches, scale))
            sample.packing = earlier
            return outcome

        outcome = again(1.0)
        if isinstance(outcome, Replay):
            outcome.again = again
        return outcome

    def compare(self, found: Sketch, expected: Replay) -> CheckResult:
        """If the error needs it, the noise is measured, by rounding the reference differently."""
        gradient, error = expected.gradient, relative_error(found, expected.gradient)
        sizes = {name: float(values.double().norm()) for name, values in gradient.items()}
        floor, gaps = _NEGLIGIBLE * length(gradient), distances(found, gradient)
        off = {name: gap for name, gap in gaps.items() if gap > ROUNDING * sizes.get(name, 0) + floor}
        if off and error <= _MOST_NOISE and (rerounded := self._rerounded(expected)) is not None:
            noise, overall = distances(rerounded.gradient, gradient), relative_error(rerounded.gradient, gradient)
            off = {
                name: gap
                for name, gap in off.items()
                if not gap <= _NOISE_ALLOWANCE * max(noise.get(name, 0), overall * sizes.get(name, 0)) < math.inf
            }
        if not off:
            return CheckResult(True, error)
        if error > _NOISE_ALLOWANCE * ROUNDING:
            return CheckResult(False, error)
        worst = max(off, key=off.__getitem__)
        return CheckResult(False, off[worst] / (sizes.get(worst) or off[worst]), f"the gradient of {worst}")

    def compare_all(self, found: Replay, expected: Replay, view: Callable[[Any], Any]) -> CheckResult:
        """Also the logged, returned and stored values, of two calls on the same rows.

        Of what a training step returns, only the part that ``view`` shows has to be equal.
        """
        result = self.compare(found.gradient, expected)
        own, known = found.values(), expected.values()
        for name in {**known, **own} if result.passed else ():
            error = distance(own[name], known[name]) if name in own and name in known else math.inf
            is_output = self.trains and name.startswith("returned") and name in own and name in known
            if error > self.rounding and is_output and distance(view(own[name]), view(known[name])) <= self.rounding:
                result, error = replace(result, partly_equal=(*result.partly_equal, name)), 0.0
            if error > self.rounding:
                rerounded = self._rerounded(expected)
                noise = distance(rerounded.values().get(name), known[name]) if rerounded and name in known else 0.0
                # What two plain runs do not repeat, such as a time, tells nothing.
                if noise <= _NOISE_ALLOWANCE * self.rounding and error > _NOISE_ALLOWANCE * noise:
                    return CheckResult(False, error, name)
        return result

    def doubt(self, whole: Replay, split: Replay, joins: JoinRules) -> str | None:
        """Why micro-batches are not the whole step, apart from its gradient. ``joins`` has learnt from both."""
        assert whole.watch is not None
        assert split.watch is not None
        if doubt := split.watch.doubt or whole.watch.doubt or split.recording.doubt(joins, len(split.parts)):
            return doubt
        if whole.wrote_weights:
            return f"it writes to {next(iter(whole.state))}"
        own, known = split.attributes | split.state, whole.attributes | whole.state
        for written in sorted(whole.watch.first_writes | split.watch.first_writes):
            names = [name for name in own | known if f"self.{name}".startswith(written)]
            if any(distance(own.get(name), known.get(name, math.nan)) > self.rounding for name in names):
                return WRITES + written
        return None

    def _rerounded(self, expected: Replay) -> Replay | None:
        if expected.rerounded is None:
            with trial.last_bits_flipped(self.module):
                outcome = expected.again(3.0)
            expected.rerounded = outcome if isinstance(outcome, Replay) else None
        return expected.rerounded

    def _metered(self, run: Callable[..., Replay], micro_batches: Iterable[MicroBatch], scale: float) -> Replay:
        with self._meter():
            if not self.full_precision:
                return run(micro_batches, scale * 128)  # keeps fp16 gradients from underflowing
            work = partial(run, (_widened(each, self.dtype) for each in micro_batches), scale)
            return trial.in_full_precision(self._trainer, self.module, work, self.dtype)

    def _meter(self) -> AbstractContextManager[Any]:
        """An accelerator's allocator stops a trial by itself."""
        budget, device = self._budget, self._trainer.strategy.root_device
        if budget is None or device.type == "cuda" or _is_tiny(self.module, budget):
            return nullcontext()
        return MemoryMeter(device, None, self.module.parameters(), self.room, budget.limit.most - budget.limit.usable)

    def _run(
        self, micro_batches: Iterable[MicroBatch], scale: float, rows: int, is_split: bool, on_result: OnResult | None
    ) -> Replay:
        generators, module = generator_states(), self.module
        watch = PlainWatch(module, trains=self.trains) if is_split else None
        with trial.trial(self._trainer, module) as state:
            before = {name: (value, _version(value)) for name, value in held_values(module).items()}
            with self._recorder.record(rows, split=is_split) as recording:
                parts = [
                    self._run_one(micro_batch, recording, watch, scale, on_result) for micro_batch in micro_batches
                ]
            attributes = {
                name: tree.fresh(value.detach() if isinstance(value, Tensor) else value)
                for name, value in held_values(module).items()
                if name not in before or value is not before[name][0] or _version(value) != before[name][1]
            }
            written = state.written_weights()
            changed = sketch(written | state.changed_buffers())
            has_drawn = generator_states() != generators
            return Replay(parts, recording, changed, attributes, bool(written), has_drawn, watch)

    def _run_one(
        self,
        micro_batch: MicroBatch,
        recording: Recording,
        watch: PlainWatch | None,
        scale: float,
        on_result: OnResult | None,
    ) -> MicroBatchReplay:
        replay, loss = MicroBatchReplay(micro_batch), None
        trace = StepTrace(self.module, micro_batch.batch, len(micro_batch.rows))
        trace.on_result = replay.note if watch is None else on_result
        with micro_batch.guarded() as guard, NoRandomness():
            recording.begin_micro_batch(micro_batch)
            with nullcontext() if watch is None else watch.call(trace), trace.following():
                if self.trains:
                    loss = loss_of(output := self._step(micro_batch.batch))
                    recording.hold_output(micro_batch, output)
                else:
                    replay.reading = evaluate(self._step, micro_batch, recording, counts_labels=True)[1]
            if watch is not None:
                watch.after_call(loss, is_last=True)
            if loss is not None and loss.requires_grad:
                replay.loss, replay.reading = loss.detach(), read_loss(loss)
                replay.reading.scalings.clear()
                trial.backward(loss, scale)
            replay.tripped, replay.course = guard.why_tripped(), trace.course
        if replay.loss is not None:
            gradients = sketch({name: weight.grad for name, weight in self.module.named_parameters()})
            replay.gradient = {name: values / scale for name, values in gradients.items()}
            take_gradients(self.module.parameters())
        recording.end_micro_batch(micro_batch, replay.weights)
        return replay


def percent(error: float) -> str:
    return f"{100 * error:.2g}%" if error < 0.1 else f"{error:.0%}"


def _is_tiny(module: LightningModule, budget: Budget) -> bool:
    """Whether it would fit if each byte of the batch left a value for each weight. The meter triples a trial's time."""
    values = (
        sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight)) + budget.batch_bytes
    )
    return not budget.has_asked_limit and 0 < 4 * budget.batch_bytes * values <= budget.limit.usable


def _version(value: Tensor | np.ndarray | Real) -> int:
    return private.version(value) if isinstance(value, Tensor) else 0


def _widened(micro_batch: MicroBatch, dtype: torch.dtype) -> MicroBatch:
    coarse = {path: each for path, each in tree.leaves(micro_batch.batch).items() if trial.is_coarser(each, dtype)}
    return replace(
        micro_batch, batch=tree.replace(micro_batch.batch, {path: each.to(dtype) for path, each in coarse.items()})
    )
