"""Runs the user's step and optimizer on fake tensors, and measures the memory that real ones would take.

``lightning estimate`` owns its process, so nothing that the step changes is put back.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, devices, tree
from lit_efficient.core.attention import sdpa
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.meter import MemoryMeter, bytes_of
from lit_efficient.core.optimizer_memory import state_bytes, state_tensors, update_bytes
from lit_efficient.core.padding import Profile, guess_padding
from lit_efficient.core.rows import RowFinder, select
from lit_efficient.core.steps import index_arguments, loss_of
from lit_efficient.core.technique import Run
from lit_efficient.techniques.attention import direct


class _MeterWithoutChecks(MemoryMeter):
    """Leaves out the check of a block. It runs once, in whatever room there is, so it does not decide what fits."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {}) if ambient.checks else super().__torch_dispatch__(func, types, args, kwargs)


class FakeStep:
    """Runs the training step on one batch. Call ``measure_optimizers`` first, and again when they have changed."""

    def __init__(self, run: Run, batch: Any) -> None:
        self._run, self._batch, self._device = run, batch, run.trainer.strategy.root_device
        self._rows = RowFinder().find(batch, getattr(run.trainer.train_dataloader, "batch_size", None))
        self.count = 1 if self._rows is None else self._rows.count
        tensors = tree.tensors(batch)
        tokens = [each for each in tensors if each.ndim == 2 and not each.is_floating_point()]
        sequences = tokens or [each for each in tensors if each.ndim == 3 and each.is_floating_point()]
        self.width = max((each.shape[1] for each in sequences), default=0)
        self._batch_bytes = bytes_of(tensors, self._device)
        self._gradients: dict[Tensor, int] = {}
        self._state = self._update = 0.0
        run.attachments.set(run.module, "log", lambda *args, **kwargs: None)

    def describe_batch(self) -> str:
        width = f" of {self.width:,} positions" if self.width else ""
        return "the first batch" + f" ({self.count:,} rows{width})" * (self._rows is not None)

    def measure_optimizers(self) -> None:
        """Take a whole step, which also leaves the gradients that a steady step starts with."""
        self._state = self._update = 0.0
        self._run.module.zero_grad()
        self._train(self._batch, self._measure_update)

    def activations(self, count: int, *, keeps_gradients: bool) -> float:
        """Measure the longest ``count`` rows. Lightning frees the last gradients between forward and backward."""
        batch = tree.fresh(self._batch)
        with closing(_MeterWithoutChecks(self._device)) as meter:
            meter.add(weight.grad for weight in self._run.module.parameters())
            with meter:
                self._train(batch if count >= self.count else self._longest(count), None, clears=not keeps_gradients)
            return max(0, meter.peak - sum(self._gradients.values()))

    def need(self, activations: float, copies_of_gradients: int) -> Footprint:
        """Return the higher of a step's two peaks: in forward and backward, and in the optimizer."""
        weights = bytes_of([*self._run.module.parameters(), *self._run.module.buffers()], self._device)
        gradients = copies_of_gradients * sum(self._gradients.values())
        fixed = Footprint(weights, gradients, self._state, other=self._batch_bytes)
        activations = max(activations, self._batch_bytes)  # the next batch arrives before this one goes
        if self._update > activations:
            return replace(fixed, optimizer=self._state + self._update)
        return replace(fixed, activations=activations)

    def _longest(self, count: int) -> Any:
        assert self._rows is not None
        profile = Profile(self._rows, with_floats=True)
        padding = guess_padding(profile)
        lengths = sum((axis.row_lengths(profile) for axis in (padding.axes if padding else ())), np.zeros(self.count))
        rows = np.argsort(lengths, kind="stable")[-count:].tolist()
        parts = {path: select(part, rows, torch.tensor(rows)) for path, part in self._rows.parts.items()}
        return tree.replace(self._batch, parts)

    def _forward(self, batch: Any) -> Any:
        return self._run.trainer.strategy.training_step(batch, *index_arguments(self._run.module.training_step))

    def _train(self, batch: Any, update: Callable[..., None] | None, *, clears: bool = True) -> None:
        module, trainer = self._run.module, self._run.trainer
        with Attachments() as attachments:
            for optimizer in trainer.optimizers:
                attachments.wrap(optimizer, "step", partial(self._optimizer_step, optimizer, update))
            output = self._forward(tree.fresh(batch) if update else batch)
            if not module.automatic_optimization:
                return
            if clears:
                module.zero_grad()
            if (loss := loss_of(output)) is not None and loss.requires_grad:
                trainer.precision_plugin.backward(loss, module, None)
            for optimizer in trainer.optimizers:
                optimizer.step()

    def _optimizer_step(self, optimizer: Optimizer, update: Any, step: Callable[[], Any], closure: Any = None) -> Any:
        """Stand in for the optimizer's step, whose memory is measured apart from the step's."""
        output = None if closure is None else closure()
        for weight in self._run.module.parameters():
            if weight.grad is not None:
                self._gradients[weight] = bytes_of([weight.grad], self._device)
        if update is not None:
            update(optimizer, step)
        return output

    def _measure_update(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        state: dict[Any, Any] = getattr(optimizer, "state", {})
        earlier = set(state)
        with closing(MemoryMeter(self._device)) as meter, meter:
            try:
                step()
                held, update = float(bytes_of(state_tensors(optimizer), self._device)), float(meter.peak - meter.live)
            except Exception:  # it needs a closure, or values
                held, update = state_bytes(optimizer, self._device), update_bytes(optimizer, self._device)
        self._state, self._update = self._state + held, max(self._update, update)
        for key in set(state) - earlier:  # only an optimizer that has not stepped is fused or replaced
            del state[key]


@contextmanager
def without_onednn_for_rnns(module: nn.Module) -> Iterator[None]:
    """Fake tensors do not show the workspace of oneDNN's recurrent layers."""
    with Attachments() as attachments:
        if any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
            attachments.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        yield


def act_as_a_gpu(attachments: Attachments) -> None:
    """Make the CPU use memory as a GPU does, where attention is fused with dropout too, and its masks are bytes."""

    torch_sdpa: Callable[..., Tensor] = sdpa.torch_sdpa

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        return torch_sdpa(*args, **kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {}))

    def dropout(_: object, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    # The techniques have to take it for torch's own too, or they would not put their stand-in in its place.
    attachments.replace_references(torch_sdpa, attention, (F, sdpa, direct))
    attachments.wrap(F, "dropout", dropout)
    attachments.enter_context(devices.as_an_accelerator())
