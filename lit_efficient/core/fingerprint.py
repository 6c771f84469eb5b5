"""Notices that a block has changed since it was checked, and remembers what each check has shown.

A check holds for the block's modes, flags, numbers and hooks as they were. Each call compares those, which is cheap
because it mostly compares identities, and a block that has changed is checked again before it is relied on.
"""

import operator
from collections.abc import Callable, Hashable
from itertools import chain
from types import FunctionType
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import sites
from lit_efficient.core.blocks import FEED_FORWARD_METHODS
from lit_efficient.core.probe import Probe
from lit_efficient.core.tables import ATOMS, SHORT_CONTAINER, Tables

Finding = TypeVar("Finding")

_FIRST_CHECKS, _CALLS_FOR_ANOTHER_CHECK, _MOST_FAILURES = 16, 256, 6
# Handlers are bound in front of these methods when they are first needed. A classifier of transformers notes its
# `problem_type` after its first call, in the config that its blocks share.
_IRRELEVANT = ("forward", *FEED_FORWARD_METHODS, "problem_type")
_UNCHECKED = "it keeps changing, so not all of its states were checked"


class Fingerprint:
    """A snapshot of what decides a block's work, apart from its tensors' values. ``key`` changes when that does."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._read()

    def refresh(self) -> None:
        now = list(chain.from_iterable(self._views))
        is_same = len(now) == len(self._values) and all(map(operator.is_, now, self._values))
        if not is_same or [each.requires_grad for each in self.weights] != self._trained:
            self._read()

    def _read(self) -> None:
        self.layers = private.layers_of(self._block)
        self.weights: list[Tensor] = [*private.weights_of(self._block)]
        self.tensors = [*self.weights, *self._block.buffers()]
        self.probe = Probe(self.tensors)
        self.attributes = {
            layer: vars(layer) | {"_parameters": dict(private.weight_table(layer))} for layer in self.layers
        }
        """Of each layer as they are now, for a later call that has to do what one now would."""
        self.hooks = private.call_hooks(self.layers[1:]) if len(self.layers) > 1 else []
        """Of the layers inside it."""
        self.has_users_hooks = sites.are_users(self.hooks)
        tables = [*(table for _, _, table in Tables(self.layers).short), *private.global_hook_tables()]
        self._views = [table.values() if isinstance(table, dict) else table for table in tables]
        self._values = list(chain.from_iterable(self._views))
        self._trained = [each.requires_grad for each in self.weights]
        own = {id(each) for each in private.hook_tables([self._block])}  # these hooks run outside the checked call
        entries = (
            table.items() if isinstance(table, dict) else enumerate(table) for table in tables if id(table) not in own
        )
        summary = [(key, _summary(value)) for key, value in chain.from_iterable(entries) if key not in _IRRELEVANT]
        self.key = hash((*summary, *self._trained, len(self.hooks)))


class Findings(Generic[Finding]):
    """Caches one technique's checks of one block, by the block's fingerprint and the form of its call.

    A finding that is a string is the reason why the technique cannot act there.
    """

    def __init__(self, block: nn.Module) -> None:
        self.fingerprint = Fingerprint(block)
        self._known: dict[Hashable, Finding | str] = {}
        self._calls = self._checks = 0
        self._failures: list[str] = []

    def get(self, form: Hashable, check: Callable[[], Finding | str]) -> Finding | str:
        """Return the finding for this state and ``form``. ``check`` runs for a new one, within a cap on checks."""
        self.fingerprint.refresh()
        self._calls += 1
        self._last = self.fingerprint.key, form
        if self._last not in self._known:
            if len(self._failures) >= _MOST_FAILURES:
                return self._failures[-1]
            if self._checks >= _FIRST_CHECKS + self._calls // _CALLS_FOR_ANOTHER_CHECK:
                return _UNCHECKED
            self._checks += 1
            found = self._known[self._last] = check()
            self._failures = [*self._failures, found] if isinstance(found, str) else []
        return self._known[self._last]

    def overrule(self, finding: Finding | str) -> None:
        """Replace what ``get`` has just given, since a real call has shown more than the check."""
        self._known[self._last] = finding


def _summary(value: Any) -> Any:
    if type(value) in ATOMS:
        return value if value == value else "nan"
    if type(value) is FunctionType:
        return value.__code__
    return tuple(map(_summary, value)) if type(value) is tuple and len(value) <= SHORT_CONTAINER else type(value)
