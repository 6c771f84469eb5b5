"""Follows one run: attaches the timeline and the probe to its loop, and adds up what they find."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core.order import Stage
from lit_efficient.core.sizes import figure
from lit_efficient.core.technique import Run
from lit_efficient.monitor import hardware
from lit_efficient.monitor.counting import BatchCounter, Size
from lit_efficient.monitor.history import History, Point
from lit_efficient.monitor.probe import Probe
from lit_efficient.monitor.summary import Summary
from lit_efficient.monitor.tally import Tallies, Tally, across_ranks
from lit_efficient.monitor.timeline import Phase, Timeline


@dataclass(frozen=True)
class _Batch:
    size: Size
    is_steady: bool
    loss: Tensor | None


class Watch:
    def __init__(self, run: Run, price_per_hour: float | None, peak_flops: float | None, started: float) -> None:
        self.run, self._trainer, self._price, self._started = run, run.trainer, price_per_hour, started
        self._device = run.trainer.strategy.root_device
        self.peak_flops, self.flops_source = (
            (peak_flops, "`peak_flops`") if peak_flops else hardware.peak_flops(self._device, run.trainer.precision)
        )
        self._counter, self._probe = BatchCounter(run.module), Probe(run.trainer, run.module)
        self._packs = any(each._stage == Stage.PACKING for each in run.techniques)
        self._whole, self._recent, self._history = Tallies(), Tallies(), History()
        self._batch: Any = None
        self._size = Size()
        self._loss: Tensor | None = None
        self._step, self.batches, self._is_in_batch, self._validation_seconds = 1, 0, False, 0.0
        self._graphs_before = private.compiler_counters()[0]
        self._clock = time.perf_counter() - started
        self.timeline: Timeline[_Batch | None] = Timeline(self._device)
        self._attach()

    def _attach(self) -> None:
        attachments, strategy, during = self.run.attachments, self._trainer.strategy, self.timeline.during
        private.around_fetching(self._trainer, attachments, partial(during, "data"))
        private.around_batches(self._trainer, attachments, self._run_batch)
        attachments.wrap(strategy, "batch_to_device", self._to_device)
        attachments.wrap(strategy, "training_step", self._training_step)
        attachments.wrap(strategy.precision_plugin, "backward", partial(during, "backward"))
        attachments.wrap(strategy, "optimizer_step", self._optimizer_step)
        attachments.wrap(strategy, "validation_step", self._probe.run_validation)

    def _to_device(self, move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_batch or not self._trainer.training:
            return move(batch, *args, **kwargs)
        self._size = self._counter.count(batch, getattr(self._trainer.train_dataloader, "batch_size", None))
        self._batch = self.timeline.during("data", move, batch, *args, **kwargs)
        return self._batch

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = self.timeline.during("forward", step, *args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and loss.numel() == 1:
            # It has arrived when the timeline's next mark has passed.
            self._loss = loss.detach().to("cpu", non_blocking=loss.is_cuda, copy=True)
        return output

    def _optimizer_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self.timeline.during("optimizer", step, *args, **kwargs)
        if self._step <= 2:
            self._probe.note_gradients()  # a manual loop may clear them before its step ends
        return result

    def _run_batch(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch, size, updates = self._batch, self._size, private.optimizer_steps_now(self._trainer)
        self._batch, self._size, self._loss = None, Size(), None
        is_timed_plainly = self.run.report_waits and self._step > 3  # such steps say nothing of the others
        is_probed = not is_timed_plainly and self._probe.is_due(self._step, size, updates=updates)
        step = partial(run, *args, **kwargs)
        self._is_in_batch = True
        try:
            result = self._probe.run_training(step, batch, self._work(size), self._is_in_model) if is_probed else step()
        finally:
            self._is_in_batch = False
        self.timeline.end_stretch(_Batch(size, self._step > 1 and not is_probed, self._loss))
        self._step, self.batches = self._step + updates, self.batches + 1
        self._add_finished()
        return result

    def _is_in_model(self) -> bool:
        return self.timeline.phase in ("forward", "backward")

    def _work(self, size: Size) -> float:
        return (size.tokens if self._packs else size.cells) or size.values or 1

    def _add_finished(self, *, wait: bool = False) -> None:
        for seconds, batch in self.timeline.finished(wait=wait):
            self._clock += sum(seconds.values())
            self._validation_seconds += seconds.pop("validation", 0.0)
            if batch is not None:
                self._add(seconds, batch)

    def _add(self, seconds: dict[Phase, float], batch: _Batch) -> None:
        size = batch.size
        amounts: dict[Any, float] = {"batches": 1, "samples": size.samples, "tokens": size.tokens, "cells": size.cells}
        amounts.update(seconds.items(), work=self._work(size))
        for tallies in (self._whole, self._recent):
            (tallies.steady if batch.is_steady else tallies.rough).add(amounts)
        point = Point(self._clock, batches=1)
        if batch.is_steady:
            point.seconds, point.samples = sum(seconds.values()), size.samples
        if batch.loss is not None and math.isfinite(loss := float(batch.loss)):
            point.loss_sum, point.losses = loss, 1
        self._history.add(point)

    def recent_metrics(self) -> dict[str, float]:
        """Return the rates of all ranks since the last call, and the peak and the cost of the run so far."""
        recent, self._recent = self._recent, Tallies()
        return self._metrics(*self._combined(recent.best, self._trainer.world_size), self._trainer.world_size)

    def summary(self, *, interruption: BaseException | None = None) -> Summary:
        """Sum up the run. After an interruption the other ranks may be gone, so only this one counts."""
        self.timeline.end_stretch(None)
        self._add_finished(wait=True)
        ranks = self._trainer.world_size if interruption is None else 1
        tally, peak, seconds = self._combined(self._whole.best, ranks)
        has_compiled = private.compiler_counters()[0] > self._graphs_before
        has_compiled |= any(each._stage == Stage.COMPILE for each in self.run.techniques)
        is_partly_seen = has_compiled and self._device.type != "cuda"
        return Summary(
            name=type(self.run.module).__name__,
            setting=self._setting(interruption),
            seconds=seconds,
            validation_seconds=self._validation_seconds,
            tally=tally,
            metrics=self._metrics(tally, peak, seconds, ranks),
            peak_flops=self.describe_peak_flops(),
            memory=self._probe.footprint(peak),
            memory_note=", without what compiled code allocates itself" if is_partly_seen else "",
            has_compiled=has_compiled,
            score_bytes=self._probe.score_bytes,
            most_cells=self._probe.most_cells,
            points=self._history.points,
        )

    def describe_peak_flops(self) -> str:
        unit, prefix = (1e12, "T") if self.peak_flops >= 1e12 else (1e9, "G")
        return f"{figure(self.peak_flops / unit)} {prefix}FLOP/s, from {self.flops_source}"

    def _setting(self, interruption: BaseException | None) -> str:
        trainer, batches = self._trainer, self.batches
        devices = f"{trainer.world_size} × " * (trainer.world_size > 1) + hardware.describe(self._device)
        setting = f"{batches:,} batches on {devices}, precision {trainer.precision}"
        if interruption is None:
            return setting
        return f"{setting}; interrupted by {type(interruption).__name__}{', so of one rank' * (trainer.world_size > 1)}"

    def _combined(self, tally: Tally, ranks: int) -> tuple[Tally, float, float]:
        tally = replace(tally, flops=tally.work * self._probe.flops_per_work)
        own = tally, self._probe.peak(), time.perf_counter() - self._started
        return own if ranks == 1 else across_ranks(self._trainer.strategy, *own)

    def _metrics(self, tally: Tally, peak: float, seconds: float, ranks: int) -> dict[str, float]:
        metrics = tally.rates(ranks * self.peak_flops) | ({"peak_memory_bytes": peak} if peak else {})
        return metrics | ({} if self._price is None else {"cost": self._price * seconds / 3600})
