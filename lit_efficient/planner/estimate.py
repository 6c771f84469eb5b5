"""Makes the rows of ``lightning estimate``.

It runs the first batch on fake tensors again and again, and adds one means of saving memory each time.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import check, log
from lit_efficient.core.blocks import NONE_FOUND, find_blocks
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.footprint import Footprint, sharded
from lit_efficient.core.order import Stage
from lit_efficient.core.sites import users_line_in
from lit_efficient.core.steps import TRAINING, takes_batches
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.planner import optimizers
from lit_efficient.planner.fake import FakeTensors, cannot_run
from lit_efficient.planner.fake_step import FakeStep, act_as_a_gpu, without_onednn_for_rnns
from lit_efficient.planner.permissions import MIXED_PRECISION
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.batching.callbacks import MicroBatching
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.offloading.callback import Offloading
from lit_efficient.techniques.offloading.candidates import all_offloaded
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.optim.fused import fuse
from lit_efficient.techniques.packing.callback import SequencePacking
from lit_efficient.techniques.precision.hardware import inspect_hardware
from lit_efficient.techniques.recomputation.caching import GradientCaching
from lit_efficient.techniques.recomputation.callback import ActivationCheckpointing

SLICES = 16
_LEAN_NAMES = {"adamw_8bit": "8-bit state", "adafactor": "Adafactor"}
_A_SAVING = 0.98
# Without a limit, tiles and slices are shown if activations are more than this share of the peak.
_WORTH_SHRINKING = 0.1


@dataclass(frozen=True)
class Means:
    """The means of saving memory that a row adds to the user's config."""

    switches: Switches = field(default_factory=Switches)
    fused: bool = False
    packed: bool = False
    adapters: dict[str, Any] | None = None
    """The arguments of ``LoRA``."""
    offloaded: bool = False
    zero_stage: int | None = None
    """On several devices, ZeRO does the offloading."""

    @property
    def changes_numbers(self) -> bool:
        return self.switches.plain != Switches() or self.adapters is not None


@dataclass(frozen=True)
class Row:
    """One line of the table: a set of means, and the memory that a step needs with them."""

    name: str
    means: Means
    need: Footprint | None = None
    activations: float = 0
    """The peak of the activations. ``need`` shows none where the optimizer's update is the higher peak."""
    why_not: str | None = None
    """The reason why the rows below do not build on this one."""
    host: float = 0
    """The bytes of host memory that offloading takes."""


@dataclass
class Estimated(BaseException):
    """Ends the run at its first batch. It is not an ``Exception``, which the user's code might catch."""

    rows: list[Row]
    batch: str


@dataclass(eq=False)
class Estimating(Technique):
    """Ends ``fit`` at its first batch, by raising ``Estimated``."""

    fakes: FakeTensors
    exclude: Collection[str] = ()
    row: Row | None = None
    """The only row to measure, if there is one. Each row with adapters needs a module of its own."""
    batching: MicroBatching | None = None
    """The ``MicroBatching`` that the user has listed. It is not applied, since it would run trials."""
    for_gpu: bool = False
    for_ddp: bool = False
    room: float | None = None
    """The bytes that a step may use under the limit, if there is one."""

    _stage = Stage.PLANNING

    @override
    def _prepare(self, run: Run) -> None:
        if self.for_gpu:
            act_as_a_gpu(run.attachments)

    @override
    def _apply(self, run: Run) -> Report:
        if not takes_batches(run.module, TRAINING):
            raise SettingsError(
                "nothing can be estimated: `training_step` takes `dataloader_iter`, and so fetches its batches itself."
            )
        for group in (group for each in run.trainer.optimizers for group in each.param_groups) if self.for_gpu else ():
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True  # torch's default there, which takes a copy of the weights
        run.attachments.wrap(run.trainer.strategy, "on_train_batch_start", partial(self._before_batch, run))
        return list

    def _before_batch(self, run: Run, hook: Callable[..., None], batch: Any, batch_index: int) -> None:
        hook(batch, batch_index)
        with self.fakes.in_step(), check.trusting(), without_onednn_for_rnns(run.module):
            step = FakeStep(run, batch)
            with _naming_the_line():
                estimator = _Estimator(run, self, step)
            rows = estimator.rows() if self.row is None else estimator.rows_with_adapters(self.row)
        raise Estimated(rows, step.describe_batch())


