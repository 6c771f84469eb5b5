"""Defines the callback ``SequencePacking``, which puts a ``PackedBlock`` in front of each block and reports on them."""

from functools import partial

from typing_extensions import override

from lit_efficient.core import layers
from lit_efficient.core.blocks import NONE_FOUND, Layers, describe, find_blocks
from lit_efficient.core.interception import intercept
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, Checked, GivenUp
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.steps import TRAINING
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.packing.block import PackedBlock
from lit_efficient.techniques.packing.packer import Packer

_BLOCKS = "SequencePacking's `blocks`"


class SequencePacking(Technique):
    """Has the model's blocks and its head compute only real tokens. The step runs once, and sees the padded batch.

    Each block is checked alone before it is packed. Its result computes the padding only if the step reads that. It
    applies to every kind of step.

    Example::

        Trainer(callbacks=[SequencePacking()])

    Args:
        blocks: Class names or name patterns of the blocks. ``None`` finds the repeated layers.
    """

    _stage = Stage.PACKING
    _in_evaluation = True

    def __init__(self, *, blocks: str | list[str] | None = None) -> None:
        self._patterns = layers.patterns(_BLOCKS, blocks)
        self.blocks = blocks

    @override
    def _apply(self, run: Run) -> Report:
        found = find_blocks(_BLOCKS, self._patterns, run.module)
        if not found:
            return partial(self._nothing, NONE_FOUND)
        if lockstep_of(run.trainer) is not None:
            return partial(self._nothing, "sharded ranks have to run each block equally often")
        packer = run.services[Packer] = Packer(run, found.values(), is_asked=self._origin != "strategy")
        blocks = [PackedBlock(name, layer, packer) for name, layer in found.items()]
        for block in blocks:
            intercept(run.attachments, block.layer, Stage.PACKING, block.call)
        return partial(self._report, packer, blocks)

    def _report(self, packer: Packer, blocks: list[PackedBlock]) -> list[tuple[str, str]]:
        groups: dict[str, Layers] = {}
        for block in blocks:
            if (outcome := block.outcome(TRAINING)) is not None:
                groups.setdefault(outcome, {})[block.name] = block.layer
        if packer.padding is None or not groups:
            return [("padding", "none worth removing so far")]
        subject, rows = (
            f"padding in {packer.padding.describe()}",
            [(describe(each), way) for way, each in groups.items()],
        )
        packed = [block for block in blocks if block.is_packed_in(TRAINING)]
        if not packed:
            return [GivenUp(*row) for row in self._nothing(next(iter(groups)).partition(", as ")[2], subject)]
        error = max(block.error for block in packed)
        return [
            Applied(subject, f"{packer.computed_share:.0%} of the positions computed"),
            Checked("packed blocks", f"gradient error {error:.1e} against the padded ones"),
            *rows,
        ]

    def _nothing(self, reason: str, subject: str = "padding") -> list[tuple[str, str]]:
        self._warn_no_effect(reason)
        return [(subject, f"kept: {reason}")]
