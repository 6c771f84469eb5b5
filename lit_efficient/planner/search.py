"""Changes one switch at a time, makes each change fit, and keeps it if it is clearly faster side by side."""

import math
from dataclasses import dataclass, replace

import torch

from lit_efficient.core.blocks import kind_of
from lit_efficient.core.devices import is_synchronous
from lit_efficient.core.sizes import show
from lit_efficient.core.technique import Technique
from lit_efficient.planner.confirming import confirm_compiled
from lit_efficient.planner.fitting import Fitter
from lit_efficient.planner.permissions import LEAN_OPTIMIZER, MIXED_PRECISION, Permissions
from lit_efficient.planner.switches import Switches
from lit_efficient.planner.time_budget import TimeBudget
from lit_efficient.planner.trial_runner import TrialError, TrialRunner
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.channels_last import ChannelsLast, convolutions_in
from lit_efficient.techniques.checkpointing.callback import ActivationCheckpointing
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.loss.callback import ChunkedLoss

CLEAR_GAIN = 1.05
# A lean optimizer changes the numbers, and its update, which is not timed, is slower.
_GAIN_FOR_A_LEAN_OPTIMIZER = 1.15
_NOISE_OF_TWO_ROUNDS = 0.12
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 7
_TIMINGS_WORTH_AN_UPDATE = 12
COPIES_OF_LOGITS = 4
SECONDS_TO_COMPILE = 60.0
"""For each kind of block, with an empty cache."""
_SECONDS_TO_CAPTURE, _SECONDS_TO_BENCHMARK = 15.0, 10.0
_FEWEST_ROWS_TO_SPARE_ONE = 4


@dataclass
class Candidate:
    setup: Switches
    peak: float
    micro_batches: int
    seconds: float = math.inf
    """The best time of a batch's step."""


