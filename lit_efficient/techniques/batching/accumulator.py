"""The gradients of one optimizer step, summed over micro-batches, batches and ranks, and divided once at the end."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_efficient.core import private
from lit_efficient.core.devices import Number, choose
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.weighting import Summed, Weighting
from lit_efficient.core.gradients import add_gradients, take_gradients


class GradientAccumulator:
    """Holds ``sum(weight * gradient) / reference`` in the parameters' ``grad``.

    The total weight is known only after the last micro-batch. Until then a guess at it, the reference, keeps the
    gradients near their final size, which 16-bit floats need.
    """

    def __init__(
        self, trainer: Trainer, module: LightningModule, ranks: Ranks, *, weight_by: str | None, sets_aside: bool
    ) -> None:
        self._trainer, self._module, self.ranks = trainer, module, ranks
        self._adds_up = weight_by == "sum"
        self.is_weighted = weight_by is not None
        """If not, it only has the ranks average their gradients, as Lightning would."""
        self.sets_aside = sets_aside and not ranks.in_lockstep
        """Whether a batch's gradients are kept apart from earlier batches', which costs a second set."""
        self.parameters: list[Tensor] = []
        self.rule: Weighting | None = None
        """Fixed by the first batch that counts, so that all weights of an optimizer step are in one unit."""
        self.is_open = False
        self._total: Number = 0.0
        self._reference: Number | None = None
        self._previous_total: Number = 0.0
        self._unstepped: list[Tensor] = []
        self._uncleared: list[tuple[Tensor, Tensor]] = []

    @property
    def can_undo(self) -> bool:
        """Not where an engine takes the gradients in during backward."""
        return not self.ranks.in_lockstep

    @property
    def holds_uncleared(self) -> bool:
        return bool(self._uncleared)

    @property
    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def give_zeros_if_empty(self) -> None:
        """If no micro-batch had a label, the whole batch would give zeros, and the optimizer would step."""
        if self.can_undo and not self.has_gradients:
            add_gradients((weight, torch.zeros_like(weight)) for weight in self.parameters if weight.requires_grad)

    def open_if_due(self) -> None:
        index = private.batch_index(self._trainer)
        if self.is_open and index % self._trainer.accumulate_grad_batches:
            return
        optimizer = self._trainer.optimizers[0]
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.parameters = list(dict.fromkeys([*private.weights_of(self._module), *stepped]))
        self.is_open, self.rule, self._total, self._reference = True, None, 0.0, None
        self._unstepped = list(set(self.parameters).difference(stepped)) if self.is_weighted and self.can_undo else []

    def hold_uncleared(self) -> None:
        """After ``zero_grad``. A weight in no optimizer keeps its old gradient, which must not be scaled."""
        self._uncleared += take_gradients(self._unstepped)
        self._unstepped = []

    def mark(self) -> tuple[Weighting | None, Number, Number | None]:
        return self.rule, self._total, self._reference

    def go_back(self, mark: tuple[Weighting | None, Number, Number | None]) -> None:
        self.rule, self._total, self._reference = mark

    def add(self, weight: Number, share_of_rows: float) -> Number:
        """Count a micro-batch in, and return the factor for its loss."""
        if isinstance(self.rule, Summed):
            return 1.0 if self._adds_up else 1 / self._trainer.accumulate_grad_batches
        if self._reference is None:
            guess = choose(weight > 0, weight, 1.0) * (self._trainer.accumulate_grad_batches / share_of_rows)
            self._reference = self.ranks.shared(self._raised_to_previous(guess) if self._uses_fp16 else guess)
        self._total = self._total + weight
        return weight / self._reference

    def final_factor(self) -> Number:
        """Turns this rank's sums into its part of the whole optimizer step's gradient. All ranks call it together."""
        if not self.is_weighted:
            return 1.0
        # DDP divides by the number of ranks. A sum keeps Lightning's scale, unless `weight_by` asks for the total.
        factor: Number = self._trainer.world_size if self._adds_up or self._reference is not None else 1.0
        total = self.ranks.total(self._total)
        return factor if self._reference is None else factor * self._reference / choose(total > 0, total, 1.0)

    def close(self, *, is_averaged: bool) -> None:
        """Leave the gradient of the whole optimizer step on every rank."""
        self.is_open = False
        self._previous_total = self._total
        if is_averaged:
            self.ranks.share_buffers_after_overlap()
            return
        factor = self.final_factor()
        if isinstance(factor, Tensor) or abs(factor - 1) > 1e-12:
            self.ranks.scale_gradients(self.parameters, factor)
        add_gradients(self._uncleared)
        self._uncleared = []
        self.ranks.average_gradients()

    @property
    def _uses_fp16(self) -> bool:
        return self._trainer.precision in ("16-mixed", "16-true")

    def _raised_to_previous(self, guess: Number) -> Number:
        """A first micro-batch with few labels must not make the later ones overflow. Powers of two round alike."""
        shortfall = torch.as_tensor(self._previous_total / guess).clamp(min=1)
        raised = guess * shortfall.log2().ceil().exp2()
        return raised if isinstance(guess, Tensor) or isinstance(self._previous_total, Tensor) else float(raised)
