"""Finds the line of a step that keeps it from being split. Each search is a trial on a few rows."""

import sys
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_efficient.core.generators import states_outside_torch
from lit_efficient.core.sites import Site, is_library
from lit_efficient.step.check import GradientCheck
from lit_efficient.step.layout import Layout
from lit_efficient.step.plainness import DRAWS, WRITES
from lit_efficient.trials.snapshot import Snapshot

_MOST_LINES = 2000


def with_line(doubt: str, check: GradientCheck, sample: Layout) -> str:
    """A doubt about state, with the first line of the user's code after which it shows."""
    if doubt != DRAWS and not doubt.startswith(WRITES):
        return doubt
    finders: list[_LineFinder] = []

    def traced(step: Any, batch: Any) -> Any:
        earlier = sys.gettrace()
        finders.append(_LineFinder(check.module, doubt))
        sys.settrace(finders[-1].on_event)
        try:
            return step(batch)
        finally:
            sys.settrace(earlier)

    check.around(traced).replay(sample)
    return next((f"{doubt}, at {each.found}" for each in finders if each.found), doubt)


class _LineFinder:
    """Not a closure, which would refer to itself and keep its snapshot until garbage is collected."""

    def __init__(self, module: LightningModule, doubt: str) -> None:
        self._state = Snapshot(module, module.device)
        self._doubt, self._generators = doubt, states_outside_torch()
        self._lines: list[Site] = []
        self.found: Site | None = None

    def on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if self.found or len(self._lines) > _MOST_LINES or is_library(frame.f_globals.get("__name__")):
            return None
        if self._lines and self._shows():
            self.found = self._lines[-1]
        # After a return, the rest of the caller's line runs.
        running = frame.f_back if event == "return" else frame
        self._lines.append(Site.of(running or frame))
        return self.on_event

    def _shows(self) -> bool:
        if self._doubt == DRAWS:
            return states_outside_torch() != self._generators
        return self._doubt.removeprefix(WRITES) in self._state.changes()


def mixing_line(check: GradientCheck, sample: Layout, first: range) -> Site | None:
    """The first whose result for the first row depends on the other rows; failing that, the last of the step."""
    runs: list[list[tuple[Site, Tensor | None]]] = []

    def note(site: Site, result: Tensor) -> None:
        is_telling = type(result) is Tensor and result.layout == torch.strided and not result.is_nested
        if is_telling and (result.requires_grad or not check.trains):
            has_rows = result.ndim and len(result) and len(result) % rows == 0
            runs[-1].append((site, result.detach()[0].cpu().double().sum() + result[0].numel() if has_rows else None))

    for part in (sample, sample.sample(first)):
        runs.append([])
        rows = part.count
        check.replay(part, [range(rows)], on_result=note)
    for (site, whole), (other_site, own) in zip(*runs, strict=False):
        if site != other_site or (whole is not None and own is not None and not whole.isclose(own, 1e-3, 1e-5)):
            return site
    return runs[0][-1][0] if runs[0] else None
