"""The memory held by tensors, now and at its peak."""

import gc
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

_MARK = 7919


def held_bytes(device: str | None = None) -> int:
    """The memory behind every tensor and gradient that Python can reach, whichever library holds it."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    with torch.no_grad():
        local = [each.to_local() if hasattr(each, "to_local") else each for each in tensors]
    storages = [each.untyped_storage() for each in local if type(each) in (Tensor, nn.Parameter) and not each.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages if device in (None, each.device.type)}.values())


def start_peak_again(device: str) -> None:
    """Inside `run`: the peak is that from here on. Tensors that were made before still count."""
    torch.cuda.reset_peak_memory_stats() if device == "cuda" else torch.empty(_MARK, dtype=torch.uint8)


def peak_tensor_bytes(run: Callable[[], object], device: str) -> int:
    """Return the most bytes that tensors made during `run` held at one time."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held_before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - held_before

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    # The raw events, because `profiler.events()` folds allocations into operators and loses their order.
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    if not events:
        raise RuntimeError("The profiler saw no allocation. A second profiler inside the run has that effect.")
    events.sort(key=lambda event: event.start_ns())
    sizes = [event.nbytes() for event in events]
    return max(list(itertools.accumulate(sizes))[sizes.index(_MARK) if _MARK in sizes else 0 :])
