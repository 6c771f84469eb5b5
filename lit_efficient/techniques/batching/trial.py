"""Trial steps: the user's own step on a live module, with everything that it changes put back."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from lit_efficient.core import private
from lit_efficient.core.attach import Attachments
from lit_efficient.core.sites import is_library
from lit_efficient.core.technique import callbacks_of
from lit_efficient.core.tf32 import without_tf32
from lit_efficient.techniques.batching.alone import pretend_collectives
from lit_efficient.core.gradients import gradients_set_aside
from lit_efficient.techniques.batching.snapshot import FullSnapshot, written_by_steps
from lit_efficient.techniques.batching.writes import WriteWatch, address_of

Result = TypeVar("Result")

_FLIPPED_AT_ONCE = 2**16
_depth = 0
_observer: Callable[[], AbstractContextManager[Any]] = nullcontext


class CommunicatesError(Exception):
    """The step exchanges data with other ranks, so a trial on one rank would leave them waiting."""


class Trial(WriteWatch):
    """What a running trial has changed. Weights and large tensors are copied only when a step is about to write."""

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        # A step can reach these through the trainer.
        around = (*callbacks_of(trainer), getattr(trainer, "datamodule", None))
        others = [each for each in around if not is_library(type(each).__module__)]
        self.snapshot = FullSnapshot(module, trainer.strategy.root_device, others)
        self._has_other_ranks = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        self._weights = {name: (weight, weight.data) for name, weight in module.named_parameters()}
        self._watched = {id(each): each for each in (*module.parameters(), *self.snapshot.uncopied)}
        self._written = written_by_steps.setdefault(module, WeakIdKeyDictionary())
        self._copies: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        super().__init__(self._watched.values, partial(_copy, self._watched, self._copies))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._has_other_ranks and (getattr(func, "__module__", None) or "").startswith("torch.distributed."):
            raise CommunicatesError
        self.see(func, args, kwargs)
        return func(*args, **kwargs)

    def stop_watching(self, tensors: Iterable[Tensor]) -> None:
        """The caller is about to write to these, and has its own way to put them back."""
        for tensor in tensors:
            self._watched.pop(id(tensor), None)

    @property
    def has_seen_writes(self) -> bool:
        return bool(self._copies)

    @property
    def needs_watching(self) -> bool:
        """Whether it has written to what only the watch can put back. The snapshot has copies of small buffers."""
        return not all(self.snapshot.has_copy(tensor) for tensor, _, _ in self._copies.values())

    def written_weights(self) -> dict[str, Tensor]:
        return {
            name: weight
            for name, (weight, data) in self._weights.items()
            if id(weight) in self._copies or address_of(weight) != address_of(data)
        }

    def changed_buffers(self) -> dict[str, Tensor]:
        return self.snapshot.changed_buffers(tensor for tensor, _, _ in self._copies.values())

    def restore(self) -> None:
        for name, weight in self.written_weights().items():
            weight.data = self._weights[name][1]
        for tensor, data, values in self._copies.values():
            self._written[tensor] = None
            if not data.is_inference() or torch.is_inference_mode_enabled():
                data.copy_(values)
        self._copies.clear()
        self.snapshot.restore()


def _copy(watched: dict[int, Tensor], copies: dict[int, tuple[Tensor, Tensor, Tensor]], tensor: Tensor) -> None:
    if id(tensor) in watched and id(tensor) not in copies:
        copies[id(tensor)] = tensor, tensor.data, tensor.data.to("cpu", copy=True)


class _SilentLogger(DummyLogger):
    """Logs nothing, and tells a step where the real logger keeps its files."""

    def __init__(self, real: Logger) -> None:
        super().__init__()
        self._real = real

    name = property(lambda self: self._real.name)
    version = property(lambda self: self._real.version)
    log_dir = property(lambda self: self._real.log_dir)
    save_dir = property(lambda self: self._real.save_dir)
    root_dir = property(lambda self: self._real.root_dir)


@contextmanager
def trial(
    trainer: Trainer, module: LightningModule, *, watched: bool = True, compiled: bool = False, pretends: bool = False
) -> Iterator[Trial]:
    """Run steps that leave no trace.

    A step that a ``watched`` trial has shown to write to no large tensor may run unwatched, at its real speed, and then
    also ``compiled``. One that ``pretends`` to reach the other ranks has the right sizes, and wrong values.
    """
    global _depth
    with nullcontext() if _depth else _observer(), Attachments() as attachments:
        state = Trial(trainer, module)
        attachments.callback(state.restore)
        attachments.enter_context(gradients_set_aside(list(module.parameters())))
        attachments.enter_context(warnings.catch_warnings(action="ignore"))
        # Under a mode, and at the trial's odd shapes, compiled code would recompile or give up for good.
        if watched or not compiled:
            attachments.enter_context(torch.compiler.set_stance("force_eager"))
        attachments.set(trainer, "loggers", [_SilentLogger(logger) for logger in trainer.loggers])
        attachments.set(module, "log", _log_nothing)
        attachments.set(module, "print", _log_nothing)
        attachments.set(trainer, "should_stop", trainer.should_stop)
        attachments.set(trainer.strategy, "model", module)  # past the DDP wrapper, which expects all ranks
        for weight in module.parameters():  # they may step an optimizer
            attachments.callback((hooks := private.hooks_after_accumulation(weight)).update, dict(hooks))
            hooks.clear()
        if trainer.world_size > 1:
            if pretends:
                pretend_collectives(attachments)
            for collective in () if pretends else ("reduce", "all_gather", "broadcast", "barrier"):
                attachments.set(trainer.strategy, collective, _refuse_to_communicate)
            for metric in (layer for layer in module.modules() if isinstance(layer, Metric)):
                attachments.set(metric, "dist_sync_on_step", False)
        if watched:
            attachments.enter_context(state)
        _depth += 1
        try:
            yield state
        except Exception as error:
            state.snapshot.spare_causes_of(error)
            raise
        finally:
            _depth -= 1


@contextmanager
def observed_by(observer: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Run each trial that starts in the block inside ``observer()``."""
    global _observer
    earlier, _observer = _observer, observer
    try:
        yield
    finally:
        _observer = earlier


