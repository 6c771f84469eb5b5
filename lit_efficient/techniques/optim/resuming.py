"""Gives a lean optimizer the state in a checkpoint, converted if it is another AdamW's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_efficient.core import log
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.extras import require
from lit_efficient.techniques.optim import swap
from lit_efficient.techniques.optim.recipes import FUSED, RECIPES

State = dict[str, Any]

_OF_THE_KIND = ("params", "param_names", "fused", "foreach", "capturable", "differentiable", "decoupled_weight_decay")

converted: WeakSet[Optimizer] = WeakSet()
"""The optimizers that have taken over the state of another class."""


@dataclass(frozen=True)
class Choice:
    """Records the name and the options that a run gave to ``LeanOptimizer``, as checkpoints store them."""

    name: str = FUSED
    options: Mapping[str, Any] | None = None


def load(
    load_state_dict: Callable[[State], None], saved: State, optimizer: Optimizer, was: Choice, now: Choice
) -> None:
    """Load ``saved``, converting it if ``was``, the choice of the run that saved it, has other state than ``now``."""
    # Paging changes no state. Whether Apex is used depends on the machine.
    is_same = was.name.removesuffix("_paged") == now.name.removesuffix("_paged") != "adamw_apex_fused"
    load_state_dict(saved if is_same else _converted(saved, optimizer, was.name, now.name))
    old, new = was.options or {}, now.options or {}
    changed = {key: value for key, value in new.items() if old.get(key) != value}
    for group in optimizer.param_groups:
        group.update(swap.group_options(optimizer, changed))


def _converted(saved: State, optimizer: Optimizer, old_name: str, name: str) -> State:
    states = {index: _flattened(state) for index, state in saved["state"].items() if state}
    was_adamw = RECIPES[old_name].is_adamw if old_name in RECIPES else all(map(_has_moments, states.values()))
    is_adamw = RECIPES[name].is_adamw if name in RECIPES else type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not (was_adamw and is_adamw) or any(group.get("amsgrad") for group in optimizer.param_groups):
        old = repr(old_name) if old_name in RECIPES else "the module's own optimizer"
        new = repr(name) if name in RECIPES else type(optimizer).__name__
        raise SettingsError(
            f"The checkpoint holds the state of {old}, which cannot be turned into that of {new}. Resume with "
            f"LeanOptimizer's `name: {old_name}`, or load only the weights and start a new run."
        )
    if [len(group["params"]) for group in saved["param_groups"]] != [len(g["params"]) for g in optimizer.param_groups]:
        return saved  # torch says what is wrong
    result: State = {"state": {}, "param_groups": []}
    for old_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        settings = {key: value for key, value in old_group.items() if key not in (*_OF_THE_KIND, "step")}
        result["param_groups"].append({**group, **settings, "params": old_group["params"]})
        for index, weight in zip(old_group["params"], group["params"], strict=True):
            if index in states:
                moments = _moments({"step": old_group.get("step"), **states[index]})  # Apex counts by group
                result["state"][index] = _state_for(optimizer, weight, moments)
    converted.add(optimizer)
    if name != old_name:
        log.info(f"LeanOptimizer has converted the checkpoint's optimizer state for {type(optimizer).__name__}.")
    return result


def _flattened(state: State) -> State:
    """Flatten one weight's state, since bitsandbytes saves its tensors one level down."""
    inner = [value for value in state.values() if isinstance(value, dict)]
    return {key: value for level in (state, *inner) for key, value in level.items()}


def _has_moments(state: State) -> bool:
    return state.keys() >= {"exp_avg", "exp_avg_sq"} or state.keys() >= {"state1", "state2"}


def _moments(state: State) -> State:
    if "state1" not in state:
        return state
    require("bitsandbytes", needed_by="Reading a checkpoint of an 8-bit optimizer")
    from lit_efficient.techniques.optim.eight_bit import moments_from_state

    return moments_from_state(state)


def _state_for(optimizer: Optimizer, weight: Tensor, moments: State) -> State:
    if hasattr(optimizer, "state_from_moments"):
        return optimizer.state_from_moments(weight, moments)
    state = {key: moments[key] for key in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.tensor(float(moments["step"])), **state}
