"""The memory of an optimizer: what it holds now, and by arithmetic what it will hold once it has stepped."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_efficient.core.meter import bytes_of

BYTES_IN_8_BITS = 2.07
SMALLEST_IN_8_BITS = 4096
# Tensors the size of its weights that a kind of optimizer keeps, by a part of its name, in the order of looking.
_COPIES = {"adafactor": 0.01, "lion": 1, "adagrad": 1, "adam": 2, "adadelta": 2, "rprop": 2, "lamb": 2}
_COPIES |= {"rmsprop": 1, "asgd": 1, "muon": 1}

fused: WeakSet[Optimizer] = WeakSet()
"""The optimizers that ``LeanOptimizer`` fuses. Their groups say ``fused`` only during an update."""


def trained_weights(optimizer: Optimizer) -> list[Tensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return [weight for weight in weights if weight.requires_grad or weight.grad is not None]


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    """The tensors in the optimizer's state, and in that of any optimizer inside it, as in Lookahead."""
    inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer) and each is not optimizer]
    return [each for part in (optimizer, *inner) for each in _tensors_in(getattr(part, "state", {}))]


def state_bytes(optimizer: Optimizer, device: torch.device) -> float:
    """The bytes of state on ``device`` once it has stepped. An unknown kind counts with what it holds now."""
    kind, state = type(optimizer).__name__.lower(), getattr(optimizer, "state", {})
    total = float(bytes_of(state_tensors(optimizer), device))
    if isinstance(optimizer, torch.optim.LBFGS):
        history = optimizer.param_groups[0]["history_size"]
        return max(total, 2 * (history + 2) * bytes_of(trained_weights(optimizer), device))
    for group in optimizer.param_groups:
        copies = next((copies for name, copies in _COPIES.items() if name in kind), 0)
        copies += sum(bool(group.get(option)) for option in ("momentum", "amsgrad", "centered")) * ("muon" not in kind)
        waiting = [each for each in group["params"] if each.requires_grad and not state.get(each)]
        for weight in waiting if copies and not hasattr(optimizer, "optim") else ():  # ZeRO's holds only a share
            size = bytes_of([weight], device)
            is_small = "8bit" in kind and size and weight.numel() >= SMALLEST_IN_8_BITS
            total += copies * (weight.numel() * BYTES_IN_8_BITS / 2 if is_small else size)
    return total


def update_bytes(optimizer: Optimizer, device: torch.device) -> float:
    """The temporary tensors of one update."""
    sizes = [bytes_of([weight], device) for weight in trained_weights(optimizer)]
    groups, kind = optimizer.param_groups, type(optimizer).__name__.lower()
    if not sizes or all(group.get("fused") for group in groups):
        return 0
    if "8bit" in kind:
        return 5 * max(sizes) * (device.type == "cpu")
    if kind == "sgd":
        return max(sizes) * any(group.get("weight_decay") or group.get("nesterov") for group in groups)
    is_foreach = any(group.get("foreach", False) or (group.get("foreach", False) is None) for group in groups)
    return sum(sizes) if is_foreach and device.type == "cuda" and optimizer not in fused else 2 * max(sizes)


def _tensors_in(node: Any) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield from () if isinstance(node, nn.Parameter) else (node,)
    elif isinstance(node, dict | list | tuple):
        for each in node.values() if isinstance(node, dict) else node:
            yield from _tensors_in(each)
