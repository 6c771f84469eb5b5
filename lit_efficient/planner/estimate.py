"""Measures the first batch on fake tensors, with one means after another."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor, nn
from typing_extensions import override

from lit_efficient.core import devices, log, private
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import NONE_FOUND, batch_norm_in, find_blocks, router_in
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.order import Stage
from lit_efficient.core.sites import users_line_in
from lit_efficient.core.technique import Report, Run, Technique, callbacks_of, is_covered
from lit_efficient.planner import optimizers
from lit_efficient.planner.permissions import MIXED_PRECISION, Permissions
from lit_efficient.planner.slots import TechniqueSlots
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.batching.layout import Layout, OpaqueLayout
from lit_efficient.techniques.batching.loops import TrainingLoop, own_loop
from lit_efficient.techniques.batching.many_rows import rows_in
from lit_efficient.techniques.batching.sampling import longest_rows
from lit_efficient.techniques.batching.slicing import SliceBudget
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.recomputation.callback import ActivationCheckpointing
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.batching.callbacks import MicroBatching
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.optim.fused import fuse
from lit_efficient.planner.fake import FakeTensors, cannot_run
from lit_efficient.core.footprint import Footprint, sharded
from lit_efficient.techniques.batching.row_mixing import watching_rows
from lit_efficient.techniques.batching.trial_steps import StepTrials, index_arguments
from lit_efficient.techniques.batching.trial import trial

SLICES = 16
_A_SAVING = 0.98
# Tiles check each layer, which takes long. Activations below this share of the weights decide nothing.
_WORTH_TILES = 0.3
_ROWS_THAT_SHOW_MIXING = 3


@dataclass(frozen=True)
class Means:
    """What is added to the config."""

    switches: Switches = field(default_factory=Switches)
    fused: bool = False
    packed: bool = False
    split: bool = False
    adapters: dict[str, Any] | None = None
    """The arguments of ``LoRA``."""
    offloaded_stage: int | None = None

    @property
    def changes_numbers(self) -> bool:
        return self.switches.plain != Switches() or self.adapters is not None


@dataclass(frozen=True)
class Row:
    name: str
    means: Means
    need: Footprint | None = None
    activations: float = 0
    """Also where the peak is the optimizer's, and so has none."""
    why_not: str | None = None
    """Why the rows below go without it."""


@dataclass
class Estimated(BaseException):
    """Ends the run at its first batch. Not an ``Exception``, which the user's code might catch."""

    rows: list[Row]
    batch: str


class Estimating(Technique):
    """Given a ``row``, it measures that alone: adapters need a module of their own."""

    _stage = Stage.PLANNING

    def __init__(
        self, fakes: FakeTensors, exclude: Collection[str], row: Row | None, *, for_gpu: bool, for_ddp: bool
    ) -> None:
        self._fakes, self._exclude, self._row, self._for_gpu, self._for_ddp = fakes, exclude, row, for_gpu, for_ddp

    @override
    def _brings(self, trainer: Trainer) -> list[Technique]:
        batching = MicroBatching()
        brought = [] if is_covered(batching, callbacks_of(trainer)) else [batching, *batching._brings(trainer)]
        return [each for each in brought if each is batching or type(each).__name__ not in self._exclude]

    @override
    def _prepare(self, run: Run) -> None:
        if self._for_gpu:
            _act_as_a_gpu(run.attachments)
        self._permissions = Permissions(run, (), self._exclude)
        self._slots = TechniqueSlots(run, self._permissions.free, Switches(), None)

    @override
    def _apply(self, run: Run) -> Report:
        if obstacle := own_loop(run):
            raise SettingsError(f"nothing can be estimated: {obstacle}.")
        if self._for_ddp:
            run.services[TrainingLoop].planner.budget.expect_buckets()
        for group in (group for each in run.trainer.optimizers for group in each.param_groups) if self._for_gpu else ():
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True  # torch's default there, which takes a copy of the weights
        run.attachments.wrap(run.trainer.strategy, "on_train_batch_start", partial(self._before_batch, run))
        return list

    def _before_batch(self, run: Run, hook: Callable[..., None], batch: Any, batch_index: int) -> None:
        hook(batch, batch_index)
        # Fake tensors do not show the workspace of oneDNN's recurrent layers.
        has_rnn = any(isinstance(layer, nn.RNNBase) for layer in run.module.modules())
        with self._fakes.in_step(), Attachments() as attachments:
            attachments.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            if has_rnn:
                torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            with _naming_the_line():
                estimator = _Estimator(run, self._fakes, self._permissions, self._slots, batch, self._for_gpu)
            rows = estimator.rows() if self._row is None else [estimator.row(self._row.name, self._row.means)]
        raise Estimated(rows, estimator.describe_batch())


