"""The memory of a run by category, against its limit."""

import math
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lit_efficient.core import tree
from lit_efficient.core.devices import may_have_another_cause
from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.sharding import Sharding, lockstep_of
from lit_efficient.core.sizes import show
from lit_efficient.core.snippets import entry, trainer_yaml
from lit_efficient.core.technique import Technique, callbacks_of
from lit_efficient.core.workspace import large_embeddings
from lit_efficient.techniques.batching.attributes import Holdings
from lit_efficient.core.footprint import Footprint, sharded, with_adapters
from lit_efficient.core.gradients import sketch_bytes, with_dense_gradients
from lit_efficient.core.limits import Limit, find_limit
from lit_efficient.core.meter import bytes_of
from lit_efficient.techniques.batching.optimizer_trial import state_tensors
from lit_efficient.techniques.batching.snapshot import written_by_steps
from lit_efficient.techniques.batching.trial_steps import Measurement

Remedies = dict[str, tuple[str, float]]
"""By name: what to do, and roughly the bytes that it would save."""


class Budget:
    """What stays on the device whatever the micro-batch, and so how much room micro-batches have."""

    def __init__(
        self, trainer: Trainer, module: LightningModule, asked: int | None, *, copies_of_gradients: int
    ) -> None:
        self._trainer, self._module, self.asked = trainer, module, asked
        self.has_asked_limit = asked is not None
        self._device = trainer.strategy.root_device
        wrapper = trainer.strategy.model
        self._has_buckets = isinstance(wrapper, DistributedDataParallel)
        self.copies_of_gradients = copies_of_gradients + self._has_buckets
        self._limit: Limit | None = None
        self._fixed = Footprint()
        self._optimizer_step = 0
        self.batch_bytes = 0
        self.sparse_gradients = 0.0
        self.for_graphs = 0
        """What compiled code takes beyond the eager code that trials measure."""
        engine = lockstep_of(trainer)
        self.is_sharded = engine is not None
        """The engine then says what is held, since trials see gathered weights and no optimizer."""
        self.knows_optimizer = self.is_sharded
        if engine is not None:
            self._fixed = Footprint(*engine.bytes_on_device())
            is_cuda = self._device.type == "cuda"
            held = torch.cuda.memory_allocated(self._device) if is_cuda else int(self._fixed.weights)
            self._limit = find_limit(asked, self._device, held, trainer.num_devices)

    @property
    def limit(self) -> Limit:
        """Found at first use, when weights and restored state are in place."""
        if self._limit is None:
            held = self.held_now()
            trained = bytes_of(with_dense_gradients(self._module), self._device)
            self._fixed = replace(held, gradients=trained * self.copies_of_gradients if self._trainer.optimizers else 0)
            self._limit = find_limit(self.asked, self._device, int(held.total), self._trainer.num_devices)
        return self._limit

    @property
    def fixed(self) -> Footprint:
        _ = self.limit
        gradients = self._fixed.gradients + self.sparse_gradients
        copies = bytes_of(written_by_steps.get(self._module, ()), self._device)  # which undo a batch
        return replace(
            self._fixed, gradients=gradients, other=self._fixed.other + self.batch_bytes + copies + self.for_graphs
        )

    @property
    def room(self) -> float:
        """The bytes that plans may give to activations."""
        return self.limit.usable - self.fixed.total

    @property
    def leeway(self) -> float:
        """How far a trial may overshoot the room without passing the limit."""
        return self.limit.most - self.limit.usable + self.absent_state()

    @property
    def bytes_of_a_sketch(self) -> int:
        """Checks keep their sketches of gradients on the host."""
        trained = (weight for weight in self._module.parameters() if weight.requires_grad)
        return sketch_bytes(trained) if self._device.type == "cpu" else 0

    def held_now(self) -> Footprint:
        if self.is_sharded:
            return self._fixed
        weights = list(self._module.parameters())
        state = [tensor for optimizer in self._trainer.optimizers for tensor in state_tensors(optimizer)]
        groups = ([*weights, *self._module.buffers()], [weight.grad for weight in weights], state)
        held = Footprint(*(bytes_of(group, self._device) for group in groups))
        if self._device.type != "cuda":
            return replace(held, other=self._held_by_callbacks(groups[0])) if self.has_asked_limit else held
        return replace(held, other=max(0, torch.cuda.memory_allocated(self._device) - held.total - self.batch_bytes))

    def _held_by_callbacks(self, counted: list[Any]) -> int:
        """Such as an averaged copy of the model."""
        holdings = Holdings(apart_from=[*self._module.modules(), *counted])
        for callback in callbacks_of(self._trainer):
            if not isinstance(callback, Technique):
                holdings.add(callback)
        return bytes_of(holdings.tensors, self._device)

    def held_with(self, batch: Any) -> Footprint:
        """What is held while a step without gradients runs on ``batch``."""
        held = self.held_now()
        if self._device.type == "cuda":  # the allocator has counted every batch
            return replace(held, other=held.other + self.batch_bytes)
        buckets = self.fixed.gradients / self.copies_of_gradients if self._has_buckets else 0
        other = held.other + self.batch_bytes + bytes_of(tree.leaves(batch).values(), self._device)
        return replace(held, gradients=held.gradients + buckets, other=other)

    def see_batch(self, batch: Any) -> None:
        # For a loader of unknown length Lightning holds the next batch too, on the host.
        has_next = self._device.type == "cpu" and self._trainer.num_training_batches == float("inf")
        self.batch_bytes = (1 + has_next) * bytes_of(tree.leaves(batch).values(), self._device)

    def learn(self, measurement: Measurement) -> None:
        _ = self.limit
        if self.is_sharded:
            return
        # CUDA's libraries take their lasting workspaces at first use.
        self._fixed = replace(self._fixed, other=self.held_now().other)
        if measurement.optimizer is not None:
            (state, self._optimizer_step), self.knows_optimizer = measurement.optimizer, True
            self._fixed = replace(
                self._fixed, gradients=measurement.gradients * self.copies_of_gradients, optimizer=state
            )

    def spare(self) -> float:
        """The bytes that a trial could take now, whatever the user's limit. CUDA's allocator keeps to that anyway."""
        return find_limit(None, self._device, 0, self._trainer.num_devices).usable - self.fixed.gradients

    def absent_state(self) -> float:
        """The bytes of optimizer state that are counted but do not exist yet."""
        return max(0.0, self.fixed.optimizer - self.held_now().optimizer)

    def expect_buckets(self) -> None:
        """Leave room for DDP's copy of the gradients, for a later run. Before anything is measured."""
        self.copies_of_gradients += 1

    def expect_earlier_gradients(self) -> bool:
        """Leave room for those of earlier batches beside a batch's own. Says whether that is news."""
        if self.copies_of_gradients > 1 + self._has_buckets:
            return False
        self._fixed = replace(
            self._fixed, gradients=self._fixed.gradients * (self.copies_of_gradients + 1) / self.copies_of_gradients
        )
        self.copies_of_gradients += 1
        return True

    def expect_optimizer(self, state: float) -> None:
        """A guess at the bytes of state and gradients, until the optimizer has been measured."""
        _ = self.limit
        gradients = bytes_of(with_dense_gradients(self._module), self._device) * self.copies_of_gradients
        self._fixed, self._optimizer_step = replace(self._fixed, gradients=gradients, optimizer=state), 0
        self.knows_optimizer = False

    def need(self, activations: float) -> Footprint:
        """The higher of a step's two peaks: in forward and backward, and in the optimizer."""
        fixed = self.fixed
        if self._optimizer_step > activations:
            return replace(fixed, optimizer=fixed.optimizer + self._optimizer_step)
        return replace(fixed, activations=activations)

    def error(
        self, what: str, need: Footprint, failure: str | None = None, remedies: Remedies | None = None
    ) -> MemoryLimitError:
        """Says what does not fit, and what would help.

        ``failure`` is the error of a real allocation. ``remedies`` take the place of the usual ones of their names.
        """
        if not math.isfinite(need.total):
            need, failure = self.fixed, failure or "its trial was stopped when little was left free"
        if failure is not None and may_have_another_cause(failure):
            return MemoryLimitError(
                f"{what} fails ({failure}). cuDNN says so when memory is short, but also of inputs that it cannot take."
            )
        gap = need.total - self.limit.most
        if failure is None:
            facts = f"{what} needs about {need}, which is {show(gap)} over the limit of {self.limit}."
        else:
            facts = f"{what} ran out of memory ({failure}). Known needs: {need}; the limit is {self.limit}."
        savings = dict((self._remedies(need, is_known=failure is None) | (remedies or {})).values())
        ranked = sorted((remedy for remedy in savings if savings[remedy]), key=savings.__getitem__, reverse=True)
        enough = [remedy for remedy in ranked if failure is None and savings[remedy] >= gap]
        advice = ["Each of these should close the gap:" if enough else "These would help:"]
        advice += [f"{each}: about {show(min(savings[each], need.total))} less" for each in enough or ranked]
        text = f"{facts} " + "\n  - ".join(advice)
        text += self._with_zero(need)
        if self.limit.is_users and failure is None:
            text += f"\nOr set a `memory_limit` of {show(1.05 * need.total)} or more."
        return MemoryLimitError(f"{text}\n`lightning estimate` gives the figures of several together.")

    def _with_zero(self, need: Footprint) -> str:
        """The config of the lowest stage that fits, if the run has ranks to share its state out over."""
        ranks, copies = self._trainer.world_size, max(1, self.copies_of_gradients)
        if ranks == 1 or isinstance(self._trainer.strategy, Sharding) or not self._trainer.optimizers:
            return ""
        stages = {stage: sharded(need, self._module, stage, 1 / ranks, copies) for stage in (1, 2, 3)}
        fitting = (each for each in stages.items() if each[1].total <= self.limit.usable)
        stage, shared = next(fitting, (None, need))
        if stage is None or need.total <= self.limit.most or not self._module.automatic_optimization:
            return ""
        batching = entry("MicroBatching", {"memory_limit": self.asked} if self.has_asked_limit else None)
        text = trainer_yaml({"strategy": entry("ZeroStrategy", {"stage": stage}), "callbacks+": [batching]})
        return f"\nShared out over the {ranks} devices, it needs about {show(shared.total)} on each:\n\n{text}"

    def _remedies(self, need: Footprint, *, is_known: bool) -> Remedies:
        in_use = {type(callback).__name__ for callback in callbacks_of(self._trainer)}
        activations = need.activations if is_known else need.total  # a real failure's are unknown, and the likely cause
        has_logits = "ChunkedLoss" not in in_use and bool(large_embeddings(self._module))
        in_16_bits = "16" in str(self._trainer.precision)
        checkpointing = 0.3 if "ActivationCheckpointing" in in_use else 0.7
        batch = 0.9 * need.other * (need.other > 0.1 * need.total)
        mixed = 0.4 * activations * (not in_16_bits)

        def saved_by_adapters(*, quantized: bool) -> float:
            if not (need.gradients or quantized) or ("LoRA" in in_use and not quantized):
                return 0
            return max(0, need.total - with_adapters(need, self._module, quantized=quantized).total)

        return {
            "checkpointing": ("`ActivationCheckpointing` with `policy: full`", checkpointing * activations),
            "loss": ("`ChunkedLoss`", 0.4 * activations * has_logits),
            "rows": ("rows half as long, or images of half the area", 0.5 * activations),
            "precision": ("mixed precision (`AutoPrecision`), which changes the numbers", mixed),
            "optimizer": ("`LeanOptimizer` with `name: adamw_8bit`", 0.74 * need.optimizer),
            "adapters": ("`LoRA`, which trains only adapters", saved_by_adapters(quantized=False)),
            "quantized": ("QLoRA, which is `LoRA` with `quantize: nf4`", saved_by_adapters(quantized=True)),
            "batch": ("a smaller batch in the loader, with `accumulate_grad_batches`", batch),
        }
