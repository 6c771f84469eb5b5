"""Prints the report near the start of a run: a summary of one screen, and a file with every technique's rows."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import Trainer

from lit_efficient.core import log
from lit_efficient.core.saving import free_name

_MOST_LINES, _MOST_LINES_OF_A_ROW = 12, 3
_INDENT = 12


class Row(NamedTuple):
    """A row of the report. A plain one goes to the file only, and the subclasses below also go on the screen."""

    subject: str
    outcome: str


class Gain(Row):
    """A part of the report's first line: ``outcome`` is the gain, and ``subject`` says how it was measured."""


class Applied(Row): ...


class GivenUp(Row): ...


class Checked(Row): ...


class NextStep(Row): ...


Rows = Sequence[tuple[object, tuple[str, str]]]
"""The rows of a report, each paired with the technique that gave it."""


def of(technique: object, rows: Iterable[tuple[str, str]]) -> list[tuple[object, tuple[str, str]]]:
    return [(technique, row) for row in rows]


def folder_of(trainer: Trainer) -> str | None:
    """Where this rank's files go, if the run keeps logs on a disk."""
    logger = trainer.logger if trainer.is_global_zero else None
    folder = logger and logger.log_dir
    return str(folder) if isinstance(folder, str | Path) and "://" not in str(folder) else None


def tell(rows: Rows, trainer: Trainer) -> None:
    groups = itertools.groupby(rows, key=lambda row: type(row[0]).__name__)
    cells = [("" if at else name, *cells_of(row)) for name, own in groups for at, (_, row) in enumerate(own)]
    details = log.table(cells, ("lit_efficient", "what", "outcome"), wraps=False)
    log.detail(details)
    log.info(_screen(rows, _saved(details, folder_of(trainer))))


def cells_of(row: tuple[str, str]) -> tuple[str, str]:
    if isinstance(row, Gain):
        return "gain", row.outcome + f" ({row.subject})" * bool(row.subject)
    return ("next", row.outcome) if isinstance(row, NextStep) else row


def _saved(details: str, folder: str | None) -> str | None:
    if folder is None:
        return None
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        file = Path(folder, free_name(folder, "report", ".txt"))
        file.write_text(details.lstrip("\n") + "\n", encoding="utf-8")
    except OSError:  # a full disk must not cost the run
        return None
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


def _screen(rows: Rows, file: str | None) -> str:
    def texts(kind: type[Row]) -> list[str]:
        found = (row for _, row in rows if type(row) is kind)
        return list(dict.fromkeys(f"{subject}: {outcome}" if subject else outcome for subject, outcome in found))

    gains = [row for _, row in reversed(rows) if isinstance(row, Gain)] or [Gain("", "what this run uses")]
    gain = Gain(gains[0].subject, "; ".join(each.outcome for each in gains))
    sections = {
        "basis": [gain.subject] * bool(gain.subject),
        "applied": list({f"{type(own).__name__}: {row.outcome}": 0 for own, row in rows if isinstance(row, Applied)}),
        "checked": texts(Checked)[-1:],
        "given up": texts(GivenUp),
        "next": texts(NextStep)[-1:],
    }
    head = textwrap.wrap(log.printable(f"lit_efficient: {gain.outcome}"), log.width(), subsequent_indent="  ")
    tail = [f"  {'details':<{_INDENT - 2}}{file}"] * (file is not None)
    body = _section_lines(sections, _MOST_LINES - len(head) - len(tail))
    return "\n".join(["", *head, *body, *tail])


def _section_lines(sections: dict[str, list[str]], most: int) -> list[str]:
    """Lay the sections out in ``most`` lines. If they are too long, "applied" is cut first, down to its names."""
    applied = sections["applied"]
    names = [", ".join(dict.fromkeys(text.partition(":")[0] for text in applied))] * bool(applied)
    for shown, each in ((applied, 2), (applied, 1), (names, 2)):
        lines = [
            line
            for label, texts in (sections | {"applied": shown}).items()
            for at, text in enumerate(texts)
            for line in _wrapped("" if at else label, text, each if label == "applied" else _MOST_LINES_OF_A_ROW)
        ]
        if len(lines) <= most:
            return lines
    last = [line for text in sections["next"] for line in _wrapped("next", text, 1)]
    return lines[: most - len(last)] + last


def _wrapped(label: str, text: str, most: int) -> list[str]:
    return textwrap.wrap(
        log.printable(text),
        log.width(),
        initial_indent=f"  {label}".ljust(_INDENT),
        subsequent_indent=" " * (_INDENT + 2),
        max_lines=most,
        placeholder=" …",
        break_on_hyphens=False,
    )
