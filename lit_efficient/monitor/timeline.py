"""Splits a run's time into phases, as the device sees them, without making the host wait for it."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, Generic, Literal, TypeVar

import torch

Phase = Literal["data", "forward", "backward", "optimizer", "other", "validation"]
TRAINING_PHASES: tuple[Phase, ...] = ("data", "forward", "backward", "optimizer", "other")

Note = TypeVar("Note")


class HostEvent:
    """The part of a CUDA event that a timeline uses, for a device whose work is done when a call returns."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1000 * (end._time - self._time)


def new_event(device: torch.device) -> Any:
    return torch.cuda.Event(enable_timing=True) if device.type == "cuda" else HostEvent()


class Timeline(Generic[Note]):
    """Phases nest: a backward inside the optimizer's closure is backward time. Stretches are read once they are done.

    On CUDA the marks are events in the stream. So data time is how long the device stood idle or copied, and loading
    that the device's queued work hides does not count.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.phase: Phase = "other"
        self._marks: list[tuple[Any, Phase]] = []
        self._stretches: deque[tuple[list[tuple[Any, Phase]], Note]] = deque()
        self.switch("other")

    def switch(self, phase: Phase) -> None:
        event = new_event(self._device)
        event.record()
        self._marks.append((event, phase))
        self.phase = phase

    def during(self, phase: Phase, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer = self.phase
        self.switch(phase)
        try:
            return call(*args, **kwargs)
        finally:
            self.switch(outer)

    def end_stretch(self, note: Note) -> None:
        self.switch(self.phase)
        self._stretches.append((self._marks, note))
        self._marks = self._marks[-1:]

    def finished(self, *, wait: bool = False) -> Iterator[tuple[dict[Phase, float], Note]]:
        """The seconds by phase, and the note, of each stretch that the device has got through since the last call."""
        if wait:
            self._marks[-1][0].synchronize()
        while self._stretches and self._stretches[0][0][-1][0].query():
            marks, note = self._stretches.popleft()
            seconds: dict[Phase, float] = defaultdict(float)
            for (start, phase), (end, _) in pairwise(marks):
                seconds[phase] += start.elapsed_time(end) / 1000
            yield seconds, note
