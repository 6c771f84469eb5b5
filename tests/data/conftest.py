import weakref
from types import SimpleNamespace

import pytest
import torch

from lit_efficient.core import limits
from lit_efficient.techniques.data import callback, pace


@pytest.fixture(autouse=True)
def _four_cpus(request, monkeypatch):
    """So that the number of workers does not depend on the machine."""
    if "real_cpus" not in request.node.name:
        monkeypatch.setattr(limits, "usable_cpus", lambda: 4)


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """What every reading finds, whatever the machine's load. By default the step waits 75% of the time."""
    found = SimpleNamespace(wait=0.3, step=0.1, computing=0.3, measure=pace.Pace.reading)

    def reading(self):
        return found.measure(self) and pace.Reading(found.wait, found.step, found.computing)

    monkeypatch.setattr(pace.Pace, "reading", reading)
    return found


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu_or_its_likeness(request, monkeypatch):
    """The accelerator's name. The CPU is made to take CUDA's way, with torch's pinning thread and a pretended pin."""
    if request.param == "cpu":
        pinned = weakref.WeakValueDictionary()

        def pin(tensor):
            copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)  # as torch's
            return pinned.setdefault(id(copy), copy)

        monkeypatch.setattr(callback, "_is_cuda", lambda _: True)
        monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: id(tensor) in pinned)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    return request.param
