"""This module holds what the ranks of a run exchange about their batches. On one device nothing is exchanged.

Micro-batches run past the DDP wrapper, so that ranks may have different numbers of them, or fail, without waiting for
each other. DDP reduces the gradients when all have finished. ZeRO's sharded gradients are exchanged in every backward
instead: there all ranks run the same number of passes, and trials run at agreed moments on gathered weights.
"""

import atexit
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log
from lit_efficient.core.devices import Number, as_number
from lit_efficient.core.errors import MemoryLimitError, SettingsError
from lit_efficient.core.sharding import lockstep_of

Item = TypeVar("Item")


@atexit.register
def _let_gloo_finish() -> None:
    """Wait at exit for gloo's threads, which free tensors late, and abort the process if Python is shutting down.

    ``destroy_process_group`` joins them only if nothing else holds the group, and a device mesh does.
    """
    if dist.is_available() and dist.is_initialized():
        time.sleep(0.1)


class Ranks:
    """This makes the ranks of a run agree on flags, counts and gradients. Unless ``together``, each decides alone."""

    def __init__(self, trainer: Trainer, module: LightningModule, *, together: bool = True) -> None:
        self._strategy, self._module = trainer.strategy, module
        wrapper = trainer.strategy.model
        self._wrapper = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        self.are_several = together and trainer.world_size > 1
        self._engine = lockstep_of(trainer)
        self.in_lockstep, self._has_room_for_trials = self._engine is not None, True
        # Decisions travel between the hosts, so that they do not wait for the devices.
        needs_host_group = self.are_several and dist.get_backend() != "gloo"
        self._hosts = dist.new_group(backend="gloo") if needs_host_group else None

    def refuse_static_graph(self) -> None:
        if self._wrapper is not None and self._wrapper.static_graph:
            raise SettingsError(
                "MicroBatching cannot work with `static_graph=True`, which expects one backward a step. Remove that "
                "argument from the DDP strategy."
            )

    def any(self, flag: bool) -> bool:
        return bool(self.largest(flag)[0])

    def largest(self, *numbers: int) -> list[int]:
        """Return the maximum of each number over all ranks."""
        if not self.are_several:
            return list(numbers)
        found = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(found, dist.ReduceOp.MAX, group=self._hosts)
        return found.tolist()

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

    def passes_to_add(self, own: int) -> int:
        return self.largest(own)[0] - own if self.in_lockstep else 0

    def refuse_retry(self, error: Exception) -> None:
        if self.in_lockstep:
            raise MemoryLimitError(
                f"A micro-batch ran out of memory ({log.summary(error)}). With sharded gradients it cannot be tried "
                "again. Give MicroBatching a smaller `size`, `max_tokens` or `memory_limit`, or add "
                "ActivationCheckpointing."
            ) from error

    @contextmanager
    def trials(self, are_wanted: bool) -> Iterator[bool]:
        """Yield whether trials may run inside. With sharding, all ranks gather the weights if one wants a trial."""
        if self._engine is None:
            yield True
        elif not (self._has_room_for_trials and self.any(are_wanted)):
            yield False
        else:
            with self._engine.whole_weights(self._strategy.root_device) as fit:
                self._has_room_for_trials = not self.any(not fit)
                yield self._has_room_for_trials

    def scale_gradients(self, parameters: list[Tensor], factor: Number) -> None:
        if self._engine is None:
            private.scale_all([weight.grad for weight in parameters if weight.grad is not None], factor)
        else:
            self._engine.scale_gradients(factor)

    def share_buffers(self) -> None:
        """Broadcast the module's buffers, as the DDP wrapper does at the start of a plain evaluation step."""
        if self._wrapper is not None:
            with Attachments() as attachments:
                attachments.set(self._module, "forward", lambda _: None)
                self._wrapper(None)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Run the steps inside on the bare module, without the DDP wrapper."""
        with Attachments() as attachments:
            attachments.set(self._strategy, "model", self._module)
            yield

    def average_gradients(self) -> None:
        """Let DDP reduce the gradients as they stand, with its own buckets and hooks, and share its buffers."""
        if self._wrapper is None:
            return
        trained = [weight for weight in private.weights_of(self._module) if weight.requires_grad]
        self._wrapper.require_forward_param_sync = True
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
