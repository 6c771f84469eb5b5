"""Meters that share no code with the library's."""

import gc

import torch
from torch.profiler import ProfilerActivity, profile


def matmul_flops(work):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        work()
    first_operand = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    products = [
        event.input_shapes[first_operand[event.name] :] for event in profiler.events() if event.name in first_operand
    ]
    return sum(2 * left[0] * left[1] * right[1] for left, right, *_ in products)


def allocations(work):
    """The sizes of all CPU tensors that ``work`` makes, and as negative numbers frees, in order."""
    gc.collect()  # freeing an earlier measured run in the middle of this one would lower its peak
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        torch.autograd._enable_record_function(False)  # recording the operators too takes twice the time
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])


def peak_bytes(work):
    """The most bytes of CPU tensors, among those made by ``work``, that were alive at once."""
    return int(allocations(work).cumsum(0).max())
