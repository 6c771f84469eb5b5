"""Gives each batch its own seed, so that its random draws do not depend on which process loads it."""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lit_efficient.compat import private


@dataclass(frozen=True)
class SeededIndices:
    indices: Any
    seed: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker unpickles a batch's indices just before it loads them, and has no other hook at that moment.
        return seeded, (self.indices, self.seed)


def seeded(indices: Any, seed: tuple[int, ...]) -> Any:
    """Seed this process's global generators, and return ``indices``."""
    torch_seed, numpy_seed, python_seed = map(int, np.random.SeedSequence(seed).generate_state(3, np.uint64))
    torch.default_generator.manual_seed(torch_seed)
    np.random.seed(divmod(numpy_seed, 2**32))
    random.seed(python_seed)
    return indices


class SeededSampler:
    """Adds a seed to each batch's indices. It draws from no generator, as that would change later shuffles."""

    def __init__(self, loader: DataLoader[Any], trainer: Trainer) -> None:
        self._sampler, self._trainer = private.index_sampler(loader), trainer
        self._entropy = zlib.crc32((loader.generator or torch.default_generator).get_state().numpy().tobytes())
        self._passes = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[SeededIndices]:
        self._passes += 1
        # The generator's state alone would repeat on each rank, after a resume, and with persistent workers.
        seed = self._entropy, self._trainer.global_rank, self._trainer.global_step, self._passes
        return (SeededIndices(indices, (*seed, position)) for position, indices in enumerate(self._sampler))
