"""The global random generators of Python, NumPy and torch."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def remember_generators(device: torch.device) -> Callable[[], None]:
    """Gives the function that puts them back."""
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    on_device = backend and backend.get_rng_state(device)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if backend is not None:
            backend.set_rng_state(on_device, device)

    return restore


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    restore = remember_generators(device)
    try:
        yield
    finally:
        restore()


def states_outside_torch() -> tuple[Any, ...]:
    """Of Python's and NumPy's, in a form that compares."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), *numpy[2:]


def generator_states(device: torch.device | None = None) -> tuple[Any, ...]:
    """Of all three on the host, and of torch's on ``device``."""
    is_host = device is None or device.type == "cpu"
    states = [torch.get_rng_state(), *([] if is_host else [torch.get_device_module(device).get_rng_state(device)])]
    return *states_outside_torch(), *(state.numpy().tobytes() for state in states)
