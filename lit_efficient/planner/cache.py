"""Remembers what timing has chosen, so that a second start need not time again."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs
import torch

from lit_efficient.core import tree
from lit_efficient.core.technique import Run
from lit_efficient.planner.switches import Switches

_PACKAGES = ("lit-efficient", "torch", "lightning", "pytorch-lightning", "transformers", "triton", "flash-attn")
_LARGEST_FILE = 2**12
_MOST_GROWTH = 2


@dataclass(frozen=True)
class Timed:
    """Records the switches that an earlier run has chosen by timing, and how large that run was."""

    setup: Switches
    batches: float
    """The run's length. A much longer run has time to try more."""
    width: int
    """The width of the first batch's sequences. Shuffling changes it, so it need only match roughly."""
    speeds: dict[str, float]

    def suits(self, batches: float, width: int) -> bool:
        return batches <= _MOST_GROWTH * self.batches and 1 / _MOST_GROWTH <= width / self.width <= _MOST_GROWTH


class TimingCache:
    """Keeps a file of timings for each setting in ``LIT_EFFICIENT_CACHE``. Failing to read or write it is harmless."""

    def __init__(self, run: Run, batch: Any, setting: object) -> None:
        folder = os.environ.get("LIT_EFFICIENT_CACHE", platformdirs.user_cache_dir("lit_efficient"))
        self._key = hashlib.sha256(repr([setting, *_circumstances(run, batch)]).encode()).hexdigest() if folder else ""
        self._file = Path(os.path.expanduser(folder), f"{self._key[:32]}.json") if folder else None

    def read(self) -> Timed | None:
        with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
            if self._file is not None and self._file.stat().st_size <= _LARGEST_FILE:
                stored = json.loads(self._file.read_bytes())
                if stored["digest"] == self._digest(stored["timed"]):
                    timed = stored["timed"]
                    return Timed(**timed | {"setup": Switches(**timed["setup"])})
        return None

    def write(self, timed: Timed) -> None:
        if self._file is None:
            return
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            # Renamed, so that a run which shares the folder never reads half a file.
            with tempfile.TemporaryDirectory(dir=self._file.parent) as folder:
                text = json.dumps({"timed": asdict(timed), "digest": self._digest(asdict(timed))})
                (written := Path(folder, "timed")).write_text(text, encoding="utf-8")
                written.replace(self._file)

    def _digest(self, timed: object) -> str:
        """Return the checksum that exposes a file that is damaged, or was made for another setting."""
        return hashlib.sha256(json.dumps([self._key, timed], sort_keys=True).encode()).hexdigest()


def widths_of(batch: Any) -> list[int]:
    """Return the width of each tensor of sequences in a batch."""
    tensors = [each for each in tree.tensors(batch) if not each.is_nested]
    tokens = [each for each in tensors if each.ndim == 2 and not each.is_floating_point()]
    return [each.shape[1] for each in tokens or (each for each in tensors if each.ndim == 3)]


def _circumstances(run: Run, batch: Any) -> list[object]:
    """What timing depends on, apart from the width of sequences."""
    module, trainer = run.module, run.trainer
    tensors, widths = tree.tensors(batch), widths_of(batch)
    shapes = [
        (each.dtype, [size for size in each.shape[1:] if size not in widths]) for each in tensors if not each.is_nested
    ]
    listed = [each for each in run.techniques if each._origin != "strategy"]
    return [
        [(name, type(layer).__qualname__) for name, layer in module.named_modules()],
        [(weight.shape, weight.dtype, weight.requires_grad) for weight in module.parameters()],
        [type(each).__qualname__ for each in trainer.optimizers],
        [(type(each).__name__, _settings_of(each)) for each in listed],
        (shapes, trainer.accumulate_grad_batches, trainer.world_size),
        (torch.version.cuda, torch.backends.cpu.get_cpu_capability(), *map(_version_of, _PACKAGES)),
    ]


def _settings_of(technique: object) -> list[tuple[str, object]]:
    return [(name, value) for name, value in vars(technique).items() if name[0] != "_" and not callable(value)]


def _version_of(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
