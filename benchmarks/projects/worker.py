"""Runs one job in a process of its own, which stops after each training batch until it is told to go on."""

import contextlib
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import lightning.pytorch
import numpy as np
import pytorch_lightning
from torch import Tensor

import lit_efficient  # noqa: F401
from benchmarks.environment import silence
from benchmarks.projects.jobs import JOBS


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    """Of each step, with its loading and its callbacks."""
    values: dict[str, np.ndarray] = field(default_factory=dict)


# Not in the callback, which projects copy and pickle with their settings.
_result = Result()
_parent: Connection


class Turns(lightning.pytorch.Callback, pytorch_lightning.Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        _result.values["start"] = _joined(module.parameters())
        self._wait()

    def on_train_batch_end(self, *_: Any) -> None:
        _result.seconds.append(time.perf_counter() - self._began)
        self._wait()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        buffers = [each for each in module.buffers() if each.is_floating_point()]
        _result.values |= {"weights": _joined(module.parameters()), "buffers": _joined(buffers)}

    def _wait(self) -> None:
        _parent.send(None)
        _parent.recv()
        self._began = time.perf_counter()


def _joined(tensors: Iterable[Tensor]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(each.detach().double().flatten().numpy() for each in tensors)])


def work(parent: Connection, name: str, strategy: str, steps: int) -> None:
    global _parent
    _parent = parent
    parent.recv()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), silence():
        lightning.pytorch.seed_everything(0)
        trainer = {"strategy": strategy, "accelerator": "cpu", "devices": 1, "callbacks": [Turns()]}
        _result.values["predictions"] = JOBS[name](trainer, steps).astype(float).ravel()
    parent.send(_result)
