"""One forward pass on as many rows as fit, for what a few rows cannot show: code that mixes rows, or counts them."""

from collections.abc import Hashable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.technique import module_hook
from lit_efficient.step.check import GradientCheck, Replay
from lit_efficient.step.layout import Layout, RowLayout
from lit_efficient.step.narrowing import WIDTHS, narrowed
from lit_efficient.step.plainness import Behaviour
from lit_efficient.trials.meter import MemoryMeter
from lit_efficient.trials.row_mixing import watching_rows
from lit_efficient.trials.steps import Step

# Rows that are compared in pairs show on the first few already.
_FIRST_ROWS, _SHARE_OF_ROOM = 3, 0.6


def doubt_on_many_rows(layout: Layout, check: GradientCheck, shown: set[Hashable]) -> str | None:
    """``shown`` are the traits of the step on a few rows of this batch."""
    for is_narrow, with_graph in product((True, False), (False, True)[: 1 + check.trains]):
        run = partial(_forward, layout, check, _operations(shown), is_narrow, with_graph)
        if (outcome := run(few := min(_FIRST_ROWS, layout.count))) is None:
            continue  # the model may need its full width, and a gradient penalty needs a graph
        if isinstance(outcome, int) and (count := min(layout.count, _SHARE_OF_ROOM * check.room * few / outcome)) > few:
            outcome = run(int(count))
        return outcome if isinstance(outcome, str) else None
    return None


def _forward(
    layout: Layout, check: GradientCheck, known: set[Any], is_narrow: bool, with_graph: bool, count: int
) -> str | int | None:
    """A doubt, or else the bytes that it took; ``None`` if it could not run."""
    rows = layout.sample(range(count))
    sample = narrowed(rows, WIDTHS[-1]) if is_narrow else rows
    if sample is None:
        return None
    sample.packing, found = None, []
    may_divide = module_hook(check.module, "efficient_loss_weight") is not None
    meter = MemoryMeter(check.module.device, None, check.module.parameters())

    def watched(step: Step, batch: Any) -> None:
        seeds = ((each, 0) for each in _rows_in(batch, sample))
        with torch.set_grad_enabled(with_graph), meter, watching_rows(seeds, may_divide=may_divide) as mixing:
            try:
                step(batch)
            finally:
                found.append(mixing.found)

    outcome = check.around(watched).replay(sample, [range(count)])
    if any(found) or not isinstance(outcome, Replay):
        return next(iter(found), None)
    new = sorted(_operations(outcome.traits) - known)
    return f"it takes another way for more rows, at {new[0][0]}" if new else max(1, meter.peak)


def _rows_in(batch: Any, sample: Layout) -> list[Tensor]:
    if isinstance(sample, RowLayout):
        return [tree.get(batch, path) for path in sample.rows.tensors]
    return [each for each in tree.tensors(batch) if each.shape[:1] == (sample.count,)]


def _operations(traits: set[Hashable]) -> set[Any]:
    paths: list[Any] = [each.detail for each in traits if isinstance(each, Behaviour) and each.what == "path"]
    return set().union(*paths)
