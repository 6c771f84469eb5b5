"""Finds the line of a step that keeps it from being split. Each search is a trial on a few rows."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core.generators import states_outside_torch
from lit_efficient.core.sites import Site, is_library
from lit_efficient.step.check import GradientCheck
from lit_efficient.step.layout import Layout
from lit_efficient.step.plainness import DRAWS, WRITES
from lit_efficient.trials.attributes import files_of
from lit_efficient.trials.snapshot import Snapshot

_MOST_LINES = 2000


def with_line(doubt: str, check: GradientCheck, sample: Layout) -> str:
    """A doubt about state, with the first line of the user's code after which it shows."""
    if doubt != DRAWS and not doubt.startswith(WRITES):
        return doubt
    lines: list[Site] = []
    found: list[Site] = []

    def traced(step: Any, batch: Any) -> Any:
        state = Snapshot(check.module, check.module.device, others=files_of(check.module.modules()))
        generators, earlier = states_outside_torch(), sys.gettrace()

        def on_event(frame: FrameType, event: str, _: object) -> Any:
            if found or len(lines) > _MOST_LINES or is_library(frame.f_globals.get("__name__")):
                return None
            shows = states_outside_torch() != generators if doubt == DRAWS else doubt[len(WRITES) :] in state.changes()
            found.extend(lines[-1:] if shows else [])
            # After a return, the rest of the caller's line runs.
            running = frame.f_back if event == "return" else frame
            lines.append(Site.of(running or frame))
            return on_event

        sys.settrace(on_event)
        try:
            return step(batch)
        finally:
            sys.settrace(earlier)

    check.around(traced).replay(sample)
    return doubt + f", at {found[0] if found else ''}" * bool(found)


def mixing_line(check: GradientCheck, sample: Layout, first: range) -> Site | None:
    """The first whose result for the first row depends on the other rows; failing that, the last of the step."""
    runs: list[list[tuple[Site, Tensor | None]]] = []

    def note(site: Site, result: Tensor) -> None:
        is_telling = type(result) is Tensor and result.layout == torch.strided and not result.is_nested
        if is_telling and (result.requires_grad or not check.trains):
            has_rows = result.ndim and len(result) and len(result) % rows == 0
            runs[-1].append((site, result.detach()[0].double().sum() + result[0].numel() if has_rows else None))

    for part in (sample, sample.sample(first)):
        runs.append([])
        rows = part.count
        check.replay(part, [range(rows)], on_result=note)
    for (site, whole), (other_site, own) in zip(*runs, strict=False):
        if site != other_site or (whole is not None and own is not None and not whole.isclose(own, 1e-3, 1e-5)):
            return site
    return runs[0][-1][0] if runs[0] else None
