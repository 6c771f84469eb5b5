"""Timing a run in rounds, with a pause between them."""

import time
from collections.abc import Callable

from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings


class RoundTimer(Observer):
    """Times the first step, set-up included, and then each round. Time spent in `report(seconds)` is left out."""

    def __init__(self, settings: Settings, report: Callable[[float], None]) -> None:
        self.settings = settings
        self.report = report
        self.steps_left = 1
        self.started = time.perf_counter()

    def step_done(self) -> None:
        self.steps_left -= 1
        if self.steps_left == 0:
            self.settings.wait_for_device()
            self.report(time.perf_counter() - self.started)
            self.steps_left = self.settings.steps
            self.started = time.perf_counter()
