"""This module holds the rules that may give a batch or a micro-batch its share of the loss.

``MicroBatching`` tries them all in its check, to find out which one is right. ``AveragedAccumulation`` uses one only if
the user has named it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import sites, tree
from lit_efficient.core.blocks import batch_norm_in, router_in
from lit_efficient.core.devices import Number, as_number, choose
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.technique import module_hook
from lit_efficient.techniques.batching.denominators import LossReading, unless_clamped
from lit_efficient.techniques.batching.layout import MicroBatch

WEIGHT_BY = ("auto", "samples", "tokens", "sum")


@dataclass(frozen=True)
class Weighting:
    """A rule gives the denominator of a micro-batch's loss. The batch's loss is the mean with these weights."""

    def __call__(self, micro_batch: MicroBatch, loss: Tensor, reading: LossReading) -> Number:
        raise NotImplementedError


Weights = dict[Weighting | None, Number]
"""A micro-batch's weight by several rules. ``None`` stands for the rule of the loss."""


@dataclass(frozen=True)
class Summed(Weighting):
    """The loss has no denominator: the micro-batches' losses are added up."""

    def __call__(self, micro_batch: MicroBatch, loss: Tensor, reading: LossReading) -> Number:
        return 1.0

    def __str__(self) -> str:
        return "added up, as the loss is a sum"


@dataclass(frozen=True)
class BySamples(Weighting):
    """The weight is the number of rows, which is right for a loss that is a mean over samples."""

    def __call__(self, micro_batch: MicroBatch, loss: Tensor, reading: LossReading) -> Number:
        return float(len(micro_batch.rows))

    def __str__(self) -> str:
        return "weighted by rows"


@dataclass(frozen=True)
class ByDenominator(Weighting):
    """The weight is one of the denominators in the loss's own graph."""

    position: int
    clamped: bool = True

    def __call__(self, micro_batch: MicroBatch, loss: Tensor, reading: LossReading) -> Number:
        if not reading.denominators:  # a stand-in, such as `0 * logits.sum()` when there are no labels
            return choose(as_number(loss) == 0, 0.0, float(len(micro_batch.rows)))
        count = reading.denominators[min(self.position, len(reading.denominators) - 1)]
        return unless_clamped(count, loss) if self.clamped else count

    def __str__(self) -> str:
        return "weighted by what the loss itself divides by"


@dataclass(frozen=True)
class ByLabels(Weighting):
    """This counts a tensor's entries that differ from ``ignored``, for a loss whose graph is hidden by compiling."""

    path: tree.Path
    ignored: int
    shifted: bool

    def __call__(self, micro_batch: MicroBatch, loss: Tensor, reading: LossReading) -> Number:
        labels = tree.get(micro_batch.batch, self.path)
        if not isinstance(labels, Tensor):
            return float(len(micro_batch.rows))
        return as_number((labels[:, 1:] if self.shifted else labels).ne(self.ignored).sum())

    def __str__(self) -> str:
        after = " after the first column" if self.shifted else ""
        return f"weighted by the entries of {tree.name_of(self.path)}{after} that are not {self.ignored}"


@dataclass(frozen=True)
class ByHook(Weighting):
    """The weight is what the module's ``efficient_loss_weight`` returns for the micro-batch."""

    hook: Callable[[Any], Any] = field(compare=False)

    def __call__(self, micro_batch: MicroBatch, loss: Tensor, reading: LossReading) -> Number:
        given = self.hook(micro_batch.batch)
        try:
            weight = as_number(given)
        except (TypeError, ValueError, RuntimeError):
            weight = -1.0
        if isinstance(weight, float) and not 0 <= weight < float("inf"):
            raise SettingsError(
                "`efficient_loss_weight(batch)` must return one number of at least 0, the denominator of that "
                f"micro-batch's loss, but it returned {given!r}."
            )
        return weight

    def __str__(self) -> str:
        return "weighted by efficient_loss_weight"


