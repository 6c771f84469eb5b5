"""Turns what was measured into the changes most likely to help, each with its evidence and its YAML."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from lit_efficient.core import limits, tree
from lit_efficient.core.blocks import find_blocks
from lit_efficient.core.sizes import show
from lit_efficient.core.snippets import entry, trainer_yaml
from lit_efficient.core.technique import Run, is_served, logging_interval
from lit_efficient.monitor.summary import Summary
from lit_efficient.planner.optimizers import is_plain_adamw
from lit_efficient.planner.permissions import WORKERS
from lit_efficient.planner.speed import SECONDS_TO_COMPILE, Timings
from lit_efficient.planner.switches import SWITCHED

_SHOWN = 3
_NOTABLE, _WORTH_DOING = 0.1, 0.03
_SHORT_OF_MEMORY = 0.5
_MANY_CLASSES = 2048
# Rough shares of the compute that a change saves. They only order the advice.
_SAVED_BY_16_BITS, _SAVED_BY_COMPILING, _SAVED_BY_LARGER_BATCHES = 0.6, 0.15, 0.3
_CHANGES_NUMBERS = "This changes the numbers"


@dataclass(frozen=True)
class Advice:
    change: str
    evidence: str
    settings: dict[str, Any]
    """The Trainer's settings that make the change. They are empty for a change that only the user's code can make."""
    gain: float
    """A guess at the share of the run's time, or of scarce memory, that it saves."""

    @property
    def yaml(self) -> str:
        return trainer_yaml(self.settings).rstrip() if self.settings else ""


def advise(summary: Summary, run: Run) -> list[Advice]:
    if not summary.tally.batches:
        return []
    adviser = _Adviser(summary, run)
    found = [*adviser.for_time(), *adviser.for_arithmetic(), *adviser.for_memory()]
    best: dict[str, Advice] = {}
    for advice in sorted(found, key=lambda advice: -advice.gain):
        best.setdefault(advice.change, advice)
    return [advice for advice in best.values() if advice.gain >= _WORTH_DOING][:_SHOWN]


