"""Stops a run in which an adapter gets no gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import ambient, sharding
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.steps import loss_of
from lit_efficient.core.technique import Run

# Layer drop, routing and alternating tasks leave a layer out of some steps.
_PATIENCE = 32
_MOST_NAMED = 4
_CAUSES = (
    "The training step does not run them, or runs them under `no_grad`, detaches their output, or checkpoints them "
    "with `use_reentrant=True`, which needs an input that requires a gradient. Mend that, or leave them out with "
    "`targets`."
)


class GradientWatch:
    """Costs nothing once every adapter has had a gradient."""

    def __init__(self, run: Run, adapters: dict[str, Tensor]) -> None:
        self._trainer, self._adapters = run.trainer, adapters
        self._reached: set[str] = set()
        self._steps = 0
        self._hooks = [weight.register_hook(partial(self._reach, name)) for name, weight in adapters.items()]
        run.attachments.callback(self._stop_watching)
        if run.module.automatic_optimization:
            run.attachments.wrap(run.trainer.strategy, "training_step", self._step)

    def before_optimizer_step(self) -> None:
        if not self._hooks:
            return
        self._steps += 1
        # FSDP runs on gathered copies, and gives the shards their gradients itself.
        self._reached |= {n for n, each in self._adapters.items() if sharding.is_shard(each) and each.grad is not None}
        flags = torch.tensor([float(name in self._reached) for name in self._adapters])
        on_any_rank = self._trainer.strategy.reduce(flags.to(self._trainer.strategy.root_device), reduce_op="sum")
        self._reached = {name for name, flag in zip(self._adapters, on_any_rank.tolist(), strict=True) if flag}
        if len(self._reached) == len(self._adapters):
            self._stop_watching()
        elif self._steps >= _PATIENCE:
            self.refuse_unreached()

    def refuse_unreached(self) -> None:
        idle = [name for name in self._adapters if name not in self._reached]
        if idle and self._steps:
            more = f" and {len(idle) - _MOST_NAMED} more" if len(idle) > _MOST_NAMED else ""
            raise SettingsError(
                f"LoRA's adapters on {', '.join(idle[:_MOST_NAMED])}{more} got no gradient in {self._steps} optimizer "
                f"step(s). {_CAUSES}"
            )

    def _reach(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._reached.add(name)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        loss = None if self._reached or ambient.trials else loss_of(output)
        # A micro-batch without labels may have a plain zero for a loss.
        if loss is not None and not loss.requires_grad and loss.nan_to_num().any():
            raise SettingsError(f"The loss depends on none of LoRA's adapters. {_CAUSES}")
        return output

    def _stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
