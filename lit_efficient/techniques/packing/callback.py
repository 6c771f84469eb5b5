"""``SequencePacking``."""

from functools import partial

from typing_extensions import override

from lit_efficient.core import layers
from lit_efficient.core.blocks import NONE_FOUND, Layers, describe, find_blocks
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, GivenUp
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.technique import Report, Run
from lit_efficient.techniques.batching.loops import EvaluationLoop, TrainingLoop, own_loop, refuse_own_loops
from lit_efficient.techniques.batching.packing import Packs
from lit_efficient.techniques.packing.packed_step import Stack, Way
from lit_efficient.techniques.packing.packer import SequencePacker
from lit_efficient.core.budget import Budget

_BLOCKS = "SequencePacking's `blocks`"


class SequencePacking(Packs):
    """Has the model's blocks and its head compute only real tokens. The step runs once, and sees the padded batch.

    It is compared with the plain step on a few real rows first. After that, a batch whose loss turns out to depend on
    padding is done again as it is. It applies to every kind of step.

    Example::

        Trainer(callbacks=[SequencePacking()])

    Args:
        blocks: Class names or name patterns of the blocks. ``None`` finds the repeated layers.
    """

    _stage = Stage.GUARD
    _in_evaluation = True

    def __init__(self, *, blocks: str | list[str] | None = None) -> None:
        self._patterns = layers.patterns(_BLOCKS, blocks)
        self.blocks = blocks

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        super()._refuse_unsupported(run)
        if self._origin != "strategy" and run.fitting:
            refuse_own_loops(self, run, needs_backward=False)

    def _stack(self, run: Run) -> Stack:
        if Stack not in run.services:
            blocks = find_blocks(_BLOCKS, self._patterns, run.module)
            run.services[Stack] = Stack(
                run.module, blocks, run.trainer.strategy.root_device, has_limit=bool(run.memory_limits)
            )
        return run.services[Stack]

    @override
    def _packer(self, run: Run, stage: str) -> SequencePacker | None:
        return SequencePacker(run.trainer, stack, stage) if (stack := self._stack(run)).blocks else None

    @override
    def _apply(self, run: Run) -> Report:
        obstacle = (run.fitting and own_loop(run)) or (None if self._stack(run).blocks else NONE_FOUND)
        if obstacle is not None:
            return partial(self._nothing, obstacle)
        if EvaluationLoop not in run.services and lockstep_of(run.trainer) is None:
            EvaluationLoop(run, Budget(run.trainer, run.module, None, copies_of_gradients=0))
        if not run.fitting:
            return list
        loop = run.services.get(TrainingLoop) or TrainingLoop(run, self, None, None, None)
        if not isinstance(loop.planner.packer, SequencePacker):
            return partial(self._nothing, "under manual optimization on several devices no batch could be done again")
        return partial(self._report, self._stack(run), loop.planner.packer)

    def _report(self, stack: Stack, packer: SequencePacker) -> list[tuple[str, str]]:
        outcomes = packer.outcomes
        if packer.padding is None:
            return [("padding", "none worth removing so far")]
        subject = f"padding in {packer.padding.describe()}"
        if packer.obstacle is not None:
            return [GivenUp(*row) for row in self._nothing(packer.obstacle, subject)]
        ways = {name: way for (name, _), way in (packer.ways | outcomes.ways).items()}
        groups: dict[str, Layers] = {}
        for name, block in stack.blocks.items():
            way = Way.PADDED if name in outcomes.passed_over else ways.get(name)
            reason = outcomes.passed_over.get(name) or packer.reasons.get(name)
            if way is not None:
                why = f", as {reason} {'otherwise' * (way is Way.GROUPS)}".rstrip() if reason else ""
                groups.setdefault(way.value + why, {})[name] = block
        computed = (
            f"{outcomes.positions / outcomes.padded_positions:.0%} of the positions computed; " if outcomes.ways else ""
        )
        partly = (
            [(name, "not computed at padded positions") for name in packer.result.partly_equal] if packer.result else []
        )
        return [
            Applied(subject, f"{computed}{packer.result}"),
            *((describe(group), way) for way, group in groups.items()),
            *partly,
        ]

    def _nothing(self, reason: str, subject: str = "padding") -> list[tuple[str, str]]:
        self._warn_no_effect(reason)
        return [(subject, f"kept: {reason}")]