def is_running() -> bool:
    """Whether the running step is a trial."""
    return _depth > 0


def backward(loss: Tensor, scale: float = 1.0, **options: Any) -> None:
    """``loss.backward()`` that keeps torch function modes on, so that checkpointed blocks recompute alike."""
    # A call that names a tensor is itself sent to the modes, which are then off until it returns.
    torch.autograd.backward([get_gradient_edge(loss)], [torch.full_like(loss, scale)], **options)


def in_full_precision(
    trainer: Trainer, module: LightningModule, work: Callable[[], Result], dtype: torch.dtype
) -> Result:
    """Call ``work`` with autocast and TF32 off, and with coarser weights replaced by copies in ``dtype``."""
    widened = {
        name: tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if is_coarser(tensor, dtype)
    }
    with Attachments() as attachments:
        if trainer.precision != "64-true":
            attachments.set(trainer.precision_plugin, "train_step_context", nullcontext)
        attachments.enter_context(without_tf32())
        return with_tensors(module, widened, work)


def with_tensors(module: nn.Module, tensors: dict[str, Tensor], work: Callable[[], Result]) -> Result:
    """Call ``work`` while these stand in for the module's weights and buffers of their names."""
    named = {f"module.{name}": tensor for name, tensor in tensors.items()}
    return torch.func.functional_call(_Caller(module), named, (work,)) if named else work()


def is_coarser(value: object, dtype: torch.dtype = torch.float32) -> bool:
    floats = torch.float16, torch.bfloat16, torch.float32
    return isinstance(value, Tensor) and value.dtype in floats and value.itemsize < dtype.itemsize


@contextmanager
def last_bits_flipped(module: nn.Module) -> Iterator[None]:
    """Move every 32-bit weight by one rounding step and back, to see what rounding alone does to a result."""

    def flip() -> None:
        for weight in module.parameters():
            if weight.dtype == torch.float32 and type(weight) is nn.Parameter and weight.ndim and weight.numel():
                for part in weight.data.split(max(1, _FLIPPED_AT_ONCE * len(weight) // weight.numel())):
                    # Zeros stay: their neighbours are denormal, which is very slow on a CPU.
                    is_normal = (part.abs() >= torch.finfo(torch.float32).tiny) & part.isfinite()
                    part.view(torch.int32).bitwise_xor_(is_normal)

    flip()
    try:
        yield
    finally:
        flip()


class _Caller(nn.Module):
    """Lets ``functional_call`` swap a module's tensors around any function, backward included."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _refuse_to_communicate(*args: Any, **kwargs: Any) -> None:
    raise CommunicatesError
