"""Stage 1 on torch: DDP, with ``ZeroRedundancyOptimizer`` giving each tensor's update to one rank."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.strategies.zero.engine import Engine, StateDict
from lit_efficient.strategies.zero.optimizers import narrowed_to, refuse_inseparable, replace_step, weights_of


class RedundancyEngine(Engine):
    """Each rank has all weights and gradients, so techniques work as under DDP."""

    name = "ZeroRedundancyOptimizer"

    def __init__(self, trainer: Trainer, stage: int, offload: bool) -> None:
        super().__init__(trainer, stage, offload)
        self._shares: dict[Optimizer, _Share] = {}

    @override
    def obstacle(self) -> str | None:
        return "it offloads only at stages 2 and 3" if self._offload else None

    @override
    def start(self, optimizers: list[Optimizer]) -> None:
        """This can be called again, for optimizers that a technique has made since."""
        for optimizer in optimizers:
            if optimizer not in self._shares:
                refuse_inseparable(optimizer, self._device, cuts_tensors=False)
                trained: set[Tensor] = {weight for weight in self._module.parameters() if weight.requires_grad}
                self._shares[optimizer] = _Share(optimizer, trained)
                replace_step(self._attachments, optimizer, self._shares[optimizer].update)

    @override
    def whole_state(self, optimizer: Optimizer) -> StateDict:
        whole, merged = optimizer.state_dict(), {}
        for index in range(len(weights_of(optimizer))):  # one by one, since objects travel through the device
            found: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
            dist.gather_object(move_data_to_device(whole["state"].get(index), "cpu"), found)
            if any(found or ()):
                merged[index] = next(filter(None, found))
        return {**whole, "state": merged}

    @override
    def load_state(self, optimizer: Optimizer, whole: StateDict) -> None:
        self.start([optimizer])
        weights, own = weights_of(optimizer), self._shares[optimizer].own
        kept = {
            index: state for index, state in whole["state"].items() if index < len(weights) and weights[index] in own
        }
        optimizer.load_state_dict({**whole, "state": kept})

    @override
    def stop(self) -> None:
        self._attachments.close()
        self._shares.clear()


class _Share:
    """Divides the weights at first use, when the optimizer has all of its own."""

    def __init__(self, optimizer: Optimizer, trained: set[Tensor]) -> None:
        self._optimizer, self._trained = optimizer, trained

    @cached_property
    def _sharers(self) -> list[Any]:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        weights = [weight for weight in weights_of(self._optimizer) if weight in self._trained]
        kinds = dict.fromkeys(weight.dtype for weight in weights)  # it takes one dtype at a time
        share = partial(ZeroRedundancyOptimizer, optimizer_class=_Claim)
        return [share([weight for weight in weights if weight.dtype == kind]) for kind in kinds]

    @cached_property
    def own(self) -> set[Tensor]:
        """What is no trained weight of the module stays each rank's own, as under DDP."""
        own = {weight for weight in weights_of(self._optimizer) if weight not in self._trained}
        return own.union(*(weights_of(sharer.optim) for sharer in self._sharers))

    def update(self, own_step: Callable[[], Any]) -> None:
        for weight in self._optimizer.state.keys() - self.own:
            del self._optimizer.state[weight]
        with narrowed_to(self._optimizer, self.own):
            own_step()
        for sharer in self._sharers:
            sharer.step()


class _Claim(Optimizer):
    """Stands where ``ZeroRedundancyOptimizer`` would build an optimizer anew: the user's own one does the update."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {})

    @override
    def step(self, closure: Any = None) -> Any:
        return None
