"""Trial steps: the user's own step on a live module, with everything that it changes put back."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lit_efficient.core.attach import Attachments
from lit_efficient.measure.gradients import gradients_set_aside
from lit_efficient.measure.snapshot import FullSnapshot

Result = TypeVar("Result")

_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_depth = 0


class CommunicatesError(Exception):
    """The step exchanges data with other ranks, so a trial on one rank would leave them waiting."""


class Trial(TorchFunctionMode):
    """What a running trial has changed. Weights are copied only when a step is about to write to them."""

    def __init__(self, module: LightningModule, device: torch.device) -> None:
        super().__init__()
        self._snapshot = FullSnapshot(module, device)
        self._weights = {name: (weight, weight.data) for name, weight in module.named_parameters()}
        self._names = {_address(data): name for name, (_, data) in self._weights.items() if data.numel()}
        self._before_writing: dict[str, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed."):
            raise CommunicatesError
        for target in _written_by(func, args, kwargs):
            name = self._names.get(_address(target))
            if name is not None and name not in self._before_writing:
                self._before_writing[name] = self._weights[name][1].to("cpu", copy=True)
        return func(*args, **kwargs)

    def stop_watching(self, weights: Iterable[Tensor]) -> None:
        """The caller is about to write to these, and has its own way to put them back."""
        for weight in weights:
            self._names.pop(_address(weight), None)

    def written_weights(self) -> dict[str, Tensor]:
        return {
            name: weight
            for name, (weight, data) in self._weights.items()
            if name in self._before_writing or _address(weight) != _address(data)
        }

    def changed_buffers(self) -> dict[str, Tensor]:
        return self._snapshot.changed_buffers()

    def restore(self) -> None:
        self._snapshot.restore()
        for name, weight in self.written_weights().items():
            weight.data = self._weights[name][1]
            if name in self._before_writing:
                weight.data.copy_(self._before_writing.pop(name))


@contextmanager
def trial(trainer: Trainer, module: LightningModule) -> Iterator[Trial]:
    """Run steps that leave no trace."""
    global _depth
    state = Trial(module, trainer.strategy.root_device)
    with Attachments() as attachments:
        attachments.callback(state.restore)
        attachments.enter_context(gradients_set_aside(list(module.parameters())))
        attachments.enter_context(warnings.catch_warnings(action="ignore"))
        # Under a mode, and at the trial's odd shapes, compiled code would recompile or give up for good.
        attachments.enter_context(torch.compiler.set_stance("force_eager"))
        attachments.set(trainer, "loggers", [DummyLogger() for _ in trainer.loggers])
        attachments.set(module, "log", _log_nothing)
        attachments.set(trainer, "should_stop", trainer.should_stop)
        attachments.set(trainer.strategy, "model", module)  # past the DDP wrapper, which expects all ranks
        if trainer.world_size > 1:
            for collective in ("reduce", "all_gather", "broadcast", "barrier"):
                attachments.set(trainer.strategy, collective, _refuse_to_communicate)
            for metric in (layer for layer in module.modules() if isinstance(layer, Metric)):
                attachments.set(metric, "dist_sync_on_step", False)
        attachments.enter_context(state)
        _depth += 1
        try:
            yield state
        finally:
            _depth -= 1


def is_running() -> bool:
    """Whether the running step is a trial."""
    return _depth > 0


def backward(loss: Tensor, scale: float = 1.0) -> None:
    """``loss.backward()`` that keeps torch function modes on, so that checkpointed blocks recompute alike."""
    # A call that names a tensor is itself sent to the modes, which are then off until it returns.
    torch.autograd.backward([get_gradient_edge(loss)], [torch.full_like(loss, scale)])


def in_full_precision(trainer: Trainer, module: LightningModule, work: Callable[[], Result]) -> Result:
    """Call ``work`` with autocast and TF32 off, and with 16-bit weights replaced by 32-bit copies."""
    widened = {
        f"module.{name}": tensor.detach().float().requires_grad_(tensor.requires_grad)
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if is_half(tensor)
    }
    with Attachments() as attachments:
        if trainer.precision != "64-true":
            attachments.set(trainer.precision_plugin, "train_step_context", nullcontext)
        attachments.enter_context(without_tf32())
        return torch.func.functional_call(_Caller(module), widened, (work,)) if widened else work()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Matrix products and convolutions inside keep all 24 bits of a 32-bit float, on any device."""
    with Attachments() as attachments:
        try:
            # torch refuses to read these older switches once the per-backend ones disagree with them, so they go first.
            matmul, convolution = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        except RuntimeError:
            backends: Any = torch.backends
            for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
                attachments.callback(setattr, each, "fp32_precision", each.fp32_precision)
                each.fp32_precision = "ieee"
        else:
            if matmul != "highest":
                attachments.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
            if convolution and torch.cuda.is_available():
                attachments.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                torch.backends.cudnn.allow_tf32 = False
        yield


def is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


@contextmanager
def last_bits_flipped(module: nn.Module) -> Iterator[None]:
    """Move every 32-bit weight by one rounding step and back, to see what rounding alone does to a result."""

    def flip() -> None:
        for weight in module.parameters():
            if weight.dtype == torch.float32 and type(weight) is nn.Parameter:
                # Zeros stay: their neighbours are denormal, which is very slow on a CPU.
                is_normal = (weight.data.abs() >= torch.finfo(torch.float32).tiny) & weight.data.isfinite()
                weight.data.view(torch.int32).bitwise_xor_(is_normal)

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


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    name = getattr(func, "__name__", "")
    targets = kwargs.get("out")
    if func is F.embedding and kwargs.get("max_norm") is not None:
        targets = args[1]
    elif name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_"):
        targets = args[0] if args else kwargs.get("tensor")
    targets = targets if isinstance(targets, list | tuple) else [targets]
    return [target for target in targets if isinstance(target, Tensor)]


def _address(tensor: Tensor) -> int | None:
    has_storage = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    try:
        return tensor.untyped_storage().data_ptr() if has_storage else None
    except NotImplementedError:  # inside vmap and other transforms
        return None
