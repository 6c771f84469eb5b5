"""Remembers the host's original of each tensor of a batch, so that reading it does not wait for the device."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_efficient.compat import packages, private
from lit_efficient.core import tree
from lit_efficient.core.devices import is_synchronous
from lit_efficient.core.technique import Run

_originals = WeakIdKeyDictionary()


def own_hook(run: Run, *names: str) -> str | None:
    """The first of these data hooks that the module or its data module has overridden."""
    owners = ((run.module, LightningModule), (getattr(run.trainer, "datamodule", None), LightningDataModule))
    found = (name for name in names for owner, base in owners if is_overridden(name, owner, packages.twin(base, owner)))
    return next(found, None)


def remember_originals(run: Run) -> None:
    """Record each batch's originals as it is moved, unless the user's hooks move it and so may change it."""
    strategy = run.trainer.strategy
    if not (
        is_synchronous(strategy.root_device) or own_hook(run, "transfer_batch_to_device", "on_after_batch_transfer")
    ):
        run.attachments.wrap(strategy, "batch_to_device", _move)


def original_of(tensor: Any) -> Tensor | None:
    original, versions = _originals.get(tensor, (None, None)) if isinstance(tensor, Tensor) else (None, None)
    return original if original is not None and versions == _versions(original, tensor) else None


def _move(move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    before, moved = tree.leaves(batch), move(batch, *args, **kwargs)
    for path, copy in tree.leaves(moved).items():
        original: Any = before.get(path)
        is_copy = type(copy) is type(original) is Tensor and copy is not original and not copy.is_nested
        if is_copy and original.is_cpu and (copy.shape, copy.dtype) == (original.shape, original.dtype):
            _originals[copy] = original, _versions(original, copy)
    return moved


def _versions(original: Tensor, copy: Tensor) -> tuple[int, int]:
    return private.version(original), private.version(copy)
