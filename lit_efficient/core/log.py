"""What the library tells the user: log lines, warnings, and the table at the start of a run."""

import io
import logging
import shutil
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_only
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_UNWRAPPED_WIDTH = 1000
_warned: dict[Any, Any] = {}


class _FallbackHandler(logging.Handler):
    """Prints unless the user has set logging up. Looks stderr up late, because progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().hasHandlers():
            print(self.format(record), file=sys.stderr)


_logger = logging.getLogger("lit_efficient")
_logger.addHandler(_FallbackHandler())
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def printable(text: str) -> str:
    """Escape control characters, so that a name from the user's data cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def summary(error: BaseException) -> str:
    """One line that says what an exception was."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"


@rank_zero_only
def info(message: str) -> None:
    _logger.info(printable(message))


@rank_zero_only
def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warn_on_every_rank(message, category)


def warn_on_every_rank(message: str, category: type[Warning] = UserWarning) -> None:
    # With a file's name in it, Python would print a line of this module below the message.
    warnings.warn_explicit(printable(message), category, "lit_efficient", 0, __name__, _warned)


def rows_of(technique: object, lines: Iterable[tuple[str, str]]) -> list[tuple[str, str, str]]:
    """A technique's (subject, outcome) lines as rows of the table, with its name on the first."""
    return [("" if index else type(technique).__name__, *line) for index, line in enumerate(lines)]


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ("lit_efficient", "what", "outcome")) -> str:
    """Lay out rows, by default of (technique, subject, outcome); only a terminal gets wrapped lines."""
    columns = (Column(Text(printable(name)), overflow="fold") for name in header)
    layout = Table(*columns, box=box.SIMPLE_HEAD, safe_box=True, show_edge=False)
    for row in rows:
        layout.add_row(*(Text(printable(cell)) for cell in row))
    width = shutil.get_terminal_size().columns if sys.stderr.isatty() else _UNWRAPPED_WIDTH
    page = io.StringIO()
    Console(file=page, width=width, color_system=None, force_jupyter=False).print(layout)
    return "\n" + "\n".join(line.rstrip() for line in page.getvalue().splitlines())
