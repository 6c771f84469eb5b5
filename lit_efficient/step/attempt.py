"""One try at running a batch in pieces. It is either kept or undone, and nothing outside sees it before that."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lit_efficient.core import workspace
from lit_efficient.core.devices import Number
from lit_efficient.step.denominators import LossReading, read_loss
from lit_efficient.step.joining import Mean, Part, Total
from lit_efficient.step.layout import Piece
from lit_efficient.step.proof import Proof
from lit_efficient.step.recording import Recorder, Recording
from lit_efficient.step.weighting import BySamples, Summed, Weighting
from lit_efficient.step.window import Window
from lit_efficient.trials.gradients import add_gradients, take_gradients
from lit_efficient.trials.snapshot import Snapshot
from lit_efficient.trials.steps import Step, loss_of


@dataclass(frozen=True)
class Context:
    """What all attempts of one run share."""

    trainer: Trainer
    module: LightningModule
    window: Window
    proof: Proof
    recorder: Recorder
    embeddings: list[nn.Embedding]


class Attempt:
    """``undoable`` costs a second set of gradients while earlier batches of the window are set aside."""

    def __init__(self, context: Context, rows: int, *, undoable: bool) -> None:
        self._context, self._rows, self._undoable = context, rows, undoable
        self._snapshot = Snapshot(context.module, context.trainer.strategy.root_device, context.proof.changing_buffers)
        self._mark = context.window.mark()
        self._earlier = take_gradients(context.window.parameters) if undoable else []
        self._losses: list[Part] = []
        self._recording: Recording | None = None
        self._gradless_loss: Tensor | None = None
        self.unmet: set[Hashable] = set()
        """What the loss or the logs showed that no check has met. If there is any, the attempt stopped there."""
        self.skipped_rows = self.finished_pieces = 0

    def run(self, step: Step, pieces: Iterable[Piece], *, split: bool) -> None:
        context = self._context
        shared = workspace.shared_by_pieces(context.embeddings, context.module.device) if split else nullcontext()
        with shared, context.recorder.record(split=split) as self._recording:
            for piece in pieces:
                self._run_piece(step, piece, self._recording, is_all=not split and not context.window.is_shared)
                if self.unmet:
                    return
                self.finished_pieces += 1

    def telling_pairs(self) -> list[tuple[Sequence[int], Sequence[int]]]:
        """Rows that could show how to join a logged value; see ``JoinRules.telling_pairs``."""
        joins = self._context.proof.joins
        can_tell = joins.undecided and self.finished_pieces > 1 and not self.unmet
        return joins.telling_pairs(self._recording.joinable()) if can_tell and self._recording else []

    def undo(self) -> None:
        self._losses, self._recording, self._gradless_loss = [], None, None
        if self._undoable:
            take_gradients(self._context.window.parameters)
        add_gradients(self._earlier)
        self._earlier, self._undoable = [], False
        self._context.window.go_back(self._mark)
        self._snapshot.restore()

    def keep(self) -> Any:
        """Add to the window, log, and return what ``training_step`` would have for the whole batch."""
        assert self._recording is not None
        window = self._context.window
        add_gradients(self._earlier)
        extras = self._recording.pass_on(self._context.proof.joins)
        if not self._losses:
            if self._gradless_loss is not None:
                self._gradless_loss.backward()  # raises torch's own error, as the unsplit step would
            return None
        if not window.has_gradients:  # no piece had a label: the unsplit step gives zeros, and the optimizer steps
            add_gradients((weight, torch.zeros_like(weight)) for weight in window.parameters if weight.requires_grad)
        loss = (Total() if isinstance(window.rule, Summed) else Mean())(self._losses)
        return loss if extras is None else {"loss": loss, **extras}

    def _run_piece(self, step: Step, piece: Piece, recording: Recording, *, is_all: bool) -> None:
        """``is_all``: the piece is the optimizer's whole batch, so nothing about its loss has to be known."""
        proof, window = self._context.proof, self._context.window
        output = step(piece.batch)
        loss = loss_of(output)
        recording.hold_output(piece, output)
        del output  # what else it holds can go before backward
        if loss is None or not loss.requires_grad:
            self._skip(piece, loss, recording)
            return
        if is_all:
            window.rule = Summed()
            self._losses.append(Part(loss.detach().clone(), piece.rows, piece.cut, {}))
            self._backward(loss)
            recording.end_piece(piece, {None: 1.0})
            return
        reading = read_loss(loss)
        if proof.is_new(traits := {reading.form, *recording.keys}) and self._stops_for(traits):
            return
        rule = window.rule = window.rule or proof.rule(piece, reading)
        weight = rule(piece, loss, reading)
        weights: dict[Weighting | None, Number] = {each: each(piece, loss, reading) for each in proof.joins.weightings}
        weights[None] = weights[BySamples()] if isinstance(rule, Summed) else weight
        self._losses.append(Part(loss.detach().clone(), piece.rows, piece.cut, weights))
        self._count_in(loss, weight, reading, len(piece.rows) / self._rows)
        recording.end_piece(piece, weights)

    def _skip(self, piece: Piece, loss: Tensor | None, recording: Recording) -> None:
        self._gradless_loss = self._gradless_loss if loss is None else loss
        self.skipped_rows += len(piece.rows)
        recording.end_piece(piece, {None: 0.0, BySamples(): float(len(piece.rows))})

    def _stops_for(self, traits: set[Hashable]) -> bool:
        self.unmet = traits
        return True

    def _count_in(self, loss: Tensor, weight: Number, reading: LossReading, share_of_rows: float) -> None:
        if isinstance(weight, Tensor):
            reading.silence_if_zero(weight)
        if isinstance(weight, Tensor) or weight > 0:
            self._backward(loss * self._context.window.add(weight, share_of_rows))

    def _backward(self, loss: Tensor) -> None:
        trainer, module = self._context.trainer, self._context.module
        scaled = trainer.precision_plugin.pre_backward(loss, module)
        with workspace.current().backward():
            trainer.precision_plugin.backward(scaled, module, trainer.optimizers[0])
