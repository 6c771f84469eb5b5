"""Defines ``GradientCaching``, the callback that has ``slicer`` run layers on a few rows of the batch at a time."""

from functools import partial
from typing import Literal

from torch import nn
from typing_extensions import override

from lit_efficient.core import layers
from lit_efficient.core.blocks import Layers, describe, find_blocks, outer_layers
from lit_efficient.core.errors import size_or_auto
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, Checked
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.recomputation.slicer import Slicer

_TARGETS = "GradientCaching's `targets`"


class GradientCaching(Technique):
    """Runs the outermost layers whose rows are independent in slices of rows, and recomputes them in backward.

    The step sees the whole batch, once. So any loss is exact, in-batch negatives too, at the memory of one slice.

    Example::

        Trainer(callbacks=[GradientCaching(size=16)])

    Args:
        size: The most rows in a slice. ``"auto"`` takes what fits ``memory_limit``, and without one an eighth.
        targets: Class names or name patterns of the layers. ``None`` finds them, and ``[]`` keeps all whole.
    """

    _stage = Stage.CACHING
    _in_evaluation = True

    def __init__(self, *, size: int | str = "auto", targets: str | list[str] | None = None) -> None:
        self.size: int | Literal["auto"] = size_or_auto("GradientCaching's `size`", size)
        self._patterns = () if targets == [] else layers.patterns(_TARGETS, targets)
        self.targets = targets

    @override
    def _apply(self, run: Run) -> Report:
        if lockstep_of(run.trainer) is not None:
            return partial(self._nothing, "sharded ranks have to run as many passes")
        slicer = run.service(Slicer)
        if self._patterns == ():
            run.attachments.set(slicer, "named", {})
            return list
        named = None if self._patterns is None else find_blocks(_TARGETS, self._patterns, run.module)
        for name, value in (("is_asked", True), ("size", None if self.size == "auto" else self.size), ("named", named)):
            run.attachments.set(slicer, name, value)
        slicer.bind(named or outer_layers(run.module))
        return partial(self._report, slicer, run.module)

    def _report(self, slicer: Slicer, module: nn.Module) -> list[tuple[str, str]]:
        if not slicer.sliced:
            obstacles = (f"{name} is {text}" for name, text in slicer.passed_over.items())
            return self._nothing(next(obstacles, "no layer has activations worth recomputing"))
        groups: dict[str, Layers] = {}
        for name, outcome in (slicer.passed_over | slicer.sliced).items():
            groups.setdefault(outcome, {})[name] = module.get_submodule(name)
        rows = [(describe(group) if len(group) > 1 else next(iter(group)), text) for text, group in groups.items()]
        shown = (Applied(*row) if row[1] in slicer.sliced.values() else row for row in rows)
        return [*shown, Checked("slices", f"error {slicer.error:.1e} against their rows together")]

    def _nothing(self, reason: str) -> list[tuple[str, str]]:
        self._warn_no_effect(reason)
        return [("layers", f"whole: {reason}")]
