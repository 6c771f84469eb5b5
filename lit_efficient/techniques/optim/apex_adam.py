"""Adapts Apex's FusedAdam so that it updates as torch's AdamW does. Importing this file imports Apex."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from apex import optimizers
from torch import Tensor
from torch.optim import Optimizer

from lit_efficient.compat.attach import Attachments
from lit_efficient.techniques.optim.state import saved_states


class FusedAdam(optimizers.FusedAdam):
    """Extends Apex's optimizer with a step count for each weight, groups that are added later, and 32-bit loading."""

    zero_grad = Optimizer.zero_grad  # Apex's takes no `set_to_none`

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = [part for group in self.param_groups for part in self._by_step_count(group)]
        with torch.no_grad(), Attachments() as attachments:
            attachments.set(self, "param_groups", groups)
            # Apex updates only what this lists, and lists only what its constructor was given.
            masters = [{"params": [None] * len(group["params"])} for group in groups]
            attachments.set(self, "param_groups_master", masters)
            inspect.unwrap(optimizers.FusedAdam.step)(self)  # torch's wrapper would run the step's hooks again
        for group in groups:
            for weight in group["params"]:
                self.state[weight]["step"] = group["step"]
        return loss

    def _by_step_count(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        """Split a group by step count. Apex counts by group, which skews bias correction if a weight missed steps."""
        weights: dict[int, list[Tensor]] = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                weights[int(self.state[weight].get("step", 0))].append(weight)
        return [{**group, "lr": float(group["lr"]), "params": each, "step": step} for step, each in weights.items()]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # The kernel reads a moment's memory as fp32 in its weight's layout, whatever the tensor says.
        for weight, saved in saved_states(self, state_dict):
            for key in saved.keys() & {"exp_avg", "exp_avg_sq"}:
                self.state[weight][key] = torch.empty_like(weight, dtype=torch.float32).copy_(saved[key])
