"""What running out of memory has taught about the size of micro-batches, and when to try larger ones again."""

import math

TRIES_AT_SMALLEST = 3
"""A shortage may pass, so a micro-batch that cannot shrink is tried this often before the run ends."""

_FIRST_PATIENCE = 2
_MOST_PATIENCE = 4096


class MemoryLimit:
    """A bound on rows × extent. It doubles back after a while, and waits longer each time that fails."""

    def __init__(self) -> None:
        self.cells = math.inf
        self._patience = _FIRST_PATIENCE
        self._wait = 0
        self._is_testing = False

    def lower(self, rows: int, extent: int) -> None:
        """A micro-batch of this size failed."""
        if self._is_testing:
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
        self._is_testing, self._wait = False, self._patience
        self.cells = min(self.cells, -(-rows // 2) * extent)

    def after_batch(self, cells: int) -> None:
        """A batch of ``cells`` in all has run."""
        self._wait -= 1
        if self._wait < 0 and self.cells < math.inf:
            if cells <= self.cells:
                self.lift()
            else:
                self.cells, self._is_testing = 2 * self.cells, True

    def lift(self) -> None:
        self.cells, self._is_testing = math.inf, False
