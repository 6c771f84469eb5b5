"""Tells the user's code from libraries', and notes which lines of it branch on a tensor's value."""

import ast
import linecache
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from lit_efficient.core import packages

_FRAMEWORKS = packages.NAMES | {"lit_efficient", "lightning_utilities", "torchmetrics", "deepspeed"}
_LIBRARIES = _FRAMEWORKS | {"torch", "transformers", "peft", "torchao", "bitsandbytes"}
# These branch only to skip work, such as a mask that hides nothing.
_SHORTCUTS = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils", "transformers.generation")


class Site(NamedTuple):
    file: str
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> "Site":
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{Path(self.file).name}:{self.line}" + f" `{text}`" * bool(text)


@cache
def is_library(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names or package.startswith("namedtuple_")


def are_users(hooks: Iterable[Callable[..., Any]]) -> bool:
    """Whether any of them is not a framework's."""
    modules = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return any(name.partition(".")[0] not in _LIBRARIES for name in modules)


def caller(frame: FrameType | None) -> FrameType | None:
    """The code that asked torch for an operation, unless that is the framework around the step."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_handed_on = frame.f_code.co_name in ("__torch_function__", "_noted_bool", "_call_impl")
        if not (is_handed_on or package == "torch"):
            return None if package in _FRAMEWORKS else frame
        frame = frame.f_back
    return None


def users_line(frame: FrameType | None, *, only_directly: bool = False) -> Site | None:
    """The innermost line of the stack that is not a library's; ``only_directly``, with none but torch's within it."""
    for each, _ in traceback.walk_stack(frame):
        name = each.f_globals.get("__name__", "")
        if not is_library(name):
            return Site.of(each)
        is_handed_on = each.f_code.co_name.startswith(("__torch_", "_noted")) or name.partition(".")[0] == "torch"
        if only_directly and not is_handed_on:
            break
    return None


def users_line_in(error: BaseException) -> Site | None:
    lines = reversed(list(traceback.walk_tb(error.__traceback__)))
    own = (Site(at.f_code.co_filename, line) for at, line in lines if not is_library(at.f_globals.get("__name__")))
    return next(own, None)


def names_behind(error: BaseException) -> set[str]:
    """If the user's code has raised ``error`` itself: the names in the conditions that led there, and under them."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [
        Site(frame.f_code.co_filename, line)
        for frame, line in frames
        if not is_library(frame.f_globals.get("__name__"))
    ]
    if not own or own[-1].line != frames[-1][1] or "raise " not in str(own[-1]):
        return set()
    around = [
        [
            node
            for node in ast.walk(_syntax_of(file))
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        for file, line in own
    ]
    guards: list[ast.stmt] = [node for nodes in around for node in nodes if isinstance(node, ast.If)]
    # A function that always raises is all about that.
    guards += [] if set(guards) & set(around[-1]) else around[-1][-2:]
    return {getattr(node, "id", None) or getattr(node, "attr", "") for guard in guards for node in ast.walk(guard)}


@cache
def _syntax_of(file: str) -> ast.AST:
    with suppress(SyntaxError):  # a notebook's magics
        return ast.parse("".join(linecache.getlines(file)))
    return ast.parse("")


Branches = set[tuple[Site, bool]]
_listeners: list[tuple[int, Branches]] = []


@contextmanager
def noting_branches(branches: Branches) -> Iterator[Branches]:
    """A torch function mode would slow every operation of the layers, so the one method is replaced instead."""
    _listeners.append((threading.get_ident(), branches))
    Tensor.__bool__ = _noted_bool  # type: ignore[method-assign, assignment]
    try:
        yield branches
    finally:
        _listeners.pop()
        if not _listeners:
            del Tensor.__bool__


def differing(calls: Iterable[Branches]) -> set[Site]:
    """The lines at which some of the calls went another way than the others."""
    calls = list(calls)
    return {site for site, _ in set.union(*calls) - set.intersection(*calls)} if calls else set()


def _noted_bool(self: Tensor) -> bool:
    outcome, frame = super(Tensor, self).__bool__(), sys._getframe(1)
    name = frame.f_globals.get("__name__", "")
    if name.partition(".")[0] not in (*_FRAMEWORKS, "torch") and not name.startswith(_SHORTCUTS):
        for thread, branches in _listeners[-1:]:
            if thread == threading.get_ident():
                branches.add((Site.of(frame), outcome))
    return outcome
