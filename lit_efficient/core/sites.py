"""Tells the user's code from that of libraries, and finds its lines for messages."""

import linecache
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from lit_efficient.compat import packages

_FRAMEWORKS = packages.NAMES | {"lit_efficient", "lightning_utilities", "torchmetrics", "deepspeed"}
_LIBRARIES = _FRAMEWORKS | {"torch", "transformers", "peft", "torchao", "bitsandbytes"}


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
    """Whether any of these hooks comes from the user's code, and not from one of the known libraries."""
    modules = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return any(name.partition(".")[0] not in _LIBRARIES for name in modules)


def caller(frame: FrameType | None) -> FrameType | None:
    """The code that asked torch for an operation, unless that is the framework around the step."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_handed_on = frame.f_code.co_name in ("__torch_function__", "_call_impl")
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
        is_handed_on = each.f_code.co_name.startswith("__torch_") or name.partition(".")[0] == "torch"
        if only_directly and not is_handed_on:
            break
    return None


def users_line_in(error: BaseException) -> Site | None:
    lines = reversed(list(traceback.walk_tb(error.__traceback__)))
    own = (Site(at.f_code.co_filename, line) for at, line in lines if not is_library(at.f_globals.get("__name__")))
    return next(own, None)
