"""The lean optimizers that may stand in for the user's, and the state that each would hold."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.core.technique import Run
from lit_efficient.techniques.optim import swap
from lit_efficient.core.meter import bytes_of
from lit_efficient.techniques.batching.optimizer_trial import state_tensors, trained_weights

_BYTES_IN_8_BITS = 2.07
_SMALLEST_IN_8_BITS = 4096


def lean_choices(run: Run) -> list[str]:
    """The mildest first. Only for a plain AdamW that has not stepped: its settings carry over, and nothing is lost."""
    (optimizer, *others), groups = run.trainer.optimizers, run.trainer.optimizers[0].param_groups
    if others or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or optimizer.state:
        return []
    is_special = any(group.get(key) for group in groups for key in swap.NOT_KEPT)
    if is_special or swap.has_coupled_decay(optimizer) or swap.has_sparse_gradients(optimizer, run.module):
        return []
    if any(weight.dtype not in (torch.float32, torch.bfloat16) for weight in trained_weights(optimizer)):
        return []
    has_8_bits = importlib.util.find_spec("bitsandbytes") and run.trainer.strategy.root_device.type != "mps"
    return ["adamw_8bit", "adafactor"] if has_8_bits else ["adafactor"]


def accept_unused_state(run: Run) -> None:
    """Lightning's finders of a rate or a batch size go back to a state from before the swap, when there was none."""
    (optimizer,) = run.trainer.optimizers

    def load(load_state_dict: Callable[[dict[str, Any]], None], saved: dict[str, Any]) -> None:
        if not saved["state"]:
            pairs = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
            groups = [now | {key: old[key] for key in ("lr", "initial_lr") if key in old} for now, old in pairs]
            saved = {"state": {}, "param_groups": groups}
        load_state_dict(saved)

    run.attachments.wrap(optimizer, "load_state_dict", load)


def state_bytes(run: Run, name: str | None) -> float:
    """An estimate for the lean optimizer ``name``, or for the run's own."""
    total, device = 0.0, run.trainer.strategy.root_device
    tables = {layer.weight for layer in run.module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    for optimizer in run.trainer.optimizers:
        weights = trained_weights(optimizer)
        if name is not None:
            total += sum(_lean_bytes(name, weight, is_table=weight in tables) for weight in weights)
        elif type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            total += 2 * bytes_of(weights, device)
        else:
            total += bytes_of(state_tensors(optimizer), device)
    return total


def _lean_bytes(name: str, weight: Tensor, *, is_table: bool) -> float:
    if name == "adafactor":
        return 4 * (len(weight) + weight.numel() // max(1, len(weight)) if weight.ndim > 1 else weight.numel())
    return weight.numel() * (8 if is_table or weight.numel() < _SMALLEST_IN_8_BITS else _BYTES_IN_8_BITS)
