"""Finds what is faster by timing real steps: they take turns with and without one technique at a time.

No step is run for the sake of timing, and each candidate gives the same gradients, so a slower one costs only the
difference. A candidate that would change the random draws is not timed, so that a seed repeats the run.
"""

import math
import statistics
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from lit_efficient.compat import packages
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log, tree
from lit_efficient.core.blocks import find_blocks, kind_of
from lit_efficient.core.interception import Forward, intercept
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Run, callbacks_of
from lit_efficient.planner.permissions import Permissions
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.channels_last import ChannelsLast
from lit_efficient.techniques.compiling.callback import Compile

CLEAR_GAIN = 1.05
SECONDS_TO_COMPILE = 60.0
"""The time that compiling is assumed to take for each kind of block, with an empty cache."""
_SECONDS_TO_CAPTURE, _SECONDS_TO_BENCHMARK = 15.0, 10.0
_SHARE_OF_A_RUN, _FEWEST_BATCHES, _BATCHES_OF_A_STREAM = 0.1, 40, 200
_BATCHES_OF_A_LONG_RUN = 5000
_FEWEST_ROUNDS, _MOST_ROUNDS, _NOISE_OF_TWO_ROUNDS = 2, 7, 0.12
_FIRST_STEPS = 3
# Each size of a packed row takes a step to warm up and one to record.
_STEPS_TO_RECORD = 24
# A gradient penalty may come only every sixteenth step, and compiled code has no second derivative.
_STEPS_BEFORE_COMPILING = 17
MOST_FIXED_SHAPES = 3


@dataclass(frozen=True)
class Measurement:
    """Records the time and the traits of one real batch. All ranks go by the first's, and so take the same turns."""

    seconds: float
    work: float
    """The size of the batch, less its padding if that was skipped."""
    shapes: Hashable
    draws: bool
    is_typical: bool
    """False if this batch paid for the update of several accumulated ones, or if the monitor was counting."""
    has_compiled: bool
    is_packed: bool
    could_be_captured: bool
    """Whether fillers can make the shapes of all packed blocks repeat."""
    fillers_would_draw: bool
    could_hold_logits: bool
    has_attention: bool
    has_second_derivative: bool
    peak: float | None


@dataclass
class Candidate:
    """Records the time of a batch, and its peak of memory, under one combination of switches."""

    setup: Switches
    seconds: float
    peak: float | None


@dataclass
class Timings:
    """Collects what a run's timing has found, for the report and the cache."""

    is_timed: bool = False
    speeds: dict[str, float] = field(default_factory=dict)
    """How many times as fast real steps were with a technique, by its name."""
    notes: dict[str, str] = field(default_factory=dict)
    candidates: dict[Switches, Candidate] = field(default_factory=dict)


Turns = Generator[Switches, Measurement, Any]
"""Yields the setup for the next batch, and is sent that batch's measurement."""


class RunLength:
    """Works out how much of the run is left, to tell whether a technique can win back the time it takes to start."""

    def __init__(self, run: Run) -> None:
        trainer = run.trainer
        timers = (each.time_remaining() for each in callbacks_of(trainer) if packages.is_a(each, Timer))
        self._most_seconds = min((left for left in timers if left is not None), default=math.inf)
        steps = trainer.estimated_stepping_batches
        self.is_known = 0 <= steps < math.inf or self._most_seconds < math.inf
        batches = (steps - trainer.global_step) * trainer.accumulate_grad_batches if steps >= 0 else math.inf
        # A stream may end at any moment, so it is taken to be short.
        self.batches = batches if self.is_known else _BATCHES_OF_A_STREAM
        self.all_steps = steps if 0 <= steps < math.inf else _BATCHES_OF_A_STREAM / trainer.accumulate_grad_batches
        """The optimizer steps of the whole run, including those before it was resumed."""
        self.is_too_short = self.batches < _FEWEST_BATCHES
        self.is_long = self.is_known and (
            steps < 0 or steps * trainer.accumulate_grad_batches >= _BATCHES_OF_A_LONG_RUN
        )
        """Whether the run is long enough for CUDA graphs. It goes by steps, so that a seed repeats the choice."""

    def covers(self, cost: float, step_seconds: float) -> bool:
        return cost <= _SHARE_OF_A_RUN * min(self.batches * step_seconds, self._most_seconds)


