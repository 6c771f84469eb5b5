"""Decides how each block may run, by comparing packed steps with the plain one, and when to compare again."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lit_efficient.core import log
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import traits
from lit_efficient.core.guard import Guard
from lit_efficient.core.padding import Padding, Spans, spans_at
from lit_efficient.techniques.batching.check import GradientCheck, Replay
from lit_efficient.techniques.batching.layout import Layout, RowLayout
from lit_efficient.techniques.batching.packing import Packer, Packing
from lit_efficient.techniques.batching.plainness import steps_in_backward
from lit_efficient.techniques.batching.sampling import shrinking
from lit_efficient.techniques.packing.for_graphs import Habit
from lit_efficient.techniques.packing.packed_step import Key, Outcomes, PackedStep, Stack, Way
from lit_efficient.techniques.packing.tokens import Tokens
from lit_efficient.techniques.batching import trial
from lit_efficient.techniques.batching.trial_steps import Failure

_MOST_REAL_SHARE = 0.9
_MOST_CHECKS_FOR_NOVELTY = 16
_MOST_TRIPS = 4
# Logs may start to read padding at any epoch, and send the guard no gradient. Short epochs are not all checked.
_EARLY_EPOCHS, _BATCHES_BETWEEN_CHECKS = 4, 16


@dataclass(frozen=True)
class RowPacking(Packing):
    stack: Stack
    spans: list[Spans]
    ways: Mapping[Key, Way]
    habits: Mapping[Key, Habit | None]
    outcomes: Outcomes
    """Real steps add to it. A check's packing has a ``default`` way, and its trials do."""
    default: Way | None = None
    checked: frozenset[Hashable] = frozenset()
    slack: float = 1.0

    def of_rows(self, rows: Sequence[int]) -> "RowPacking":
        return replace(self, spans=[axis.of_rows(rows) for axis in self.spans])

    def lengths(self) -> tuple[int, ...]:
        return tuple(length for axis in self.spans for length in axis.lengths.tolist())

    @contextmanager
    def applied(self) -> Iterator[Guard]:
        outcomes = Outcomes() if trial.is_running() and self.default is None else self.outcomes
        step = PackedStep(self.stack, self.spans, self.ways, self.habits, self.default, outcomes, Guard())
        with Attachments() as attachments:
            step.attach(attachments)
            yield step.guard

    def without_padding(self, value: Any) -> Any:
        rows = len(self.spans[0].start)
        if not isinstance(value, Tensor) or not value.ndim or len(value) % rows:
            return value
        padded = value if len(value) == rows else value.unflatten(0, (rows, -1))
        spans = spans_at(padded.shape[1], self.spans) if padded.ndim > 1 else None
        return value if spans is None else Tokens(spans, value.device, Guard()).pack(padded)


