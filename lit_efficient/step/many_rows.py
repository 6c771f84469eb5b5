"""One forward pass on as many rows as fit, for what a few rows cannot show: code that mixes rows, or counts them."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.step.check import GradientCheck, Replay
from lit_efficient.step.layout import Layout, RowLayout
from lit_efficient.step.narrowing import WIDTHS, narrowed
from lit_efficient.step.plainness import Behaviour
from lit_efficient.trials.row_mixing import watching_rows
from lit_efficient.trials.steps import Step


def doubt_on_many_rows(layout: Layout, check: GradientCheck, shown: set[Hashable]) -> str | None:
    """``shown`` are the traits of the step on a few rows of this batch."""
    found: list[str | None] = []

    def watched(sample: Layout, with_graph: bool, step: Step, batch: Any) -> None:
        with torch.set_grad_enabled(with_graph), watching_rows((each, 0) for each in _rows_in(batch, sample)) as mixing:
            try:
                step(batch)
            finally:
                found.append(mixing.found)

    for sample in _samples(layout):
        sample.packing = None
        for with_graph in (False, True)[: 1 + check.trains]:  # a gradient penalty needs one
            outcome = check.around(partial(watched, sample, with_graph)).replay(sample, [range(sample.count)])
            if any(found):
                return found[-1]
            if isinstance(outcome, Replay):
                new = sorted(_operations(outcome.traits) - _operations(shown))
                return f"it takes another way for more rows, at {new[0][0]}" if new else None
            if outcome.out_of_memory:
                break
    return None


def _samples(layout: Layout) -> Iterator[Layout]:
    count = layout.count
    while count > 1:
        sample = layout.sample(range(count))
        if (narrow := narrowed(sample, WIDTHS[-1])) is not None:
            yield narrow
        yield sample
        count = max(count // 3, 2 * (count > 2))


def _rows_in(batch: Any, sample: Layout) -> list[Tensor]:
    if isinstance(sample, RowLayout):
        return [tree.get(batch, path) for path in sample.rows.tensors]
    leaves = tree.leaves(batch).values()
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.shape[:1] == (sample.count,)]


def _operations(traits: set[Hashable]) -> set[Any]:
    paths: list[Any] = [each.detail for each in traits if isinstance(each, Behaviour) and each.what == "path"]
    return set().union(*paths)
