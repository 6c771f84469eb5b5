"""This module gives each batch of an optimizer step, on each rank, its share of one large batch.

``AveragedAccumulation`` and ``MicroBatching`` both use it. It works with factors alone, and holds no gradient.
"""

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import log
from lit_efficient.core.devices import Number, choose
from lit_efficient.techniques.batching.denominators import Weight
from lit_efficient.techniques.batching.ranks import Ranks

_NO_CODE = 2**40


class WeightedMean:
    """This keeps the books of a mean whose total weight is known only at its end.

    Until then its terms are divided by a guess, which keeps gradients near their final size, as 16-bit floats need.
    """

    def __init__(self, trainer: Trainer, usual_guess: Number = 0.0) -> None:
        self._usual_guess = usual_guess if trainer.precision in ("16-mixed", "16-true") else None
        self.guess: Number | None = None
        self.total: Number = 0.0

    def add(self, weight: Number, times: float = 1.0) -> Number:
        """Add a term's weight, and return its divisor, which is the guess: the first weight, so many ``times`` over."""
        if self.guess is None:
            self.guess = self._raised(choose(weight > 0, weight, 1.0) * times)
        self.total = self.total + weight
        return self.guess

    @property
    def correction(self) -> Number:
        """The factor that turns the sum into the mean."""
        return 1.0 if self.guess is None else self.guess / choose(self.total > 0, self.total, self.guess)

    def _raised(self, guess: Number) -> Number:
        """Raise a low guess towards the usual one, so that fp16 does not overflow. A power of two adds no rounding."""
        if self._usual_guess is None:
            return guess
        shortfall = torch.as_tensor(self._usual_guess / guess).clamp(min=1)
        raised = guess * shortfall.log2().floor().exp2()
        return raised if isinstance(guess, Tensor) or isinstance(self._usual_guess, Tensor) else float(raised)


class Window:
    """An accumulation window holds the batches between two updates, and gives each a factor for its loss.

    The factors go on top of Lightning's ``1 / accumulate_grad_batches``. Batches are weighted against each other only
    while all of them, on all ranks, have weights that compare. From the first that has not, all get Lightning's share.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, *, adds_up: bool) -> None:
        self._trainer, self._ranks, self._adds_up = trainer, ranks, adds_up
        self.has_given_up = False
        """From the next window on, all batches keep Lightning's weights."""
        self._has_varied: bool | Tensor = False
        self._mean = WeightedMean(trainer)
        self._batches: Number = 0.0
        self.open()

    def open(self) -> None:
        self._mean = WeightedMean(self._trainer, self._mean.total / choose(self._batches > 0, self._batches, 1.0))
        self._batches = 0.0
        self._first: Number | None = None
        self._codes = (0, 0)
        self._is_even: bool | None = None
        self._may_be_constant = False

    def open_if_due(self) -> None:
        if private.batch_index(self._trainer) % self._trainer.accumulate_grad_batches == 0:
            self.open()

    def copy(self) -> "Window":
        """Copy the window for a batch that may yet run out of memory, and then must not have counted."""
        other, mean = object.__new__(Window), object.__new__(WeightedMean)
        vars(mean).update(vars(self._mean))
        vars(other).update(vars(self), _mean=mean)
        return other

    @property
    def is_shared(self) -> bool:
        """Whether other batches or ranks add to the same gradient."""
        return self._trainer.accumulate_grad_batches > 1 or self._trainer.world_size > 1

    @property
    def is_empty(self) -> bool:
        return self._is_even is None

    @property
    def needs_weights(self) -> bool:
        return not (self._adds_up or (self.has_given_up if self._is_even is None else self._is_even))

    def weigh(self, weight: Weight | None, share: float = 1.0) -> Number:
        """Count in a batch, or a ``share`` of one, and give the factor for its loss. All ranks call this together."""
        ranks = self._trainer.world_size
        if self._adds_up:  # this undoes the divisions of both Lightning and DDP
            return float(self._trainer.accumulate_grad_batches * ranks)
        self._is_even = not self.needs_weights
        if not self._is_even and not self._agree_on(weight):
            self._is_even = self.has_given_up = True
        if self._is_even or weight is None:
            return share if self._first is None else self._as_the_average(share)
        mean = self._ranks.total(weight.count) / ranks
        self._first = mean if self._first is None else self._first
        self._has_varied = self._has_varied | (mean != self._first)
        self._batches = self._batches + choose(mean > 0, 1.0, 0.0)
        return weight.count / self._mean.add(mean)

    def closing_factor(self) -> Number:
        """Return the factor for the gradients of the whole window, once its last batch is weighed."""
        if self._first is None:
            return 1.0
        # A mean is not shrunk by a short window. What may be no mean keeps Lightning's scale.
        is_mean = False if self._is_even else self._has_varied if self._may_be_constant else True
        return choose(is_mean, float(self._trainer.accumulate_grad_batches), self._batches) * self._mean.correction

    def describe(self, rows: int) -> str:
        """Describe the window for the report. ``rows`` are those of one batch on all ranks, or 0 if unknown."""
        batches, ranks = self._trainer.accumulate_grad_batches, self._trainer.world_size
        total = f" of {rows * batches} rows" * (rows > 0)
        return f"{batches} batch(es) on each of {ranks} rank(s), weighted as one batch{total}"

    def _as_the_average(self, share: float) -> Number:
        has_counted = self._batches > 0
        average = share * choose(has_counted, self._mean.total, 1.0) / choose(has_counted, self._batches, 1.0)
        self._batches = self._batches + share
        return average / self._mean.add(average)

    def _agree_on(self, weight: Weight | None) -> bool:
        own = weight or Weight(0.0)
        codes = (own.form, own.unit)
        flags = (weight is None, own.may_be_constant, *codes, *(-(code or _NO_CODE) for code in codes))
        is_missing, may_be_constant, *bounds = self._ranks.largest(*flags)
        self._may_be_constant |= bool(may_be_constant)
        seen = [{bounds[at], -bounds[at + 2], self._codes[at]} - {0, _NO_CODE} for at in range(2)]
        self._codes = max(seen[0], default=0), max(seen[1], default=0)
        return not is_missing and all(len(each) < 2 for each in seen)


class ShortEpochWarning:
    """This warns once if an epoch ends before its first window is full."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._rows, self._is_settled = trainer, 0, False

    def after_batch(self, rows: int) -> None:
        trainer = self._trainer
        self._rows += rows
        if self._is_settled or not private.optimizer_steps_now(trainer):
            return
        self._is_settled = True
        batches, asked = private.batch_index(trainer) + 1, trainer.accumulate_grad_batches
        if batches < asked:
            log.warn(
                f"An epoch has only {batches} batch(es), so `accumulate_grad_batches={asked}` is never reached: the "
                f"effective batch is {self._rows * trainer.world_size} samples. Lower it to {batches}, or use more "
                "data."
            )


def stepped_weights(trainer: Trainer) -> list[Tensor]:
    """List the weights in an optimizer. Any other keeps its old gradient, which must not be scaled in every window."""
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(weight for group in groups for weight in group["params"]))


def is_one(factor: Number) -> bool:
    return not isinstance(factor, Tensor) and abs(factor - 1) < 1e-12
