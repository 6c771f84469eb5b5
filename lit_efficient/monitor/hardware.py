"""The name of a device, and the most FLOPs a second that it can do."""

from functools import partial

import torch

from lit_efficient.compat import private
from lit_efficient.core import timer

_SIDE = {"cpu": 384, "cuda": 4096}
_LEAST_REPEATS = 6
_LEAST_SECONDS = 0.05  # threads and clocks take some milliseconds to wake


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU with {threads} thread{'s' * (threads != 1)}" if device.type == "cpu" else device.type


def peak_flops(device: torch.device, precision: str) -> tuple[float, str]:
    """The figure for the run's precision, and where it is from."""
    halves = torch.bfloat16 if precision.startswith(("bf16", "transformer", "fp8", "float8")) else torch.float16
    dtype = {"32": torch.float32, "64": torch.float64}.get(precision[:2], halves)
    side = _SIDE.get(device.type, _SIDE["cpu"])
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    times: list[float] = []
    while len(times) < _LEAST_REPEATS or sum(times) < _LEAST_SECONDS:
        times.append(timer.seconds(partial(torch.mm, matrix, matrix), device))
    timed, listed = 2 * side**3 / min(times), private.peak_flops_of(device, dtype) or 0
    # Lightning's table takes some cards for others (an L40S for an L4), and for some has twice the dense figure.
    return (listed, "the data sheet") if listed / 2 < timed < 1.1 * listed else (timed, "a timed matrix product")
