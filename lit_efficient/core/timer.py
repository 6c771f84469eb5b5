"""Times work on a device that may still be busy when a call returns."""

import time
from collections.abc import Callable
from typing import Any

import torch

from lit_efficient.compat import private


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    """How long ``work`` takes, without what was queued before it and with all that it queues."""
    wait_for(device)
    with private.without_dispatch_modes():  # a monitor's counting would slow small steps most
        start = time.perf_counter()
        work()
        wait_for(device)
        return time.perf_counter() - start


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
