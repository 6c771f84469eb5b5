"""Makes the plan on one batch: room for the checks, a setup that fits, a faster one, and its confirmation."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

import torch

from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.planner import optimizers
from lit_efficient.planner.cache import Timed, TimingCache
from lit_efficient.planner.confirming import Confirmer, confirm_compiled
from lit_efficient.planner.findings import Findings
from lit_efficient.planner.fitting import Fitter
from lit_efficient.planner.gain import Comparer
from lit_efficient.planner.permissions import LEAN_OPTIMIZER, MIXED_PRECISION, Permissions
from lit_efficient.planner.search import COPIES_OF_LOGITS, Search
from lit_efficient.planner.switches import Switches
from lit_efficient.planner.time_budget import TimeBudget
from lit_efficient.planner.trial_runner import TrialError, TrialRunner
from lit_efficient.step.plan import Setback
from lit_efficient.step.sampling import longest_rows
from lit_efficient.step.sizing import INEXACT_SPLIT
from lit_efficient.techniques.channels_last import ChannelsLast, convolutions_in
from lit_efficient.techniques.checkpointing.callback import ActivationCheckpointing
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.trials.budget import Remedies
from lit_efficient.trials.footprint import Footprint
from lit_efficient.trials.trial import CommunicatesError

_ROWS_OF_A_CHECK = 3


class Planning:
    def __init__(
        self,
        runner: TrialRunner,
        permissions: Permissions,
        time_budget: TimeBudget,
        findings: Findings,
        cache: TimingCache,
    ) -> None:
        self._runner, self._permissions, self._time_budget, self._findings = runner, permissions, time_budget, findings
        self._fitter, self._cache = Fitter(runner, permissions.free, findings.dropped), cache
        self._checked_with_packing: Switches | None = None
        self._update = 0.0

    def plan(self, first: Switches, stored: Switches | None) -> Switches:
        """Raises ``TrialError`` if not even plain steps can be tried. All ranks call this together."""
        return self._commit(self._agreed(partial(self._choose, first, stored)))

    def _agreed(self, choose: Callable[[], Switches]) -> Switches:
        """Each rank chooses on its own batch, and all take the choice that needs the least memory."""
        planner, dropped = self._runner.planner, self._findings.dropped
        if not planner.ranks.are_several:
            return choose()
        with planner.ranks.apart():
            try:
                outcome: Switches | Exception = choose()
            except (TrialError, CommunicatesError, MemoryLimitError) as error:
                outcome = error
        if planner.splitting is not None:  # the weight of the loss has to be checked by all ranks together
            planner.splitting.start_again()
        outcomes, drops = zip(*planner.ranks.gather((outcome, dropped)), strict=True)
        if errors := [each for each in outcomes if isinstance(each, Exception)]:
            raise max(errors, key=lambda error: isinstance(error, MemoryLimitError))
        for each in drops:
            dropped |= each
        setup = max(outcomes, key=lambda each: each.thrift)
        return reduce(Switches.without, dropped, setup)

    def _choose(self, first: Switches, stored: Switches | None) -> Switches:
        runner = self._runner
        runner.expect_optimizer(runner.optimizer)
        if stored is None and (remembered := self._remembered(first)) is not None:
            return remembered
        # Nearly always faster, so a run with no time to compare gets it too.
        if len(convolutions_in(runner.run.module)) > 1 and not self._time_budget.is_too_short:
            first = replace(first, channels_last=self._fitter.may_use(ChannelsLast))
        first = self._working(first)
        self._check(first)
        if stored is not None and runner.fits(stored, runner.fewest_rows):
            self._findings.how = "from the checkpoint"
            self._note_idle_loss(stored)
            return stored
        self._time_budget.show("finding what fits")
        batches, setup = self._time_budget.batches, self._confirmed(self._fastest(self._fit(first)), first)
        findings, is_idle = self._findings, ChunkedLoss in self._findings.dropped
        plain = Switches(chunked=setup.chunked and is_idle, optimizer=setup.optimizer)
        findings.comparison = Comparer(runner, self._time_budget, findings.candidates, self._update).compare(
            setup, plain
        )
        if findings.is_timed:
            width = runner.layout.width or 1
            self._cache.write(Timed(setup, runner.trials.draws, batches, width, findings.comparison, findings.speeds))
        return setup

    def _remembered(self, first: Switches) -> Switches | None:
        """What an earlier run has timed, if it still fits and gives the plain step's gradient."""
        runner, timed = (
            self._runner,
            None if self._time_budget.is_unlimited or _is_deterministic() else self._cache.read(),
        )
        if timed is None or not timed.suits(self._time_budget.batches, runner.layout.width or 1):
            return None
        setup, eager = timed.setup, timed.setup.without(Compile)
        with suppress(TrialError):
            runner.need(eager, 0)
            if runner.trials.draws != timed.draws or (runner.trials.writes and not setup.is_eager):
                return None
            self._check(eager)
            if not runner.fits(eager, runner.fewest_rows) or self._confirmed(eager, first) != eager:
                return None
            if not setup.is_eager:
                confirmation = confirm_compiled(runner, setup)
                self._findings.notes["Compile"] = "not used: " * confirmation.is_refuted + confirmation.outcome
                setup, runner.budget.for_graphs = eager if confirmation.is_refuted else setup, confirmation.more_bytes
            self._findings.how, self._findings.comparison = "as an earlier run has timed it", timed.comparison
            self._findings.is_timed, self._findings.speeds = True, timed.speeds
            self._note_idle_loss(eager)
            return setup
        return None

    def _working(self, first: Switches) -> Switches:
        """``first`` without a technique that makes the step fail."""
        for kind in (each for each in (ChannelsLast, ChunkedLoss) if not self._fitter.may_use(each)):
            first = first.without(kind)
        if first.channels_last and not self._fitter.works(ChannelsLast, first, 0):
            first = first.without(ChannelsLast)
        try:
            self._runner.need(first, 0)
        except TrialError as error:
            if not first.chunked:
                raise
            self._runner.need(plain := first.without(ChunkedLoss), 0)
            self._findings.dropped[ChunkedLoss] = f"its trial failed ({error})"
            return plain
        return first

    def _check(self, first: Switches) -> None:
        """Packing and splitting are checked on a few rows together, which may need more saving than training will."""
        runner, layout, planner = self._runner, self._runner.layout, self._runner.planner
        roomy = replace(first, optimizer=self._leanest_optimizer(first))
        if planner.packer is not None and planner.packer.is_check_due(layout):
            self._time_budget.show("checking that packing gives the plain step's gradient")
            self._make_room_for_a_check(first, roomy)
            check, checks_all = planner.check(runner.step), self._has_room_for_a_plain_step(first)
            if checks_all:
                check.as_plain = partial(runner.slots.using, first.plain)
            planner.check_packing(layout, check)
            if layout.packing is not None:
                self._checked_with_packing = first if checks_all else None
                runner.forget_measurements()
        is_whole = layout.count == 1 or (runner.fits(first, 1) and len(runner.micro_batches(first)) == 1)
        if (
            (planner.is_shared or not (is_whole or planner.stays_whole))
            and planner.splitting
            and planner.splitting.is_check_due(layout)
        ):
            self._time_budget.show("checking that micro-batches give the batch's gradient")
            self._make_room_for_a_check(first, roomy)
            planner.check_splitting(layout, runner.step, Setback())

    def _has_room_for_a_plain_step(self, first: Switches) -> bool:
        """Then the check of packing serves as that of the switches too."""
        runner, head = self._runner, self._fitter.head
        logits = 4 * _ROWS_OF_A_CHECK * (runner.layout.width or 1) * (head.out_features if head else 0)
        is_roomy = not runner.budget.has_asked_limit and COPIES_OF_LOGITS * logits < runner.room(first) / 4
        return is_roomy and runner.slots.setup == first and not (first.fraction or first.channels_last)

    def _make_room_for_a_check(self, first: Switches, roomy: Switches) -> None:
        runner, layout = self._runner, self._runner.layout
        few, two = (layout.for_trial(longest_rows(layout, count)) for count in (_ROWS_OF_A_CHECK, 2))
        setup = first if runner.has_room_for(roomy, few) else self._fitter.leanest(roomy)
        if not runner.has_room_for(replace(setup, optimizer=roomy.optimizer), two):
            setup = self._fitter.fit(setup, two.shape.rows)
        runner.hand_over(setup)

    def _leanest_optimizer(self, setup: Switches) -> str | None:
        """Checks run before there is any state, so they may use the room of the leanest optimizer."""
        lean = self._permissions.lean_optimizers if self._permissions.may_swap_optimizer else []
        return lean[-1] if lean else setup.optimizer

    def _fit(self, first: Switches) -> Switches:
        """Changes the numbers only as far as it has to."""
        runner, rows = self._runner, self._runner.fewest_rows
        lean = self._permissions.lean_optimizers if self._permissions.may_swap_optimizer else []
        lean = lean[lean.index(runner.optimizer) + 1 :] if runner.optimizer in lean else lean
        tried = []
        for optimizer in (runner.optimizer, *lean):
            # Autocast's copies of the weights can outweigh what it saves.
            for mixed in dict.fromkeys([first.mixed, False]):
                tried.append(setup := self._fitter.fit(replace(first, optimizer=optimizer, mixed=mixed), rows))
                if runner.fits(setup, rows):
                    return setup
        needs = {setup: runner.need(setup, rows, at_any_cost=True) for setup in tried}
        least = min(reversed(needs), key=lambda setup: needs[setup].total)
        if needs[least].total > runner.budget.limit.most:
            raise self._nothing_fits(*self._plainest(least, needs[least]))
        return least

    def _plainest(self, setup: Switches, need: Footprint) -> tuple[Switches, Footprint]:
        """Without the last resorts that have saved nothing."""
        runner = self._runner
        for change in ({"sliced": False}, {"policy": "full"}):
            plainer = replace(setup, **change)
            if (its := runner.need(plainer, runner.fewest_rows, at_any_cost=True)).total <= 1.05 * need.total:
                setup, need = plainer, min(its, need, key=lambda each: each.total)
        return setup, need

    def _note_idle_loss(self, setup: Switches) -> None:
        if setup.chunked and (reason := self._runner.why_idle(ChunkedLoss, setup)):
            self._findings.dropped[ChunkedLoss] = reason

    def _fastest(self, setup: Switches) -> Switches:
        self._note_idle_loss(setup)
        if setup.sliced:
            return setup
        if self._time_budget.is_too_short:
            self._findings.how += ", as the run is too short to time others"
        elif _is_deterministic():
            self._findings.how += ", as timing others would not be deterministic"
        else:
            search = Search(self._runner, self._fitter, self._permissions, self._time_budget)
            setup = search.fastest(setup, self._runner.fewest_rows)
            self._findings.candidates = list(search.candidates.values())
            self._findings.notes |= search.notes | {f"allow: [{key}]": gain for key, gain in search.gains.items()}
            if len(search.candidates) > 1:
                self._findings.how = f"the fastest of {len(search.candidates)}"
            self._findings.how += ", with no time for more" * search.is_cut_short
            self._findings.is_timed, self._findings.speeds = bool(search.candidates), search.speeds
            self._update = search.update
        return setup

    def _confirmed(self, setup: Switches, first: Switches) -> Switches:
        """Drops a technique that changes the gradient, and makes the rest fit again."""
        confirmer, packer = Confirmer(self._runner), self._runner.planner.packer
        if packer and packer.result and setup.without(Compile) == self._checked_with_packing and setup.arguments():
            self._findings.notes = {
                "gradient": f"error {packer.result.error:.1e} against the plain step"
            } | self._findings.notes
            return setup
        while kinds := [kind for kind in setup.without(Compile).arguments() if self._fitter.may_use(kind)]:
            self._time_budget.show("comparing gradients with the plain step's")
            confirmation = confirmer.confirm(setup)
            if not confirmation.is_refuted:
                self._findings.notes = {"gradient": confirmation.outcome} | self._findings.notes
                break
            faulty = next((kind for kind in kinds if not confirmer.confirm(setup.without(kind)).is_refuted), kinds[0])
            self._findings.dropped[faulty] = confirmation.outcome
            if packer is not None:  # it was checked beside that technique
                packer.doubt()
            first = first.without(faulty)
            setup = self._fit(first)
        return setup

    def _commit(self, setup: Switches) -> Switches:
        runner = self._runner
        while setup.optimizer != runner.optimizer:
            assert setup.optimizer is not None
            lean = LeanOptimizer(name=setup.optimizer)
            lean._origin = "strategy"
            runner.run.replace(runner.run.find(LeanOptimizer), lean, lean._apply(runner.run))
            optimizers.accept_unused_state(runner.run)
            runner.expect_optimizer(setup.optimizer)
            runner.hand_over(setup)
            setup = self._agreed(partial(self._with_room_for_the_update, setup))
        runner.hand_over(setup)
        return setup

    def _with_room_for_the_update(self, setup: Switches) -> Switches:
        """Only a trial of the new optimizer shows how much that takes."""
        return setup if self._runner.fits(setup, self._runner.fewest_rows) else self._fit(setup)

    def _nothing_fits(self, least: Switches, need: Footprint) -> MemoryLimitError:
        runner, permissions, fitter = self._runner, self._permissions, self._fitter
        if not math.isfinite(need.total):
            if runner.shortage is None and runner.budget.fixed.total > runner.budget.limit.most:
                return runner.budget.error("Before any activations, training", runner.budget.fixed)
            return runner.budget.error("A training step on the smallest micro-batch", need, runner.shortage)
        remedies: Remedies = {}
        savers = ("checkpointing", ActivationCheckpointing, fitter.blocks), ("loss", ChunkedLoss, fitter.head)
        for name, kind, target in savers:
            if kind in permissions.free or not target:
                remedies[name] = ("", 0)
            elif kind.__name__ in permissions.exclude:
                remedies[name] = (f"taking `{kind.__name__}` out of `exclude`", 0.6 * need.activations)
        if permissions.lean_optimizers and permissions.is_free(LeanOptimizer):
            saving = 0 if permissions.allows(LEAN_OPTIMIZER) else runner.saving(permissions.lean_optimizers[-1])
            remedies["optimizer"] = (f"`allow: [{LEAN_OPTIMIZER}]`", saving)
        elif runner.run.trainer.ckpt_path is not None:  # only AdamW's state can be converted, and only to 8 bits
            remedy = "listing `LeanOptimizer` with `name: adamw_8bit`, which converts the checkpoint's state"
            remedies["optimizer"] = (remedy, 0 if runner.optimizer else max(0, runner.saving("adamw_8bit")))
        can_mix = permissions.could_mix and not permissions.allows(MIXED_PRECISION)
        remedies["precision"] = (f"`allow: [{MIXED_PRECISION}]`", 0.4 * need.activations * can_mix)
        what = "the longest row alone"
        if runner.planner.stays_whole:
            what = "the whole batch"
        if (
            (splitting := runner.planner.splitting) is not None
            and splitting.keeps_whole(runner.layout)
            and runner.planner.stays_whole
        ):
            what = f"the whole batch, whose loss cannot be split exactly ({splitting.doubt()}),"
            part = runner.need(replace(least, sliced=False), splitting.fewest_rows, at_any_cost=True)
            remedy = f"`allow: [{INEXACT_SPLIT}]`, which accepts that error"
            remedies["split"] = (remedy, max(0, need.total - part.total))
        acting = reduce(Switches.without, [kind for kind in least.arguments() if runner.why_idle(kind, least)], least)
        return runner.budget.error(f"Nothing fits. With {acting}, {what}", need, None, remedies)


def _is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()
