"""Makes the plan on one batch: room for the checks, a setup that fits, a faster one, and its confirmation."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce

import torch

from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.sizes import show
from lit_efficient.core.technique import Technique
from lit_efficient.planner import optimizers
from lit_efficient.planner.allowance import Allowance
from lit_efficient.planner.bench import Bench, TrialError
from lit_efficient.planner.confirming import Confirmer
from lit_efficient.planner.fitting import Fitter
from lit_efficient.planner.permissions import INEXACT_SPLIT, LEAN_OPTIMIZER, MIXED_PRECISION, Permissions
from lit_efficient.planner.search import Candidate, Search
from lit_efficient.planner.setup import Setup
from lit_efficient.step.sampling import unlike_rows
from lit_efficient.techniques.checkpointing.callback import ActivationCheckpointing
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.trials.budget import Footprint, Remedies

_ROWS_OF_A_CHECK = 4
_STOPPED = "its trial was stopped when little was left free"


@dataclass
class Findings:
    """What planning has learnt, beside the setup."""

    dropped: dict[type[Technique], str] = field(default_factory=dict)
    candidates: list[Candidate] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    how: str = "the cheapest that fits"


class Planning:
    def __init__(self, bench: Bench, permissions: Permissions, allowance: Allowance, findings: Findings) -> None:
        self._bench, self._permissions, self._allowance, self._findings = bench, permissions, allowance, findings
        self._fitter = Fitter(bench, permissions.free, findings.dropped)

    def plan(self, first: Setup, stored: Setup | None) -> Setup:
        """Raises ``TrialError`` if not even plain steps can be tried."""
        bench = self._bench
        bench.expect_optimizer(bench.optimizer)
        first = self._working(first)
        self._check(first)
        if stored is not None and bench.fits(stored, bench.fewest_rows):
            self._findings.how = "from the checkpoint"
            self._note_idle_loss(stored)
            return self._commit(stored)
        self._allowance.show("finding what fits")
        return self._commit(self._confirmed(self._fastest(self._fit(first)), first))

    def _working(self, first: Setup) -> Setup:
        """``first`` without a technique that makes the step fail."""
        try:
            self._bench.need(first, 0)
        except TrialError as error:
            if not first.chunked:
                raise
            self._bench.start_again()
            self._bench.need(plain := first.without(ChunkedLoss), 0)
            self._findings.dropped[ChunkedLoss] = f"its trial failed ({error})"
            return plain
        return first

    def _check(self, first: Setup) -> None:
        """The proof of splitting needs a few rows together, and may need more saving than training will."""
        bench, layout = self._bench, self._bench.layout
        rows = unlike_rows(layout, bench.padding(first), min(_ROWS_OF_A_CHECK, layout.count), 0.6)
        roomy = replace(first, optimizer=self._leanest_optimizer(first))
        setup = first if bench.has_room_for(roomy, rows) else self._fitter.leanest(roomy)
        if not bench.has_room_for(replace(setup, optimizer=roomy.optimizer), rows[:2]):
            setup = self._fitter.fit(setup, len(rows[:2]))
        bench.hand_over(setup)
        if bench.stepper.proof.is_due(layout):
            self._allowance.show("checking that pieces give the batch's gradient")
            bench.stepper.check(layout, bench.step)
            bench.follow_the_proof()

    def _leanest_optimizer(self, setup: Setup) -> str | None:
        """Checks run before there is any state, so they may use the room of the leanest optimizer."""
        lean = self._permissions.lean_optimizers if self._permissions.may_swap_optimizer else []
        return lean[-1] if lean else setup.optimizer

    def _fit(self, first: Setup) -> Setup:
        """Changes the numbers only as far as it has to."""
        bench, rows = self._bench, self._bench.fewest_rows
        lean = self._permissions.lean_optimizers if self._permissions.may_swap_optimizer else []
        lean = lean[lean.index(bench.optimizer) + 1 :] if bench.optimizer in lean else lean
        tried = []
        for optimizer in (bench.optimizer, *lean):
            # Autocast's copies of the weights can outweigh what it saves.
            for mixed in dict.fromkeys([first.mixed, False]):
                tried.append(setup := self._fitter.fit(replace(first, optimizer=optimizer, mixed=mixed), rows))
                if bench.fits(setup, rows):
                    return setup
        needs = {setup: bench.need(setup, rows, at_any_cost=True) for setup in tried}
        least = min(reversed(needs), key=lambda setup: needs[setup].total)
        if needs[least].total > bench.budget.limit.most:
            raise self._nothing_fits(least, needs[least])
        return least

    def _note_idle_loss(self, setup: Setup) -> None:
        if setup.chunked and (reason := self._bench.why_idle(ChunkedLoss, setup)):
            self._findings.dropped[ChunkedLoss] = reason

    def _fastest(self, setup: Setup) -> Setup:
        self._note_idle_loss(setup)
        if self._allowance.is_too_short:
            self._findings.how += ", as the run is too short to time others"
        elif torch.are_deterministic_algorithms_enabled():
            self._findings.how += ", as timing others would not be deterministic"
        else:
            search = Search(self._bench, self._fitter, self._permissions, self._allowance)
            setup = search.fastest(setup, self._bench.fewest_rows)
            self._findings.candidates = list(search.candidates.values())
            self._findings.notes |= search.notes | {f"allow: [{key}]": gain for key, gain in search.gains.items()}
            if len(search.candidates) > 1:
                self._findings.how = f"the fastest of {len(search.candidates)}"
            self._findings.how += ", with no time for more" * search.is_cut_short
        return setup

    def _confirmed(self, setup: Setup, first: Setup) -> Setup:
        """Drops a technique that changes the gradient, and makes the rest fit again."""
        confirmer = Confirmer(self._bench)
        while kinds := [kind for kind in replace(setup, compiled=False).arguments() if self._fitter.may_use(kind)]:
            self._allowance.show("comparing gradients with the plain step's")
            confirmation = confirmer.confirm(setup)
            if not confirmation.is_refuted:
                self._findings.notes = {"gradient": confirmation.outcome} | self._findings.notes
                break
            faulty = next((kind for kind in kinds if not confirmer.confirm(setup.without(kind)).is_refuted), kinds[0])
            self._findings.dropped[faulty] = confirmation.outcome
            first = first.without(faulty)
            setup = self._fit(first)
        return setup

    def _commit(self, setup: Setup) -> Setup:
        bench = self._bench
        while setup.optimizer != bench.optimizer:
            assert setup.optimizer is not None
            lean = LeanOptimizer(name=setup.optimizer)
            lean._origin = "strategy"
            bench.run.replace(bench.run.find(LeanOptimizer), lean, lean._apply(bench.run))
            optimizers.accept_unused_state(bench.run)
            bench.expect_optimizer(setup.optimizer)
            bench.hand_over(setup)
            if not bench.fits(setup, bench.fewest_rows):  # its update needs room too, which only a trial shows
                setup = self._fit(setup)
        bench.hand_over(setup)
        if setup.uncut:
            bench.stepper.proof.stop_cutting("kept: the batch is faster whole")
        return setup

    def _nothing_fits(self, least: Setup, need: Footprint) -> MemoryLimitError:
        bench, permissions, fitter = self._bench, self._permissions, self._fitter
        if not math.isfinite(need.total):
            if bench.shortage is None and bench.budget.fixed.total > bench.budget.limit.most:
                return bench.budget.error("Before any activations, training", bench.budget.fixed)
            return bench.budget.error(
                "A training step on the smallest piece", bench.budget.fixed, bench.shortage or _STOPPED
            )
        remedies: Remedies = {}
        savers = ("checkpointing", ActivationCheckpointing, fitter.blocks), ("loss", ChunkedLoss, fitter.head)
        for name, kind, target in savers:
            if kind in permissions.free or not target:
                remedies[name] = ("", 0)
            elif kind.__name__ in permissions.exclude:
                remedies[name] = (f"taking `{kind.__name__}` out of `exclude`", 0.6 * need.activations)
        if permissions.lean_optimizers and permissions.is_free(LeanOptimizer):
            saving = 0 if permissions.allows(LEAN_OPTIMIZER) else bench.saving(permissions.lean_optimizers[-1])
            remedies["optimizer"] = (f"`allow: [{LEAN_OPTIMIZER}]`, which frees up to {show(saving)}", saving)
        elif bench.run.trainer.ckpt_path is not None:  # only AdamW's state can be converted, and only to 8 bits
            remedy = "listing `LeanOptimizer` with `name: adamw_8bit`, which converts the checkpoint's state"
            remedies["optimizer"] = (remedy, 0 if bench.optimizer else max(0, bench.saving("adamw_8bit")))
        can_mix = permissions.could_mix and not permissions.allows(MIXED_PRECISION)
        remedies["precision"] = (f"`allow: [{MIXED_PRECISION}]`", 0.4 * need.activations * can_mix)
        what = "the longest row alone"
        if bench.tuner.stays_whole:
            what = f"the whole batch, whose loss cannot be split exactly ({bench.stepper.narrator.doubt()}),"
            piece = bench.need(least, bench.stepper.proof.verdict.fewest_rows, at_any_cost=True)
            remedy = f"`allow: [{INEXACT_SPLIT}]`, which accepts that error"
            remedies["split"] = (remedy, max(0, need.total - piece.total))
        acting = reduce(Setup.without, [kind for kind in least.arguments() if bench.why_idle(kind, least)], least)
        return bench.budget.error(f"Nothing fits. With {acting}, {what}", need, None, remedies)
