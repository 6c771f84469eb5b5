"""Runs validation and test steps on pieces, and learns how to join what they log and return."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_efficient.core.devices import Number, as_number
from lit_efficient.core.technique import module_hook
from lit_efficient.step import weighting
from lit_efficient.step.denominators import LossReading
from lit_efficient.step.join_rules import JoinRules
from lit_efficient.step.layout import Layout, Piece, RowLayout
from lit_efficient.step.recording import Recorder, Recording
from lit_efficient.step.sampling import MOST_SAMPLE_ROWS, PIECE_SIZES, PIECE_SIZES_WITHOUT_SINGLES, unlike_rows
from lit_efficient.step.weighting import ByDenominator, ByHook, BySamples, Weighting
from lit_efficient.trials.randomness import NoRandomness
from lit_efficient.trials.steps import Failure, Step, attempt
from lit_efficient.trials.trial import trial

_OUTPUT = "output"
_MOST_LESSONS = 8


class EvaluationPieces:
    """For the batches of one loader."""

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._trainer, self._module = trainer, module
        self._recorder = Recorder(module)
        hook = module_hook(module, "efficient_loss_weight")
        self._hooks: list[Weighting] = [] if hook is None else [ByHook(hook)]
        self.joins = JoinRules()
        self.fewest_rows = 1
        self._lessons = 0
        self.is_checked = False

    def run_whole(self, step: Step, piece: Piece) -> tuple[Recording, Any]:
        """Only holds the logs back, so that a failure leaves none."""
        with self._recorder.record(split=False) as recording:
            output = step(piece.batch)
            recording.end_piece(piece, {None: 1.0})
        return recording, output

    def run(self, step: Step, pieces: Iterable[Piece], rules: Iterable[Weighting] | None = None) -> Recording:
        rules = list(self.joins.weightings if rules is None else rules)
        with self._recorder.record(split=True) as recording:
            for piece in pieces:
                with _LabelCounter() as counter:
                    recording.hold_output(piece, {_OUTPUT: step(piece.batch)})
                reading, no_loss = LossReading(counter.counts), torch.zeros(())
                counted = [ByDenominator(position, clamped=False) for position in range(len(counter.counts))]
                weights: dict[Weighting | None, Number] = {
                    rule: rule(piece, no_loss, reading) for rule in (*counted, BySamples(), *rules)
                }
                recording.end_piece(piece, {None: next(iter(weights.values())), **weights})
        return recording

    def finish(self, recording: Recording) -> Any:
        """Log, and return what the step would have for the whole batch."""
        return (recording.pass_on(self.joins) or {}).get(_OUTPUT)

    def learn(self, step: Step, layout: Layout, most_rows: int) -> None:
        """Compare a few rows with their pieces, unless that has been done, or has failed too often."""
        if self._lessons >= _MOST_LESSONS or self.is_checked:
            return
        self._lessons += 1
        count = min(most_rows, layout.count, MOST_SAMPLE_ROWS)
        while count > 1:
            sample = layout.sample(unlike_rows(layout, None, count, reach=1.0))
            failure = self._compare(step, sample, PIECE_SIZES.get(sample.count))
            if failure is not None and not failure.out_of_memory:  # `squeeze()` and some metrics fail on a single row
                failure = self._compare(step, sample, PIECE_SIZES_WITHOUT_SINGLES.get(sample.count))
                self.fewest_rows = 2
            if failure is None or not failure.out_of_memory:
                return
            count //= 2

    def settle(self, step: Step, layout: Layout, recording: Recording) -> None:
        """Learn from real pieces how to join what the few rows of ``learn`` did not show."""
        if self.is_checked and isinstance(layout, RowLayout):
            for first, second in self.joins.telling_pairs(recording.joinable()):
                self._compare(step, layout.sample([*first, *second]), (len(first), len(second)))
            self.joins.give_up_on_undecided()

    def _compare(self, step: Step, sample: Layout, sizes: tuple[int, ...] | None) -> Failure | None:
        if sizes is None:
            return None
        rules = [*self._hooks, *weighting.label_counts(sample.batch)]

        def replay(groups: list[range]) -> Recording:
            with trial(self._trainer, self._module), NoRandomness():
                return self.run(step, sample.pieces(groups), rules)

        groups = [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]
        outcome = attempt(lambda: (replay([range(sample.count)]).joinable(), replay(groups)))
        if isinstance(outcome, Failure):
            return outcome
        whole, split = outcome
        tolerance = 2e-2 if "16" in str(self._trainer.precision) else 1e-3 if self._module.on_gpu else 1e-4
        self.joins.learn(whole, split.joinable(), split.reductions, tolerance)
        self.is_checked = True
        return None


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
