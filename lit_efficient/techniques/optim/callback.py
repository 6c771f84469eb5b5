"""Defines ``LeanOptimizer``, the callback that fuses or replaces the optimizers of a run."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.core import log, sharding
from lit_efficient.core.errors import SettingsError, one_of
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.optim import guards, rates, resuming, swap
from lit_efficient.techniques.optim.fused import fuse
from lit_efficient.techniques.optim.options import checked_options
from lit_efficient.techniques.optim.recipes import ALIASES, FUSED, RECIPES, Order

_STORED_AS = "lean_optimizer"


class LeanOptimizer(Technique):
    """Replaces the optimizer by a faster or leaner one, with the same groups, settings and schedulers.

    Example::

        Trainer(callbacks=[LeanOptimizer(name="adamw_8bit")])

    Args:
        name: ``"fused"`` runs your own optimizer as one kernel, and is exact. The others are ``"adamw_8bit"``,
            ``"adamw_8bit_paged"``, ``"lion_8bit"``, ``"adafactor"``, ``"adamw_bf16"`` (for ``bf16-true``),
            ``"adamw_apex_fused"`` and ``"adamw_torch_fused"``.
        options: Settings of the new optimizer that replace yours, such as ``{"lr": 1e-4}``.
    """

    _stage = Stage.OPTIMIZER

    def __init__(self, *, name: str = FUSED, options: dict[str, Any] | None = None) -> None:
        name = one_of("LeanOptimizer's `name`", name, (FUSED, *RECIPES, *ALIASES))
        self.name = ALIASES.get(name, name)
        self._options = checked_options(self.name, options)
        self.options = options

    @override
    def _apply(self, run: Run) -> Report:
        trainer, rows = run.trainer, []
        with nullcontext() if self.name == FUSED else sharding.replacing_optimizers(trainer):
            for outer in trainer.optimizers:
                for optimizer in [outer] if self.name == FUSED else swap.innermost(outer):
                    rows += self._make_lean(optimizer, run)
        trainer.strategy.optimizers = trainer.optimizers  # Lightning's wrappers derive from each one's class
        if self.name != FUSED:
            run.stored[_STORED_AS] = asdict(resuming.Choice(self.name, self._options))
        # `fused` and the strategy's own run stay the plain one, whose schedule goes on after a skipped step.
        guards.guard_scaling(
            trainer, run.attachments, hold_schedules=self.name != FUSED, watch=self._origin != "strategy"
        )
        guards.check_half_weights(trainer, run.module)
        return lambda: rows

    def _make_lean(self, optimizer: Optimizer, run: Run) -> list[tuple[str, str]]:
        if not optimizer.param_groups:  # Lightning's placeholder
            reason = "`configure_optimizers` returned no optimizer"
            self._warn_no_effect(reason)
            return [("optimizer", f"unchanged: {reason}")]
        kind = type(optimizer).__name__
        if swap.has_sparse_gradients(optimizer, run.module) and self.name != FUSED:
            self._warn_no_effect(f"{kind} gets sparse gradients, which {self.name!r} cannot take")
            return [(kind, "unchanged: it gets sparse gradients")]
        if self.name == FUSED:
            updater = sharding.updater_of(run.trainer, optimizer)
            obstacle = fuse(updater, run.attachments, lambda: run.is_plain_step and self._origin == "strategy")
            rows = [(kind, f"unchanged: {obstacle}") if obstacle else Applied(kind, f"fused {kind}")]
        else:
            rows = self._replace(optimizer, run)
        if run.trainer.ckpt_path is not None and not swap.has_sparse_gradients(optimizer, run.module):
            run.attachments.wrap(optimizer, "load_state_dict", partial(self._load, optimizer, run))
        return rows

    def _replace(self, optimizer: Optimizer, run: Run) -> list[tuple[str, str]]:
        recipe, kind = RECIPES[self.name], type(optimizer).__name__
        swap.refuse_lost_settings(optimizer, self.name)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        new, outcome = recipe.build(Order(self.name, weights, run.module, self._options))
        cautions = self._cautions(optimizer) if type(new) is not type(optimizer) else []
        if type(new) is type(optimizer):  # one that an earlier run has replaced, and trained with
            new.state = optimizer.state
        swap.swap(optimizer, new, recipe, self._options)
        if "lr" in self._options:
            rates.set_peak_rate(optimizer, _schedulers(optimizer, run), self._options["lr"])
        if type(optimizer) is torch.optim.AdamW:
            obstacle = fuse(optimizer, run.attachments)
            outcome += f"; not fused, as {obstacle}" if obstacle else "; fused"
        return [Applied(kind, f"now {outcome}"), *cautions]

    def _cautions(self, old: Optimizer) -> list[tuple[str, str]]:
        """Return report rows on the settings that are kept, but mean something else to the new optimizer."""
        kind, rows = type(old).__name__, []
        rate_means = RECIPES[self.name].rate_means
        if not swap.is_adam(old):
            rate_means = f"{kind}'s rate is not on the scale of {self.name!r}"
        if rate_means is not None:
            rows.append(("learning rate", rate_means))
            if "lr" not in self._options:
                log.warn(
                    f"LeanOptimizer keeps your learning rate, but {rate_means}. To choose, set `options: {{lr: ...}}`."
                )
        if swap.has_coupled_decay(old):
            rows.append(("weight decay", f"now shrinks the weights directly, where {kind} added it to the gradients"))
        return rows

    def _load(self, optimizer: Optimizer, run: Run, load: Callable[[Any], None], saved: dict[str, Any]) -> None:
        was = resuming.Choice(**run.restored.get(_STORED_AS, {}))
        if was.name not in (FUSED, "adamw_torch_fused") and sharding.lockstep_of(run.trainer) is not None:
            raise SettingsError(
                f"The checkpoint holds the state of {was.name!r}, which cannot be cut into shares. Resume with "
                "ZeroStrategy's `stage: 1` and `engine: torch`, or load only the weights and start a new run."
            )
        resuming.load(load, saved, optimizer, was, resuming.Choice(self.name, self._options))
        rate = self._options.get("lr")
        if rate is not None and rate != (was.options or {}).get("lr"):
            if _schedulers(optimizer, run):
                raise SettingsError(
                    f"cannot resume with LeanOptimizer's option `lr` changed to {rate}: the checkpoint holds the "
                    "schedule. Set it back, or start a new run without `ckpt_path`."
                )
            rates.set_peak_rate(optimizer, [], rate)


def _schedulers(optimizer: Optimizer, run: Run) -> list[Any]:
    return list(rates.schedulers_of(optimizer, (config.scheduler for config in run.trainer.lr_scheduler_configs)))