def label_counts(batch: Any) -> list[Weighting]:
    """List every way to count labels in ``batch`` that its values suggest. Tensors with a -100 in them come first."""
    rules: list[Weighting] = []
    for path, leaf in tree.leaves(batch, is_leaf=lambda node: isinstance(node, list) and len(node) > 8).items():
        if not isinstance(leaf, Tensor) or leaf.is_sparse or leaf.is_complex() or not leaf.ndim or not leaf.numel():
            continue
        if leaf.is_floating_point() or not leaf.dtype.is_signed:
            ignored = [0] if leaf.ndim <= 2 else []
        else:
            ends = leaf[:, -1].tolist() if leaf.ndim == 2 else [int(leaf.max())]
            ignored = list(dict.fromkeys([-100, min(int(leaf.min()), 0), 0, max(ends, key=ends.count)]))
        own = [ByLabels(path, value, shifted) for value in ignored for shifted in (False, True)[: leaf.ndim]]
        rules = [*own, *rules] if -100 in ignored and int(leaf.min()) == -100 else [*rules, *own]
    return rules


def denominators(readings: Sequence[LossReading], rows: Sequence[int]) -> list[Weighting]:
    """Return rules for the denominators that grow with the data. Both arguments list the whole, then its parts."""
    rules: list[Weighting] = []
    for position, whole in enumerate(readings[0].denominators):
        counts = [float(each.denominators[position]) if position < len(each.denominators) else 0.0 for each in readings]
        empty_allowance = counts[1:].count(1.0) if float(whole) > 1 else 0
        if -1e-3 * float(whole) <= sum(counts[1:]) - float(whole) <= 1e-3 * float(whole) + empty_allowance:
            counts_rows = counts == list(rows)
            rules += [ByDenominator(position, not counts_rows), ByDenominator(position, counts_rows)]
    return rules


class AskedWeighting:
    """This holds what the user has said of the loss's denominator, by ``weight_by`` or ``efficient_loss_weight``."""

    def __init__(self, module: LightningModule, weight_by: str) -> None:
        hook = module_hook(module, "efficient_loss_weight")
        self.weight_by, self.hook = weight_by, None if hook is None else ByHook(hook)
        self._guess: Weighting | None = None

    @property
    def is_given(self) -> bool:
        return self.hook is not None or self.weight_by != "auto"

    @property
    def prefers_graph(self) -> bool:
        return self.hook is None and self.weight_by == "tokens"

    def among(self, rules: Sequence[Weighting]) -> list[Weighting]:
        kinds = {"samples": (BySamples,), "tokens": (ByDenominator, ByLabels), "sum": (Summed,)}
        allowed = [rule for rule in rules if isinstance(rule, kinds.get(self.weight_by, Weighting))]
        return allowed if self.hook is None else [self.hook]

    def guess(self, reading: LossReading, counted: Sequence[Weighting]) -> Weighting:
        """Guess a rule where none is proven. ``counted`` are the rules that count labels, the likeliest first."""
        if self.hook is not None or self.weight_by == "sum":
            return self.hook or Summed()
        if self.weight_by != "samples" and counted:
            return counted[0]
        return Summed() if self.weight_by == "auto" and reading.has_sum else BySamples()

    def rule(self, micro_batch: MicroBatch, reading: LossReading) -> Weighting:
        """Return the guessed rule. It is chosen once for the whole run, so that all weights are in one unit."""
        if self._guess is None:
            innermost = [ByDenominator(len(reading.denominators) - 1)] if reading.denominators else []
            labels = label_counts(micro_batch.batch) if self.prefers_graph else []
            self._guess = self.guess(reading, [*innermost, *labels])
        return self._guess


def obstacle_in(module: LightningModule) -> str | None:
    """Say why no weighting could make several calls of this module equal one, or return ``None``."""
    for name, weight in module.named_parameters():
        if sites.are_users(private.gradient_hooks(weight)):
            return f"a hook sees each call's part of the gradient of {name}"
    return batch_norm_in(module) or router_in(module)
