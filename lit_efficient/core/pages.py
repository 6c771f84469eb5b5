"""Self-contained pages and their figures, in which whatever a user has named stays text."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
from lightning.fabric.utilities.cloud_io import get_filesystem

from lit_efficient.core.errors import SettingsError
from lit_efficient.core.extras import require
from lit_efficient.core.log import printable, warn
from lit_efficient.core.saving import free_name


def page(title: str, **parts: Any) -> str:
    """A document that needs no other file, and may load or run nothing. ``page.html`` shows which parts it takes."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, finalize=_printable)
    return templates.get_template("page.html").render(title=title, **parts)


def _printable(value: object) -> object:
    return printable(value) if type(value) is str else value


class Plots:
    """Draws with matplotlib, apart from ``pyplot`` and the user's own settings."""

    def __init__(self, draw: Callable[["Plots"], None], needed_by: str) -> None:
        self.images: list[tuple[str, str]] = []
        self.notes: list[str] = []
        try:
            self._figure = require("matplotlib.figure", needed_by=needed_by).Figure
            self._style = require("matplotlib.style", needed_by=needed_by)
        except SettingsError as missing:
            warn(str(missing))
            self.notes.append(str(missing))
        else:
            draw(self)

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
        self.images.append((title, base64.b64encode(svg.getvalue()).decode()))


def save(document: str, folder: str, stem: str) -> str:
    """Write a page beside any earlier one, and return its path."""
    files = get_filesystem(folder)
    files.makedirs(folder, exist_ok=True)
    path = f"{folder}/{free_name(folder, stem, '.html')}"
    files.pipe_file(path, document.encode())
    return path
