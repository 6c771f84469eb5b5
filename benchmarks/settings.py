"""What all contenders of one run share."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Settings:
    device: str
    precision: str
    rounds: int
    steps: int
    """Optimizer steps in one round."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "bf16-mixed")

    def wait_for_device(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