class _Adviser:
    def __init__(self, summary: Summary, run: Run) -> None:
        self._summary, self._trainer, self._module = summary, run.trainer, run.module
        self._device = run.trainer.strategy.root_device
        self._in_use = {kind.__name__: each for each in run.techniques for kind in type(each).__mro__}
        self._compute = summary.tally.share("forward", "backward")
        self._peak = summary.metrics.get("peak_memory_bytes", 0)
        self._fullness = self._peak / (limits.asked_bytes(run) or limits.total_memory(self._device))
        self._is_planned = Timings in run.services
        self._has_blocks = bool(find_blocks("blocks", None, run.module))

    def for_time(self) -> Iterator[Advice]:
        summary, tally = self._summary, self._summary.tally
        if (wait := tally.share("data")) > _NOTABLE:
            yield self._for_waiting(wait)
        padding = summary.metrics.get("padding_fraction", 0)
        if padding > _NOTABLE:
            evidence = f"{padding:.0%} of the tokens are padding, which the blocks need not compute."
            yield from self._add("SequencePacking", evidence, padding * self._compute)
        if (share := tally.share("optimizer")) > _NOTABLE / 10 and self._has_unfused_adam():
            evidence = f"The optimizer takes {share:.0%} of a step, and has a fused kernel."
            yield from self._add("LeanOptimizer", evidence, share / 2, name="fused")
        if (share := summary.validation_seconds / summary.seconds) > 2 * _NOTABLE and (rarer := self._rarer_checks()):
            evidence = f"Validation takes {share:.0%} of the run. Whatever watches its metrics will see fewer."
            yield Advice("Validate half as often", evidence, rarer, share / 2)
        every = logging_interval(self._trainer)
        if (share := tally.share("other")) > 2 * _NOTABLE and self._trainer.loggers and 0 < every < 50:
            evidence = f"{share:.0%} of a step goes to logging, callbacks and the progress bar."
            yield Advice("Log less often", evidence, {"log_every_n_steps": 50}, share / 4)

    def _for_waiting(self, wait: float) -> Advice:
        evidence = f"The step waits for data {wait:.0%} of the time"
        loaders = tree.leaves(self._trainer.train_dataloader).values()
        if all(isinstance(getattr(loader, "dataset", None), IterableDataset) for loader in loaders):
            evidence += (
                ". Only your code can split an IterableDataset: share its samples out by `get_worker_info()`, and "
                "raise the loader's `num_workers`."
            )
            return Advice("Workers of your own", evidence, {}, wait)
        if "DataPreloading" not in self._in_use:
            return _callback("DataPreloading", f"{evidence}.", wait)
        if not getattr(self._in_use["DataPreloading"], "_is_asked", True):
            return Advice("Workers", f"{evidence}.", self._allowing(WORKERS), wait)
        evidence += (
            ", even with DataPreloading; its lines above say what held it back. More workers than CPUs help if loading "
            "waits for storage. Otherwise it has to be made cheaper."
        )
        workers = 2 * max(limits.usable_cpus(), getattr(self._in_use["DataPreloading"], "_most_workers", 0))
        return replace(_callback("DataPreloading", evidence, wait / 2, num_workers=workers), change="More workers")

    def for_arithmetic(self) -> Iterator[Advice]:
        summary, on_gpu = self._summary, self._device.type == "cuda"
        computing = f"Forward and backward take {self._compute:.0%} of a step"
        if on_gpu and self._trainer.precision == "32-true":
            evidence = f"{computing}, in 32 bits. {_CHANGES_NUMBERS}."
            settings = {"precision": None, "plugins+": [entry("AutoPrecision")]}
            yield Advice("AutoPrecision", evidence, settings, _SAVED_BY_16_BITS * self._compute)
        if not summary.has_compiled:
            gain = _SAVED_BY_COMPILING * self._compute - SECONDS_TO_COMPILE / summary.seconds
            yield from self._add(
                "Compile", f"{computing}, uncompiled.", gain, **{} if self._has_blocks else {"scope": "model"}
            )
        if on_gpu and (mfu := summary.metrics.get("mfu", 1)) < _NOTABLE and self._fullness < 0.25:
            evidence = (
                f"The device does {mfu:.1%} of the FLOPs that it could, and is {self._fullness:.0%} full. "
                "This changes the batch that the optimizer sees."
            )
            yield from self._add("BatchScaling", evidence, _SAVED_BY_LARGER_BATCHES * self._compute, goal="fastest")

    def for_memory(self) -> Iterator[Advice]:
        if self._fullness < _SHORT_OF_MEMORY:
            return
        summary, memory = self._summary, self._summary.memory
        weight = self._fullness / self._peak

        def of_peak(size: float) -> str:
            return f"{show(size)} of the peak of {show(self._peak)}"

        classes = max((each.out_features for each in self._module.modules() if isinstance(each, nn.Linear)), default=0)
        has_vocabulary = any(getattr(layer, "num_embeddings", None) == classes for layer in self._module.modules())
        logits = min(3 * 4 * summary.most_cells * classes, memory.activations)  # with their softmax and gradient
        if has_vocabulary and classes >= _MANY_CLASSES and logits > _NOTABLE * self._peak:
            evidence = f"Logits for {classes:,} classes take about {of_peak(logits)}."
            yield from self._add("ChunkedLoss", evidence, 2 * weight * logits)
        if summary.score_bytes > _NOTABLE * self._peak:
            evidence = f"Attention scores are written out in full: {of_peak(summary.score_bytes)}."
            yield from self._add("FlashAttention", evidence, 2 * weight * summary.score_bytes)
        if self._has_blocks and memory.activations > 0.3 * self._peak:
            evidence = f"Activations take {of_peak(memory.activations)}. Recomputing them costs some time."
            yield from self._add("ActivationCheckpointing", evidence, weight * memory.activations / 2)
        if self._module.automatic_optimization and memory.activations > 0.5 * self._peak:
            evidence = f"Activations take {of_peak(memory.activations)}. Micro-batches keep to any `memory_limit`."
            yield from self._add("MicroBatching", evidence, weight * memory.activations / 3)
        if memory.optimizer > 0.25 * self._peak and self._could_have_8_bits():
            evidence = f"Optimizer state takes {of_peak(memory.optimizer)}; 8 bits need a quarter. {_CHANGES_NUMBERS}."
            yield _callback("LeanOptimizer", evidence, weight * 0.7 * memory.optimizer, name="adamw_8bit")
        is_pretrained = any(getattr(layer, "name_or_path", "") for layer in self._module.modules())
        if is_pretrained and (training := memory.gradients + memory.optimizer) > 0.5 * self._peak:
            evidence = f"Gradients and optimizer state take {of_peak(training)}. This trains only small adapters."
            yield from self._add("LoRA", evidence, weight * training / 2)

    def _add(self, name: str, evidence: str, gain: float, /, **arguments: Any) -> Iterator[Advice]:
        """Advise a callback, unless it is in use, or the planner has weighed it already."""
        is_planned = self._is_planned and name in (kind.__name__ for kind in SWITCHED)
        if name not in self._in_use and not is_planned and is_served(self._trainer.strategy):
            yield _callback(name, evidence, gain, **arguments)

    def _allowing(self, permission: str) -> dict[str, Any]:
        allow = [*getattr(self._trainer.strategy, "allow", ()), permission]
        return {"strategy": entry("EfficientStrategy", {"allow": allow})}

    def _could_have_8_bits(self) -> bool:
        trainer = self._trainer
        are_plain = all(map(is_plain_adamw, trainer.optimizers))
        return are_plain and is_served(trainer.strategy) and trainer.precision != "64-true"

    def _has_unfused_adam(self) -> bool:
        adams = [each for each in self._trainer.optimizers if type(each) in (torch.optim.Adam, torch.optim.AdamW)]
        return any(each.defaults["fused"] is each.defaults["foreach"] is None for each in adams)

    def _rarer_checks(self) -> dict[str, Any]:
        trainer = self._trainer
        interval, epochs = trainer.val_check_interval, trainer.check_val_every_n_epoch
        if isinstance(interval, float) and interval < 1:
            return {"val_check_interval": min(1.0, 2 * interval)}
        if isinstance(interval, int) and (epochs is None or 2 * interval <= trainer.num_training_batches):
            return {"val_check_interval": 2 * interval}
        return {"check_val_every_n_epoch": 2 * epochs} if epochs and 2 * epochs <= trainer.current_epoch else {}


def _callback(kind: str, evidence: str, gain: float, **arguments: Any) -> Advice:
    return Advice(kind, evidence, {"callbacks+": [entry(kind, arguments)]}, gain)
