"""What differs between devices: what reading a value costs, how they fail, and their constants."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lit_efficient.core.errors import MemoryLimitError

Number = float | Tensor
"""A scalar that stays on an accelerator, where reading it would make the host wait."""

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc|"
    r"could not create a primitive$|"
    r"_ALLOC_FAILED|_ALLOCATION_FAILED|MemoryAllocation|OutOfMemory|OUT_OF_(DEVICE_)?MEMORY",
    re.IGNORECASE,
)
# cuDNN says these when no algorithm's workspace fits, and for other reasons.
_NO_ALGORITHM = re.compile("CUDNN_STATUS_NOT_SUPPORTED|valid cuDNN algorithm|unable to find an engine", re.IGNORECASE)


def may_have_another_cause(message: str) -> bool:
    return _NO_ALGORITHM.search(message) is not None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether ``error`` is a failed allocation, in any of the wordings of torch and the libraries under it."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, MemoryLimitError) or not isinstance(error, RuntimeError | OSError):
        return False
    return _OUT_OF_MEMORY.search(str(error)) is not None or may_have_another_cause(str(error))


def release_memory() -> None:
    """Collect garbage and empty CUDA's cache. After a failed allocation, the error's frames may still hold tensors."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def is_synchronous(device: torch.device) -> bool:
    """Whether the host can read a tensor on ``device`` without waiting for queued work."""
    return traits(device).is_synchronous


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Avoid cuDNN's attention where shapes vary. Its plan for each new shape takes longer than a step."""
    cuda = torch.backends.cuda
    was_enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(was_enabled and not (cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()))
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


def as_number(value: float | Tensor) -> Number:
    """A Python float where that is free, else a detached scalar tensor."""
    if isinstance(value, Tensor) and not is_synchronous(value.device):
        return value.detach().reshape(()).float()
    return float(value.detach() if isinstance(value, Tensor) else value)


def choose(condition: bool | Tensor, if_true: Number, if_false: Number) -> Number:
    """``if_true if condition else if_false`` that does not read a tensor."""
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


def read_later(flag: Tensor) -> Callable[[], bool]:
    """Starts bringing ``flag`` to the host. Asking for it then waits only for the work that came before it."""
    if flag.is_cpu:
        return partial(bool, flag)
    copy = flag.to("cpu", non_blocking=True)
    arrived = torch.accelerator.current_stream(flag.device).record_event()

    def read() -> bool:
        arrived.synchronize()
        return bool(copy)

    return read


@dataclass(frozen=True)
class Traits:
    """Rough constants of a kind of device."""

    is_synchronous: bool
    """Whether the host does the work itself. Otherwise it queues it, and launches and reads cost time."""
    softmax_in_place: bool
    """Whether the loss's softmax may write over its input."""
    chunk_logits: int
    """How many logits a chunk of the loss should have."""
    group_slack: float
    """The most positions for each real token in a group of rows. More groups cost an accelerator launches."""
    slice_bytes: int
    """The activations of a slice of rows that keeps the device busy."""
    bucket_values: int
    """How many values of small weights an optimizer updates in one call."""


_CPU = Traits(
    is_synchronous=True,
    softmax_in_place=True,
    chunk_logits=2**20,
    group_slack=1.15,
    slice_bytes=2**26,
    bucket_values=2**14,
)
_ACCELERATOR = Traits(
    is_synchronous=False,
    softmax_in_place=False,
    chunk_logits=2**26,
    group_slack=1.5,
    slice_bytes=2**32,
    bucket_values=2**23,
)


@contextmanager
def as_an_accelerator() -> Iterator[None]:
    """Give the CPU an accelerator's traits, so that it takes the same paths through the code."""
    global _CPU
    own, _CPU = _CPU, _ACCELERATOR
    try:
        yield
    finally:
        _CPU = own


def traits(device: torch.device) -> Traits:
    return _CPU if device.type == "cpu" else _ACCELERATOR
