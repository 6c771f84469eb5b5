"""The memory that a run holds whatever its batch, and so the room that its limit leaves for activations.

Weights, gradients and optimizer state are known by arithmetic, before the first step. The budget also words the error
for a run that does not fit.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lit_efficient.compat import private
from lit_efficient.core import limits
from lit_efficient.core.devices import may_have_another_cause
from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.footprint import Footprint, sharded, with_adapters
from lit_efficient.core.gradients import with_dense_gradients
from lit_efficient.core.meter import bytes_of
from lit_efficient.core.optimizer_memory import state_bytes, state_tensors, update_bytes
from lit_efficient.core.sharding import Sharding, lockstep_of
from lit_efficient.core.sizes import show
from lit_efficient.core.snippets import entry, trainer_yaml
from lit_efficient.core.technique import Run, Technique, callbacks_of
from lit_efficient.core.workspace import large_embeddings

Remedies = dict[str, tuple[str, float]]
"""Maps a name to a piece of advice, and roughly the bytes that following it would save."""


def budget_of(run: Run) -> "Budget":
    """The run's budget. Ask once the model is on its device; from then on CUDA's allocator keeps to the limit."""
    return run.service(Budget)


class Budget:
    """Knows a run's memory limit and its fixed needs. The ``Fitter`` takes the difference as a step's room."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._module = run, run.trainer, run.module
        self.device = run.trainer.strategy.root_device
        self.asked = limits.keep_to_limits(run)
        """The smallest of the user's limits, in bytes."""
        self._has_buckets = isinstance(run.trainer.strategy.model, DistributedDataParallel)
        self.copies_of_gradients = 1 + self._has_buckets
        """How many sets of gradients are on the device. DDP's buckets are one, and whoever holds another adds to it."""
        self.whole_batch = 0
        """The bytes of the whole batch, while the step sees only a micro-batch of it."""
        self.remedies: Remedies = {}
        """Advice from techniques, which replaces the usual advice of the same name in an error."""
        self._limit: limits.Limit | None = None

    @property
    def limit(self) -> limits.Limit:
        """The run's limit. It is worked out at first use, when weights and restored state are in place."""
        if self._limit is None:
            self._limit = limits.find_limit(self.asked, self.device, int(self.held().total), self._trainer.num_devices)
        return self._limit

    def held(self) -> Footprint:
        """What is on the device now, between two steps. It walks the module, so steady steps do not ask."""
        if (engine := lockstep_of(self._trainer)) is not None:
            return Footprint(*engine.bytes_on_device())
        weights = private.weights_of(self._module)
        state = [tensor for optimizer in self._trainer.optimizers for tensor in state_tensors(optimizer)]
        groups = ([*weights, *self._module.buffers()], [weight.grad for weight in weights], state)
        held = Footprint(*(bytes_of(group, self.device) for group in groups))
        if self._has_buckets:
            held = replace(held, gradients=held.gradients + bytes_of(with_dense_gradients(self._module), self.device))
        if self.device.type == "cuda":
            return replace(held, other=max(0, torch.cuda.memory_allocated(self.device) - held.total))
        own = set(map(id, groups[0]))
        return replace(
            held, other=bytes_of((each for each in self._of_callbacks() if id(each) not in own), self.device)
        )

    def fixed(self) -> Footprint:
        """What a training step will find on the device once gradients and optimizer state exist."""
        held, optimizers = self.held(), self._trainer.optimizers
        if not (self._run.fitting and optimizers) or lockstep_of(self._trainer) is not None:
            return held
        gradients = bytes_of(with_dense_gradients(self._module), self.device) * self.copies_of_gradients
        share = 1 / self._trainer.world_size if isinstance(self._trainer.strategy, Sharding) else 1
        state = sum(state_bytes(each, self.device) for each in optimizers)
        return replace(held, gradients=gradients, optimizer=max(held.optimizer, share * state))

    def for_update(self) -> float:
        """The bytes of the optimizer's temporary tensors, which it needs only after the activations are gone."""
        optimizers = self._trainer.optimizers if lockstep_of(self._trainer) is None else []
        return max((update_bytes(each, self.device) for each in optimizers), default=0)

    def error(self, what: str, need: Footprint, failure: str | None = None) -> MemoryLimitError:
        """Build the error that says what does not fit and what would help. ``failure`` is a real allocation's error."""
        if failure is not None and may_have_another_cause(failure):
            return MemoryLimitError(
                f"{what} fails ({failure}). cuDNN says so when memory is short, but also of inputs that it cannot take."
            )
        gap = need.total - self.limit.most
        if failure is None:
            facts = f"{what} needs about {need}, which is {show(gap)} over the limit of {self.limit}."
        else:
            facts = f"{what} ran out of memory ({failure}). Known needs: {need}; the limit is {self.limit}."
        savings = dict((self._usual_remedies(need, is_known=failure is None) | self.remedies).values())
        ranked = sorted((remedy for remedy in savings if savings[remedy]), key=savings.__getitem__, reverse=True)
        enough = [remedy for remedy in ranked if failure is None and savings[remedy] >= gap]
        advice = ["Each of these should close the gap:" if enough else "These would help:"]
        for each in enough or ranked:  # a real shortage does not tell how much was missing, or what took it
            advice.append(each + f": about {show(min(savings[each], need.total))} less" * (failure is None))
        text = f"{facts} " + "\n  - ".join(advice) if ranked else facts
        if self.could_split and (failure is not None or 0 < gap < need.activations):
            text += f"\n{self.advice_to_split()}"
        text += self._with_zero(need)
        if self.limit.is_users and failure is None:
            text += f"\nOr set a `memory_limit` of {show(1.05 * need.total + need.activations / 2)}"
            text += ", for backward too." if self._trainer.training else "."
        estimate = "\n`lightning estimate` gives the figures of several together."
        return MemoryLimitError(text + estimate * self._run.fitting)

    def advice_to_split(self) -> str:
        config = trainer_yaml({"callbacks+": [entry("MicroBatching")]})
        return f"Micro-batches also shrink the loss's own tensors. They call your step once for each:\n\n{config}"

    @property
    def _in_use(self) -> set[str]:
        return {type(technique).__name__ for technique in self._run.techniques}

    @property
    def could_split(self) -> bool:
        return "MicroBatching" not in self._in_use and (self._module.automatic_optimization or not self._run.fitting)

    def _of_callbacks(self) -> Iterator[Tensor]:
        """The tensors that other callbacks hold, such as an averaged copy of the model."""
        for callback in callbacks_of(self._trainer):
            for value in () if isinstance(callback, Technique) else getattr(callback, "__dict__", {}).values():
                if isinstance(value, nn.Module):
                    yield from (*value.parameters(), *value.buffers())
                elif isinstance(value, dict | list):
                    items = value.values() if isinstance(value, dict) else value
                    yield from (each for each in items if isinstance(each, Tensor))

    def _with_zero(self, need: Footprint) -> str:
        """Advise the lowest ZeRO stage that would fit, with its config, if the run has several ranks."""
        ranks, copies = self._trainer.world_size, max(1, self.copies_of_gradients)
        if ranks == 1 or isinstance(self._trainer.strategy, Sharding) or not self._trainer.optimizers:
            return ""
        stages = {stage: sharded(need, self._module, stage, 1 / ranks, copies) for stage in (1, 2, 3)}
        fitting = (each for each in stages.items() if each[1].total <= self.limit.usable)
        stage, shared = next(fitting, (None, need))
        if stage is None or need.total <= self.limit.most or not self._module.automatic_optimization:
            return ""
        batching = entry("MicroBatching", {"memory_limit": self.asked} if self.asked else None)
        text = trainer_yaml({"strategy": entry("ZeroStrategy", {"stage": stage}), "callbacks+": [batching]})
        return f"\nShared out over the {ranks} devices, it needs about {show(shared.total)} on each:\n\n{text}"

    def _usual_remedies(self, need: Footprint, *, is_known: bool) -> Remedies:
        in_use, trains = self._in_use, self._trainer.training
        activations = need.activations if is_known else need.total  # a real failure's are unknown, and the likely cause
        has_logits = "ChunkedLoss" not in in_use and bool(large_embeddings(self._module))
        in_16_bits = "16" in str(self._trainer.precision)
        batch = 0.9 * need.other * (need.other > 0.1 * need.total) + 0.5 * activations * (not trains)
        is_excluded = trains and "ActivationCheckpointing" in getattr(self._trainer.strategy, "exclude", ())
        may_offload = self.device.type == "cuda" and self._trainer.world_size == 1 and "Offloading" not in in_use
        offloadable = (need.weights + need.gradients + need.optimizer) * may_offload

        def saved_by_adapters(*, quantized: bool) -> float:
            if not trains or not (need.gradients or quantized) or ("LoRA" in in_use and not quantized):
                return 0
            return max(0, need.total - with_adapters(need, self._module, quantized=quantized).total)

        way = "`allow: [mixed_precision]`" if hasattr(self._trainer.strategy, "allow") else "`AutoPrecision`"
        mixed = f"mixed precision ({way}), which changes the numbers"
        precision = mixed, 0.4 * activations
        if not self._run.fitting:  # `allow` acts only in `fit`, and no update needs the weights in 32 bits
            precision = "`precision: bf16-true`, which changes the numbers", 0.5 * (need.weights + need.activations)
        return {
            "checkpointing": ("taking `ActivationCheckpointing` out of `exclude`", 0.7 * activations * is_excluded),
            "loss": ("`ChunkedLoss`", 0.4 * activations * has_logits),
            "rows": ("rows half as long, or images of half the area", 0.5 * activations),
            "precision": (precision[0], precision[1] * (not in_16_bits)),
            "offloading": ("`Offloading`, which keeps layers in host memory", 0.9 * offloadable),
            "optimizer": ("`LeanOptimizer` with `name: adamw_8bit`", 0.74 * need.optimizer),
            "adapters": ("`LoRA`, which trains only adapters", saved_by_adapters(quantized=False)),
            "quantized": ("QLoRA, which is `LoRA` with `quantize: nf4`", saved_by_adapters(quantized=True)),
            "batch": ("a smaller batch in the loader" + ", with `accumulate_grad_batches`" * trains, batch),
        }
