"""Weights that train in full keep 32 bits under mixed precision, and look from outside as the 16-bit ones did."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.core import ambient, tree
from lit_efficient.core.gradients import is_coarser

_MARK = "lit_efficient_widened"


def widen(module: nn.Module) -> None:
    """Give trained weights 32 bits. A gradient scaler refuses 16-bit gradients, and small updates would round away."""
    coarse = {each: each.dtype for each in module.parameters() if each.requires_grad and is_coarser(each)}
    for layer in module.modules():
        if dtypes := {name: coarse[each] for name, each in layer.named_parameters(recurse=False) if each in coarse}:
            vars(layer)[_MARK] = dtypes
            layer.register_state_dict_post_hook(_save_narrow)
            layer.register_load_state_dict_pre_hook(_keep_if_unchanged)
            if not any(True for _ in layer.children()):
                layer.register_forward_pre_hook(_widen_inputs)
                layer.register_forward_hook(_narrow_outputs)
    for weight in coarse:
        weight.data = weight.data.float()


def widened(module: nn.Module) -> dict[str, Tensor]:
    """Return the weights that have been widened, by their keys in the ``state_dict``."""
    return {
        f"{prefix}.{name}".lstrip(".").replace(".base_layer.", "."): getattr(layer, name)
        for prefix, layer in module.named_modules(remove_duplicate=False)
        for name in vars(layer).get(_MARK, ())
    }


def _save_narrow(layer: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, dtype in vars(layer)[_MARK].items():
        if not isinstance(state[prefix + name], nn.Parameter):  # as with `keep_vars`
            state[prefix + name] = state[prefix + name].to(dtype)


def _keep_if_unchanged(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A weight on the meta device has been restored already."""
    for name in vars(layer)[_MARK]:
        own, given = getattr(layer, name), state.get(prefix + name)
        if isinstance(given, Tensor) and (given.is_meta or torch.equal(own.detach().to(given), given)):
            state[prefix + name] = own


def _cast(layer: nn.Module, dtype: torch.dtype, values: Any) -> Any:
    """Outside autocast, as in ``generate``, the layers around this one work in 16 bits."""
    device = getattr(layer, next(iter(vars(layer)[_MARK]))).device.type
    if torch.is_autocast_enabled(device) or ambient.trials or ambient.checks:
        return None
    tensors = {path: each for path, each in tree.leaves(values).items() if isinstance(each, Tensor)}
    return tree.replace(values, {path: each.to(dtype) for path, each in tensors.items() if each.is_floating_point()})


def _widen_inputs(layer: nn.Module, args: Any) -> Any:
    return _cast(layer, torch.float32, args)


def _narrow_outputs(layer: nn.Module, args: Any, output: Any) -> Any:
    return _cast(layer, next(iter(vars(layer)[_MARK].values())), output)
