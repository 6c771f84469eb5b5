"""Lightning comes as two packages with the same code and different classes. This library serves both.

The code imports from ``lightning.pytorch``, and gets here what stands for the same in ``pytorch_lightning``.
"""

import logging
import sys
from abc import ABCMeta
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeGuard, TypeVar

from lightning_utilities.core import rank_zero

Thing = TypeVar("Thing")

_STANDALONE = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
NAMES = frozenset({"lightning", *_STANDALONE.values()})


def _import_both() -> None:
    """The package that is imported last takes over the messages of both, so the user's gets them back."""
    shared = ("log", "rank_zero_deprecation_category") if NAMES & sys.modules.keys() else ()
    users = {name: value for name, value in vars(rank_zero).items() if name in shared}
    for name in ("pytorch_lightning", "lightning.pytorch"):
        import_module(name)
    vars(rank_zero).update(users)
    standalone = logging.getLogger("pytorch_lightning.utilities.rank_zero")
    # Its default level is INFO, so only a higher one is a wish of the user's.
    rank_zero.log.addFilter(lambda record: standalone.isEnabledFor(max(record.levelno, logging.INFO)))


_import_both()


def is_standalone(thing: object) -> bool:
    """Whether an object or a class is built on ``pytorch_lightning`` alone."""
    packages = {_package_of(each) for each in (thing if isinstance(thing, type) else type(thing)).__mro__}
    return "pytorch_lightning" in packages and "lightning" not in packages


def standalone(thing: Thing) -> Thing:
    """The class or function of this name in ``pytorch_lightning``; itself where that is too old to have one."""
    return _standalone(thing)


@cache
def _standalone(thing: Any) -> Any:
    module = thing.__module__
    for unified, name in _STANDALONE.items():
        module = module.replace(unified, name)
    return getattr(import_module(module), thing.__name__) if find_spec(module) else thing


def lightning_bases(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if _package_of(each) in NAMES]


def twin(thing: Thing, like: object) -> Thing:
    """A class or function in the package that ``like`` is built on."""
    return standalone(thing) if is_standalone(like) else thing


def both(*kinds: type[Thing]) -> tuple[type[Thing], ...]:
    return (*kinds, *map(standalone, kinds))


def is_a(value: object, *kinds: type[Thing]) -> TypeGuard[Thing]:
    return isinstance(value, both(*kinds))


class _Rebased(ABCMeta):
    def mro(cls) -> list[type]:
        base = cls.__bases__[0].__mro__
        replaced = {*base, *lightning_bases(kind := as_written(cls))}
        return [cls, *(each for each in kind.__mro__ if each not in replaced), *base]


@cache
def rebased(kind: type, base: type) -> Any:
    """A subclass of ``kind`` in which ``base`` takes the place of the Lightning class that it was written on."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_written_as": kind}
    return _Rebased(kind.__name__, (base,), names)


def in_standalone(kind: Any) -> Any:
    """``kind`` as if it had been written on ``pytorch_lightning``."""
    return rebased(kind, standalone(lightning_bases(kind)[0]))


def in_package_of(like: object, kind: type[Thing]) -> type[Thing]:
    return in_standalone(kind) if is_standalone(like) else kind


def as_written(kind: type) -> Any:
    return vars(kind).get("_written_as", kind)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
