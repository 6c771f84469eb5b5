"""Self-contained pages and their figures, in which whatever a user has named stays text."""

import base64
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lit_efficient.core.extras import require
from lit_efficient.core.log import printable

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 70rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: .2rem } h2 { font-size: 1.1rem; margin: 1.2rem 0 .4rem }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); gap: 0 1.5rem }
@media (min-width: 64rem) { .facts { grid-template-columns: 3fr 5fr 2.7fr } }
table { border-collapse: collapse; width: 100% } img { width: 100%; margin-top: 1rem }
th, td { text-align: left; vertical-align: top; padding: .15rem .6rem .15rem 0; border-bottom: 1px solid #e3e7ec;
  overflow-wrap: break-word }
pre { background: #f3f5f8; padding: .6rem; overflow-x: auto; font-size: 13px; margin: 1.2rem 0 0 }
p { margin: .3rem 0 }
"""


@dataclass(frozen=True)
class Html:
    """Markup. Every plain string that goes into it is escaped."""

    markup: str


def tag(name: str, *content: "Html | str", css_class: str = "") -> Html:
    inside = "".join(part.markup if isinstance(part, Html) else escape(printable(part)) for part in content)
    opening = f'{name} class="{css_class}"' if css_class else name
    return Html(f"<{opening}>{inside}</{name}>")


def html_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> Html:
    lines = [tag("tr", *(tag("th", cell) for cell in header))] if header else []
    return tag("table", *lines, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def page(title: str, *body: Html) -> str:
    """A document that needs no other file, and may load or run nothing."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """
        """style-src 'unsafe-inline'">"""
        f"{tag('title', title).markup}<style>{_STYLE}</style></head>{tag('body', tag('h1', title), *body).markup}"
        "</html>\n"
    )


class Plots:
    """Draws with matplotlib, apart from ``pyplot`` and the user's own settings. Raises if it is not installed."""

    def __init__(self, needed_by: str) -> None:
        self._figure = require("matplotlib.figure", needed_by=needed_by).Figure
        self._style = require("matplotlib.style", needed_by=needed_by)
        self.images: list[Html] = []

    @contextmanager
    def axes(self, title: str, x_label: str, y_label: str = "") -> Iterator[Any]:
        # Text stays text in the SVG: the browser has the fonts, and `$` in a name is no formula.
        settings = {"svg.fonttype": "none", "text.parse_math": False, "axes.spines.top": False, "font.size": 9}
        with self._style.context(["default", settings]), warnings.catch_warnings(action="ignore"):
            figure = self._figure(figsize=(5.6, 2.5), layout="constrained")
            axes = figure.subplots()
            axes.set(title=printable(title), xlabel=printable(x_label), ylabel=printable(y_label))
            axes.spines.right.set_visible(False)
            yield axes
            figure.savefig(svg := io.BytesIO(), format="svg")
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
        self.images.append(Html(f'<img alt="{escape(printable(title))}" src="{source}">'))


def free_name(folder: str, stem: str, suffix: str = "") -> str:
    """``stem``, or ``stem-1`` and so on if that is taken in ``folder``, which may be remote."""
    names = (f"{stem}-{number}{suffix}" if number else stem + suffix for number in itertools.count())
    return next(name for name in names if not get_filesystem(folder).exists(f"{folder}/{name}"))


def save(document: str, folder: str, stem: str) -> str:
    """Write a page beside any earlier one, and return its path."""
    files = get_filesystem(folder)
    files.makedirs(folder, exist_ok=True)
    path = f"{folder}/{free_name(folder, stem, '.html')}"
    files.pipe_file(path, document.encode())
    return path


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= (2 * size if size > 1 else 1):
            return f"{seconds / size:.1f} {unit}"
    return f"{figure(1000 * seconds)} ms"


def figure(value: float) -> str:
    """Three digits, or all of those before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
