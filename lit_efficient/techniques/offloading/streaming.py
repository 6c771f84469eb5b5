"""Stands in front of each offloaded layer, and gives it copies of its weights on the device for the length of a call.

While a block runs, the next one's weights arrive on a second stream. A block is recomputed in backward, so it is called
again then, and gets new copies. Whatever stands further out, such as packing and its checks, sees the host's weights.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import ambient, probe, steps, tree
from lit_efficient.core.devices import read_later
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.interception import Forward, intercept
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Run
from lit_efficient.deferred.tensor import Deferred
from lit_efficient.techniques.offloading import gradients
from lit_efficient.techniques.offloading.candidates import Candidate, tied_weights
from lit_efficient.techniques.offloading.pinned import Slot
from lit_efficient.techniques.recomputation.block import RecomputedBlocks
from lit_efficient.techniques.recomputation.room import means
from lit_efficient.techniques.recomputation.store import Link


class _Upload(NamedTuple):
    """Holds the device's copy of each weight of one layer, and the CUDA event that marks the end of the transfer."""

    copies: dict[Tensor, Tensor]
    done: Any


class Streamer:
    """Sends layers their weights as they run. ``on_host`` maps each offloaded weight to the slot for its gradient."""

    def __init__(self, run: Run, on_host: dict[Tensor, Slot | None]) -> None:
        self._run, self._on_host, self._device = run, on_host, run.trainer.strategy.root_device
        self._up, self._down = Link(self._device), Link(self._device)
        self.bound: list[Candidate] = []
        self._next: dict[Candidate, Candidate] = {}
        self._previous: dict[Candidate, Candidate] = {}
        self._tied: set[Tensor] = set()
        self._uploads: dict[Candidate, _Upload] = {}
        self._handles: dict[Tensor, Tensor] = {}
        self._last: Candidate | None = None
        self._starts = (0, 0)
        """The moments in the autograd graph at which the last two calls began."""
        self._unjudged: tuple[str, Callable[[], bool]] = ("", bool)

    def bind(self, candidates: list[Candidate]) -> None:
        run, excluded = self._run, getattr(self._run.trainer.strategy, "exclude", ())
        for own in (each for each in candidates if each not in self.bound):
            stage = Stage.OFFLOADED_HEAD if own.is_head else Stage.OFFLOADING
            intercept(run.lasting, own.layer, stage, partial(self._call, own), always=True)
            for part in (
                each for each in private.layers_of(own.layer)[1:] if own.is_block and private.weights_in([each])
            ):
                intercept(run.lasting, part, Stage.OFFLOADING, partial(self._call_part, own, part))
            if own.is_recomputed and run.fitting and "ActivationCheckpointing" not in excluded:
                block = run.service(RecomputedBlocks).bound(own.name)
                block.policy, block.spares_deferred = block.policy or "full", not own.is_block
        by_layer = {each.layer: each for each in (*self.bound, *candidates)}
        self.bound = [by_layer[each] for each in run.module.modules() if each in by_layer]
        self._tied = tied_weights(self.bound)
        # Between any other two calls the step's own code may run, and change weights that have been sent ahead.
        blocks = pairwise(each for each in self.bound if each.is_block)
        self._next = {a: b for a, b in blocks if a.name.rpartition(".")[0] == b.name.rpartition(".")[0]}
        self._previous = {later: earlier for earlier, later in self._next.items()}

    def finish(self, *_: Any) -> None:
        """Wait for all transfers and drop the copies, because a pass has ended and the host's weights may change."""
        for upload in self._uploads.values():
            upload.done.synchronize()
        self._uploads, self._handles, self._last = {}, {}, None
        self._judge("", bool)

    @private.never_compiled
    def _call(self, own: Candidate, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Tiles keep the layers' tables for backward, so there each inner layer gets its copies by itself.
        is_divided = own.is_block and bool(means and means[-1].tiles) and not ambient.graphs
        is_kept = own.is_recomputed and torch.is_grad_enabled() and not private.in_backward()
        is_kept &= not (private.saved_tensors_are_hooked() or private.is_transformed() or tree.found_in(args, Deferred))
        # A block that is not being recomputed would keep its copies until backward.
        with torch.autograd.graph.save_on_cpu() if is_kept else nullcontext():
            if ambient.checks or private.inside_function_transform():
                with self._on_device(own, own.layer, {}):
                    return forward(*args, **kwargs)
            self._starts = self._starts[1], private.moment_in_graph()
            if steps.running:
                steps.running[-1].room.reserve_for_backward(own.working_bytes(trains=torch.is_grad_enabled()))
            copies, done = self._fetch(own)
            before = None if private.in_backward() else probe.checksum(copies.values())
            try:
                with nullcontext() if is_divided else self._on_device(own, own.layer, copies):
                    output = forward(*args, **kwargs)
            finally:
                done.synchronize()  # the upload has ended by now, unless the host has run far ahead
                if not (is_divided and private.in_backward()):  # its tiles are still to be recomputed
                    self._uploads.pop(own, None)
                self._handles = {weight: each for weight, each in self._handles.items() if weight in self._tied}
        if before is not None:
            with private.unseen_by_modes():
                self._judge(own.name, read_later(probe.differs(before, probe.checksum(copies.values()))))
        return output

    def _fetch(self, own: Candidate) -> _Upload:
        """Get a layer's copies, and start on the next block's. Slices go through blocks forwards in backward too."""
        is_reversed = private.in_backward() and self._previous.get(own, own) is not self._last
        if private.in_backward() and not self._uploads:
            private.after_backward(self.finish)
        wanted = [each for each in (own, (self._previous if is_reversed else self._next).get(own)) if each is not None]
        self._uploads, self._last = {each: self._uploads[each] for each in wanted if each in self._uploads}, own
        with private.unseen_by_modes(), torch.no_grad():
            for candidate in (each for each in wanted if each not in self._uploads):
                sent = {each: self._up.to_device(each) for each in candidate.weights if each in self._on_host}
                copies = {weight: copy for weight, (copy, _) in sent.items()}
                self._uploads[candidate] = _Upload(copies, list(sent.values())[-1][1])
        self._up.wait(self._uploads[own].done)
        return self._uploads[own]

    @contextmanager
    def _on_device(self, own: Candidate, layer: nn.Module, copies: dict[Tensor, Tensor]) -> Iterator[None]:
        """Swap the weights for device copies. Stand-ins from a check or ``functional_call`` are copied plainly."""
        tables = map(private.weight_table, private.layers_of(layer))
        places = [(table, name, each) for table in tables for name, each in table.items() if _is_on_host(each)]
        with private.unseen_by_modes():
            given = [
                self._linked(each, copies[each]) if each in copies else each.to(self._device) for *_, each in places
            ]
        for (table, name, _), copy in zip(places, given, strict=True):
            table[name] = copy
        try:
            yield
            is_replaced = any(map(operator.is_not, given, (table.get(name) for table, name, _ in places)))
        finally:
            for table, name, weight in places:
                table[name] = weight
        if is_replaced:
            raise _refusal(own.name)

    def _linked(self, weight: Tensor, values: Tensor) -> Tensor:
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return values
        if weight not in self._handles:
            self._handles[weight] = gradients.handle_for(weight, self._on_host[weight], self._down, self._starts[0])
        return gradients.Copy.apply(self._handles[weight], [values])

    def _call_part(self, own: Candidate, layer: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if not any(map(_is_on_host, private.weights_in([layer]))):
            return forward(*args, **kwargs)
        with self._on_device(own, layer, (self._uploads[own] if own in self._uploads else self._fetch(own)).copies):
            return forward(*args, **kwargs)

    def _judge(self, name: str, was_written: Callable[[], bool]) -> None:
        """Raise if the previous call wrote to its weights. Asking a call late keeps the device busy during the wait."""
        (earlier, is_found), self._unjudged = self._unjudged, (name, was_written)
        if is_found():
            raise _refusal(earlier)


def _is_on_host(weight: Tensor | None) -> bool:
    return weight is not None and weight.is_cpu


def _refusal(name: str) -> SettingsError:
    return SettingsError(
        f"{name} cannot be offloaded: its forward writes to its weights, and would change only a copy. List "
        "`Offloading` with `targets` that leave it out, or move the write to a hook such as `on_train_batch_start`."
    )
