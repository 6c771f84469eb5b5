"""Makes the plan of one run: it picks the techniques to start with, times others on real steps, and saves the result.

Memory is no part of it, since each step keeps to the limit by itself.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lit_efficient.compat import private
from lit_efficient.core import limits, log, timer, tree
from lit_efficient.core.generators import generator_states
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Gain, GivenUp, NextStep, Row, folder_of
from lit_efficient.core.rows import RowFinder
from lit_efficient.core.saving import free_name
from lit_efficient.core.steps import TRAINING, Step, takes_batches
from lit_efficient.core.technique import Run
from lit_efficient.planner.cache import Timed, TimingCache, widths_of
from lit_efficient.planner.lean import LeanChoice
from lit_efficient.planner.overlay import as_yaml, overlay
from lit_efficient.planner.permissions import MIXED_PRECISION, Permissions
from lit_efficient.planner.speed import MOST_FIXED_SHAPES, Candidate, Measurement, RunLength, Search, Timings, Turns
from lit_efficient.planner.speed_up import BYTES_OF_A_LOGIT, SpeedUp
from lit_efficient.planner.switches import Switches
from lit_efficient.planner.switching import Switching
from lit_efficient.techniques.attention import eager
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.channels_last import ChannelsLast
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.loss.head import Head
from lit_efficient.techniques.optim import resuming
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.packing.packer import Packer
from lit_efficient.techniques.precision.auto import AutoPrecision
from lit_efficient.techniques.recomputation.fitting import Fitter

_STORED_AS = "plan"
# The logits of a plain loss may take this share of the memory in a timed step.
_SHARE_FOR_LOGITS = 0.25


@dataclass
class PlannedError(BaseException):
    """Ends a run that was only to plan. Not an ``Exception``, which the user's code might catch."""

    rows: list[tuple[str, str]]
    candidates: list[Candidate]
    chosen: Switches
    batch_rows: int
    overlay: dict[str, Any]


