"""What the ranks of a DDP run exchange. On one device every method is free.

Pieces run past the DDP wrapper, so that ranks may have different numbers of them, or start a batch again, without
waiting for each other. The gradients are reduced once, when all ranks have finished.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import Number, as_number
from lit_efficient.core.errors import SettingsError

Item = TypeVar("Item")


class Ranks:
    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._strategy, self._module = trainer.strategy, module
        wrapper = trainer.strategy.model
        self._wrapper = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        self.are_several = trainer.world_size > 1
        if self._wrapper is not None and self._wrapper.static_graph:
            raise SettingsError(
                "Weighted pieces and batches cannot work with `static_graph=True`, which expects one backward a step. "
                "Remove that argument from the DDP strategy."
            )
        # Decisions travel between the hosts, so that they do not wait for the devices.
        needs_host_group = self.are_several and dist.get_backend() != "gloo"
        self._hosts = dist.new_group(backend="gloo") if needs_host_group else None

    def any(self, flag: bool) -> bool:
        if not self.are_several:
            return flag
        flags = torch.tensor(int(flag))
        dist.all_reduce(flags, group=self._hosts)
        return bool(flags)

    def gather(self, item: Item) -> list[Item]:
        if not self.are_several:
            return [item]
        items = [item] * dist.get_world_size()
        dist.all_gather_object(items, item, group=self._hosts)
        return items

    def total(self, value: Number) -> Number:
        if not self.are_several:
            return value
        summed = torch.zeros((), device=self._strategy.root_device) + value
        dist.all_reduce(summed)
        return as_number(summed)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Steps inside run on the bare module."""
        with Attachments() as attachments:
            attachments.set(self._strategy, "model", self._module)
            yield

    def average_gradients(self) -> None:
        """Let DDP reduce the gradients as they stand, with its own buckets and hooks, and share its buffers."""
        if self._wrapper is None:
            return
        trained = [parameter for parameter in self._module.parameters() if parameter.requires_grad]
        with Attachments() as attachments:
            attachments.set(self._module, "forward", lambda _: _Touch.apply(*trained))
            self._wrapper(None).backward()


class _Touch(torch.autograd.Function):
    """Reaches parameters in backward, which is what DDP waits for, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