class _Estimator:
    def __init__(
        self, run: Run, fakes: FakeTensors, permissions: Permissions, slots: TechniqueSlots, batch: Any, for_gpu: bool
    ) -> None:
        self._run, self._permissions, self._slots, self._for_gpu = run, permissions, slots, for_gpu
        loop = run.services[TrainingLoop]
        self._planner, self._step = loop.planner, loop.trial_step(*index_arguments(run.module.training_step))
        if any(map(nn.parameter.is_lazy, run.module.parameters())):
            run.attachments.set(run.module, "log", lambda *args, **kwargs: None)
            self._step(batch)
        for weight in run.module.parameters():
            fakes.take(weight)
        self._layout: Layout = loop.read(batch)
        self._trials = StepTrials(run.trainer, run.module, self._step)
        self._measured_optimizer: object = None
        self._rows: list[Row] = []
        self._fused = False

    def describe_batch(self) -> str:
        layout = self._layout
        width = f" of {layout.width:,} positions" if layout.width else ""
        return "the first batch" + f" ({layout.count:,} rows{width})" * (not isinstance(layout, OpaqueLayout))

    def rows(self) -> list[Row]:
        """Each means comes on top of those before it that have saved anything."""
        run, layout, planner, permissions = self._run, self._layout, self._planner, self._permissions
        is_plain = all(each._origin == "strategy" or each._stage == Stage.PLANNING for each in run.techniques)
        with _naming_the_line():
            self._rows = [Row("plain training" if is_plain else "as configured", Means(), *self._need(Means()))]
        if permissions.is_free(LeanOptimizer):
            fused = self.row("fused optimizer", Means(fused=True))
            self._rows += [fused] * self._saves(fused)
            self._fused = fused.need is not None
        self._switch("chunked loss", ChunkedLoss, chunked=True)
        self._switch("fused attention", FlashAttention, attention=True)
        if planner.packer is not None and planner.packer.unchecked(layout) is not None:
            self._add("packing", replace(self._means, packed=True))
        may_split = layout.count > 1 and not self._mixes_rows()
        if may_split:
            self._add("1 row at a time", replace(self._means, split=True))
        if find_blocks("blocks", None, run.module):
            self._switch("checkpointing", ActivationCheckpointing, fraction=1.0)
            if self._best.activations > _WORTH_TILES * planner.budget.fixed.weights:
                self._switch("tiled checkpointing", ActivationCheckpointing, fraction=1.0, policy="tiled")
        else:
            self._rows.append(Row("checkpointing", self._means, why_not=NONE_FOUND))
        unsliced = self._best
        if layout.count > 1 and not may_split and planner.fitter.slicer is not None:
            self._switch(f"caching in {min(SLICES, layout.count)} slices", None, sliced=True)
        is_in_32_bits = run.trainer.precision == "32-true" and all(
            each.itemsize == 4 for each in run.module.parameters()
        )
        is_free = MIXED_PRECISION not in permissions.exclude and not private.has_users_precision_plugin(run.trainer)
        if is_in_32_bits and is_free:
            self._switch("mixed precision", None, mixed=True)
        if permissions.is_free(LeanOptimizer) and "adamw_8bit" in optimizers.lean_choices(run):
            self._switch("8-bit state", None, optimizer="adamw_8bit")
        return self._rows + list(self._offloaded(unsliced))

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
        if kind is None or kind in self._permissions.free:
            self._add(name, replace(self._means, switches=replace(self._means.switches, **change)))

    def _add(self, name: str, means: Means) -> None:
        row = self.row(name, means)
        self._rows.append(row if row.need is None or self._saves(row) else replace(row, why_not="no saving"))

    def _saves(self, row: Row) -> bool:
        before = self._best
        if row.need is None or before.need is None:
            return False
        return row.need.total < _A_SAVING * before.need.total or row.activations < _A_SAVING * before.activations

    def _offloaded(self, row: Row) -> Iterator[Row]:
        assert row.need is not None
        for stage, name in ((2, "offloaded state"), (3, "offloaded weights too")):
            if self._run.module.automatic_optimization:
                need = sharded(row.need, self._run.module, stage, 0, self._planner.budget.copies_of_gradients)
                yield Row(
                    name, replace(row.means, offloaded_stage=stage), need, 0, None if self._for_gpu else "GPU only"
                )

    def _mixes_rows(self) -> bool:
        """A run checks far more before it splits a batch, and takes gradient caching on any doubt."""
        run, sample = self._run, self._layout.sample(range(min(_ROWS_THAT_SHOW_MIXING, self._layout.count)))
        if (
            self._planner.splitting is None
            or batch_norm_in(run.module)
            or router_in(run.module)
            or self._layout.has_other_rows
        ):
            return True
        if any(getattr(getattr(each, "config", None), "output_router_logits", False) for each in run.module.modules()):
            return True
        self._slots.use(Switches())
        sample.packing = None
        with trial(run.trainer, run.module), watching_rows((each, 0) for each in rows_in(sample.batch, sample)) as seen:
            try:
                self._step(sample.batch)
            except Exception:  # it needs all its rows
                return True
        return seen.found is not None

    def _need(self, means: Means) -> tuple[Footprint, float]:
        planner, layout, budget = self._planner, self._layout, self._planner.budget
        self._slots.use(means.switches)
        self._set_optimizer(means)
        layout.packing = planner.packer.unchecked(layout) if planner.packer and means.packed else None
        count = 1 if means.split else planner.fitter.sizer.asked_rows(layout)
        sample, slicer = layout.for_trial(longest_rows(layout, count)), planner.fitter.slicer
        is_alone = count == layout.count and not (self._run.accumulates and means == Means())
        in_slices = SliceBudget(inf, keeps=False, share=1 / SLICES)
        with slicer.within(in_slices) if slicer and means.switches.sliced else nullcontext():
            found = self._trials.measure(sample.make, sample.shape, not budget.knows_optimizer, is_alone=is_alone)
        budget.learn(found)
        # A trial works on a copy of its rows, where a run gives a whole batch itself.
        activations = max(0.0, float(found.timeline.sum(1).max()) - budget.batch_bytes * (count == layout.count))
        need = budget.need(max(activations, budget.batch_bytes))  # the next batch arrives before this one goes
        if self._run.accumulates and means == Means():  # Lightning keeps no batch's gradients apart
            need = replace(need, gradients=need.gradients - need.gradients / budget.copies_of_gradients)
        return need, activations

    def _set_optimizer(self, means: Means) -> None:
        """Means are only ever added."""
        run, wanted = self._run, means.switches.optimizer or means.fused
        if wanted == self._measured_optimizer or (self._measured_optimizer and not wanted):
            return
        if means.switches.optimizer is not None:
            LeanOptimizer(name=means.switches.optimizer)._apply(run)
        for optimizer in run.trainer.optimizers if wanted is True else ():
            for group in (each for each in optimizer.param_groups if self._for_gpu and each.get("foreach")):
                group["foreach"] = None
            fuse(optimizer, run.attachments)
        self._measured_optimizer = wanted
        self._planner.budget.expect_optimizer(0)


@contextmanager
def _naming_the_line() -> Iterator[None]:
    try:
        yield
    except SettingsError:
        raise
    except Exception as error:
        raise cannot_run(users_line_in(error), log.summary(error).rstrip(".")) from None


def _act_as_a_gpu(attachments: Attachments) -> None:
    """There attention is fused with dropout too, and a dropout mask takes a byte a value."""

    def attention(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        return original(*args, **kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {}))

    def dropout(_: object, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    attachments.wrap(F, "scaled_dot_product_attention", attention)
    attachments.wrap(F, "dropout", dropout)
    attachments.enter_context(devices.as_an_accelerator())
