"""Swaps the user's AdamW for a lean optimizer, if that is allowed and nothing else makes the run fit."""

from collections.abc import Callable
from typing import Any

from lit_efficient.compat.attach import Attachments
from lit_efficient.core.technique import Run
from lit_efficient.planner import optimizers
from lit_efficient.planner.permissions import LEAN_OPTIMIZER, Permissions
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.recomputation.fitting import Fitter

# With less than this share of the limit left, not even the first step is worth trying beside AdamW's state.
_LEAST_ROOM = 0.05


class LeanChoice:
    """Chooses a lean optimizer before the first update, when the step has shown its need and no state exists yet."""

    def __init__(self, run: Run, permissions: Permissions) -> None:
        self._run, self._fitter = run, run.service(Fitter)
        self.name: str | None = None
        self._choices = (
            optimizers.lean_choices(run) if permissions.is_free(LeanOptimizer) and run.trainer.optimizers else []
        )
        budget = self._fitter.budget
        if not self._choices:
            return
        saving = budget.fixed().optimizer - optimizers.state_bytes(run, self._choices[-1])
        if run.trainer.ckpt_path is not None:  # only AdamW's state can be converted, and only to 8 bits
            remedy = "listing `LeanOptimizer` with `name: adamw_8bit`, which converts the checkpoint's state"
            budget.remedies["optimizer"] = remedy, 0.74 * saving
            return
        budget.remedies["optimizer"] = f"`allow: [{LEAN_OPTIMIZER}]`", saving * (not permissions.may_swap_optimizer)
        if permissions.may_swap_optimizer:
            self._swap_if_short(_LEAST_ROOM * budget.limit.most)
            self._waiting = run.attachments.enter_context(Attachments())
            if run.module.automatic_optimization and self._choices:
                saving = budget.fixed().optimizer - optimizers.state_bytes(run, self._choices[-1])
                self._waiting.set(self._fitter, "relief", saving)
                run.attachments.wrap(run.trainer.strategy, "optimizer_step", self._first_update)

    def _first_update(
        self, update: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run the closure before the update, to learn the step's need. AdamW would call it once, and first, anyway."""
        if not self._fitter.relief:
            return update(optimizer, closure, *args, **kwargs)
        loss = closure()
        self._waiting.close()
        self._swap_if_short(self._fitter.least.activations)
        return update(optimizer, lambda: loss, *args, **kwargs)

    def _swap_if_short(self, activations: float) -> None:
        """If ``activations`` do not fit on every rank, swap in the mildest lean optimizer that leaves room for them."""
        run, budget = self._run, self._fitter.budget
        while self._choices:
            is_short = budget.fixed().total + max(activations, budget.for_update()) > budget.limit.most
            if not run.trainer.strategy.reduce_boolean_decision(is_short, all=False):
                return
            others = budget.fixed().total - budget.fixed().optimizer + activations
            name = self._choices.pop(0)
            is_too_large = (
                others + optimizers.state_bytes(run, name) + optimizers.update_bytes(run, name) > budget.limit.most
            )
            if not (self._choices and run.trainer.strategy.reduce_boolean_decision(is_too_large, all=False)):
                self.name, self._choices = name, []
                (lean := LeanOptimizer(name=name))._origin = "strategy"
                run.replace(run.find(LeanOptimizer), lean, lean._apply(run))
                optimizers.accept_unused_state(run)
                self._fitter.forget()