class SequencePacker(Packer):
    """For the batches of one loader. What no check has cleared stays padded."""

    def __init__(self, trainer: Trainer, stack: Stack, stage: str) -> None:
        self._trainer, self._stack, self._stage = trainer, stack, stage
        self.padding: Padding | None = None
        self.ways: dict[Key, Way] = {}
        self._habits: dict[Key, Habit | None] = {}
        self.reasons: dict[str, str] = {}
        """Why a block does not take one packed row."""
        self.obstacle: str | None = None
        """Why nothing is packed."""
        self.outcomes = Outcomes()
        self._cleared: list[Padding] = []
        self._tried: set[Hashable] = set()
        self._values: frozenset[Hashable] = frozenset()
        self._wanted: frozenset[Hashable] = frozenset()
        """What the batch that the next check is for has shown."""
        self._checks = self._trips = self._batches_since = 0
        self._epoch, self._is_doubted, self._is_off = 0, False, False
        self._latest: Layout | None = None
        self._barred: Layout | None = None

    def is_check_due(self, layout: Layout) -> bool:
        padding = self._padding_of(layout)
        if padding is None or layout is self._barred:
            return False
        has_news = self._is_doubted or padding not in self._tried or not self.outcomes.unknown <= self._tried
        if has_news and self._checks < _MOST_CHECKS_FOR_NOVELTY:
            return not any(map(nn.parameter.is_lazy, self._trainer.lightning_module.parameters()))
        epoch = self._trainer.current_epoch
        is_scheduled = epoch != self._epoch and (
            epoch < _EARLY_EPOCHS or self._batches_since >= _BATCHES_BETWEEN_CHECKS
        )
        return is_scheduled and padding in self._cleared

    def packing(self, layout: Layout) -> RowPacking | None:
        padding, latest, self._latest = self._padding_of(layout), self._latest, layout
        self._batches_since += layout is not latest
        if (
            padding not in self._cleared
            or self._is_doubted
            or layout is self._barred
            or not isinstance(layout, RowLayout)
        ):
            return None
        assert padding is not None
        slack = traits(self._stack.device).group_slack if Way.GROUPS in self.ways.values() else 1.0
        return RowPacking(
            self._stack,
            padding.spans(layout.profile),
            self.ways,
            self._habits,
            self.outcomes,
            None,
            self._values,
            slack,
        )

    def unchecked(self, layout: Layout) -> RowPacking | None:
        padding = self._padding_of(layout)
        if padding is None or not isinstance(layout, RowLayout):
            return None
        return RowPacking(self._stack, padding.spans(layout.profile), self.ways, self._habits, Outcomes(), Way.PACKED)

    def after_setback(self, tripped: str | None, new_values: frozenset[Hashable]) -> None:
        if tripped is not None:
            self._after_trip(tripped)
        elif not new_values <= self._values:
            self._wanted, self._is_doubted = new_values, True

    def _after_trip(self, reason: str) -> None:
        self._barred, self._is_doubted, self._trips = self._latest, True, self._trips + 1
        self._tell(f"{reason}, so this batch runs padded")
        self._demote(self.outcomes.failures, self.outcomes)
        self.outcomes.failures.clear()
        if self._trips >= _MOST_TRIPS:
            self._switch_off(reason)

    def doubt(self) -> None:
        self._is_doubted, self.ways, self.reasons = True, {}, {}

    def check(self, layout: Layout, check: GradientCheck) -> None:
        padding = self._padding_of(layout)
        assert padding is not None
        self._checks += self._is_doubted or padding not in self._cleared or not self.outcomes.unknown <= self._tried
        self._epoch, self._batches_since, self.padding = self._trainer.current_epoch, 0, padding
        self._tried |= self.outcomes.unknown
        try:
            obstacle, is_final = self._on_what_fits(layout, padding, check)
        except trial.CommunicatesError:
            obstacle, is_final = "the step exchanges data with other ranks, so it cannot be checked", True
        if is_final:
            self._tried.add(padding)
            self._is_doubted = False
        wanted, self._wanted = self._wanted, frozenset()
        if obstacle is None:
            self._cleared = [padding, *(each for each in self._cleared if each != padding)]
            self.obstacle, self._values = None, self._values | wanted
        elif wanted:  # the step may be its old self again in the next batch
            self._after_trip(obstacle)
        elif is_final and padding in self._cleared:
            self._switch_off(obstacle)
        elif padding not in self._cleared:
            self.obstacle, self._barred = obstacle, layout

    def _on_what_fits(self, layout: Layout, padding: Padding, check: GradientCheck) -> tuple[str | None, bool]:
        """Why this padding cannot go, and whether another batch would say the same."""
        if self._stage == "training" and steps_in_backward(self._trainer.lightning_module):
            return "a hook acts on each gradient as it arrives, so a batch could not be done again", True
        order = layout.by_length()
        # The longest row shows a window. Behind another one, it also shows positions that run on.
        rows = list(dict.fromkeys([order[0], order[len(order) // 2], order[-1]]))
        for sample in shrinking(layout, rows, min(2, len(rows))):
            assert isinstance(sample, RowLayout)
            sample.packing = None
            plain = check.reference(sample) if padding.fits(sample.profile) else Failure.stopped()
            if isinstance(plain, Failure) and plain.out_of_memory:
                continue
            if isinstance(plain, Failure):
                return f"the step fails on a few rows ({plain.summary})", True
            if check.trains and not plain.has_gradient:
                return "the rows tried gave no gradient to compare", False
            outcome = self._find_ways(sample, padding, check, plain)
            if not isinstance(outcome, Failure):
                # One row alone cannot show that rows stay apart, so a larger batch is checked again.
                return outcome, outcome is not None or sample.count > 1 or self._trainer.num_training_batches == 1
        return "no plain step to compare with fits in memory", True

    def _find_ways(
        self, sample: RowLayout, padding: Padding, check: GradientCheck, plain: Replay
    ) -> str | Failure | None:
        """Blocks step down from one packed row until the step is the plain one. Says why, if it never is."""
        while True:
            outcomes = Outcomes()
            spans = padding.spans(sample.profile)
            packing = RowPacking(self._stack, spans, self.ways, self._habits, outcomes, Way.PACKED)
            sample.packing = packing
            found = check.replay(sample)
            if isinstance(found, Failure) and found.out_of_memory:
                return found
            if outcomes.failures:
                self._demote(outcomes.failures, outcomes)
                continue
            if not outcomes.ways:
                self.outcomes.passed_over |= outcomes.passed_over
                reasons = [*outcomes.passed_over.values(), *self.reasons.values()]
                return next(iter(reasons), "no block takes the batch's rows and columns")
            if isinstance(found, Failure):
                reason = f"the step fails ({found.summary})"
            elif found.parts[0].tripped is not None:
                return found.parts[0].tripped
            elif (result := check.compare_all(found, plain, packing.without_padding)).passed:
                self.ways, self.result = self.ways | outcomes.ways, result
                self._values |= {*plain.recording.parts, *found.parts[0].course}
                known, self._habits = self._habits, outcomes.habits | self._habits
                if outcomes.meets_compiler and any(habit for key, habit in self._habits.items() if key not in known):
                    continue  # as it will run in its graph
                return None
            else:
                reason = str(result)
            packed = {key for key, way in outcomes.ways.items() if way is Way.PACKED}
            if not packed:
                return reason
            self._demote(dict.fromkeys(outcomes.traceable or packed - outcomes.attending or packed, reason), outcomes)

    def _demote(self, reasons: Mapping[Key, str], outcomes: Outcomes) -> None:
        if traced := {key for key in outcomes.traceable & reasons.keys() if self._habits[key]}:
            self._habits = self._habits | dict.fromkeys(traced)
            return
        lower = {key: Way.GROUPS if self.ways.get(key, Way.PACKED) is Way.PACKED else Way.PADDED for key in reasons}
        self.ways = self.ways | lower
        self.reasons |= {name: reason for (name, _), reason in reasons.items()}

    def _padding_of(self, layout: Layout) -> Padding | None:
        """The reading of a batch that has padding worth removing: a cleared one, unless the batch shows more axes."""
        if self._is_off or not isinstance(layout, RowLayout) or not layout.may_be_padded:
            return None
        guess = layout.profile.guess
        cleared = (each for each in self._cleared if each.fits(layout.profile))
        padding = next((each for each in cleared if guess is None or len(each.axes) >= len(guess.axes)), guess)
        spans = [] if padding is None else padding.spans(layout.profile)
        return padding if any(axis.lengths.mean() <= _MOST_REAL_SHARE * axis.width for axis in spans) else None

    def _switch_off(self, reason: str) -> None:
        self._is_off, self.obstacle = True, reason
        self._tell(f"{reason}, so batches stay padded from here on")

    def _tell(self, news: str) -> None:
        log.info(f"SequencePacking, {self._stage} step {self._trainer.global_step}: {news}.")
