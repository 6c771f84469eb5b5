"""This module runs the micro-batches of one validation, test or prediction batch."""

from collections.abc import Hashable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lit_efficient.core.devices import Number, as_number
from lit_efficient.techniques.batching.layout import MicroBatch
from lit_efficient.techniques.batching.recording import Recording
from lit_efficient.techniques.batching.trial import StepFunction
from lit_efficient.techniques.batching.weighting import ByDenominator, BySamples, Weighting
from lit_efficient.techniques.batching.work import Work

_OUTPUT = "output"


class EvaluationWork(Work):
    def __init__(self, step: StepFunction) -> None:
        self._step, self._is_split = step, False
        self._output: Any = None

    @override
    def begin(self, *, is_split: bool) -> None:
        self._is_split = is_split

    @override
    def run(self, micro_batch: MicroBatch, recording: Recording, *, counts: bool = True) -> set[Hashable]:
        if self._is_split:
            recording.end_micro_batch(micro_batch, evaluate(self._step, micro_batch, recording))
        else:
            self._output = self._step(micro_batch.batch)
            recording.end_micro_batch(micro_batch, {None: 1.0})
        return set()

    @override
    def undo(self) -> None:
        self._output = None

    @override
    def keep(self, returned: dict[str, Any] | None) -> Any:
        return (returned or {}).get(_OUTPUT) if self._is_split else self._output


def evaluate(step: StepFunction, micro_batch: MicroBatch, recording: Recording) -> dict[Weighting | None, Number]:
    """Gives its weights: by what each cross-entropy counts, and by its rows. The first stands for the loss's."""
    with _LabelCounter() as counter:
        output = step(micro_batch.batch)
    recording.hold_output(micro_batch, {_OUTPUT: output})
    weights: dict[Weighting | None, Number] = {ByDenominator(at): count for at, count in enumerate(counter.counts)}
    weights[BySamples()] = float(len(micro_batch.rows))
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
