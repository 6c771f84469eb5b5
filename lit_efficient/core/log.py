"""What the library tells the user: log lines, warnings and tables."""

import io
import logging
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_only
from rich import box
from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_NARROWEST, _WIDTH, _UNWRAPPED_WIDTH = 40, 100, 1000
_SECONDS_BETWEEN_SIGNS = 10
_warned: dict[Any, Any] = {}
_waits: list[threading.Event] = []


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
def detail(message: str) -> None:
    _logger.debug(printable(message))


@rank_zero_only
def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warn_on_every_rank(message, category)


def warn_on_every_rank(message: str, category: type[Warning] = UserWarning) -> None:
    # With a file's name in it, Python would print a line of this module below the message.
    warnings.warn_explicit(printable(message), category, "lit_efficient", 0, __name__, _warned)


@contextmanager
def progress(what: str) -> Iterator[None]:
    """Says now and then that the work inside is still going on. Of nested ones, only the innermost speaks."""
    start, done = time.time(), threading.Event()

    def tell() -> None:
        while not done.wait(_SECONDS_BETWEEN_SIGNS):
            if _waits[-1:] == [done]:
                info(f"lit_efficient: {time.time() - start:.0f} s into {what}.")

    _waits.append(done)
    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        _waits.remove(done)


def width() -> int:
    return min(_WIDTH, max(_NARROWEST, shutil.get_terminal_size().columns)) if sys.stderr.isatty() else _WIDTH


def table(rows: Iterable[Sequence[str | Bar]], header: Sequence[str], *, wraps: bool = True) -> str:
    columns = (Column(Text(printable(name)), overflow="fold") for name in header)
    layout = Table(*columns, box=box.SIMPLE_HEAD, safe_box=True, show_edge=False)
    for row in rows:
        layout.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    page = io.StringIO()
    Console(file=page, width=width() if wraps else _UNWRAPPED_WIDTH, color_system=None, force_jupyter=False).print(
        layout
    )
    return "\n" + "\n".join(line.rstrip() for line in page.getvalue().splitlines())