class Plan:
    """Wraps each training batch to choose its ``Switches``: from a checkpoint, from the cache, or by a ``Search``."""

    def __init__(self, run: Run, permissions: Permissions, *, only_plans: bool, for_ddp: bool) -> None:
        self._run, self._permissions, self._only_plans, self._for_ddp = run, permissions, only_plans, for_ddp
        self._timings = run.services[Timings] = Timings()
        self._stored, self._device = run.restored.get(_STORED_AS, {}), run.trainer.strategy.root_device
        self._search: Search | None = None
        self._turns: Turns | None = None
        self._how, self._has_begun = "", False
        self._shapes: set[object] = set()
        self._file: Path | None = None
        self._share = 1.0
        plugin = None
        if permissions.could_mix and permissions.allows(MIXED_PRECISION):
            run.attachments.set(run.trainer.strategy, "precision_plugin", plugin := AutoPrecision())
            run.attachments.callback(plugin.teardown)
        self._switching = Switching(run, plugin)
        self._speed_up = SpeedUp(run, self._switching)
        # The checkpoint's state is that optimizer's, on any hardware.
        self._resumed_lean = self._stored.get("setup", {}).get("optimizer") if permissions.may_swap_optimizer else None
        if self._resumed_lean is not None:
            (resumed := LeanOptimizer(name=self._resumed_lean))._origin = "strategy"
            run.replace(run.find(LeanOptimizer), resumed)

    @property
    def setup(self) -> Switches:
        """The best switches so far, without a chunked loss that has found nothing to do."""
        best = self._switching.setup if self._search is None else self._search.best
        is_chunked = best.chunked and ChunkedLoss in self._permissions.free and self._logits > 0
        return replace(best, chunked=is_chunked, optimizer=self._resumed_lean or self._lean.name)

    def attach(self) -> None:
        run = self._run
        self._fitter = run.service(Fitter)
        self._fitter.budget.copies_of_gradients += self._for_ddp
        self._lean = LeanChoice(run, self._permissions)
        if self._resumed_lean is not None:  # the run that is resumed began with the user's own
            resuming.converted.update(run.trainer.optimizers)
        if takes_batches(run.module, TRAINING):
            private.around_batches(run.trainer, run.attachments, self._around_batch)

    def rows(self) -> list[tuple[str, str]]:
        permissions, setup = self._permissions, self.setup
        if not self._has_begun:
            return [GivenUp("plan", "nothing is timed: `training_step` takes `dataloader_iter`")]
        rows: list[tuple[str, str]] = [("plan", f"{setup}: {self._how}"), self._speed_up.row()]
        rows += [
            (GivenUp if why.startswith("not used") else Row)(name, why) for name, why in self._timings.notes.items()
        ]
        if permissions.allows(MIXED_PRECISION) and not permissions.could_mix:
            rows.append(GivenUp(MIXED_PRECISION, f"not used: {permissions.why_not_mixed}"))
        if self._device.type == "cuda" and permissions.could_mix and not permissions.allows(MIXED_PRECISION):
            advice = f"`allow: [{MIXED_PRECISION}]` is mostly much faster on this card; it changes the numbers"
            rows.append(NextStep("", advice))
        return rows + [("saved as", str(self._file))] * (self._file is not None)

    @property
    def _logits(self) -> int:
        """The number of logits of the largest head that has run its loss in chunks, or 0 if none has."""
        heads: list[Head] = self._run.services.get(Head, [])
        return max(
            (each.last_size for each in heads if each.tokens_in_a_chunk and TRAINING not in each.reads), default=0
        )

    def _around_batch(self, call: Callable[..., Any], *args: Any) -> Any:
        """Run one batch, timed if need be. The last of ``args`` holds the step's arguments, the batch first."""
        is_idle = self._turns is None and not (self._speed_up.is_open or self._switching.setup.cudnn_benchmark)
        if self._has_begun and is_idle:
            return call(*args)
        batch, is_first = next(iter(args[-1].values())), not self._has_begun
        if self._speed_up.is_open:
            return self._speed_up.run_batch(partial(call, *args), batch, lambda: self._share)
        if is_first:
            self._begin(batch)
        if self._only_plans:
            self._tune(call, args, batch)
        with log.progress("the first batch and the checks of its blocks") if is_first else nullcontext():
            if self._turns is None:
                self._drop_benchmark_if_shapes_vary(batch)
            output = call(*args) if self._turns is None else self._take_turn(call, args, batch)
        if is_first:
            steps = 0 if torch.are_deterministic_algorithms_enabled() else self._length.all_steps
            self._speed_up.begin(batch, self._share, self._logits, steps)
            self._save()
        return output

    def _begin(self, batch: Any) -> None:
        run, permissions, strategy = self._run, self._permissions, self._run.trainer.strategy
        self._has_begun, self._length, self._width = True, RunLength(run), max(widths_of(batch), default=1)
        self._rows = getattr(run.trainer.train_dataloader, "batch_size", None) or getattr(
            RowFinder().find(batch), "count", 1
        )
        self._setting, is_deterministic = self._describe_setting(), torch.are_deterministic_algorithms_enabled()
        is_timed = self._only_plans or not (self._length.is_too_short or is_deterministic)
        run.steps.add(run.attachments, Stage.PLANNING, self._note_share)
        # These are nearly always faster, so they start on. Fused attention also saves memory.
        is_worth_a_check = self._only_plans or not self._length.is_too_short
        fuses = bool(run.memory_limits) or (is_worth_a_check and self._device.type == "cuda")
        first = replace(
            self._switching.setup,
            channels_last=ChannelsLast in permissions.free and permissions.has_convolutions and is_worth_a_check,
            attention=FlashAttention in permissions.free and fuses and _has_quadratic_attention(run.module),
        )
        may_capture = Compile in permissions.free and run.module.automatic_optimization and not run.memory_limits
        if Packer in run.services and may_capture and self._device.type == "cuda":
            run.services[Packer].sizes.are_rounded_for_draws = self._length.is_long
        self._how = f"not timed, as {'that would not be deterministic' if is_deterministic else 'the run is too short'}"
        if self._stored.get("setting") == self._setting and self._stored.get("is_final", True) and not self._only_plans:
            stored = Switches.restored(self._stored["setup"])
            first, self._how = replace(stored, chunked=True, mixed=stored.mixed and first.mixed), "from the checkpoint"
        elif is_timed:
            self._cache = TimingCache(run, batch, self._setting)
            timed = strategy.broadcast(None if self._only_plans else self._cache.read())
            if timed is not None and strategy.broadcast(timed.suits(self._length.batches, self._width)):
                first, self._how = timed.setup, "as an earlier run has timed it"
                self._timings.is_timed, self._timings.speeds = True, timed.speeds
            else:
                self._search, self._how = (
                    Search(run, permissions, self._length, self._timings, first),
                    "the next steps time others",
                )
                self._turns = self._search.turns()
                next(self._turns)
        self._switching.use(first)

    def _note_share(self, step: Step, call: Callable[[], Any]) -> Any:
        output = call()
        if step.hook == TRAINING and (self._turns is not None or not self._run.has_reported):
            self._share = step.real_share()
        return output

    def _take_turn(self, call: Callable[..., Any], args: tuple[Any, ...], batch: Any) -> Any:
        assert self._turns is not None
        assert self._search is not None
        run, tensors = self._run, [each for each in tree.tensors(batch) if not each.is_nested]
        generators, frames = generator_states(self._device)[-2:], private.compiler_counters()[0]
        timer.wait_for(self._device)
        start, output = time.perf_counter(), call(*args)
        timer.wait_for(self._device)
        seconds, need = time.perf_counter() - start, self._fitter.footprint(TRAINING)
        steps_alone = run.trainer.accumulate_grad_batches > 1 and private.optimizer_steps_now(run.trainer)
        has_room = 0 < BYTES_OF_A_LOGIT * self._logits < _SHARE_FOR_LOGITS * self._fitter.budget.limit.usable
        ways = run.services[Packer].ways.values() if Packer in run.services else ()
        measurement = Measurement(
            seconds,
            work=max(1, sum(each.numel() for each in tensors)) * self._share,
            shapes=tuple(each.shape for each in tensors),
            draws=generator_states(self._device)[-2:] != generators,
            is_typical=self._only_plans or not (steps_alone or private.has_dispatch_modes()),
            has_compiled=private.compiler_counters()[0] > frames,
            is_packed=self._share < 1,
            could_be_captured=all(each and each.could_be_captured for each in ways),
            fillers_would_draw=any(each and each.draws for each in ways),
            could_hold_logits=has_room and not run.memory_limits and ChunkedLoss in self._permissions.free,
            has_attention=_may_have_attention(run.module),
            has_second_derivative=self._search.has_second_derivative,
            peak=None if need is None else need.total,
        )
        try:
            self._switching.use(self._turns.send(run.trainer.strategy.broadcast(measurement)))
        except StopIteration:
            self._settle(self._search.best)
        return output

    def _settle(self, best: Switches) -> None:
        self._turns, self._how = None, f"the fastest of {len(self._timings.candidates)}"
        self._switching.use(best)
        self._switching.close_unused()
        self._cache.write(Timed(best, self._length.batches, self._width, self._timings.speeds))
        if not self._only_plans:
            self._save()
            timed = "; ".join(f"{name}: {self._timings.notes[name]}" for name in self._timings.speeds)
            first, *_ = (candidates := self._timings.candidates).values()
            total = self._speed_up.row(first.seconds / candidates[best].seconds)
            in_all = f" In all: {total[1]}." * (isinstance(total, Gain) and best != first.setup)
            log.info(f"lit_efficient: {timed}.{in_all}") if timed else None
            log.detail("\n".join(f"{name}: {note}" for name, note in self._timings.notes.items()))

    def _tune(self, call: Callable[..., Any], args: tuple[Any, ...], batch: Any) -> None:
        """Trains on this one batch until all is timed. The process ends then, so nothing has to be put back."""
        name = next(iter(args[-1]))
        log.info("Timing the candidates on the first batch.")
        while self._turns is not None:
            self._take_turn(call, (*args[:-1], type(args[-1])(args[-1] | {name: tree.fresh(batch)})), batch)
        rows = [*self.rows(), *(row for row in self._fitter.rows() if row[0])]
        rows.remove(self._speed_up.row())
        idle: dict[str, Any] = {} if self._logits else {"chunked": False}  # no head has had its loss in chunks
        candidates = [replace(each, setup=replace(each.setup, **idle)) for each in self._timings.candidates.values()]
        raise PlannedError(rows, candidates, replace(self._switching.setup, **idle), self._rows, self._overlay())

    def _drop_benchmark_if_shapes_vary(self, batch: Any) -> None:
        """Turn cuDNN's benchmark mode off if batches come in many shapes, as it would time its kernels for each."""
        self._shapes.add(tuple(each.shape for each in tree.tensors(batch) if not each.is_nested))
        if self._switching.setup.cudnn_benchmark and len(self._shapes) > MOST_FIXED_SHAPES:
            self._search = None
            self._switching.use(replace(self._switching.setup, cudnn_benchmark=False))
            self._save()

    def _describe_setting(self) -> list[Any]:
        """List the hardware and settings that a stored plan holds for. Formats 1 and 2 have the same list."""
        trainer, device, free = self._run.trainer, self._device, self._permissions.free
        name = (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{device.type}, {torch.get_num_threads()} threads"
        )
        return [
            name,
            limits.total_memory(device),
            self._fitter.budget.asked,
            str(trainer.precision),
            self._rows,
            sorted(self._permissions.allow),
            [kind.__name__ for kind in free if kind is not ChannelsLast],
            *[False] * (ChannelsLast not in free),
            *[trainer.world_size] * (trainer.world_size > 1),
        ]

    def _overlay(self) -> dict[str, Any]:
        return overlay(self._run, self.setup, self._permissions, self._fitter.budget.limit.most, for_ddp=self._for_ddp)

    def _save(self) -> None:
        stored = {"setting": self._setting, "setup": asdict(self.setup), "is_final": self._turns is None}
        self._run.stored[_STORED_AS] = stored
        if (folder := folder_of(self._run.trainer)) is None:
            return
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._file = self._file or Path(folder, free_name(folder, "plan", ".yaml"))
            self._file.write_text(as_yaml(self._overlay()), encoding="utf-8")
        except OSError as error:
            self._file = None
            log.warn(f"The plan cannot be saved with the logs ({log.summary(error)}). Checkpoints still hold it.")


def _has_quadratic_attention(module: nn.Module) -> bool:
    """Whether it has layers that keep all their scores unless ``FlashAttention`` acts."""
    is_eager = any(private.attention_implementation(each) == "eager" for each in eager.transformers_models(module))
    return is_eager or any(isinstance(each, nn.MultiheadAttention) for each in module.modules())


def _may_have_attention(module: nn.Module) -> bool:
    names = {name.lower() for own, layer in module.named_modules() for name in (own, type(layer).__name__)}
    return any(part in name for name in names for part in ("attn", "attention", "qkv"))
