"""This module runs the user's step on the live module, and throws the results away.

A trial puts back what ``SavedState`` covers, the gradients and the optimizers' settings. It does not search for other
state. If the step has written to a weight, of which there is no copy, the run stops.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log
from lit_efficient.core.devices import is_out_of_memory, release_memory
from lit_efficient.core.errors import MemoryLimitError, SettingsError
from lit_efficient.core.gradients import gradients_set_aside
from lit_efficient.core.meter import MemoryMeter
from lit_efficient.core.saved_state import Contents, SavedState
from lit_efficient.core.sites import is_library
from lit_efficient.core.technique import callbacks_of

Result = TypeVar("Result")
StepFunction = Callable[[Any], Any]
"""One of the strategy's steps, for one batch or micro-batch."""

_WITHOUT_NEW_TENSORS = (
    *("all_reduce", "reduce", "broadcast", "barrier", "scatter", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single", "broadcast_object_list"),
)


class CommunicatesError(Exception):
    """The step exchanges data with other ranks, so a trial on one rank would leave them waiting."""


class OverLimitError(MemoryError):
    """A trial has been stopped by its meter."""


@dataclass(frozen=True)
class Failure:
    """A failure stands for a call that raised. It holds no traceback, which would keep the call's activations alive."""

    summary: str
    out_of_memory: bool = False


class StoppingMeter(MemoryMeter):
    """This meter ends a trial that takes more than ``most`` bytes, which a CPU's allocator would let it."""

    def __init__(self, device: torch.device, most: float) -> None:
        super().__init__(device)
        self._most, self.largest = most, 0

    def after_allocation(self, tensor: Tensor, size: int) -> None:
        self.largest = max(self.largest, size * tensor.is_floating_point())
        if self.live > self._most:
            self._most = float("inf")  # cleaning up may allocate too
            raise OverLimitError("the trial would pass the memory limit")


def attempt(work: Callable[[], Result]) -> Result | Failure:
    """Run a trial. A fault of the user's step is not raised here: the real step meets it again."""
    try:
        return work()
    except (CommunicatesError, SettingsError, MemoryLimitError):
        raise
    except Exception as error:
        failure = Failure(log.summary(error), is_out_of_memory(error))
    if failure.out_of_memory:
        release_memory()
    return failure


class StepState(SavedState):
    """This saved state covers every layer, the optimizers' settings, and the user's callbacks and data module."""

    def __init__(self, trainer: Trainer, contents: Contents) -> None:
        around = (*callbacks_of(trainer), getattr(trainer, "datamodule", None))
        others = [each for each in around if not is_library(type(each).__module__)]
        super().__init__(contents, [*contents.layers, *others], trainer.strategy.root_device)
        # Their state is not copied: a trial that steps one also writes to the weights, which ends the run.
        tables = (table for each in trainer.optimizers for table in (vars(each), *each.param_groups))
        self._settings = [(table, dict(table)) for table in tables]

    @override
    def restore(self) -> None:
        super().restore()
        for table, settings in self._settings:
            table.update(settings)


def has_lazy_weights(module: nn.Module) -> bool:
    """Whether the module has lazy weights, whose first call draws their values and so cannot be a trial."""
    return any(map(nn.parameter.is_lazy, private.weights_of(module)))


@contextmanager
def trial(trainer: Trainer, module: LightningModule, *, pretends: bool = False) -> Iterator[None]:
    """Undo the steps run inside. Collectives raise, or if it ``pretends``, give the right sizes with wrong values."""
    contents = Contents(module)
    saved = StepState(trainer, contents)
    try:
        with Attachments() as attachments:
            attachments.callback(saved.restore)
            attachments.enter_context(ambient.pushed(ambient.trials, None))
            attachments.enter_context(gradients_set_aside(list(contents.weights)))
            # Under a mode, and at a trial's odd shapes, compiled code would recompile or give up for good.
            attachments.enter_context(torch.compiler.set_stance("force_eager"))
            _silence(trainer, module, attachments)
            for weight in contents.weights:  # these hooks may step an optimizer
                attachments.callback((hooks := private.hooks_after_accumulation(weight)).update, dict(hooks))
                hooks.clear()
            attachments.set(trainer.strategy, "model", module)  # past the DDP wrapper, which expects all ranks
            if trainer.world_size > 1:
                _isolate(contents, attachments, pretends=pretends)
            yield
    finally:
        if not saved.is_complete:
            raise SettingsError(
                "The step writes to a weight or to a large buffer, and a trial of it has done so in a way that cannot "
                "be put back. Move that write to a hook such as `on_train_batch_end`, or do without MicroBatching and "
                "BatchScaling: `strategy: efficient` fits the batch and runs no trial."
            )


def backward(loss: Tensor, scale: float = 1.0) -> None:
    """Run ``loss.backward()`` with torch function modes kept on, so that checkpointed blocks recompute alike."""
    # A call that names a tensor is itself sent to the modes, which are then off until it returns.
    torch.autograd.backward([get_gradient_edge(loss)], [torch.full_like(loss, scale)])


def _silence(trainer: Trainer, module: LightningModule, attachments: Attachments) -> None:
    attachments.enter_context(warnings.catch_warnings(action="ignore"))
    attachments.set(trainer, "loggers", [_SilentLogger(logger) for logger in trainer.loggers])
    attachments.set(trainer, "should_stop", trainer.should_stop)
    for name in ("log", "print"):
        attachments.set(module, name, _do_nothing)


class _SilentLogger(DummyLogger):
    """This logger logs nothing, and tells a step where the real logger keeps its files."""

    def __init__(self, real: Logger) -> None:
        super().__init__()
        self._real = real

    name = property(lambda self: self._real.name)
    version = property(lambda self: self._real.version)
    log_dir = property(lambda self: self._real.log_dir)
    save_dir = property(lambda self: self._real.save_dir)
    root_dir = property(lambda self: self._real.root_dir)


def _isolate(contents: Contents, attachments: Attachments, *, pretends: bool) -> None:
    stand_ins: dict[str, Callable[..., None]] = dict.fromkeys(_WITHOUT_NEW_TENSORS, _do_nothing)
    stand_ins |= {"all_gather": _gather, "all_gather_into_tensor": _gather_into_tensor, "all_gather_object": _repeat}
    for name, stand_in in stand_ins.items():
        attachments.set(dist, name, stand_in if pretends else partial(_refuse, name))
    for metric in contents.metrics:
        attachments.set(metric, "dist_sync_on_step", False)
    attachments.enter_context(_NoCollectives())


class _NoCollectives(TorchFunctionMode):
    """This mode refuses the collectives that the step has imported by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed."):
            _refuse(func.__name__)
        return func(*args, **(kwargs or {}))


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> None:
    raise CommunicatesError(name)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _gather(tensor_list: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    for each in tensor_list:
        each.data.copy_(tensor.detach())


def _gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    output_tensor.data.view(-1, input_tensor.numel()).copy_(input_tensor.detach().flatten())


def _repeat(object_list: list[Any], obj: Any, *args: Any, **kwargs: Any) -> None:
    object_list[:] = [obj] * len(object_list)
