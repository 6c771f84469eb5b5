"""What a step needs to know of sequence packing. ``techniques/packing`` implements it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from lit_efficient.core.guard import Guard
from lit_efficient.core.technique import Run, Technique

if TYPE_CHECKING:
    from lit_efficient.step.check import CheckResult, GradientCheck
    from lit_efficient.step.layout import Layout


class Packing(ABC):
    """The checked way to pack the rows of one batch."""

    slack: float
    """The most positions that blocks compute for a real token."""
    checked: frozenset[Hashable]
    """The operations and the logged and returned values of the steps that were compared with the plain one."""

    @abstractmethod
    def of_rows(self, rows: Sequence[int]) -> "Packing": ...

    @abstractmethod
    def lengths(self) -> tuple[int, ...]:
        """Of each row, on each axis."""

    @abstractmethod
    def applied(self) -> AbstractContextManager[Guard]:
        """Around a step and its backward."""

    @abstractmethod
    def without_padding(self, value: Any) -> Any:
        """The real positions of a tensor that has a value for each position; anything else as it is."""


class Packer(ABC):
    """Decides on packing for the batches of one loader."""

    result: "CheckResult | None" = None
    """Of the last check that has passed."""

    @abstractmethod
    def is_check_due(self, layout: "Layout") -> bool: ...

    @abstractmethod
    def check(self, layout: "Layout", check: "GradientCheck") -> None: ...

    @abstractmethod
    def packing(self, layout: "Layout") -> Packing | None:
        """``None`` if this batch has too little padding, or none that a check has cleared."""

    @abstractmethod
    def unchecked(self, layout: "Layout") -> Packing | None:
        """What a check would try first. For estimates only."""

    @abstractmethod
    def after_setback(self, tripped: str | None, new_values: frozenset[Hashable]) -> None:
        """The guard has stopped a batch, which will run unpacked; or it has logged what no check has compared."""

    @abstractmethod
    def doubt(self) -> None:
        """Something about the step has changed, so check again."""


class Packs(Technique):
    def _packer(self, run: Run, stage: str) -> Packer | None:
        raise NotImplementedError
