"""torchao's AdamW with stochastic rounding, made repeatable. Importing this file imports torchao."""

from collections.abc import Callable
from typing import Any

import torch

from lit_efficient.core import private
from lit_efficient.core.attach import Attachments

_AdamW: Any = private.stochastic_adamw()


class AdamWStochastic(_AdamW):
    """Rounds each new bf16 weight up or down at random, so that small steps add up on average."""

    def __init__(self, params: Any, **settings: Any) -> None:
        super().__init__(params, bf16_stochastic_round=True, **settings)
        self._has_stepped = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        torch.optim.Optimizer.add_param_group(self, param_group)  # torchao would turn the rate into a tensor for good

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        devices = {weight.device for group in self.param_groups for weight in group["params"]}
        with Attachments() as attachments:
            for device in devices:
                self._seed(device, attachments)
            for group in self.param_groups:
                attachments.callback(group.update, lr=group["lr"])
                group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32)
            if not private.compiler_is_off():
                attachments.enter_context(torch.compiler.set_stance(self._stance(devices)))
                self._has_stepped = True
            super().step()
        return loss

    def _seed(self, device: torch.device, attachments: Attachments) -> None:
        """By the step's number: ranks then round alike, a resumed run repeats, and the model's draws are as before."""
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        attachments.callback(generator.set_state, generator.get_state())
        generator.manual_seed(max((int(state["step"]) for state in self.state.values() if state), default=0))

    def _stance(self, devices: set[torch.device]) -> str:
        """torchao compiles the update for each shape and setting. That needs a GPU to pay, and must come to an end."""
        if not any(device.type == "cuda" for device in devices):
            return "force_eager"
        return "eager_on_recompile" if self._has_stepped else "default"
