"""This module runs a few rows in trials, whole and split, so that ``comparison`` can compare the two.

Randomness is off in these trials, and 16-bit weights are widened, so that only rounding should tell them apart.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import tree
from lit_efficient.core.generators import generator_states, states_outside_torch
from lit_efficient.core.gradients import Sketch, distances, is_coarser, length, relative_error, sketch, take_gradients
from lit_efficient.core.randomness import NoRandomness
from lit_efficient.core.steps import loss_of
from lit_efficient.core.tables import SMALL_TENSOR
from lit_efficient.core.tf32 import without_tf32
from lit_efficient.techniques.batching.denominators import LossReading, read_loss
from lit_efficient.techniques.batching.layout import Layout, MicroBatch, RowLayout
from lit_efficient.techniques.batching.metrics import Metrics
from lit_efficient.techniques.batching.recording import Recording, evaluate, record
from lit_efficient.techniques.batching.row_mixing import watching_rows
from lit_efficient.techniques.batching.trial import Failure, StepFunction, StoppingMeter, attempt, backward, trial
from lit_efficient.techniques.batching.weighting import Weighting, Weights

Result = TypeVar("Result")

ROUNDING = 2e-5
"""A relative error up to this is rounding in any model, so no noise has to be measured."""

# An error below this share of the whole gradient passes, as some gradients, such as a key bias's, are only rounding.
_NEGLIGIBLE = 1e-7
_NOISE_ALLOWANCE, _MOST_NOISE = 5, 0.05
_FP16_SCALE = 128
_NEWEST_ITEMS = 8
_FLIPPED_AT_ONCE = 2**16


@dataclass
class Call:
    """This is what one call of the step gave in a trial."""

    micro_batch: MicroBatch
    loss: Tensor | None = None
    """``None`` if the step skipped these rows."""
    reading: LossReading = field(default_factory=LossReading)
    gradient: Sketch = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)
    """The call's weight by each rule. It is filled in later, and the recorded values refer to this very dict."""

    def weight(self, rule: Weighting) -> float:
        return 0.0 if self.loss is None else float(rule(self.micro_batch, self.loss, self.reading))


@dataclass
class Replay:
    """This is what one trial gave, with a call for the whole ``sample`` or for each of its micro-batches."""

    sample: Layout
    calls: list[Call]
    recording: Recording
    state: dict[str, Any]
    """The small tensors, numbers and lists that the layers held afterwards."""
    has_drawn: bool
    has_drawn_outside_torch: bool
    noise: Sketch | None = None
    """The gradient once more, rounded differently."""

    @property
    def gradient(self) -> Sketch:
        return self.calls[0].gradient

    @property
    def traits(self) -> set[Hashable]:
        return {*self.recording.parts, *(call.reading.form for call in self.calls)}

    @property
    def has_gradient(self) -> bool:
        loss = self.calls[0].loss
        return loss is not None and bool(loss.isfinite().all()) and 0 < length(self.gradient) < math.inf


