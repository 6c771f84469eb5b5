"""This module states what the executor asks of one batch's work, in training and in evaluation alike."""

from collections.abc import Hashable
from typing import Any

from lit_efficient.techniques.batching.layout import MicroBatch
from lit_efficient.techniques.batching.recording import Recording


class Work:
    """Each attempt at a batch starts with ``begin``, and is then undone or kept."""

    def make_room(self) -> None:
        """Free what can be freed before a trial."""

    def after_check(self) -> None:
        """The rule for the loss's weight may have changed."""

    def begin(self, *, is_split: bool) -> None:
        raise NotImplementedError

    def run(self, micro_batch: MicroBatch, recording: Recording, *, counts: bool = True) -> set[Hashable]:
        """Gives the form of its loss. A pass that ``counts`` for nothing only keeps this rank in step."""
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError

    def keep(self, returned: dict[str, Any] | None) -> Any:
        """Gives what the step would have for the whole batch. ``returned`` is joined from its micro-batches."""
        raise NotImplementedError
