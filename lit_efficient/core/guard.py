"""What one call of a step takes for granted, and the device confirms while it goes on working."""

from collections.abc import Callable, Hashable, Mapping

from torch import Tensor

from lit_efficient.core.devices import read_later


class Guard:
    """Collects the signs that a step is not the plain step. It never raises, so that ranks stay in step."""

    def __init__(self) -> None:
        self.counts: Callable[[], Mapping[Hashable, int]] | None = None
        """Set where the step can be done again, and so may guess: counts of the batch's entries, from the host."""
        self._flags: list[tuple[Callable[[], bool], str]] = []
        self._guesses: list[tuple[Callable[[], bool], Callable[[], None]]] = []

    def trip(self, reason: str) -> None:
        self._flags.append((lambda: True, reason))

    def watch(self, flag: Tensor, reason: str) -> None:
        self._flags.append((read_later(flag), reason))

    def why_tripped(self) -> str | None:
        return next((reason for read, reason in self._flags if read()), None)

    def note_guess(self, is_wrong: Tensor, retract: Callable[[], None]) -> None:
        """The host has guessed at a value in order not to wait for it. ``retract`` keeps it from guessing so again."""
        self._guesses.append((read_later(is_wrong), retract))

    def has_guessed_wrong(self) -> bool:
        wrong = [retract for read, retract in self._guesses if read()]
        for retract in wrong:
            retract()
        return bool(wrong)


running: list[Guard] = []
"""That of the real step that an executor runs."""
