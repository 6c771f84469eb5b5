"""Finds the cheapest way to make a micro-batch fit: savings that cost nothing first, then the least checkpointing."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from lit_efficient.core.blocks import NONE_FOUND, find_blocks
from lit_efficient.core.recomputation.store import can_offload
from lit_efficient.core.technique import Technique
from lit_efficient.planner.switches import Switches
from lit_efficient.planner.trial_runner import TrialError, TrialRunner
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.checkpointing.callback import ActivationCheckpointing
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.loss.lazy_head import usual_chunk_tokens

# A chunk of logits may take this share of the room, and is slow below this many tokens.
_SHARE_OF_A_CHUNK = 0.25
_FEWEST_FAST_TOKENS = 64
_FEWEST_TOKENS = 16
_A_SAVING = 0.97


class Fitter:
    """``dropped`` gains each technique that fails or does nothing, with the reason."""

    def __init__(
        self, runner: TrialRunner, free: Collection[type[Technique]], dropped: dict[type[Technique], str]
    ) -> None:
        self._runner, self._free, self.dropped = runner, free, dropped
        self.blocks = find_blocks("blocks", None, runner.run.module)
        loss = ChunkedLoss()
        loss._origin = "strategy"
        self.head = max(loss._candidates(runner.run.module).values(), key=lambda head: head.out_features, default=None)

    def may_use(self, kind: type[Technique]) -> bool:
        return kind in self._free and kind not in self.dropped

    @contextmanager
    def barring(self, kind: type[Technique]) -> Iterator[None]:
        free, self._free = self._free, [each for each in self._free if each is not kind]
        try:
            yield
        finally:
            self._free = free

    def works(self, kind: type[Technique], setup: Switches, rows: int) -> bool:
        """Whether ``kind``, which is new in ``setup``, runs and acts."""
        if not self.may_use(kind):
            return False
        try:
            self._runner.need(setup, rows)
        except TrialError as error:
            self.dropped[kind] = f"its trial failed ({error})"
            return False
        if reason := self._runner.why_idle(kind, setup):
            self.dropped[kind] = reason
        return kind not in self.dropped

    def fit(self, setup: Switches, rows: int) -> Switches:
        """``setup`` with what it takes to fit the longest ``rows``, or failing that with all that saves memory."""
        runner = self._runner
        # Slices cost as much as checkpointing all blocks, and so go first without it.
        may_slice = rows == runner.layout.count and runner.may_slice
        if setup.sliced or not may_slice:
            return self._fit(replace(setup, sliced=may_slice), rows, is_last=True)
        whole = self._fit(setup, rows, is_last=rows == 1)
        if runner.fits(whole, rows):
            return whole
        return self._fit(replace(setup, sliced=True), rows, is_last=True)

    def _fit(self, setup: Switches, rows: int, *, is_last: bool) -> Switches:
        fits = self._runner.fits
        if fits(setup, rows):
            return setup
        setup = self._with_smaller_chunks(setup, _SHARE_OF_A_CHUNK * self._runner.room(setup), _FEWEST_FAST_TOKENS)
        if fits(setup, rows):
            return setup
        most = self._checkpointed(setup, rows)
        if not setup.attention and self._saves(FlashAttention, replace(most, attention=True), most, rows):
            setup, most = replace(setup, attention=True), replace(most, attention=True)
            if fits(setup, rows):
                return setup
        if fits(most, rows):
            return self._with_fewest_blocks(setup, most, rows)
        if not is_last:
            return most
        if most.fraction and self._saves(ActivationCheckpointing, replace(most, policy="tiled"), most, rows):
            most = replace(most, policy="tiled")
        if not fits(most, rows) and most.fraction and can_offload(self._runner.run.trainer.strategy.root_device):
            offloaded = replace(most, offload=True)
            most = offloaded if self._need(offloaded, rows) <= self._need(most, rows) else most
        return most if fits(most, rows) else self._with_smaller_chunks(most, 0, _FEWEST_TOKENS)

    def leanest(self, setup: Switches) -> Switches:
        setup = self._with_smaller_chunks(setup, _SHARE_OF_A_CHUNK * self._runner.room(setup), _FEWEST_FAST_TOKENS)
        return self._checkpointed(setup, 0)

    def tighter(self, setup: Switches) -> Switches:
        """The next step when an allocation has failed that no measurement foresaw."""
        if not self.blocks or not self.may_use(ActivationCheckpointing):
            return self._with_smaller_chunks(setup, 0, _FEWEST_FAST_TOKENS)
        if setup.fraction < 1 or setup.policy == "selective":
            return replace(setup, policy="full", fraction=min(1.0, max(0.5, 2 * setup.fraction)))
        if setup.policy == "full":
            return replace(setup, policy="tiled")
        offload = can_offload(self._runner.run.trainer.strategy.root_device)
        return self._with_smaller_chunks(replace(setup, offload=offload), 0, _FEWEST_FAST_TOKENS)

    def _need(self, setup: Switches, rows: int) -> float:
        return self._runner.need(setup, rows).total

    def _saves(self, kind: type[Technique], setup: Switches, without: Switches, rows: int) -> bool:
        before = self._runner.need(without, rows).activations
        return self.works(kind, setup, rows) and self._runner.need(setup, rows).activations <= _A_SAVING * before

    def _with_smaller_chunks(self, setup: Switches, most_bytes: float, fewest: int) -> Switches:
        if not setup.chunked or self.head is None or not self.may_use(ChunkedLoss):
            return setup
        fitting = max(fewest, int(most_bytes / (4 * self.head.out_features)))
        tokens = 1 << (fitting.bit_length() - 1)
        is_smaller = tokens < (setup.chunk_tokens or usual_chunk_tokens(self.head))
        return replace(setup, chunk_tokens=tokens) if is_smaller else setup

    def _checkpointed(self, setup: Switches, rows: int) -> Switches:
        if not self.blocks and self.may_use(ActivationCheckpointing):
            self.dropped[ActivationCheckpointing] = NONE_FOUND
        most = replace(setup, fraction=1.0)
        return most if self.works(ActivationCheckpointing, most, rows) else setup

    def _with_fewest_blocks(self, too_large: Switches, fitting: Switches, rows: int) -> Switches:
        """Memory falls about evenly with each block, so the first guess is mostly right."""
        count, limit = len(self.blocks), self._runner.budget.limit.usable
        low, high = round(too_large.fraction * count), count
        while high - low > 1:
            above, below = self._need(too_large, rows), self._need(fitting, rows)
            is_known = math.isfinite(above) and above > below
            share = (above - limit) / (above - below) if is_known else 0.5
            guess = min(max(low + math.ceil(share * (high - low)), low + 1), high - 1)
            setup = replace(fitting, fraction=round(guess / count, 4))
            if self._runner.fits(setup, rows):
                high, fitting = guess, setup
            else:
                low, too_large = guess, setup
        return fitting
