"""Guesses at the padding of each step's batch, when a block first asks for it.

Any guess will do. Each call of a block verifies that no real token attends to what was left out, and a deferred result
computes the padding if the step reads it. Whether to pack is decided by a rule, so that timing never decides the draws.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import ambient, host, tree
from lit_efficient.core.attention.choice import Chooser
from lit_efficient.core.order import Stage
from lit_efficient.core.padding import Padding, Profile
from lit_efficient.core.rows import RowFinder
from lit_efficient.core.steps import TRAINING, Step
from lit_efficient.core.technique import Run
from lit_efficient.deferred.lifetime import Lifetime
from lit_efficient.techniques.attention import router
from lit_efficient.techniques.packing.batch import PackedBatch
from lit_efficient.techniques.packing.checks import Cleared
from lit_efficient.techniques.packing.for_graphs import Sizes
from lit_efficient.techniques.packing.own_checkpoints import OwnCheckpoints

MOST_REAL_SHARE = 0.9


class Packer:
    """The state that a run's packed blocks share. It wraps each step, and hands the blocks its ``PackedBatch``."""

    def __init__(self, run: Run, blocks: Iterable[nn.Module], *, is_asked: bool) -> None:
        self.run, self._device, self._is_asked = run, run.trainer.strategy.root_device, is_asked
        self.sizes = Sizes(has_limit=bool(run.memory_limits))
        self.padding: Padding | None = None
        """How the last batch that had padding was padded, for the report and the plan."""
        self.step: Step | None = None
        self.steps = 0
        self.ways: dict[object, Cleared | None] = {}
        """How each block that met padding in the last step has run. ``None`` is padded."""
        self._chooser: Chooser | None = None
        self._finders: defaultdict[str, RowFinder] = defaultdict(RowFinder)
        self._looks: Counter[str] = Counter()
        self._with_padded_floats: set[str] = set()
        self._packed: dict[str, bool] = {}
        self._spared = 0
        """The positions that the running step's blocks have not had to compute."""
        self._computed = self._padded = 0
        self._start()
        self.checkpoints = OwnCheckpoints(run.module, blocks, lambda: self.has_padding)
        self.lifetime = run.service(Lifetime)
        host.remember_originals(run)
        run.steps.add(run.attachments, Stage.PACKING, self._around_step)

    @property
    def computed_share(self) -> float:
        """The share of the positions that the blocks have really computed, in all training steps with padding."""
        return self._computed / max(1, self._padded)

    def count(self, computed: int, padded: int) -> None:
        self._spared += padded - computed
        if self.step is not None and self.step.hook == TRAINING:
            self._computed += computed
            self._padded += padded

    def batch_for(self, rows: int, width: int) -> PackedBatch | None:
        """The batch for a block whose input starts with these two sizes, in either order. ``None`` means run padded."""
        # A checkpoint around the block would not run it packed again in backward. Only our own slices do.
        is_hidden = private.is_transformed() or (not ambient.slices and private.saved_tensors_are_hooked())
        if is_hidden or not ambient.slices:
            may_match = self.step is not None and self._may_match(rows, width)
            if may_match and is_hidden:
                self.checkpoints.bind(self.run.lasting)
            return self._batch() if may_match and not is_hidden else None
        own = ambient.slices[-1]
        if self not in own.decisions:
            whole = None if self.step is None else self._batch()
            own.decisions[self] = whole.of_rows(own.rows) if whole is not None and whole.rows == own.total else None
        return own.decisions[self]

    @property
    def has_padding(self) -> bool:
        """Whether the running step's batch has padding that is worth removing."""
        return self.step is not None and self._batch() is not None

    def _start(self) -> None:
        self._shapes: set[tuple[int, int]] | None = None
        self._guessed: list[PackedBatch | None] = []

    def _around_step(self, step: Step, call: Callable[[], Any]) -> Any:
        if self.run.is_plain_step and not self._is_asked:
            return call()
        self.step, self.steps, self._spared = step, self.steps + 1, 0
        step.real_share, self.ways = self._real_share, {}
        try:
            if self._packed.get(step.hook):
                self._batch()  # now, while the device is still busy with the last step
            return call()
        finally:
            self._packed[step.hook], self.step = self._spared > 0, None
            self._start()

    def _real_share(self) -> float:
        packs = self.step is not None and (self._packed.get(self.step.hook) or self._spared > 0)
        return batch.real_share if packs and (batch := self._batch()) is not None else 1.0

    def _may_match(self, rows: int, width: int) -> bool:
        """Whether the batch has a tensor of about these sizes. This cheap test spares models without sequences."""
        if self._shapes is None:
            assert self.step is not None
            tensors = [each for each in tree.tensors(self.step.batch) if not each.is_nested and each.ndim in (2, 3)]
            self._shapes = {(len(each), each.shape[1] + shift) for each in tensors for shift in (-1, 0, 1)}
        return (rows, width) in self._shapes or (width, rows) in self._shapes

    def _batch(self) -> PackedBatch | None:
        if not self._guessed:
            with private.unseen_by_modes():
                self._guessed.append(self._guess())
        return self._guessed[0]

    def _guess(self) -> PackedBatch | None:
        assert self.step is not None
        hook, rows = self.step.hook, self._finders[self.step.hook].find(self.step.batch)
        if rows is None:
            return None
        # Looking for padding in floats costs a pass over them, so until some is found only batches 1, 2, 4, ... do.
        self._looks[hook] += 1
        with_floats = self._looks[hook].bit_count() == 1 or hook in self._with_padded_floats
        parts = {path: part for path, part in rows.parts.items() if isinstance(part, Tensor)}
        on_host = {path: found for path, part in parts.items() if (found := host.original_of(part)) is not None}
        profile = Profile(replace(rows, parts=parts | on_host), with_floats=with_floats)
        spans = [] if (padding := profile.guess) is None else padding.spans(profile)
        if padding is None or all(axis.lengths.mean() > MOST_REAL_SHARE * axis.width for axis in spans):
            return None
        if any(parts[path].is_floating_point() for axis in padding.axes for path, _ in axis.markers):
            self._with_padded_floats.add(hook)
        self.padding, self._chooser = padding, self._chooser or Chooser("auto", self._device)
        # The backend of a running FlashAttention holds for packed rows too.
        return PackedBatch(spans, self._device, router.active[-1].chooser if router.active else self._chooser)
