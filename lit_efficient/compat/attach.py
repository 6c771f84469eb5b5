"""Attaches to live objects (strategy, module, optimizer) and detaches again, in reverse order."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

_ABSENT = object()


class Attachments(ExitStack):
    """Replacements on single instances, never on classes. ``close()`` or leaving the ``with`` block undoes them."""

    def set(self, owner: object, name: str, value: Any) -> None:
        """Give ``owner.name`` another value until the attachments close."""
        if isinstance(getattr(type(owner), name, None), property):
            self.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        else:
            self.callback(_put_back, owner, name, vars(owner).get(name, _ABSENT))
            vars(owner)[name] = value

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of the method ``owner.name`` to ``wrapper(original, *args, **kwargs)``."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))

    def replace_references(self, function: Callable[..., Any], stand_in: Any, owners: Iterable[object]) -> None:
        """Put ``stand_in`` wherever ``owners``, or modules outside torch and this package, hold ``function``."""
        imported = [
            each
            for name, each in list(sys.modules.items())
            if type(each) is ModuleType and name.partition(".")[0] not in ("torch", "lit_efficient")
        ]
        for owner in (*owners, *imported):
            for name in [name for name, value in vars(owner).copy().items() if value is function]:
                self.set(owner, name, stand_in)


def _put_back(owner: object, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
