"""How one batch is to run, and what an executor reports when it could not run so."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from lit_efficient.step.denominators import LossReading
from lit_efficient.step.join_rules import JoinRules
from lit_efficient.step.layout import Layout, MicroBatch
from lit_efficient.step.packing import Packing
from lit_efficient.step.weighting import Weighting
from lit_efficient.trials.steps import Failure, Step
from lit_efficient.trials.workload import Call, Workload

Pairs = Sequence[tuple[Sequence[int], Sequence[int]]]
Slicing = Callable[[], AbstractContextManager[None]]
"""Inside, layers run in slices of rows."""


@dataclass(frozen=True)
class Plan:
    micro_batches: tuple[range, ...]
    packing: Packing | None
    joins: JoinRules = field(default_factory=JoinRules)
    weighting: Callable[[MicroBatch, LossReading], Weighting] | None = None
    """``None`` leaves the loss's weight to Lightning."""
    checked: frozenset[Hashable] | None = None
    """The traits of a call that splitting was checked with. ``None`` accepts any."""
    must_be_plain: bool = False
    """Whether each call has to show that the step is plain."""
    slicing: Slicing | None = None
    most_work: Workload | None = None
    may_guess: bool = False
    """At values that the host would have to wait for. After a wrong guess the batch is done again."""

    @property
    def is_split(self) -> bool:
        return len(self.micro_batches) > 1


@dataclass(frozen=True)
class Setback:
    """Why a batch was undone. An empty one means that another rank had the setback."""

    shortage: Failure | None = None
    rows: range = range(0)
    """The micro-batch that ran out of memory."""
    tripped: str | None = None
    """Why the packed step was not the plain one."""
    unchecked: frozenset[Hashable] = frozenset()
    """What a call showed that no check of splitting has met."""
    new_values: frozenset[Hashable] = frozenset()
    """What it ran, logged or returned that no check of packing has."""
    doubt: str | None = None
    """Why the micro-batches may not be the whole batch."""
    outgrown: Call | None = None
    telling_pairs: Pairs = ()
    """Rows that could show how to join a logged value; see ``JoinRules.telling_pairs``."""


class Planning(Protocol):
    def plan(self, layout: Layout, step: Step, setback: Setback | None) -> Plan:
        """Is called for each batch, and again after each setback. ``step`` is for trials."""
