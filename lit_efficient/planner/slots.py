"""Switches techniques on and off between two steps, each in its own place in the order."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from typing_extensions import override

from lit_efficient.core.attach import Attachments
from lit_efficient.core.technique import STEPS, Report, Run, Technique
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.attention import router
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.precision.auto import AutoPrecision
from lit_efficient.techniques.precision.hardware import inspect_hardware


class _Applied(Attachments):
    """A technique whose wrappers of the steps are held here, for its slot to call, rather than attached."""

    def __init__(self, technique: Technique, run: Run) -> None:
        super().__init__()
        self.technique, self._hooks = technique, _hooks(run)
        self.wrappers: dict[str, Callable[..., Any]] = {}
        technique._origin = "strategy"
        with Attachments() as attachments:
            attachments.set(run, "attachments", self)
            self.report = technique._apply(run)

    @override
    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        if (owner, name) in self._hooks:
            self.wrappers[name] = wrapper
        else:
            super().wrap(owner, name, wrapper)

    def why_idle(self) -> str | None:
        """Why it did nothing in the steps so far, if so."""
        if isinstance(self.technique, FlashAttention):  # its report knows only of real steps
            return None if router.active[-1].journal.has_routed else "no attention was found that it can route"
        reasons: list[str] = []
        with Attachments() as attachments:
            attachments.set(self.technique, "_warn_no_effect", reasons.append)
            self.report()
        return next(iter(reasons), None)


class _Slot(Technique):
    """Holds the place of one kind of technique while the run applies them all."""

    def __init__(self, kind: type[Technique], run: Run, first: dict[str, Any] | None) -> None:
        vars(self)["_stage"] = kind._stage
        self._kind, self._owner, self._first = kind, run, first
        self._applied: dict[Hashable, _Applied] = {}
        self.active: _Applied | None = None

    @override
    def _apply(self, run: Run) -> Report:
        run.replace(self, None)
        for owner, name in _hooks(run):
            run.attachments.wrap(owner, name, partial(self._call, name))
        run.attachments.callback(self.close_unused)
        run.attachments.callback(setattr, self, "active", None)
        self.use(self._first)
        return list

    def _call(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        wrapper = self.active and self.active.wrappers.get(name)
        return wrapper(original, *args, **kwargs) if wrapper else original(*args, **kwargs)

    def use(self, arguments: dict[str, Any] | None) -> bool:
        """Returns whether the technique was applied anew, and so has its first checks to come."""
        key = None if arguments is None else tuple(arguments.items())
        before, self.active = self.active, self._applied.get(key)
        if self._kind is FlashAttention:  # it replaces functions, and so acts outside the steps too
            self.close_unused()
        is_new = arguments is not None and self.active is None
        if is_new:
            self.active = self._applied[key] = _Applied(self._kind(**arguments or {}), self._owner)
        if self.active is not before:
            self._owner.replace(before.technique if before else None, None)
            if self.active is not None:
                self._owner.replace(None, self.active.technique, self.active.report)
        return is_new

    def close_unused(self) -> None:
        for key in [key for key, applied in self._applied.items() if applied is not self.active]:
            self._applied.pop(key).close()


class TechniqueSlots:
    """``plugin`` is the run's precision plugin, if it is the planner's to switch."""

    def __init__(self, run: Run, kinds: list[type[Technique]], first: Switches, plugin: AutoPrecision | None) -> None:
        self._run, self._plugin = run, plugin
        self._slots = {kind: _Slot(kind, run, first.arguments().get(kind)) for kind in kinds}
        for kind, slot in self._slots.items():
            run.replace(run.find(kind), slot)
        self._precision = run.attachments.enter_context(Attachments())
        self.setup = first
        run.attachments.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)

    def use(self, setup: Switches) -> bool:
        """Returns whether any technique was applied anew. The optimizer stays."""
        if setup.mixed != self.setup.mixed:
            self._precision.close()
            if self._plugin is not None and not setup.mixed:
                self._plugin._stand_down(self._precision)
            elif self._plugin is None and setup.mixed:
                self._try_out_mixed_precision()
        if setup.cudnn_benchmark != self.setup.cudnn_benchmark:
            torch.backends.cudnn.benchmark = setup.cudnn_benchmark
        self.setup = setup
        return sum(slot.use(setup.arguments().get(kind)) for kind, slot in self._slots.items()) > 0

    @contextmanager
    def using(self, setup: Switches) -> Iterator[None]:
        earlier = self.setup
        self.use(setup)
        try:
            yield
        finally:
            self.use(earlier)

    def _try_out_mixed_precision(self) -> None:
        """Enough for a trial, which needs no scaler."""
        strategy = self._run.trainer.strategy
        dtype = torch.float16 if inspect_hardware(strategy.root_device).mode == "16-mixed" else torch.bfloat16
        autocast = partial(torch.autocast, strategy.root_device.type, dtype)
        self._precision.set(strategy.precision_plugin, "train_step_context", autocast)

    def why_idle(self, kind: type[Technique]) -> str | None:
        active = self._slots[kind].active
        return "it is off" if active is None else active.why_idle()

    def close_unused(self) -> None:
        for slot in self._slots.values():
            slot.close_unused()


def _hooks(run: Run) -> list[tuple[object, str]]:
    return [*((run.trainer.strategy, name) for name in STEPS), (run.trainer.precision_plugin, "backward")]
