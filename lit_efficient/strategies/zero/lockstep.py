"""What FSDP2 and DeepSpeed have in common here: they take the module over, and communicate in every pass."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.compat.attach import Attachments
from lit_efficient.core.devices import is_out_of_memory, release_memory
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.sharding import Lockstep
from lit_efficient.core.steps import TRAINING, loss_of, takes_batches
from lit_efficient.strategies.zero.engine import Engine
from lit_efficient.strategies.zero.optimizers import refuse_inseparable, weights_of
from lit_efficient.strategies.zero.skeleton import Skeleton
from lit_efficient.techniques.precision.auto import AutoPrecision
from lit_efficient.techniques.precision.hardware import inspect_hardware

CPU = torch.device("cpu")
_STATE_PER_WEIGHT = 2  # Adam's; few optimizers that can be sharded have more


class Shell(nn.Module):
    """The engine's root. Its forward is a whole step, so that the step may use the module in any way."""

    def __init__(self, layers: Iterable[nn.Module], weights: Iterable[nn.Parameter] = ()) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        for index, weight in enumerate(weights):
            self.register_parameter(f"weight_{index}", weight)

    def forward(self, work: Callable[[], Tensor | None]) -> Tensor | None:
        return work()


class LockstepEngine(Engine, Lockstep):
    _skeleton: Skeleton
    _root: Callable[..., Any]
    _held: Footprint
    _is_plain = False

    @property
    @abstractmethod
    def gathers_in_forward(self) -> bool: ...

    @abstractmethod
    def _shard(self, optimizer: Optimizer | None) -> None: ...

    @abstractmethod
    def _gathered(self, weight: nn.Parameter) -> Tensor:
        """The values of one of the plain module's weights: on the host, unless the device has them whole anyway."""

    @abstractmethod
    def _estimate(self, plain: Footprint, share: float) -> Footprint:
        """The memory on a device that keeps ``share`` of what is sharded, where one process would need ``plain``."""

    @property
    def _precision(self) -> str:
        """``AutoPrecision`` settles only after the engine has been chosen."""
        is_open = isinstance(self._trainer.precision_plugin, AutoPrecision)
        return inspect_hardware(self._device).mode if is_open else self._trainer.precision

    @override
    def obstacle(self) -> str | None:
        if self._trainer.state.fn == "fit" and not self._module.automatic_optimization:
            return "the module uses manual optimization"
        if not takes_batches(self._module, TRAINING):
            return "`training_step` takes `dataloader_iter`"
        return None

    @override
    def start(self, optimizers: list[Optimizer]) -> None:
        self._refuse_odd_weights(optimizers)
        for optimizer in optimizers:
            refuse_inseparable(optimizer, CPU if self._offload else self._device, cuts_tensors=True)
        self._skeleton = skeleton = Skeleton(self._module)
        trained = _bytes(weight for weight in skeleton.weights if weight.requires_grad)
        share = 0.0 if self._offload and self._device != CPU else 1 / self._trainer.world_size
        self._held = self._estimate(Footprint(_bytes(skeleton.weights), trained, _STATE_PER_WEIGHT * trained), share)
        for weight in skeleton.weights:
            self._attachments.callback(_drop_attributes_but, weight, set(vars(weight)))
        for layer in self._module.modules():
            if isinstance(layer, nn.RNNBase):  # for cuDNN it would move its weights out of the memory that engines fill
                self._attachments.set(layer, "flatten_parameters", lambda: None)
        self._move_all_but_weights()
        self._shard(optimizers[0] if optimizers else None)
        skeleton.note_engines_attributes()

    def _refuse_odd_weights(self, optimizers: list[Optimizer]) -> None:
        fix = "or use `stage: 1` with `engine: torch`"
        for name, weight in self._module.named_parameters():
            if nn.parameter.is_lazy(weight) or weight.is_meta or type(weight) is not nn.Parameter:
                raise SettingsError(
                    f"ZeroStrategy cannot shard {name}, which is lazy, on the meta device or of a special class. Give "
                    f"the module plain parameters, {fix}."
                )
        for name, layer in self._module.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.sparse or layer.max_norm is not None):
                raise SettingsError(f"ZeroStrategy cannot shard {name}. Leave its `sparse` and `max_norm` out, {fix}.")
        if not {weight for each in optimizers for weight in weights_of(each)} <= set(self._module.parameters()):
            raise SettingsError(f"The optimizer has tensors that are not the module's parameters. Make them so, {fix}.")

    def _move_all_but_weights(self) -> None:
        for layer in self._module.modules():
            if next(layer.parameters(), None) is None:  # metrics keep tensors that are no buffers
                layer.to(self._device)
            for name, buffer in layer.named_buffers(recurse=False):
                setattr(layer, name, buffer.to(self._device))
        for buffer in self._module.buffers():
            self._take_from_first_rank(buffer)

    def _take_from_first_rank(self, tensor: Tensor) -> None:
        """Give ``tensor`` the values of rank 0, as DDP does, since ranks may have been seeded differently."""
        if tensor.layout == torch.strided and 0 not in tensor.stride():
            travelling = tensor.detach().to(self._device).contiguous()
            dist.broadcast(travelling.reshape(-1).view(torch.uint8), 0)
            tensor.detach().copy_(travelling)

    @override
    def run(self, step: Callable[[], Any], *, trains: bool) -> Any:
        if self._is_plain:
            return step()
        outputs = []

        def work() -> Tensor | None:
            outputs.append(step())
            return loss_of(outputs[0]) if trains else None  # engines hook into every tensor that they are shown

        loss, output = self._root(work), outputs.pop()
        if not trains:
            return output
        if loss is None:
            raise SettingsError(
                f"`training_step` returned None, but under {self.name} every rank has to run backward for every batch "
                "and micro-batch. Return the loss times zero, or use `stage: 1` with `engine: torch` and MicroBatching."
            )
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    @override
    @contextmanager
    def whole_weights(self, device: torch.device | None = None) -> Iterator[bool]:
        if self._is_plain:
            yield True
            return
        values = [self._gathered(weight) for weight in self._skeleton.weights]
        moved = values if device is None else _moved_if_they_fit(values, device)
        copies = {
            weight: nn.Parameter(value, weight.requires_grad)
            for weight, value in zip(self._skeleton.weights, moved or values, strict=True)
        }
        del values
        with Attachments() as attachments:
            attachments.set(self, "_is_plain", True)
            self._skeleton.make_plain(attachments, copies)
            yield moved is not None

    @override
    def bytes_on_device(self) -> tuple[float, float, float]:
        return self._held.weights, self._held.gradients, self._held.optimizer

    @override
    def stop(self) -> None:
        """The module ends on the host, where its optimizer's whole state is about to join it."""
        values = [self._gathered(weight).to(CPU) for weight in self._skeleton.weights]
        self._attachments.close()
        for weight, value in zip(self._skeleton.weights, values, strict=True):
            weight.grad, weight.data = None, value.clone() if value.untyped_storage().nbytes() > value.nbytes else value
        self._skeleton.make_plain(Attachments(), {weight: weight for weight in self._skeleton.weights})  # for good
        self._module.to(CPU)


def _drop_attributes_but(weight: Tensor, kept: set[str]) -> None:
    for name in vars(weight).keys() - kept:
        del vars(weight)[name]


def _bytes(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def _moved_if_they_fit(tensors: list[Tensor], device: torch.device) -> list[Tensor] | None:
    try:
        return [tensor.to(device) for tensor in tensors]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    release_memory()
    return None