class Search:
    def __init__(self, runner: TrialRunner, fitter: Fitter, permissions: Permissions, time_budget: TimeBudget) -> None:
        self._runner, self._fitter, self._permissions, self._time_budget = runner, fitter, permissions, time_budget
        self.candidates: dict[Switches, Candidate] = {}
        self.gains: dict[str, str] = {}
        """What each entry that is missing from ``allow`` would give."""
        self.speeds: dict[str, float] = {}
        self.notes: dict[str, str] = {}
        self.is_cut_short = False
        self._best, self._rows, self._seconds_per_timing = Switches(), 1, 0.0
        self._relative: dict[Switches, float] = {}
        self.update = 0.0

    def fastest(self, first: Switches, rows: int) -> Switches:
        """``first`` fits a micro-batch of ``rows`` rows, the fewest that can run."""
        self._best, self._rows, self._relative = first, rows, {first: 1.0}
        try:
            self._runner.times_a_share = not self._runner.is_held_back(first)
            self._time_budget.show(f"timing {first}")
            self._best = first = self._with_cudnn_benchmark(first)
            self._relative, self._time_budget.step_seconds = {first: 1.0}, self._time(first)
        except TrialError:
            return first
        if self._time_budget.covers(_TIMINGS_WORTH_AN_UPDATE * self._seconds_per_timing):
            self.update = self._runner.seconds_of_an_update(first)
            self.candidates[first].seconds += self.update
        self._try_switches()
        self._try_more_checkpointing()
        self._try_lean_optimizer()
        self._try_mixed_precision()
        self._try_compiler("Compile", replace(self._best, compiled=True), SECONDS_TO_COMPILE)
        run = self._runner.run
        # A capture may fail at any step, and one that optimizes by hand could then not be done again.
        if not is_synchronous(run.trainer.strategy.root_device) and run.module.automatic_optimization:
            seconds = SECONDS_TO_COMPILE if self._best.compiled else _SECONDS_TO_CAPTURE
            self._try_compiler("CUDA graphs", replace(self._best, graphs=True), seconds)
        unit = self.candidates[self._best].seconds / self._relative[self._best]
        for setup, share in self._relative.items():  # times from different moments would show the machine's drift
            self.candidates[setup].seconds = unit * share
        return self._best

    def _with_cudnn_benchmark(self, setup: Switches) -> Switches:
        """cuDNN keeps the first kernel that it chose for a shape, so the mode's rival is timed on a row less."""
        runner, rival = self._runner, replace(setup, cudnn_benchmark=True)
        is_free = ChannelsLast in self._permissions.free and not torch.backends.cudnn.benchmark
        if is_synchronous(runner.run.trainer.strategy.root_device) or not (
            is_free and convolutions_in(runner.run.module)
        ):
            return setup
        if runner.timed_rows(setup).shape.rows < _FEWEST_ROWS_TO_SPARE_ONE:
            return setup
        self._time_budget.step_seconds = ours = min(runner.seconds(setup, fewer=1) for _ in range(_FEWEST_ROUNDS))
        if not self._time_budget.covers(_SECONDS_TO_BENCHMARK):
            return setup
        gain = ours / min(runner.seconds(rival) for _ in range(_FEWEST_ROUNDS))
        self.notes["cuDNN's benchmark mode"] = f"{'not used: ' * (gain <= CLEAR_GAIN)}{gain:.2f}× as fast"
        return rival if gain > CLEAR_GAIN else setup

    def _try_switches(self) -> None:
        if self._best.channels_last and self._challenge(self._relaxed.without(ChannelsLast)):
            self.notes["ChannelsLast"] = "not used: the usual layout was faster"
        if self._best.attention:  # it was added for its memory, which more checkpointing may give at less cost
            with self._fitter.barring(FlashAttention):
                self._challenge(self._relaxed.without(FlashAttention))
        elif self._fitter.may_use(FlashAttention):
            self._challenge(replace(self._relaxed, attention=True), new=FlashAttention)
        if self._best.mixed:
            self._challenge(replace(self._relaxed, mixed=False))
        if self._best.chunked and self._has_room_for_logits():
            self._challenge(self._relaxed.without(ChunkedLoss))

    def _try_more_checkpointing(self) -> None:
        runner = self._runner
        while self._fitter.may_use(ActivationCheckpointing) and self._best.fraction < 1:
            if runner.micro_batches(self._best) == runner.micro_batches(self._best, by_memory=False):
                break
            rows = min(2 * len(runner.micro_batches(self._best)[0]), runner.layout.count)
            if rows <= self._rows or not self._challenge(self._best, rows=rows):
                break
        if self._best.fraction and not self._best.offload:
            self._challenge(replace(self._relaxed, policy="selective"))

    def _try_lean_optimizer(self) -> None:
        choices = self._permissions.lean_optimizers
        if self._best.optimizer is not None or not choices:
            return
        is_allowed, frees = self._permissions.allows(LEAN_OPTIMIZER), show(self._runner.saving(choices[0]))
        gain = None
        if self._runner.is_held_back(self._best):
            # On a CPU the slower update takes back what the memory gives.
            may_win = is_allowed and self._runner.run.trainer.strategy.root_device.type == "cuda"
            margin = _GAIN_FOR_A_LEAN_OPTIMIZER if may_win else math.inf
            gain = self._compare(replace(self._relaxed, optimizer=choices[0]), self._rows, margin)
        if not is_allowed:
            self.speeds |= {LEAN_OPTIMIZER: gain} if gain else {}
            self.gains[LEAN_OPTIMIZER] = f"would free {frees}{'' if gain is None else f', and {_speed(gain)}'}"

    def _try_mixed_precision(self) -> None:
        if self._permissions.could_mix and not self._permissions.allows(MIXED_PRECISION):
            gain = self._compare(replace(self._relaxed, mixed=True), self._rows, math.inf)
            if gain is not None:
                self.gains[MIXED_PRECISION], self.speeds[MIXED_PRECISION] = f"would {_speed(gain)}", gain

    def _try_compiler(self, name: str, rival: Switches, seconds_for_a_kind: float) -> None:
        runner, fitter, time_budget = self._runner, self._fitter, self._time_budget
        if not fitter.may_use(Compile) or not fitter.blocks:
            return
        expected = seconds_for_a_kind * len({kind_of(block) for block in fitter.blocks.values()})
        if runner.trials.writes:
            fitter.dropped[Compile] = "the step writes to weights, which a compiled trial could not undo"
        elif not time_budget.knows_length:
            self.notes[name] = "not tried: the run's length is unknown; set `max_steps`"
        elif not time_budget.run_covers(expected):
            self.notes[name] = f"not tried: the run is too short to win back about {expected:.0f} s"
        else:
            time_budget.show(f"trying {name}")
            start, confirmation = time_budget.spent, confirm_compiled(runner, rival)
            if confirmation.is_refuted:
                self.notes[name] = f"not used: {confirmation.outcome}"
                return
            cost, run_seconds = time_budget.spent - start, time_budget.batches * time_budget.step_seconds
            gain = self._duel(rival, max(CLEAR_GAIN, 1 / max(1e-9, 1 - cost / run_seconds)))
            if gain is not None:
                self.candidates[rival].peak += confirmation.more_bytes - runner.budget.for_graphs
                outcome = "" if self._best == rival else "not used: "
                self.notes[name] = f"{outcome}{gain:.2f}× as fast for {cost:.0f} s; {confirmation.outcome}"
            if self._best == rival:
                runner.budget.for_graphs = confirmation.more_bytes

    @property
    def _relaxed(self) -> Switches:
        """The best without its checkpointing, of which another setup may need less or more."""
        return self._best.without(ActivationCheckpointing)

    def _has_room_for_logits(self) -> bool:
        runner, head = self._runner, self._fitter.head
        # Packed, the plain loss would still pass over the logits of all the padding.
        if head is None or runner.layout.packing is not None or runner.is_held_back(self._best):
            return False
        tokens = max(map(len, runner.micro_batches(self._best))) * (runner.layout.width or 1)
        logits = 4 * tokens * head.out_features
        return runner.peak(self._best).total + COPIES_OF_LOGITS * logits <= runner.budget.limit.usable

    def _challenge(self, setup: Switches, *, rows: int | None = None, new: type[Technique] | None = None) -> bool:
        before = self._best
        self._compare(setup, rows or self._rows, CLEAR_GAIN, new)
        self._rows = rows if rows and self._best != before else self._rows
        return self._best != before

    def _compare(self, setup: Switches, rows: int, margin: float, new: type[Technique] | None = None) -> float | None:
        """How many times as fast as the best ``setup`` is once it fits; it becomes the best above ``margin``."""
        if not self._time_budget.covers((2 * _FEWEST_ROUNDS + 1) * self._seconds_per_timing):
            self.is_cut_short = True
            return None
        if math.isfinite(margin) and self._changes_the_draws(setup):
            self.notes["timing"] = "no say in what would change the random draws, so that a seed repeats the run"
            return None
        try:
            if new is not None and not self._fitter.works(new, replace(setup, fraction=self._best.fraction), rows):
                return None
            setup = self._fitter.fit(setup, rows)
            is_rival = setup != self._best and not setup.sliced and self._runner.fits(setup, rows)
        except TrialError as error:
            self.notes[str(setup)] = f"not used: its trial failed ({error})"
            return None
        return self._duel(setup, margin) if is_rival else None

    def _changes_the_draws(self, setup: Switches) -> bool:
        """Another kernel or layout draws other dropout masks, and so do micro-batches of another size."""
        runner = self._runner
        may_split = not runner.planner.stays_whole and (
            runner.budget.has_asked_limit or runner.is_held_back(self._best)
        )
        changes_kernels = (setup.attention, setup.channels_last) != (self._best.attention, self._best.channels_last)
        return runner.trials.draws and (may_split or changes_kernels)

    def _duel(self, rival: Switches, margin: float) -> float | None:
        """In turns, so that a change in the machine's speed hits both."""
        self._time_budget.show(f"timing {rival}")
        ours = theirs = math.inf
        try:
            for rounds in range(1, _MOST_ROUNDS + 1):
                theirs, ours = min(theirs, self._time(rival)), min(ours, self._time(self._best))
                noise = 1 + _NOISE_OF_TWO_ROUNDS / max(1, rounds - 1)
                is_clear = not 1 / noise < ours / theirs / margin < noise
                is_last = is_clear or not self._time_budget.covers(8 * self._seconds_per_timing)
                if rounds >= _FEWEST_ROUNDS and is_last:
                    break
        except TrialError as error:
            self.notes[str(rival)] = f"not used: its trial failed ({error})"
            return None
        self._relative[rival] = self._relative[self._best] * theirs / ours
        if ours / theirs > margin:
            self._best = rival
        self._time_budget.step_seconds = self.candidates[self._best].seconds
        return ours / theirs

    def _time(self, setup: Switches) -> float:
        start = self._time_budget.spent
        seconds = self._runner.seconds(setup) + self.update
        self._seconds_per_timing = self._time_budget.spent - start
        known = Candidate(setup, self._runner.peak(setup).total, len(self._runner.micro_batches(setup)), seconds)
        known.seconds = min(seconds, self.candidates.get(setup, known).seconds)
        self.candidates[setup] = known
        return seconds


def _speed(gain: float) -> str:
    return f"run {gain:.1f}× as fast" if gain > CLEAR_GAIN else "run no faster"