class _Estimator:
    """Measures the rows for one module. A row's activations are kept, as they do not depend on the optimizer."""

    def __init__(self, run: Run, settings: Estimating, step: FakeStep) -> None:
        self._run, self._settings, self._step = run, settings, step
        self._rows: list[Row] = []
        self._fused = False
        self._optimizer: object = False
        self._activations: dict[object, float] = {}
        for weight in run.module.parameters():
            settings.fakes.take(weight)
        step.measure_optimizers()

    def rows(self) -> list[Row]:
        """Each means comes on top of those before it that have saved anything."""
        run, step, batching = self._run, self._step, self._settings.batching
        is_plain = batching is None and run.techniques == [self._settings]
        with _naming_the_line():
            first = Row("plain training" if is_plain else "as configured", Means(), *self._need(Means()))
        self._rows = [first]
        if self._is_free(LeanOptimizer):
            fused = self.row("fused optimizer", Means(fused=True))
            self._rows += [fused] * self._saves(fused)
            self._fused = fused.need is not None
        self._switch("chunked loss", ChunkedLoss, chunked=True)
        self._switch("fused attention", FlashAttention, attention=True)
        has_blocks = bool(find_blocks("blocks", None, run.module))
        if has_blocks and step.width and self._is_free(SequencePacking) and (batching is None or batching.trim_padding):
            packed = self.row("packing", replace(self._means, packed=True))
            self._rows += [packed] * (packed.need is None or self._saves(packed))
        if has_blocks:
            self._switch("checkpointing", ActivationCheckpointing, fraction=1.0)
        else:
            self._rows.append(Row("checkpointing", self._means, why_not=NONE_FOUND))
        unsliced = self._shrink_activations()
        exact, offloaded = len(self._rows), list(self._offloaded("offloading", unsliced))
        if self._could_mix():
            self._switch("mixed precision", None, mixed=True)
        for name in optimizers.lean_choices(run):
            self._switch(_LEAN_NAMES[name], LeanOptimizer, optimizer=name)
        return [*self._rows[:exact], *offloaded, *self._rows[exact:]]

    def rows_with_adapters(self, wanted: Row) -> list[Row]:
        switches = replace(wanted.means.switches, policy="full", sliced=False)
        self._rows, self._fused = [self.row(wanted.name, replace(wanted.means, switches=switches))], wanted.means.fused
        if self._rows[0].need is None:
            return self._rows
        unsliced = self._shrink_activations()
        offloaded = self._offloaded(f"offloaded {wanted.name}", unsliced) if self._settings.for_gpu else ()
        return [replace(self._best, name=wanted.name), *offloaded]

    def _shrink_activations(self) -> Row:
        """Add tiles and then slices, but only where they could make a row fit, since they take long to measure.

        Returns the best row without slices. Offloading builds on that one, as each slice would fetch the weights anew.
        """
        offloaded = (row for row in self._offloaded("", self._best) if not row.why_not)
        if self._best.means.switches.fraction and any(map(self._is_worth_shrinking, (self._best, *offloaded))):
            self._switch("tiled checkpointing", ActivationCheckpointing, fraction=1.0, policy="tiled")
        unsliced = self._best
        if self._step.count > 1 and self._is_worth_shrinking(unsliced):
            self._switch(f"caching in {min(SLICES, self._step.count)} slices", GradientCaching, sliced=True)
        return unsliced

    def _is_worth_shrinking(self, row: Row) -> bool:
        assert row.need is not None
        if (room := self._settings.room) is None:
            return row.activations > _WORTH_SHRINKING * row.need.total
        return row.need.weights + row.need.gradients < room < row.need.total  # a lean optimizer needs little more

    def row(self, name: str, means: Means) -> Row:
        try:
            return Row(name, means, *self._need(means))
        except Exception as error:
            return Row(name, means, why_not=log.summary(error))

    @property
    def _best(self) -> Row:
        return next(row for row in reversed(self._rows) if row.why_not is None)

    @property
    def _means(self) -> Means:
        return replace(self._best.means, fused=self._fused)

    def _switch(self, name: str, kind: type[Technique] | None, **change: Any) -> None:
        if kind is None or self._is_free(kind):
            self._add(name, replace(self._means, switches=replace(self._means.switches, **change)))

    def _add(self, name: str, means: Means) -> None:
        row = self.row(name, means)
        self._rows.append(row if row.need is None or self._saves(row) else replace(row, why_not="no saving"))

    def _saves(self, row: Row) -> bool:
        before = self._best
        if row.need is None or before.need is None:
            return False
        return row.need.total < _A_SAVING * before.need.total or row.activations < _A_SAVING * before.activations

    def _is_free(self, kind: type[Technique]) -> bool:
        return kind.__name__ not in self._settings.exclude and self._run.find(kind) is None

    def _could_mix(self) -> bool:
        trainer = self._run.trainer
        is_free = MIXED_PRECISION not in self._settings.exclude and not private.has_users_precision_plugin(trainer)
        is_in_32_bits = all(each.itemsize == 4 for each in self._run.module.parameters())
        has_hardware = self._settings.for_gpu or inspect_hardware(torch.device("cpu")).mode != "32-true"
        return is_free and is_in_32_bits and has_hardware and trainer.precision == "32-true"

    def _offloaded(self, name: str, row: Row) -> Iterator[Row]:
        """Yield ``row`` with every layer on the host. A run offloads only as many as its limit needs."""
        need, module, why_not = row.need, self._run.module, None if self._settings.for_gpu else "GPU only"
        assert need is not None
        if self._settings.for_ddp and module.automatic_optimization:
            for stage in (2, 3):
                left = sharded(need, module, stage, 0, self._copies_of_gradients())
                host = need.weights + need.gradients + need.optimizer
                yield Row(f"{name}, ZeRO {stage}", replace(row.means, zero_stage=stage), left, 0, why_not, host)
        elif self._is_free(Offloading) and (candidates := Offloading()._candidates(self._run)):
            left, host = all_offloaded(replace(need, activations=row.activations), module, candidates)
            yield Row(name, replace(row.means, offloaded=True), left, 0, why_not, host)

    def _need(self, means: Means) -> tuple[Footprint, float]:
        self._set_optimizer(means)
        key = replace(means.switches, optimizer=None), means.packed
        if key not in self._activations:
            count = self._asked_rows()
            keeps_gradients = count < self._step.count or (self._run.accumulates and not self._keeps_apart())
            with self._applied(means):
                self._activations[key] = self._step.activations(count, keeps_gradients=keeps_gradients)
        return self._step.need(self._activations[key], self._copies_of_gradients()), self._activations[key]

    def _keeps_apart(self) -> bool:
        """``MicroBatching`` holds the gradients of earlier batches beside a batch's own, and Lightning does not."""
        return self._run.accumulates and self._settings.batching is not None

    def _copies_of_gradients(self) -> int:
        return 1 + self._settings.for_ddp + self._keeps_apart()

    def _asked_rows(self) -> int:
        step, batching = self._step, self._settings.batching
        if batching is None:
            return step.count
        by_tokens = step.count if batching.max_tokens is None else batching.max_tokens // (step.width or 1)
        return max(1, min(step.count, by_tokens, step.count if batching.size == "auto" else batching.size))

    @contextmanager
    def _applied(self, means: Means) -> Iterator[None]:
        techniques = [kind(**arguments) for kind, arguments in means.switches.arguments().items()]
        techniques += [SequencePacking()] * means.packed
        techniques += [GradientCaching(size=max(1, self._step.count // SLICES))] * means.switches.sliced
        with Attachments() as attachments:
            if means.switches.mixed:
                autocast = partial(torch.autocast, "cpu", torch.bfloat16)
                attachments.set(self._run.trainer.precision_plugin, "train_step_context", autocast)
            # Under `Run.applied` they would act only as far as the strategy's own do.
            attachments.set(self._run, "attachments", attachments)
            for technique in sorted(techniques, key=lambda each: each._stage):
                technique._apply(self._run)
            yield

    def _set_optimizer(self, means: Means) -> None:
        """Fuse or replace the optimizers. That is never undone, since rows only add means."""
        run, wanted = self._run, means.switches.optimizer or means.fused
        if not wanted or wanted == self._optimizer:
            return
        if means.switches.optimizer is not None:
            LeanOptimizer(name=means.switches.optimizer)._apply(run)
        for optimizer in run.trainer.optimizers if wanted is True else ():
            for group in (each for each in optimizer.param_groups if self._settings.for_gpu and each.get("foreach")):
                group["foreach"] = None
            fuse(optimizer, run.attachments)
        self._optimizer = wanted
        self._step.measure_optimizers()


@contextmanager
def _naming_the_line() -> Iterator[None]:
    try:
        yield
    except SettingsError:
        raise
    except Exception as error:
        raise cannot_run(users_line_in(error), log.summary(error).rstrip(".")) from None
