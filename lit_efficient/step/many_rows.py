"""One forward pass on as many rows as fit, for what a few rows cannot show: code that mixes rows, or counts them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Pass:
    doubt: str | None
    peak: float = math.inf


def doubt_on_many_rows(layout: Layout, checked: Layout, check: GradientCheck, shown: set[Hashable]) -> str | None:
    """``shown`` are the traits of the step on ``checked``, a few rows of this batch."""
    first = layout.sample(range(min(_FIRST_ROWS, layout.count)))
    # The model may need its full width, and a gradient penalty needs a graph.
    ways: list[Callable[[Layout], Layout | None]] = [partial(narrowed, width=WIDTHS[-1]), lambda rows: rows]
    for resize, with_graph in product(ways, (False, True)[: 1 + check.trains]):
        run = partial(_forward, check, _operations(shown), with_graph)
        if (few := run(resize(first))) is not None:
            count = int(min(layout.count, _SHARE_OF_ROOM * check.room * first.count / few.peak))
            many = None if few.doubt or count <= first.count else run(resize(layout.sample(range(count))))
            return (many or few).doubt
    last = _forward(check, _operations(shown), check.trains, checked.sample(range(checked.count)))
    return "its rows could not be followed through its code" if last is None else last.doubt


def _forward(check: GradientCheck, known: set[Any], with_graph: bool, sample: Layout | None) -> _Pass | None:
    """``None`` if it could not run."""
    if sample is None:
        return None
    sample.packing, found = None, []
    may_divide = module_hook(check.module, "efficient_loss_weight") is not None
    meter = MemoryMeter(check.module.device, None, check.module.parameters())

    def watched(step: Step, batch: Any) -> None:
        seeds = ((each, 0) for each in rows_in(batch, sample))
        with torch.set_grad_enabled(with_graph), meter, watching_rows(seeds, may_divide=may_divide) as mixing:
            try:
                step(batch)
            finally:
                found.append(mixing.found)

    outcome = check.around(watched).replay(sample, [range(sample.count)])
    if any(found) or not isinstance(outcome, Replay):
        return _Pass(found[0]) if any(found) else None
    new = sorted(_operations(outcome.traits) - known)
    return _Pass(f"it takes another way for more rows, at {new[0][0]}" if new else None, max(1, meter.peak))


def rows_in(batch: Any, sample: Layout) -> list[Tensor]:
    if isinstance(sample, RowLayout):
        return [tree.get(batch, path) for path in sample.rows.tensors]
    return [each for each in tree.tensors(batch) if each.shape[:1] == (sample.count,)]


def _operations(traits: set[Hashable]) -> set[Any]:
    paths: list[Any] = [each.detail for each in traits if isinstance(each, Behaviour) and each.what == "path"]
    return set().union(*paths)
