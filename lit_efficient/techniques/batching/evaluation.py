"""The step of one validation or test batch."""

from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_efficient.core.devices import Number, as_number
from lit_efficient.techniques.batching.denominators import LossReading
from lit_efficient.techniques.batching.layout import MicroBatch
from lit_efficient.techniques.batching.plan import Plan
from lit_efficient.techniques.batching.recording import Recording
from lit_efficient.techniques.batching.weighting import ByDenominator, BySamples, Weighting
from lit_efficient.techniques.batching.trial_steps import Step

_OUTPUT = "output"


class EvaluationWork:
    def __init__(self, step: Step, hook: str) -> None:
        self._step, self.hook = step, hook
        self._output: Any = None
        self.loss: Tensor | None = None

    def begin(self, plan: Plan, *, sign: float = 1.0) -> None:
        self._plan = plan

    def end(self) -> None:
        pass

    def forward(self, micro_batch: MicroBatch, recording: Recording) -> set[Hashable]:
        output, self._reading = evaluate(self._step, micro_batch, recording, counts_labels=self._plan.is_split)
        self._output = None if self._plan.is_split else output
        return set()

    def backward(self, micro_batch: MicroBatch, recording: Recording, *, counts: bool = True) -> None:
        rules = self._plan.joins.weightings if self._plan.is_split else ()
        recording.end_micro_batch(micro_batch, weights_of(micro_batch, self._reading, rules))

    def doubt(self) -> str | None:
        return None

    def undo(self) -> None:
        self._output = None

    def keep(self, returned: dict[str, Any] | None) -> Any:
        return (returned or {}).get(_OUTPUT) if self._plan.is_split else self._output


def evaluate(
    step: Step, micro_batch: MicroBatch, recording: Recording, *, counts_labels: bool
) -> tuple[Any, LossReading]:
    counter = _LabelCounter()
    with counter if counts_labels else nullcontext():
        output = step(micro_batch.batch)
    recording.hold_output(micro_batch, {_OUTPUT: output})
    return output, LossReading(counter.counts)


def weights_of(
    micro_batch: MicroBatch, reading: LossReading, rules: Iterable[Weighting]
) -> dict[Weighting | None, Number]:
    """By what its cross-entropies count, by its rows and by ``rules``. The first of those stands for the loss's."""
    counted = [ByDenominator(position, clamped=False) for position in range(len(reading.denominators))]
    weights: dict[Weighting | None, Number] = {
        rule: rule(micro_batch, torch.zeros(()), reading) for rule in (*counted, BySamples(), *rules)
    }
    return {None: next(iter(weights.values())), **weights}


class _LabelCounter(TorchFunctionMode):
    """Notes what each cross-entropy averages over. Without gradients there is no graph to read that from."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[Number] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            target = args[1] if len(args) > 1 else kwargs["target"]
            class_weights: Tensor | None = args[2] if len(args) > 2 else kwargs.get("weight")
            if not target.is_floating_point():
                counted = target != kwargs.get("ignore_index", -100)
                shares = counted if class_weights is None else class_weights[target * counted] * counted
                self.counts.append(as_number(shares.sum()))
        return func(*args, **kwargs)
