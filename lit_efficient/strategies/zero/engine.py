"""What ``ZeroStrategy`` asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lit_efficient.compat.attach import Attachments

StateDict = dict[str, Any]


class Engine(ABC):
    """Serves one run. The user's optimizer object stays the one that Lightning and the schedulers see."""

    name: str

    def __init__(self, trainer: Trainer, stage: int, offload: bool) -> None:
        self._trainer, self._stage, self._offload = trainer, stage, offload
        self._module, self._device = trainer.lightning_module, trainer.strategy.root_device
        self._attachments = Attachments()

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why this engine cannot serve the run, as far as can be told before the model and optimizer are final."""

    @abstractmethod
    def start(self, optimizers: list[Optimizer]) -> None:
        """Shard the module and the optimizers, which have no state."""

    def updater_of(self, optimizer: Optimizer) -> Optimizer:
        """The optimizer that does the arithmetic of ``optimizer``'s step."""
        return optimizer

    def run(self, step: Callable[[], Any], *, trains: bool) -> Any:
        """Call one of the module's steps."""
        return step()

    def after_evaluation(self) -> None:
        """Give back what was gathered for steps without a backward."""
        return

    @abstractmethod
    def whole_state(self, optimizer: Optimizer) -> StateDict:
        """The ``state_dict`` that the optimizer would have in one process. Only rank 0's has the state."""

    @abstractmethod
    def load_state(self, optimizer: Optimizer, whole: StateDict) -> None:
        """Take this rank's share of such a ``state_dict``."""

    @abstractmethod
    def stop(self) -> None:
        """Leave the module plain and whole, and the optimizers on its parameters."""
