"""Finds the positions that have a label, if possible without waiting for the device."""

from collections.abc import Hashable
from functools import partial

from torch import Tensor

from lit_efficient.core import guard
from lit_efficient.core.devices import is_synchronous

# Leaving the ignored positions out pays only if there are many.
_MOST_COUNTED_SHARE = 0.8
_CALLS_BETWEEN_LOOKS = 256


class LabelFinder:
    """The step makes its labels on the device. A count on the host that has never been too low stands for theirs."""

    def __init__(self) -> None:
        self._too_low: set[Hashable] = set()
        self._has_bound = False
        self._calls_until_look = 0

    def kept(self, is_counted: Tensor) -> Tensor | None:
        """Positions among which are all that count; ``None`` for all."""
        if is_synchronous(is_counted.device):
            return is_counted.nonzero().squeeze(1)
        step = guard.running[-1] if guard.running else None
        counts = (
            {key: count for key, count in step.counts().items() if key not in self._too_low}
            if step and step.counts
            else {}
        )
        if step and counts and self._has_bound:
            key = min(counts, key=counts.__getitem__)
            if counts[key] > _MOST_COUNTED_SHARE * len(is_counted):
                return None
            step.note_guess(is_counted.sum() > counts[key], partial(self._retract, key))
            return is_counted.byte().argsort(descending=True, stable=True)[: counts[key]]
        if self._calls_until_look and not counts:
            self._calls_until_look -= 1
            return None
        kept = is_counted.nonzero().squeeze(1)
        self._too_low |= {key for key, count in counts.items() if count < len(kept)}
        self._has_bound |= bool(counts)
        if len(kept) > _MOST_COUNTED_SHARE * len(is_counted):
            self._calls_until_look = _CALLS_BETWEEN_LOOKS
        return kept

    def _retract(self, key: Hashable) -> None:
        self._too_low.add(key)
        self._has_bound = False
