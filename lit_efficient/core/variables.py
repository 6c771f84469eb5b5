"""Finds where the user's code can keep state outside the layers: globals, closures, and objects that it names.

It reads the names in that code, and so also finds what a branch will touch only in a later epoch.
"""

import dis
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from lit_efficient.core import private
from lit_efficient.core.sites import is_library

ABSENT = object()
ATOMS = frozenset({bool, int, float, str, type(None)})
OF_EVERY_LAYER = frozenset(vars(nn.Module()))
_STEPS = ("forward", "backward", "training_step", "validation_step", "test_step", "update", "compute")
_INSTALLED = ("site-packages", "dist-packages")
_BUILDS = re.compile("init|reset_param|load")
_MOST_ITEMS = 32


class Variable:
    """``owner[key]`` of a dictionary or a list, and else an attribute. ``name`` is what the code calls it."""

    __slots__ = ("_key", "_owner", "name")

    def __init__(self, owner: Any, key: Any, name: str = "") -> None:
        self._owner, self._key, self.name = owner, key, name or str(key)

    def get(self) -> Any:
        owner = self._owner
        try:
            return owner[self._key] if isinstance(owner, dict | list) else getattr(owner, self._key)
        except (LookupError, AttributeError, ValueError):
            return ABSENT

    def set(self, value: Any) -> None:
        owner, key = self._owner, self._key
        if value is self.get():
            return
        if isinstance(owner, dict | list):
            owner.__delitem__(key) if value is ABSENT else owner.__setitem__(key, value)
        else:
            delattr(owner, key) if value is ABSENT else setattr(owner, key, value)


def variables_of(
    layers: Iterable[nn.Module], neighbours: Iterable[object] = (), entries: Iterable[str] = _STEPS
) -> list[Variable]:
    """Those that the methods called ``entries`` and the layers' hooks name, and the code that those call.

    ``neighbours`` are objects that the code may reach through a library's.
    """
    layers = list(layers)
    search = _Search(layers, entries)
    for kind in set(map(type, layers)):
        search.visit(kind)
    for hook in private.call_hooks(layers):
        search.visit(hook)
    for attributes in map(vars, layers):
        for name in attributes.keys() - OF_EVERY_LAYER:
            if type(attributes[name]) not in ATOMS:
                search.visit(attributes[name])
    for neighbour in neighbours:
        search.visit(neighbour)
    return search.finish()


@cache
def names_in_class(kind: type) -> frozenset[str]:
    """The attributes and methods that a layer's code names, unless that code is a library's or builds the layer."""
    methods = (each for base in kind.__mro__ if not is_library(base.__module__) for each in vars(base).values())
    functions = (inspect.unwrap(getattr(each, "__func__", each)) for each in methods if callable(each))
    codes = (each.__code__ for each in functions if isinstance(each, FunctionType))
    return frozenset().union(*(_names_in(code)[0] for code in codes if not _BUILDS.search(code.co_name)))


def is_own(module_name: str | None, packages: frozenset[str] = frozenset()) -> bool:
    """Whether code is the user's. An installed package counts only if it is one of ``packages``."""
    return not is_library(module_name) and (_package(module_name) in packages or not _is_installed(module_name))


class _Search:
    def __init__(self, layers: list[nn.Module], entries: Iterable[str]) -> None:
        # What a tracker or a progress bar keeps has gone out already, and must not be put back.
        self._packages = frozenset(_package(type(layer).__module__) for layer in layers[:1])
        self._seen = set(map(id, layers))
        self._names = {"__call__", *entries}
        self._namespaces: list[tuple[Any, set[str]]] = []
        self._found: dict[tuple[int, str], Variable] = {}

    def visit(self, value: Any) -> None:
        if type(value) in ATOMS or isinstance(value, Tensor) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, FunctionType):
            self._read(value)
        elif isinstance(value, ModuleType):
            self._namespaces += [(value, set())] * is_own(value.__name__, self._packages)
        elif isinstance(value, type):
            own = [base for base in value.__mro__ if is_own(base.__module__, self._packages)]
            self._namespaces += [(base, set()) for base in own]
        elif isinstance(value, SimpleNamespace) or is_own(type(value).__module__, self._packages):
            self._namespaces.append((value, set()))
            self.visit(type(value))
        for part in _parts(value):
            self.visit(part)

    def finish(self) -> list[Variable]:
        while pending := [each for each in self._namespaces if len(each[1]) < len(self._names)]:
            for namespace, done in pending:
                new = self._names - done
                done |= new
                for name, owner in list(_attributes(namespace, new)):
                    self._add(owner, name, name)
        return list(self._found.values())

    def _read(self, function: FunctionType) -> None:
        if not is_own(function.__globals__.get("__name__"), self._packages):
            return
        code = function.__code__
        attributes, loaded, stored = _names_in(code)
        self._names |= attributes
        self._namespaces += [(function, set())] * bool(vars(function))
        for name in stored | (loaded & function.__globals__.keys()):
            self._add(function.__globals__, name, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(cell, "cell_contents", name)
        if any(type(each) not in ATOMS for each in function.__defaults__ or ()):
            self._add(function, "__defaults__", f"a default argument of {function.__name__}")

    def _add(self, owner: Any, key: str, name: str) -> None:
        variable = Variable(owner, key, name)
        value = vars(owner)[key] if isinstance(owner, type) else variable.get()
        is_code = isinstance(value, FunctionType | ModuleType | type | classmethod | staticmethod | property)
        if not (is_code or isinstance(value, MemberDescriptorType)):
            self._found.setdefault((id(owner), key), variable)
        self.visit(value)


def _parts(value: Any) -> Iterable[Any]:
    """What a wrapper calls, or a small container holds."""
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, FunctionType | classmethod | staticmethod):
        return [getattr(value, "__wrapped__", None)]
    if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        return list(value.values() if isinstance(value, dict) else value)
    return ()


def _attributes(namespace: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Each of ``names`` that it has, with the owner of its variable."""
    fields = getattr(namespace, "__dict__", {})
    kind: Any = type(namespace)
    yield from ((name, namespace if isinstance(namespace, type) else fields) for name in names & fields.keys())
    if not isinstance(namespace, type | ModuleType | FunctionType | CellType):
        yield from ((slot.__name__, namespace) for slot in slots_of(kind) if slot.__name__ in names)


@cache
def slots_of(kind: type) -> list[MemberDescriptorType]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) or base is defaultdict]
    return [each for base in bases for each in vars(base).values() if isinstance(each, MemberDescriptorType)]


@cache
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """Of attributes, of the globals that it reads, and of those that it assigns."""
    instructions = list(dis.get_instructions(code))
    own = [
        frozenset(each.argval for each in instructions if each.opname.endswith(endings))
        for endings in (("_ATTR", "_METHOD"), ("LOAD_GLOBAL",), ("STORE_GLOBAL",))
    ]
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    attributes, loaded, stored = (frozenset().union(*sets) for sets in zip(own, *inner, strict=True))
    return attributes, loaded, stored


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


@cache
def _is_installed(module_name: str | None) -> bool:
    file = getattr(sys.modules.get(_package(module_name)), "__file__", None) or ""
    return any(folder in file for folder in _INSTALLED)
