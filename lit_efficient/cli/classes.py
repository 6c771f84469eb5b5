"""Find the class that a config names, and tell a wrong name from a module that fails to import."""

import sys
from collections.abc import Iterator
from importlib import import_module
from pkgutil import iter_modules

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy

import lit_efficient
from lit_efficient.compat import packages
from lit_efficient.core.errors import suggestion


class UnknownClassError(ValueError):
    def __init__(self, name: str, advice: str) -> None:
        super().__init__(f"unknown class {name!r}.{advice}")


class OtherPackageError(BaseException):
    """The config names a class that is built on ``pytorch_lightning``. Not an ``Exception``, which parsing swallows."""


def preferred_path(base: type, name: str) -> str | None:
    """Return the path of our class or torch's optimizer called ``name``, whatever namesakes are imported."""
    if name in getattr(lit_efficient, "__all__", ()) and _derives(getattr(lit_efficient, name), base):
        return f"lit_efficient.{name}"
    if base is torch.optim.Optimizer and isinstance(getattr(torch.optim, name, None), type):
        return f"torch.optim.{name}"
    return None


def unknown_short_name(bases: tuple[type, ...], name: str) -> UnknownClassError:
    ours = getattr(lit_efficient, name) if name in lit_efficient.__all__ else object
    for kind, key in ((Callback, "callbacks"), (Precision, "plugins"), (Strategy, "strategy")):
        if issubclass(ours, kind):
            return UnknownClassError(name, f" It belongs under `trainer.{key}`.")
    known = {subclass.__name__ for base in bases for subclass in _subclasses(base)}
    return UnknownClassError(name, suggestion(name, known) or " Write a class of your own as module.ClassName.")


def imported_path(path: str) -> str:
    """Import the class at ``path`` and return the path to save. An error inside its module passes through."""
    if path.endswith((".yaml", ".yml", ".json")):
        raise UnknownClassError(path, " If it is meant as a config, there is no such file.")
    if not all(part.isidentifier() for part in path.split(".")):
        raise UnknownClassError(path, " Write it as module.ClassName, with dots between folders and no .py.")
    module_name, _, name = path.rpartition(".")
    try:
        owner = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        package_name, _, missing = str(error.name).rpartition(".")
        package = sys.modules.get(package_name)
        if error.name == module_name and hasattr(package, missing):
            return path  # A class inside a class.
        nearby = [module.name for module in iter_modules(getattr(package, "__path__", []) if package else ["."])]
        advice = f" No module {error.name!r} is in the current folder or installed.{suggestion(missing, nearby)}"
        raise UnknownClassError(path, advice) from None
    if not hasattr(owner, name):
        classes = [key for key, value in vars(owner).items() if isinstance(value, type)]
        raise UnknownClassError(path, f" {module_name} has no {name!r}.{suggestion(name, classes)}")
    return f"lit_efficient.{name}" if getattr(lit_efficient, name, None) is getattr(owner, name) else path


def _derives(kind: type, base: type) -> bool:
    return base in kind.__mro__ or base in map(packages.standalone, packages.lightning_bases(kind))


def _subclasses(base: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base) if isinstance(base, type) else []
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)
