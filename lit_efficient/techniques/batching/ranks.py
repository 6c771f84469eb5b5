"""This module holds what the ranks of a run exchange. On one device every method is free.

Micro-batches run past the DDP wrapper, so that ranks may have different numbers of them, or fail, without waiting for
each other. The gradients are reduced during backward if every rank runs its batch whole, and else when all have
finished. An engine that shards them communicates in every pass instead: then all ranks run as many passes, and trials
run at agreed moments on gathered weights.
"""

import atexit
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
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
    """Its threads free their last tensors late, and abort the process if Python has begun to shut down by then.

    ``destroy_process_group`` joins them only if nothing else holds the group, and a device mesh does.
    """
    if dist.is_available() and dist.is_initialized():
        time.sleep(0.1)


class RepeatedGradientError(Exception):
    """A weight gets its gradient in parts, as under reentrant checkpointing, so DDP cannot reduce it on arrival."""


class Ranks:
    """Unless ``together``, each rank decides for itself."""

    def __init__(self, trainer: Trainer, module: LightningModule, *, together: bool = True) -> None:
        self._strategy, self._module = trainer.strategy, module
        wrapper = trainer.strategy.model
        self._wrapper = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        self.are_several = together and trainer.world_size > 1
        self._engine = lockstep_of(trainer)
        self.in_lockstep, self._has_room_for_trials = self._engine is not None, True
        self.can_overlap = self.are_several and self._wrapper is not None and not self.in_lockstep
        """Whether ranks ask each other if they will reduce during backward."""
        self._has_repeated_gradients = self._is_unfinished = False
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
        """Of each number, on any rank."""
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
        """Says whether trials may run inside. Under an engine, all ranks gather the weights if one wants any."""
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
        """As the DDP wrapper does at the start of a plain evaluation step."""
        if self._wrapper is not None:
            with Attachments() as attachments:
                attachments.set(self._module, "forward", lambda _: None)
                self._wrapper(None)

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
        self._announce_backward(shares_buffers=True).backward()

    def all_overlap(self, is_ready: bool) -> bool:
        return not self.any(not is_ready or self._has_repeated_gradients)

    def after_failure(self) -> None:
        """All ranks call this before they start a batch again."""
        if self.can_overlap and self.any(self._is_unfinished):
            self._is_unfinished = False
            private.abandon_reduction(self._wrapper)

    @contextmanager
    def averaging(self) -> Iterator[None]:
        """DDP reduces the gradients as the backward inside makes them, and the rest at its end, even if it fails."""
        assert self._wrapper is not None
        self._announce_backward(shares_buffers=False)  # backward still needs them as they are
        waiting = {id(each): each for each in private.weights_of(self._module) if each.requires_grad}

        def note(key: int, *_: object) -> None:
            del waiting[key]

        def refuse_again(key: int, *_: object) -> None:
            if key not in waiting:
                self._has_repeated_gradients = True
                raise RepeatedGradientError

        try:
            with Attachments() as attachments:
                for key, weight in waiting.items():
                    node = get_gradient_edge(weight).node
                    attachments.callback(node.register_prehook(partial(refuse_again, key)).remove)
                    attachments.callback(node.register_hook(partial(note, key)).remove)
                yield
        except BaseException:
            self._is_unfinished = not waiting
            raise
        finally:
            if waiting:
                _Touch.apply(*waiting.values()).backward()

    def share_buffers_after_overlap(self) -> None:
        with torch.no_grad():
            self._announce_backward(shares_buffers=True)

    def _announce_backward(self, *, shares_buffers: bool) -> Tensor:
        """Gives a loss that reaches every trained weight."""
        assert self._wrapper is not None
        trained = [weight for weight in private.weights_of(self._module) if weight.requires_grad]
        self._wrapper.require_forward_param_sync = shares_buffers
        with Attachments() as attachments:
            attachments.set(self._module, "forward", lambda _: _Touch.apply(*trained))
            return self._wrapper(None)


class _Touch(torch.autograd.Function):
    """Reaches parameters in backward, which is what DDP waits for, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
