"""Decides whether a dataset's random draws can move into workers without changing the order of samples."""

from collections.abc import Callable, Sized
from typing import Any

import torch

from lit_efficient.core.generators import generators_restored
from lit_efficient.techniques.data import draws
from lit_efficient.techniques.data.draws import Draws
from lit_efficient.techniques.data.feed import Feed

_CPU = torch.device("cpu")
_SAMPLES_TO_SEE, _BATCHES_TO_SEE = 48, 4


class Randomness:
    """The draws that batches of one loader have taken. Those of steady number can be skipped in the main process."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._usual: dict[int, Draws] = {}
        self._samples = self._batches = 0
        self.used: set[str] = set()
        self.unsteady: frozenset[str] = frozenset()
        """Generators from which batches of one size take different amounts, as with `if random() < p: ...`."""

    @property
    def needs_more_batches(self) -> bool:
        """Whether too few draws have been seen to tell that their number is steady."""
        matters = (self.used - self.unsteady) & self._deciding_order()
        return bool(matters) and (self._samples < _SAMPLES_TO_SEE or self._batches < _BATCHES_TO_SEE)

    def load(self, fetch: Callable[[Any], Any], keys: Any, seed: int | None = None) -> Any:
        """Load a batch here: with the run's own generators, or from ``seed`` and leaving them as they are."""
        if seed is not None:
            with generators_restored(_CPU):
                draws.seed_all(seed)
                return self.load(fetch, keys)
        with draws.counted(self.unsteady) as drawn:
            batch = fetch(keys)
        self.note(keys, drawn)
        return batch

    def is_usual(self, keys: Any, drawn: Draws) -> bool:
        """Whether skipping a worker's draws is known to leave the order of samples as it would have been."""
        usual = self._usual.get(_size(keys), {})
        return all(usual.get(name, 0) == drawn.get(name, 0) is not None for name in self._deciding_order())

    def note(self, keys: Any, drawn: Draws) -> None:
        size = _size(keys)
        usual = self._usual.setdefault(size, drawn)
        self._samples, self._batches = self._samples + size, self._batches + 1
        self.used |= drawn.keys()
        # A short last batch may leave half of a normal pair. It is simply loaded here each time.
        if size == max(self._usual):
            self.unsteady |= {name for name in self.used if not usual.get(name, 0) == drawn.get(name, 0) is not None}

    def obstacle(self) -> str | None:
        if self.used and self._feed.shared.asked_workers is None and torch.are_deterministic_algorithms_enabled():
            return "the run is deterministic, and random draws would depend on when workers start; set `num_workers`"
        if names := self.unsteady & self._deciding_order():
            return (
                f"loading takes a varying amount from the global generator of `{min(names)}`, which also shuffles, so "
                "workers would change the order of later samples. Give the shuffle a generator of its own, as in "
                "`DataLoader(..., generator=torch.Generator().manual_seed(0))`"
            )
        return None

    def _deciding_order(self) -> set[str]:
        shared, trainer = self._feed.shared, self._feed.shared.trainer
        is_last_shuffle = trainer.train_dataloader is self._feed.loader and trainer.max_epochs == 1
        return set() if is_last_shuffle and self._feed.has_fixed_order else shared.order_generators


def _size(keys: Any) -> int:
    return len(keys) if isinstance(keys, Sized) and getattr(keys, "ndim", None) != 0 else 1
