"""Lets optimizers read loaded state unrounded, as torch's ``load_state_dict`` casts it to the weight's dtype."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def saved_states(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Yield each weight with its state as it was saved."""
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for weight, index in zip(group["params"], saved["params"], strict=True):
            yield weight, state_dict["state"].get(index, {})
