"""Every use that the command makes of a private API of jsonargparse or Lightning."""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pkgutil import resolve_name
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lit_efficient.cli.classes import (
    OtherPackageError,
    UnknownClassError,
    imported_path,
    preferred_path,
    unknown_short_name,
)
from lit_efficient.compat import packages, private
from lit_efficient.compat.attach import Attachments


class _Loader(private.find("jsonargparse._loaders_dumpers", "get_yaml_default_loader", lambda: yaml.SafeLoader)()):  # type: ignore[misc]
    """PyYAML raises any error for a value such as ``0x_`` or ``!!int x``, but jsonargparse expects YAML errors."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            kind = node.tag.rpartition(":")[2]
            raise yaml.YAMLError(f"{node.value!r:.40} is no valid {kind}. If it is text, put it in quotes.") from None


def parse_unchecked(parser: ArgumentParser, arguments: list[str], **options: Any) -> Namespace:
    """Parse without asking for required settings, which a checkpoint may yet supply."""
    return parser.parse_args(arguments, _skip_validation=True, **options)


def find_checkpoint(trainer: Trainer, subcommand: str, alias: str) -> str | None:
    """Return the file that ``trainer`` would load for an alias such as ``last``."""
    path = trainer._checkpoint_connector._parse_ckpt_path(
        TrainerFn(subcommand), alias, model_provided=True, model_connected=True
    )
    return None if path is None else str(path)


@contextmanager
def resolving_classes(*, standalone: bool) -> Iterator[None]:
    """Look classes up our way, and let what a module raises on import surface as it was raised."""
    folder = os.getcwd()
    swallowed: list[Exception] = []

    def resolve(resolve_by_name: Any, base: Any, name: Any) -> str:
        if not isinstance(name, str):
            raise UnknownClassError(name, "")
        if "." not in name:
            bases = base if isinstance(base, tuple) else (base,)
            paths = (preferred_path(each, name) or resolve_by_name(each, name) for each in bases)
            if path := next((path for path in paths if "." in path), None):
                return path
            raise unknown_short_name(bases, name)
        try:
            with chdir(folder):  # jsonargparse has moved to the config's folder.
                path = imported_path(name)
        except UnknownClassError:
            raise
        except Exception as error:
            swallowed.append(error)
            raise
        with suppress(AttributeError):
            if not standalone and packages.is_standalone(resolve_name(path)):
                raise OtherPackageError
        return path

    with _replaced("resolve_class_path_by_name", resolve, swallowed):
        yield


@contextmanager
def building_classes() -> Iterator[None]:
    """Let what a constructor raises surface as it was raised, with the class's path as its last note."""
    swallowed: list[Exception] = []

    def adapt(original: Any, value: Any, serialize: bool, instantiate_classes: bool, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(value, serialize, instantiate_classes, *args, **kwargs)
        except Exception as error:
            if instantiate_classes and not swallowed:
                error.add_note(value["class_path"])
                swallowed.append(error)
            raise

    with _replaced("adapt_class_type", adapt, swallowed):
        yield


@contextmanager
def _replaced(name: str, replacement: Any, swallowed: list[Exception]) -> Iterator[None]:
    """Swap a function of jsonargparse, which turns any error into text while it tries each type of a union."""
    try:
        with Attachments() as attachments:
            if loaders := private.find("jsonargparse", "_loaders_dumpers"):
                attachments.set(loaders, "yaml_default_loader", _Loader)
            if hasattr(hints := private.find("jsonargparse", "_typehints"), name):  # else its own errors have to do
                attachments.wrap(hints, name, replacement)
            yield
        return
    except Exception:
        if not swallowed:
            raise
    raise swallowed[0]  # Outside the handler, so that the error keeps its own cause.
