"""Ties the routers' balancing losses to the step's loss, and logs the experts' load."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import ambient
from lit_efficient.core.steps import loss_of
from lit_efficient.core.technique import Run
from lit_efficient.techniques.experts.routing import Balance, Router


class Balancer:
    """The step's loss stays as it is. Whatever gradient reaches it also reaches the balancing losses."""

    def __init__(self, run: Run, routers: Iterable[Router], weight: float) -> None:
        self._module = run.module
        self._balances: list[Balance] = []
        for router in routers:
            self._balances.append(Balance(weight))
            run.attachments.set(router, "balance", self._balances[-1])
        if run.module.automatic_optimization:
            run.attachments.wrap(run.trainer.strategy, "training_step", self._training_step)
        else:
            run.attachments.wrap(run.trainer.strategy, "backward", self._manual_backward)

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._set_scale(None)
        output = training_step(*args, **kwargs)
        loss = loss_of(output)
        if loss is not None and loss.requires_grad and not ambient.trials:
            loss.register_hook(self._set_scale)
        return output

    def _manual_backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        with loss.register_hook(self._set_scale):
            try:
                return backward(loss, *args, **kwargs)
            finally:
                self._set_scale(None)

    def _set_scale(self, gradient: Tensor | None) -> None:
        scale = None if gradient is None else gradient.detach().float().mean()
        for balance in self._balances:
            balance.loss_scale = scale

    def log(self) -> None:
        """Log the load of the batch that has just ended. A load of 1 is an even share."""
        totals = [sum(balance.seen) for balance in self._balances if balance.seen]
        for balance in self._balances:
            balance.seen.clear()
        if not totals:
            return
        stacked = torch.stack(totals)  # type: ignore[arg-type]
        shares, probabilities = (stacked / stacked.sum(-1, keepdim=True).clamp(min=1e-30)).unbind(1)
        load = shares * shares.shape[-1]
        values = {"min_load": load.min(), "max_load": load.max(), "balance_loss": (load * probabilities).sum(-1).mean()}
        self._module.log_dict({f"experts/{name}": value for name, value in values.items()})