class Search:
    """Tries one change to the ``best`` switches at a time on real steps, and keeps it if it makes them faster."""

    def __init__(
        self, run: Run, permissions: Permissions, length: RunLength, timings: Timings, first: Switches
    ) -> None:
        self._run, self._permissions, self._length, self._timings = run, permissions, length, timings
        self.best = first
        self.has_second_derivative = False
        self._seen: list[Measurement] = []
        self._blocks = find_blocks("blocks", None, run.module) if Compile in permissions.free else {}
        self._is_cuda = run.trainer.strategy.root_device.type == "cuda"
        self._watching = run.attachments.enter_context(Attachments())

    def turns(self) -> Turns:
        for layer in self._blocks.values():
            intercept(self._watching, layer, Stage.COMPILE, self._watch)
        for _ in range(_FIRST_STEPS):
            last = yield from self._typical(self.best)
        self._timings.candidates[self.best] = Candidate(self.best, last.seconds, last.peak)
        for name, rival, is_on in self._rivals(last):
            yield from self._duel(name, rival, is_on)
        for name, change, seconds in self._compilers():
            while self._why_not(name, seconds) is None and len(self._seen) < _STEPS_BEFORE_COMPILING:
                yield from self._typical(self.best)
            self._watching.close()
            if (obstacle := self._why_not(name, seconds)) is None:
                log.info(f"Trying {name} on the next steps. The first may take a minute.")
                yield from self._duel(name, replace(self.best, **change), True)
            else:
                self._timings.notes[name] = f"not tried: {obstacle}"
        self._watching.close()
        self._timings.is_timed = True

    @property
    def _draws(self) -> bool:
        return any(each.draws for each in self._seen)

    @property
    def _seconds(self) -> float:
        return self._timings.candidates[self.best].seconds

    def _rivals(self, last: Measurement) -> Iterator[tuple[str, Switches, bool]]:
        """Yield each change to try: its name, its switches, and whether those turn the technique on."""
        free, has_scaler = (
            self._permissions.free,
            getattr(self._run.trainer.precision_plugin, "scaler", None) is not None,
        )
        if self.best.channels_last:
            yield "ChannelsLast", replace(self.best, channels_last=False), False
        has_few_shapes = len({each.shapes for each in self._seen}) < min(MOST_FIXED_SHAPES, len(self._seen))
        is_free = ChannelsLast in free and self._permissions.has_convolutions and not torch.backends.cudnn.benchmark
        if self._is_cuda and is_free and has_few_shapes and self._length.covers(_SECONDS_TO_BENCHMARK, self._seconds):
            yield "cuDNN's benchmark mode", replace(self.best, cudnn_benchmark=True), True
        if self.best.chunked and last.could_hold_logits and not last.is_packed:
            yield "ChunkedLoss", replace(self.best, chunked=False), False
        if self._draws:
            self._timings.notes["timing"] = (
                "no say in what would change the random draws, so that a seed repeats the run"
            )
            return
        has_choice = last.has_attention and not last.is_packed  # packed rows get the best kernel anyway
        if FlashAttention in free and has_choice and not (self.best.attention and self._run.memory_limits):
            yield "FlashAttention", replace(self.best, attention=not self.best.attention), not self.best.attention
        if self.best.mixed and not has_scaler and not self._run.memory_limits:
            yield "mixed precision", replace(self.best, mixed=False), False

    def _compilers(self) -> Iterator[tuple[str, dict[str, Any], float]]:
        """Yield each way to compile: its name, its switch, and the seconds that it takes to start."""
        if kinds := len({kind_of(block) for block in self._blocks.values()}):
            yield "Compile", {"compiled": True}, kinds * SECONDS_TO_COMPILE
        if kinds and self._is_cuda and self._run.module.automatic_optimization:
            yield (
                "CUDA graphs",
                {"graphs": True},
                kinds * (SECONDS_TO_COMPILE if self.best.compiled else _SECONDS_TO_CAPTURE),
            )

    def _why_not(self, name: str, seconds: float) -> str | None:
        if not self._length.is_known:
            return "the run's length is unknown; set `max_steps`"
        if not self._length.covers(seconds, self._seconds):
            return f"the run is too short to win back about {seconds:.0f} s"
        if any(each.has_second_derivative for each in self._seen):
            return "the step takes a second derivative"
        return None if name == "Compile" else self._why_no_graphs()

    def _why_no_graphs(self) -> str | None:
        if self._run.memory_limits or ambient.offloaded:
            return "their memory would not count toward the limit"
        packed = [each for each in self._seen if each.is_packed]
        shapes = {each.shapes for each in self._seen if not each.is_packed}
        if len(shapes) > MOST_FIXED_SHAPES or not all(each.could_be_captured for each in packed):
            return "the shapes of the batches do not repeat"
        # Only Inductor's graphs take the sizes that eager steps are rounded to.
        is_alike = self.best.compiled and self._length.is_long
        if not is_alike and any(each.fillers_would_draw for each in packed):
            return "rows of a few fixed lengths would change the random draws"
        return None

    def _typical(self, setup: Switches) -> Turns:
        while True:
            self._seen.append(measurement := (yield setup))
            if measurement.is_typical:
                return measurement

    def _duel(self, name: str, rival: Switches, is_on: bool) -> Turns:
        """Time ``rival`` against the best so far, in turns, so that a change in the machine's speed hits both."""
        for _ in range(_STEPS_TO_RECORD if rival.graphs else 1 + rival.compiled):  # its checks, graphs and kernels
            yield from self._typical(rival)
        ratios: list[float] = []
        for rounds in range(1, _MOST_ROUNDS + 1):
            found = {}
            for setup in (rival, self.best) if rounds % 2 else (self.best, rival):
                found[setup] = yield from self._typical(setup)
                if found[setup].has_compiled:  # a switch can make the user's own compiled code compile again
                    found[setup] = yield from self._typical(setup)
            ratios.append(found[self.best].seconds / found[self.best].work * found[rival].work / found[rival].seconds)
            gain, noise = statistics.median(ratios), 1 + _NOISE_OF_TWO_ROUNDS / max(1, rounds - 1)
            if rounds >= _FEWEST_ROUNDS and (min(ratios) > CLEAR_GAIN * noise or max(ratios) < CLEAR_GAIN / noise):
                break
        self._timings.candidates[rival] = Candidate(rival, self._seconds / gain, found[rival].peak)
        # Whatever makes real steps slower is dropped, and nothing is added without a clear gain.
        self.best = rival if gain > (CLEAR_GAIN if is_on else 1) else self.best
        speed = self._timings.speeds[name] = gain if is_on else 1 / gain
        self._timings.notes[name] = (
            f"{'not used: ' * ((self.best == rival) != is_on)}{speed:.2f}× as fast on real steps"
        )

    def _watch(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = forward(*args, **kwargs)
        if (first := next(iter(tree.found_in(output)), None)) is not None and type(first) is Tensor and first.grad_fn:
            first.grad_fn.register_prehook(self._note_backward)
        return output

    def _note_backward(self, gradients: Any) -> None:
        self.has_second_derivative |= torch.is_grad_enabled()
