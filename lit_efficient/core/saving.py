"""Writes files so that none is lost: under a free name, and a checkpoint whole even if the run is killed.

Lightning writes to the system's temporary folder and moves the file. Across two disks that move is a copy, straight
over the old file.
"""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from lit_efficient.compat import packages
from lit_efficient.compat.attach import Attachments


def save_whole_files(strategy: Strategy, attachments: Attachments) -> None:
    """Make torch's checkpoint plugin write aside and rename. Other plugins write in their own ways, and are spared."""
    if type(strategy.checkpoint_io) in packages.both(TorchCheckpointIO):
        attachments.wrap(strategy.checkpoint_io, "save_checkpoint", _save_beside_and_rename)


def _save_beside_and_rename(save: Callable[..., None], checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if "://" in str(path):
        return save(checkpoint, path, *args, **kwargs)
    target = Path(path).expanduser()
    partial = target.with_name(f".{target.name}.partial")
    try:
        save(checkpoint, partial, *args, **kwargs)
        return os.replace(partial, target)
    finally:
        if partial.is_file():
            partial.unlink()


def free_name(folder: str, stem: str, suffix: str = "") -> str:
    """``stem``, or ``stem-1`` and so on if that is taken in ``folder``, which may be remote."""
    names = (f"{stem}-{number}{suffix}" if number else stem + suffix for number in itertools.count())
    return next(name for name in names if not get_filesystem(folder).exists(f"{folder}/{name}"))
