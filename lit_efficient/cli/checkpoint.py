"""Find and read the checkpoint to start from, and fill the settings that the user left out from it."""

import inspect
import logging
import pickle
import re
import zipfile
from pkgutil import resolve_name
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_efficient.cli.internals import find_checkpoint
from lit_efficient.cli.parser import Parser, nearest_file
from lit_efficient.cli.resume import is_plain, plain, stored_record
from lit_efficient.compat import packages
from lit_efficient.core.errors import SettingsError

_SHARDED_MARKERS = ("meta.pt", "latest")  # Written by FSDP and by DeepSpeed.


def locate(given: Namespace, subcommand: str, kind: type[Trainer]) -> str | None:
    """Return the path that ``ckpt_path`` stands for. The model's settings depend on it, so no model exists yet."""
    if not given.get("ckpt_path"):
        return None
    path = str(given["ckpt_path"])
    if path not in ("last", "best", "hpc"):
        return path
    try:
        found = find_checkpoint(_checkpointing_trainer(given, kind), subcommand, path)
    except ValueError as error:
        raise SettingsError(f"ckpt_path: {path!r} names no checkpoint here. Give the file's path. {error}") from None
    if found is None and subcommand != "fit":  # For `fit` it means "resume if there is something to resume".
        raise SettingsError(
            "ckpt_path: there is no last checkpoint. Give the file's path, or train with a ModelCheckpoint that has "
            "a dirpath and save_last."
        )
    return found


def _checkpointing_trainer(given: Namespace, kind: type[Trainer]) -> Trainer:
    """Build a Trainer from only the settings that decide where checkpoints go."""
    settings = {key: given[f"trainer.{key}"] for key in ("logger", "default_root_dir") if f"trainer.{key}" in given}
    callbacks = given.get("trainer.callbacks") or []
    settings["callbacks"] = [
        entry
        for entry in (callbacks if isinstance(callbacks, list) else [callbacks])
        if isinstance(entry, Namespace)
        and packages.twin(Checkpoint, kind) in getattr(resolve_name(entry["class_path"]), "__mro__", ())
    ]
    parser = packages.in_package_of(kind, Parser)()
    parser.add_lightning_class_args(kind, "trainer")
    built = parser.instantiate_classes(parser.parse_object({"trainer": settings}))
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # The real Trainer prints the greeting.
    try:
        return kind(accelerator="cpu", **{key: built["trainer"][key] for key in settings})
    finally:
        logging.disable(silenced)


def read_settings(path: str, subcommand: str) -> dict[str, dict[str, Any]]:
    """Return the arguments that the checkpoint remembers, by section of the config."""
    filesystem = get_filesystem(path)
    if path.startswith("registry") and not filesystem.exists(path):
        return {}  # Lightning downloads it.
    if filesystem.isdir(path) and any(filesystem.exists(f"{path}/{marker}") for marker in _SHARDED_MARKERS):
        return {}  # Sharded: only its strategy can read it.
    checkpoint = read(path)
    if subcommand == "fit" and "lr_schedulers" not in checkpoint:
        raise SettingsError(f"ckpt_path: {path} holds only weights (save_weights_only), so training cannot resume.")
    settings = dict(stored_record(checkpoint).get("settings", {}))
    hyperparameters = checkpoint.get("hyper_parameters", {})
    settings["model"] = settings.get("model", {}) | {k: v for k, v in hyperparameters.items() if is_plain(v)}
    return settings


def read(path: str) -> dict[str, Any]:
    """Return the Trainer's checkpoint in the file ``path``."""
    filesystem = get_filesystem(path)
    if not filesystem.exists(path):
        raise SettingsError(f"ckpt_path: the checkpoint {path} does not exist.{nearest_file(path)}")
    if filesystem.isdir(path):
        raise SettingsError(f"ckpt_path: {path} is a folder. Name one of the checkpoints in it.")
    checkpoint = _load(path)
    if not isinstance(checkpoint, dict) or not {"state_dict", "pytorch-lightning_version"} <= checkpoint.keys():
        raise SettingsError(f"ckpt_path: {path} was not saved by a Lightning Trainer.")
    return checkpoint


def _load(path: str) -> Any:
    try:
        if zipfile.is_zipfile(path):  # Mapped, so the weights are not read twice.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        with get_filesystem(path).open(path, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can make the unpickler raise nearly anything.
        refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL ([\w.]+)", str(error))
        if refused:
            raise SettingsError(
                f"ckpt_path: {path} holds a pickled {refused[1]}, and loading it could run code. Checkpoints are "
                "always read with weights_only. If you trust the file, allow that class with "
                "torch.serialization.add_safe_globals in your model's module."
            ) from None
        cause = error.strerror if isinstance(error, PermissionError) else "it is damaged, or not a checkpoint"
        raise SettingsError(f"ckpt_path: cannot read {path}: {cause}.") from None


def fill_in(section: Namespace, remembered: dict[str, Any]) -> dict[str, Any]:
    """Add the arguments that a class's ``section`` leaves out, and return those that it gives another value."""
    given = section.get("init_args") or Namespace()
    changed: dict[str, Any] = {}
    target = resolve_name(section["class_path"])
    accepted = _parameters(target)
    takes_any_keyword = inspect.getfullargspec(target).varkw is not None
    for name, old in remembered.items():
        if name not in accepted:
            if takes_any_keyword and not name.startswith("_"):
                section["dict_kwargs"] = {name: old, **(section.get("dict_kwargs") or {})}
            continue
        new = given.get(name)
        if name not in given:
            section[f"init_args.{name}"] = old
        elif isinstance(new, Namespace) and isinstance(old, dict) and new.get("class_path") == old.get("class_path"):
            if "class_path" in new:
                changed |= fill_in(new, old.get("init_args", {}))
        elif is_plain(new) and plain(new) != plain(old):
            changed[name] = new
    return changed


def _parameters(target: Any) -> set[str]:
    """Hyperparameters may hold more than the class takes: it may have changed, or saved values of its own."""
    parser = Parser()
    add_arguments = parser.add_class_arguments if isinstance(target, type) else parser.add_function_arguments
    return {name.partition(".")[0] for name in add_arguments(target, fail_untyped=False)}
