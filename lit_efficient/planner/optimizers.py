"""Lists the lean optimizers that may stand in for the user's, and works out the memory that each would take."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.core.optimizer_memory import BYTES_IN_8_BITS, SMALLEST_IN_8_BITS, trained_weights
from lit_efficient.core.technique import Run
from lit_efficient.techniques.optim import swap


def is_plain_adamw(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is torch's AdamW without special settings, or an Adam that makes the same updates."""
    is_special = any(group.get(key) for group in optimizer.param_groups for key in swap.NOT_KEPT)
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not (
        is_special or swap.has_coupled_decay(optimizer)
    )


def lean_choices(run: Run) -> list[str]:
    """List the lean optimizers, mildest first. Only a plain AdamW that has not stepped has any, as it loses nothing."""
    optimizer, *others = run.trainer.optimizers
    if others or optimizer.state or not is_plain_adamw(optimizer) or swap.has_sparse_gradients(optimizer, run.module):
        return []
    if any(weight.dtype not in (torch.float32, torch.bfloat16) for weight in trained_weights(optimizer)):
        return []
    has_8_bits = importlib.util.find_spec("bitsandbytes") and run.trainer.strategy.root_device.type != "mps"
    return ["adamw_8bit", "adafactor"] if has_8_bits else ["adafactor"]


def accept_unused_state(run: Run) -> None:
    """Let the new optimizer load the old one's empty state, which Lightning's rate and batch size finders restore."""
    (optimizer,) = run.trainer.optimizers

    def load(load_state_dict: Callable[[dict[str, Any]], None], saved: dict[str, Any]) -> None:
        if not saved["state"]:
            pairs = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
            groups = [now | {key: old[key] for key in ("lr", "initial_lr") if key in old} for now, old in pairs]
            saved = {"state": {}, "param_groups": groups}
        load_state_dict(saved)

    run.attachments.wrap(optimizer, "load_state_dict", load)


def state_bytes(run: Run, name: str) -> float:
    """Return the bytes of state that the lean optimizer ``name`` would hold."""
    tables = {layer.weight for layer in run.module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    weights = (weight for optimizer in run.trainer.optimizers for weight in trained_weights(optimizer))
    return sum(_lean_bytes(name, weight, is_table=weight in tables) for weight in weights)


def _lean_bytes(name: str, weight: Tensor, *, is_table: bool) -> float:
    if name == "adafactor":
        return 4 * (len(weight) + weight.numel() // max(1, len(weight)) if weight.ndim > 1 else weight.numel())
    return weight.numel() * (8 if is_table or weight.numel() < SMALLEST_IN_8_BITS else BYTES_IN_8_BITS)


def update_bytes(run: Run, name: str) -> float:
    """Return the temporary bytes of an update. On a CPU, bitsandbytes works on one weight at a time in 32 bits."""
    largest = max(weight.nbytes for optimizer in run.trainer.optimizers for weight in trained_weights(optimizer))
    return largest * (2 if name == "adafactor" else 5 * (run.trainer.strategy.root_device.type == "cpu"))
