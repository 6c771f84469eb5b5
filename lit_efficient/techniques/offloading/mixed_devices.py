"""Keeps code working that assumes that all of a model's weights are on one device.

That is the step's own code outside the offloaded layers, Lightning's moves of the module and of optimizer state, and
torch's gradient scaler.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import tree
from lit_efficient.core.devices import is_out_of_memory


class RunOnTheDevice(TorchFunctionMode):
    """Runs an operation on the device if it has failed for its mix of devices, as ``h @ embedding.weight.T`` does.

    So it changes nothing that would have worked.
    """

    is_for_eager_code = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # under the user's own compiler
            return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            tensors = tree.found_in((args, kwargs))
            on_host = [each for each in tensors if each.is_cpu]
            device = next((each.device for each in tensors if each.is_cuda), None)
            is_half_done = getattr(func, "__name__", "").endswith("_") and bool(args) and type(args[0]) is list
            if is_out_of_memory(error) or is_half_done or not on_host or device is None:
                raise
        has_gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):  # so that writes show in versions
            moved = {each: each.to(device) for each in on_host}
        args, kwargs = tree.mapped(lambda each: moved.get(each, each), (args, kwargs))
        result = func(*args, **kwargs)
        for original, copy in moved.items():
            if private.version(copy):
                original.copy_(copy)
                result = original if result is copy else result
        return result


def move_all_but(weights: Collection[Tensor], module: nn.Module, move: Callable[[], None]) -> None:
    with Attachments() as attachments:
        for table in map(private.weight_table, private.layers_of(module)):
            hidden = {name: each for name, each in table.items() if each in weights}
            attachments.callback(table.update, hidden)
            table.update(dict.fromkeys(hidden))
        move()


def move_state(weight: Tensor, optimizers: list[Optimizer]) -> None:
    """Move a weight's optimizer state to its device. The step count stays on the host, unless the kernel is fused."""
    for optimizer in (each for each in optimizers if weight in getattr(each, "state", {})):
        state, is_fused = optimizer.state[weight], any(group.get("fused") for group in optimizer.param_groups)
        for name in (each for each in state if each != "step" or is_fused or weight.is_cpu):
            state[name] = tree.mapped(lambda each: each.to(weight.device), state[name])


def load_optimizer_state(optimizers: list[Optimizer], checkpoint: Mapping[str, Any]) -> None:
    """Load optimizer state so that each part lies beside its weight. Lightning would move all of it to the device."""
    for optimizer, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
        optimizer.load_state_dict(saved)
        for weight in [each for each in optimizer.state if isinstance(each, Tensor)]:
            move_state(weight, [optimizer])


def report_the_device(module: nn.Module, device: torch.device, attachments: Attachments) -> None:
    """Make transformers and diffusers models report ``device``, not their first weight's, as inputs are sent there."""
    models = set(module.modules())
    for base in {base for each in models for base in type(each).__mro__}:
        is_theirs = base.__module__.startswith(("transformers.", "diffusers."))
        if is_theirs and type(own := vars(base).get("device")) is property:
            attachments.callback(setattr, base, "device", own)
            base.device = property(partial(_device_of, own, models, device))  # type: ignore[attr-defined]


def _device_of(own: property, models: set[nn.Module], device: torch.device, model: nn.Module) -> torch.device:
    return device if model in models else own.__get__(model)
