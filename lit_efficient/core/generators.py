"""Saves, restores and compares the global random generators of Python, NumPy and torch."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lit_efficient.compat import private

_last_state: list[torch.Tensor] = []


def remember_generators(device: torch.device, *, only_torchs: bool = False) -> Callable[[], None]:
    """Return a function that restores the generators. ``only_torchs`` skips Python's and NumPy's, which are slow."""
    undo: list[Callable[[], None]] = [partial(torch.set_rng_state, _host_state())]
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        undo.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    if not only_torchs:
        undo += [partial(random.setstate, random.getstate()), partial(np.random.set_state, np.random.get_state())]

    def restore() -> None:
        for each in undo:
            each()

    return restore


def _host_state() -> torch.Tensor:
    """The state of torch's CPU generator. Calls with no draw between them share one copy, to save memory."""
    with private.unseen_by_modes():
        state = torch.get_rng_state()
        if not (_last_state and torch.equal(state, _last_state[0])):
            _last_state[:] = [state]
    return _last_state[0]


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    restore = remember_generators(device)
    try:
        yield
    finally:
        restore()


def states_outside_torch() -> tuple[Any, ...]:
    """The states of Python's and NumPy's generators, in a form that ``==`` can compare."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), *numpy[2:]


def generator_states(device: torch.device | None = None) -> tuple[Any, ...]:
    """The states of the three generators on the host, and of torch's on ``device``, for comparison with ``==``."""
    is_host = device is None or device.type == "cpu"
    states = [torch.get_rng_state(), *([] if is_host else [torch.get_device_module(device).get_rng_state(device)])]
    return *states_outside_torch(), *(state.numpy().tobytes() for state in states)
