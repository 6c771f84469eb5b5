"""Decides which layers are offloaded, and moves their weights, gradients and optimizer state to the host.

Weights that may not fit wait on the host until the optimizers exist, and so the size of their state is known. More
layers follow between two batches, if a step has shown that it needs the room.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lit_efficient.compat import private
from lit_efficient.core import ambient, limits, log, meter
from lit_efficient.core.errors import MemoryLimitError, SettingsError
from lit_efficient.core.optimizer_memory import state_bytes, trained_weights
from lit_efficient.core.order import Stage
from lit_efficient.core.sizes import show
from lit_efficient.core.steps import Step
from lit_efficient.core.technique import Run
from lit_efficient.techniques.offloading import mixed_devices
from lit_efficient.techniques.offloading.candidates import Candidate
from lit_efficient.techniques.offloading.pinned import Slot, slots_for
from lit_efficient.techniques.offloading.streaming import Streamer
from lit_efficient.techniques.recomputation.fitting import Fitter

_HOST = torch.device("cpu")
# No usual optimizer has more state than this multiple of its weights. It is assumed until the optimizers exist.
_MOST_STATE = 3.0
# Shares of the limit. A model that is far too large leaves activations the most, as one more layer then costs little.
_LEAST_ROOM, _MOST_ROOM, _FURTHER_ROOM = 0.1, 0.5, 0.15


class Placement:
    """Offloads a run's layers: the ``share`` of all candidates, or with ``None`` as few as the memory limit needs."""

    def __init__(self, run: Run, find: Callable[[], list[Candidate]], share: float | None, *, is_asked: bool) -> None:
        self._run, self._find, self._share, self._is_asked = run, find, share, is_asked
        self._device = run.trainer.strategy.root_device
        self.candidates: list[Candidate] = []
        self.on_host: dict[Tensor, Slot | None] = {}
        self.streamer: Streamer | None = None
        self._waiting: set[Tensor] = set()
        self._waiting_state: list[tuple[Any, Tensor, Any]] = []
        self._trained: list[bool] = []
        self._state_ratio = _MOST_STATE
        run.attachments.wrap(run.trainer.strategy, "model_to_device", self._move_what_fits)
        run.attachments.wrap(run.trainer.strategy, "setup_precision_plugin", self._hide_state)

    def settle(self, *, may_shrink_state: bool) -> None:
        """Place the weights once the optimizers exist. With ``may_shrink_state``, a leaner one is tried first."""
        for state, weight, own in self._waiting_state:
            state[weight] = own
        self._state_ratio = 0
        is_state_alone = may_shrink_state and self._fits()
        self._measure_state()
        if self._share is not None:
            self._offload(self.candidates[: math.ceil(round(self._share * len(self.candidates), 6))])
        elif not (is_state_alone or self._fits()):
            self._free(self._need() - self._limit.usable)
        for weight in self._waiting - self.on_host.keys():
            self._move(weight, weight.detach().to(self._device))
        self._waiting, self._waiting_state = set(), []
        if self._run.fitting and self._share is None:
            self._run.attachments.wrap(self._run.trainer.strategy, "on_train_batch_start", self._before_batch)

    def bytes_of(self, weights: Iterable[Tensor]) -> float:
        """Return the bytes of these weights with their gradients and optimizer state, on the host or on the device."""
        beside = (1 + self._state_ratio) * self._run.fitting
        return sum(each.nbytes * (1 + beside * each.requires_grad) for each in weights)

    def _move_what_fits(self, move: Callable[[], None]) -> None:
        module, held = self._run.module, torch.cuda.memory_allocated(self._device)
        self._weights = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
        buffers = [each for each in module.buffers() if not nn.parameter.is_lazy(each)]
        self._others = held + meter.bytes_of(buffers, _HOST) - meter.bytes_of(self._weights, self._device)
        self._limit = limits.find_limit(limits.asked_bytes(self._run), self._device, held, 1)
        self.candidates = self._find()
        if self._share is not None or not self._fits():
            self._waiting = {weight for each in self.candidates for weight in each.weights}
        mixed_devices.move_all_but(self._waiting, module, move)

    def _hide_state(self, set_up: Callable[[], None]) -> None:
        """Take the waiting weights' state out of the optimizers, before Lightning moves all state to the device."""
        set_up()
        for state in (getattr(each, "state", {}) for each in self._run.trainer.optimizers):
            self._waiting_state += [(state, each, state.pop(each)) for each in list(state) if each in self._waiting]

    def _measure_state(self) -> None:
        optimizers = self._run.trainer.optimizers if self._run.fitting else []
        weights = [each for own in optimizers for each in trained_weights(own)]
        state = sum(state_bytes(each, device) for each in optimizers for device in (_HOST, self._device))
        self._state_ratio = state / max(1, sum(meter.bytes_of(weights, each) for each in (_HOST, self._device)))

    def _need(self) -> float:
        """Return the bytes that are needed on the device before any activations."""
        return self._others + self.bytes_of(each for each in self._weights if each not in self.on_host)

    def _fits(self, more: float = 0) -> bool:
        """Whether the need fits. The strategy offloads only as a last resort, so it keeps no margin until then."""
        return self._need() + more <= (self._limit.usable if self._is_asked or self.on_host else self._limit.most)

    def _free(self, size: float) -> None:
        """Offload as few further layers as free these bytes. The first ones also make room for the step."""
        most, chosen, leaving = self._limit.most, [], set[Tensor]()
        for candidate in (each for each in self.candidates if not self.on_host.keys() >= set(each.weights)):
            chosen.append(candidate)
            leaving.update(candidate.weights)
            work = max(each.working_bytes(trains=self._run.fitting) for each in chosen) + _LEAST_ROOM * most
            if self.bytes_of(leaving) >= size + (0 if self.on_host else max(work, min(size, _MOST_ROOM * most))):
                break
        self._offload(chosen)

    def _before_batch(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Offload more layers if the last step needed the room. That beats slices, each of which sends all weights."""
        hook(*args, **kwargs)
        fitter, limit, before = self._run.service(Fitter), self._limit, len(self.on_host)
        if fitter.movable and (fitter.least.total > limit.most or (fitter.is_cramped and self.on_host)):
            self._free(max(fitter.least.total - limit.usable, _FURTHER_ROOM * limit.most))
        elif (trained := [each.requires_grad for each in self._weights]) != self._trained:
            self._trained = trained
            self._measure_state()
            if not self._fits(update := fitter.budget.for_update()):
                self._free(self._need() + update - limit.usable)
        else:
            return
        fitter.movable = self.bytes_of({w for each in self.candidates for w in each.weights} - self.on_host.keys())
        if len(self.on_host) > before and self.streamer is not None:
            fitter.forget()
            if self._run.has_reported:
                log.info(f"lit_efficient: to fit in memory, {len(self.streamer.bound)} layers are now offloaded.")

    def _offload(self, chosen: list[Candidate]) -> None:
        run = self._run
        weights = list(dict.fromkeys(w for each in chosen for w in each.weights if w not in self.on_host))
        if not weights:
            return
        self._refuse_optimizers()
        self._require_host_memory(weights)
        unpinned = [each for each in weights if not (each.is_cpu and each.is_pinned())]
        trained = [each for each in weights if each.requires_grad and run.fitting]
        with log.progress("pinning the offloaded weights"):
            slots = slots_for([*unpinned, *trained])
            for weight, slot in zip(unpinned, slots, strict=False):
                self._move(weight, slot.take().copy_(weight.detach()))  # type: ignore[union-attr]
        self.on_host |= dict.fromkeys(weights) | dict(zip(trained, slots[len(unpinned) :], strict=True))
        ambient.offloaded.update(map(id, weights))
        run.lasting.callback(ambient.offloaded.difference_update, list(map(id, weights)))
        self.streamer = self.streamer or self._start_streaming()
        self.streamer.bind([each for each in self.candidates if not self.on_host.keys().isdisjoint(each.weights)])

    def _move(self, weight: Tensor, values: Tensor) -> None:
        """Move a weight with its gradient and state. It stays the same object, so optimizers and hooks keep it."""
        gradient, weight.grad = weight.grad, None
        weight.data = values
        weight.grad = None if gradient is None else gradient.to(values.device)
        mixed_devices.move_state(weight, self._run.trainer.optimizers)

    def _start_streaming(self) -> Streamer:
        run, streamer, strategy = self._run, Streamer(self._run, self.on_host), self._run.trainer.strategy

        def around_step(step: Step, call: Callable[[], Any]) -> Any:
            with mixed_devices.RunOnTheDevice():
                output = call()
            streamer.finish()
            return output

        run.steps.add(run.lasting, Stage.OFFLOADING, around_step)
        run.lasting.enter_context(register_optimizer_step_pre_hook(streamer.finish))
        load = partial(mixed_devices.load_optimizer_state, run.trainer.optimizers)
        run.lasting.set(strategy, "load_optimizer_state_dict", load)
        mixed_devices.report_the_device(run.module, self._device, run.lasting)
        if (scaler := getattr(run.trainer.precision_plugin, "scaler", None)) is not None:
            private.scale_from_the_host(scaler, run.trainer.optimizers, run.lasting)
        return streamer

    def _refuse_optimizers(self) -> None:
        for optimizer in self._run.trainer.optimizers if self._run.fitting else ():
            is_for_cuda = type(optimizer).__module__.startswith("apex.") or getattr(optimizer, "is_paged", False)
            is_captured = any(group.get("capturable") for group in optimizer.param_groups)
            if is_for_cuda or is_captured or isinstance(optimizer, torch.optim.LBFGS):
                raise SettingsError(
                    f"The model has to be offloaded, and this {type(optimizer).__name__} cannot update weights that "
                    "lie on the host beside others on the device. Use another optimizer, such as torch's AdamW "
                    "without `capturable`."
                )

    def _require_host_memory(self, weights: list[Tensor]) -> None:
        need, free = self.bytes_of(weights), limits.free_memory(_HOST)
        there = sum(each.nbytes for each in weights if each.is_cpu)
        if need - there > free:
            raise MemoryLimitError(
                f"The model does not fit in {self._limit} on the device, and the host lacks the memory to offload it: "
                f"weights, gradients and optimizer state need {show(need)} there, and it has {show(free + there)}. "
                "`LoRA` needs no gradients or state for frozen weights, and `LeanOptimizer` with `name: adafactor` "
                "next to no state. `lightning estimate` gives the figures."
            )
