"""Runs pieces in a trial with randomness off, and keeps what a comparison needs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.devices import Number
from lit_efficient.step.denominators import LossReading, read_loss
from lit_efficient.step.layout import Piece
from lit_efficient.step.recording import Recorder, Recording
from lit_efficient.step.weighting import Weighting
from lit_efficient.trials import trial
from lit_efficient.trials.gradients import Sketch, length, relative_error, sketch, take_gradients
from lit_efficient.trials.randomness import NoRandomness
from lit_efficient.trials.snapshot import generator_states
from lit_efficient.trials.steps import Step, loss_of

ROUNDING = 2e-5
"""A relative gradient error up to this is rounding in any model, so no noise has to be measured."""

_NOISE_ALLOWANCE = 5
_MOST_NOISE = 0.05


@dataclass
class PieceReplay:
    piece: Piece
    loss: Tensor | None = None
    """``None`` if the step skipped the piece."""
    reading: LossReading = field(default_factory=LossReading)
    gradient: Sketch = field(default_factory=dict)
    weights: dict[Weighting | None, Number] = field(default_factory=dict)
    """Filled in later; the recorded values refer to it."""

    def weight(self, rule: Weighting) -> float:
        return 0.0 if self.loss is None else float(rule(self.piece, self.loss, self.reading))


@dataclass
class Replay:
    pieces: list[PieceReplay]
    recording: Recording
    state: Sketch
    """The weights and buffers that the steps wrote to, as they left them."""
    wrote_weights: bool
    drew_random_numbers: bool

    @property
    def gradient(self) -> Sketch:
        return self.pieces[0].gradient

    @property
    def tells_something(self) -> bool:
        """Whether the first piece gave a gradient that another can be compared with."""
        loss = self.pieces[0].loss
        return loss is not None and bool(loss.isfinite().all()) and 0 < length(self.gradient) < math.inf


class Replayer:
    """Replays at full precision until ``full_precision`` is set to false."""

    def __init__(self, trainer: Trainer, module: LightningModule, recorder: Recorder, step: Step) -> None:
        self._trainer, self._module, self._recorder, self._step = trainer, module, recorder, step
        self.full_precision = True

    @property
    def can_lower_precision(self) -> bool:
        return self.full_precision and "16" in str(self._trainer.precision)

    @property
    def rounding(self) -> float:
        """The relative difference in a logged value that precision explains."""
        return 2e-2 if not self.full_precision else ROUNDING

    def run(self, pieces: Iterable[Piece], scale: float = 1.0) -> Replay:
        if not self.full_precision:
            return self._run(pieces, scale * 128)  # keeps fp16 gradients from underflowing
        return trial.in_full_precision(self._trainer, self._module, lambda: self._run(map(_widened, pieces), scale))

    def tolerance(self, error: float, whole: Replay, again: Callable[[], Iterable[Piece]]) -> float:
        """The error that rounding explains. If ``error`` needs it, it is measured by rounding the whole differently."""
        if not ROUNDING < error <= _MOST_NOISE:
            return ROUNDING
        with trial.last_bits_flipped(self._module):
            noise = relative_error(self.run(again(), scale=3.0).gradient, whole.gradient)
        return max(ROUNDING, _NOISE_ALLOWANCE * noise) if math.isfinite(noise) else ROUNDING

    def _run(self, pieces: Iterable[Piece], scale: float) -> Replay:
        replays = []
        generators = generator_states()
        with trial.trial(self._trainer, self._module) as state:
            with self._recorder.record(split=True) as recording:
                for piece in pieces:
                    replays.append(self._run_piece(piece, recording, scale))
            written = state.written_weights()
            changed = sketch(written | state.changed_buffers())
            return Replay(replays, recording, changed, bool(written), generator_states() != generators)

    def _run_piece(self, piece: Piece, recording: Recording, scale: float) -> PieceReplay:
        replay = PieceReplay(piece)
        with NoRandomness():
            output = self._step(piece.batch)
        loss = loss_of(output)
        if loss is not None and loss.requires_grad:
            replay.loss, replay.reading = loss.detach(), read_loss(loss)
            replay.reading.scalings.clear()
            with NoRandomness():
                trial.backward(loss, scale)
            gradients = sketch({name: weight.grad for name, weight in self._module.named_parameters()})
            replay.gradient = {name: values / scale for name, values in gradients.items()}
            take_gradients(self._module.parameters())
        recording.hold_output(piece, output)
        recording.end_piece(piece, replay.weights)
        return replay


def _widened(piece: Piece) -> Piece:
    halves = {path: leaf.float() for path, leaf in tree.leaves(piece.batch).items() if trial.is_half(leaf)}
    return replace(piece, batch=tree.replace(piece.batch, halves)) if halves else piece
