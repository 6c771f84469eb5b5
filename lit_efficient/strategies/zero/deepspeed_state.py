"""Converts between DeepSpeed's flat shares of the optimizer's state and the optimizer's own ``state_dict``."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils
from torch import Tensor
from torch.optim import Optimizer

from lit_efficient.compat import private
from lit_efficient.core.errors import SettingsError
from lit_efficient.strategies.zero.engine import StateDict
from lit_efficient.strategies.zero.optimizers import weights_of

_MASTERS = "lit_efficient_zero"
_VERSION = 1


def gather(engine: Any, optimizer: Optimizer) -> StateDict:
    """16-bit weights have 32-bit copies that the updates go to, and those are saved too."""
    states: dict[int, Any] = {}
    masters: dict[int, Tensor] = {}
    private.deepspeed_link_state(engine)
    for weights, flats in _groups(engine, optimizer):
        flat_state = engine.optimizer.optimizer.state.get(flats[0], {})
        for index, weight in weights.items():
            state = {
                key: utils.safe_get_full_optimizer_state(weight, key) if _is_like(value, flats[0]) else value
                for key, value in flat_state.items()
            }
            master = None if weight.dtype == torch.float32 else utils.safe_get_full_fp32_param(weight)
            if dist.get_rank() == 0:
                states |= {index: {key: _on_host(value) for key, value in state.items()}} if state else {}
                masters |= {} if master is None else {index: _on_host(master)}
    extra = {_MASTERS: {"version": _VERSION, "master_weights": masters}} if masters else {}
    return {**optimizer.state_dict(), "state": states, **extra}


def scatter(engine: Any, optimizer: Optimizer, whole: StateDict) -> None:
    extra = whole.get(_MASTERS, {"version": _VERSION, "master_weights": {}})
    if extra["version"] != _VERSION:
        raise SettingsError("A newer lit_efficient saved this checkpoint's optimizer. Upgrade it to resume.")
    optimizer.load_state_dict({**whole, "state": {}})
    groups, inner = list(_groups(engine, optimizer)), engine.optimizer.optimizer
    for weights, flats in groups:
        saved = [whole["state"][index] for index in weights if index in whole["state"]]
        for flat in flats if saved else ():
            # DeepSpeed counts steps for a whole group; a weight that was seldom used has counted fewer.
            state = max(saved, key=lambda each: float(each.get("step", 0)))
            inner.state[flat] = {key: _blank(key, value, flat) for key, value in state.items()}
            if "step" in state and (inner.defaults.get("fused") or inner.defaults.get("capturable")):
                inner.state[flat]["step"] = state["step"].to(flat.device, copy=True)
    private.deepspeed_link_state(engine)
    for index, weight in (each for weights, _ in groups for each in weights.items()):
        for key, value in whole["state"].get(index, {}).items():
            if _is_per_number(key, value):
                _set(engine, weight, value, key)
        if index in extra["master_weights"] and weight.dtype != torch.float32:
            _set(engine, weight, extra["master_weights"][index], None)


def _groups(engine: Any, optimizer: Optimizer) -> Iterator[tuple[dict[int, Tensor], list[Tensor]]]:
    """For each group that trains: its weights by their numbers, and this rank's flat tensors."""
    numbers = {weight: index for index, weight in enumerate(weights_of(optimizer))}
    trained = [{numbers[w]: w for w in group["params"] if w.requires_grad} for group in optimizer.param_groups]
    return zip(filter(None, trained), private.deepspeed_flat_weights(engine), strict=True)


def _is_like(value: Any, flat: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == flat.shape


def _is_per_number(key: str, value: Any) -> bool:
    """A scalar weight's moments are scalars too, so those of torch's that are not moments go by name."""
    return isinstance(value, Tensor) and (value.ndim > 0 or key not in ("step", "mu_product", "eta", "mu"))


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _blank(key: str, value: Any, flat: Tensor) -> Any:
    return torch.zeros_like(flat) if _is_per_number(key, value) else _on_host(value)


def _set(engine: Any, weight: Tensor, value: Tensor, key: str | None) -> None:
    if engine.zero_optimization_stage() < 3:
        set_weight, set_state = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
    else:  # its functions for whole tensors fail on sizes that the ranks cannot share evenly
        set_weight, set_state = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        ranks = dist.get_world_size()
        value = F.pad(value.flatten(), (0, -value.numel() % ranks)).chunk(ranks)[dist.get_rank()]
    if key is None:
        set_weight(weight, value)
    else:
        set_state(weight, value, key)