class Replayer:
    """A replayer runs the trials on rows of one batch, in full precision where the model has the kernels for that.

    ``batch_rows`` is the size of that batch. Trials that take more than ``room`` bytes are stopped.
    """

    def __init__(self, metrics: Metrics, step: StepFunction, batch_rows: int, room: float, *, trains: bool) -> None:
        self._metrics, self._step, self._batch_rows, self._room = metrics, step, batch_rows, room
        self.module, self._trainer, self.trains = metrics.module, metrics.module.trainer, trains
        self._is_16_bits = "16" in str(self._trainer.precision)
        self.full_precision = trains or not self._is_16_bits

    @property
    def tolerance(self) -> float:
        """The relative difference in a logged value that precision explains."""
        return 5 * ROUNDING if self.full_precision else 2e-2

    def whole(self, sample: Layout) -> Replay | Failure:
        """Run the sample unsplit. This also settles the precision for the replays that it is compared with."""
        self.full_precision |= self.trains
        outcome = self.split(sample, [range(sample.count)])
        if isinstance(outcome, Failure) and self.full_precision and self._is_16_bits:
            self.full_precision = False
            outcome = self.split(sample, [range(sample.count)])
        return outcome

    def split(self, sample: Layout, groups: Sequence[range], scale: float = 1.0) -> Replay | Failure:
        scale *= 1 if self.full_precision else _FP16_SCALE  # keeps small gradients from underflowing
        return self._in_trial(partial(self._run, sample, groups, scale))

    def matches(self, found: Sketch, whole: Replay) -> bool:
        """Whether each gradient matches the whole's, within the noise that a differently rounded run shows."""
        expected = whole.gradient
        sizes = {name: float(values.double().norm()) for name, values in expected.items()}
        floor, gaps = _NEGLIGIBLE * length(expected), distances(found, expected)
        off = {name: gap for name, gap in gaps.items() if gap > ROUNDING * sizes.get(name, 0) + floor}
        if not off or relative_error(found, expected) > _MOST_NOISE:
            return not off
        if whole.noise is None:
            with _last_bits_flipped(self.module):
                again = self.split(whole.sample, [range(whole.sample.count)], scale=3.0)
            whole.noise = again.gradient if isinstance(again, Replay) else expected
        noise, overall = distances(whole.noise, expected), relative_error(whole.noise, expected)
        return all(
            gap <= _NOISE_ALLOWANCE * max(noise.get(name, 0), overall * sizes.get(name, 0)) < math.inf
            for name, gap in off.items()
        )

    def mixing(self, sample: Layout, *, may_divide: bool) -> str | None:
        """Say where the step's code lets one row reach another, whatever their values, or return ``None``."""
        found: list[str | None] = []

        def follow() -> None:
            batch = self._widened(sample.sample(range(sample.count)).batch)
            if isinstance(sample, RowLayout):
                rows = [tree.get(batch, path) for path in sample.rows.tensors]
            else:
                rows = [each for each in tree.tensors(batch) if each.shape[:1] == (sample.count,)]
            with NoRandomness(), watching_rows(((each, 0) for each in rows), may_divide=may_divide) as mixing:
                try:
                    self._step(batch)
                finally:
                    found.append(mixing.found)

        self._in_trial(follow)
        return next(iter(found), None)

    def _in_trial(self, work: Callable[[], Result]) -> Result | Failure:
        trainer, module, device = self._trainer, self.module, self._trainer.strategy.root_device

        def run() -> Result:
            with trial(trainer, module), Attachments() as attachments:
                if device.type != "cuda" and self._room < math.inf:
                    attachments.enter_context(StoppingMeter(device, self._room))
                if not self.full_precision:
                    return work()
                if trainer.precision != "64-true":
                    attachments.set(trainer.precision_plugin, "train_step_context", nullcontext)
                attachments.enter_context(without_tf32())
                widened = {
                    f"module.{name}": tensor.detach().float().requires_grad_(tensor.requires_grad)
                    for name, tensor in (*module.named_parameters(), *module.named_buffers())
                    if is_coarser(tensor)
                }
                return torch.func.functional_call(_Caller(module), widened, (work,)) if widened else work()

        return attempt(run)

    def _run(self, sample: Layout, groups: Sequence[range], scale: float) -> Replay:
        generators, outside_torch = generator_states(), states_outside_torch()
        with record(self._metrics, self._batch_rows, split=True) as recording:
            calls = [self._call(each, recording, scale) for each in sample.micro_batches(groups)]
        has_drawn = generator_states() != generators, states_outside_torch() != outside_torch
        return Replay(sample, calls, recording, _state_of(self.module), *has_drawn)

    def _call(self, micro_batch: MicroBatch, recording: Recording, scale: float) -> Call:
        call = Call(micro_batch := replace(micro_batch, batch=self._widened(micro_batch.batch)))
        recording.begin_micro_batch(micro_batch.rows)
        with NoRandomness():
            if not self.trains:
                call.weights.update(evaluate(self._step, micro_batch, recording))
            else:
                loss = loss_of(output := self._step(micro_batch.batch))
                recording.hold_output(output)
                if loss is not None and loss.requires_grad:
                    call.loss, call.reading = loss.detach(), read_loss(loss)
                    backward(loss, scale)
        if call.loss is not None:
            gradients = sketch({name: weight.grad for name, weight in self.module.named_parameters()})
            call.gradient = {name: values / scale for name, values in gradients.items()}
            take_gradients(self.module.parameters())
        recording.end_micro_batch(call.weights)
        return call

    def _widened(self, batch: Any) -> Any:
        coarse = {path: each for path, each in tree.leaves(batch).items() if self.full_precision and is_coarser(each)}
        return tree.replace(batch, {path: each.float() for path, each in coarse.items()})


class _Caller(nn.Module):
    """This module lets ``functional_call`` swap a module's tensors around any function, backward included."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


def _state_of(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for prefix, layer in module.named_modules():
        held = () if isinstance(layer, Metric) else (*vars(layer).items(), *layer.named_buffers(recurse=False))
        for name, value in held:
            if type(value) is Tensor and value.numel() <= SMALL_TENSOR and not value.is_nested:
                state[f"{prefix}.{name}".lstrip(".")] = value.detach().clone()
            elif isinstance(value, Real):  # as text, a counter is compared exactly, however large it has grown
                state[f"{prefix}.{name}".lstrip(".")] = str(value) if isinstance(value, int) else value
            elif type(value) is list and layer is module:  # as in `self.outputs.append(loss)`
                state[name] = [str(len(value)), *value[-_NEWEST_ITEMS:]]
    return state


@contextmanager
def _last_bits_flipped(module: nn.Module) -> Iterator[None]:
    """Move every 32-bit weight by one rounding step and back, to see what rounding alone does to a result."""

    def flip() -> None:
        for weight in module.parameters():
            if weight.dtype == torch.float32 and type(weight) is nn.Parameter and weight.ndim and weight.numel():
                for part in weight.data.split(max(1, _FLIPPED_AT_ONCE * len(weight) // weight.numel())):
                    # Zeros stay: their neighbours are denormal, which is very slow on a CPU.
                    is_normal = (part.abs() >= torch.finfo(torch.float32).tiny) & part.isfinite()
                    part.view(torch.int32).bitwise_xor_(is_normal)

    flip()
    try:
        yield
    finally:
        flip()
