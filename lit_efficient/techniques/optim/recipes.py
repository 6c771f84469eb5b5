"""Lists by name the optimizers that ``LeanOptimizer`` can put in the place of the user's, and builds them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_efficient.core.errors import SettingsError
from lit_efficient.core.extras import require
from lit_efficient.techniques.optim.adafactor import Adafactor
from lit_efficient.techniques.optim.stochastic import AdamWStochastic

FUSED = "fused"
"""The one name that keeps the user's optimizer."""

_EVERYWHERE = ("lr", "weight_decay")
_OF_ADAM = (*_EVERYWHERE, "betas", "eps")
_USUAL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Order:
    """Holds what a recipe needs to build an optimizer: its name, the weights, their module and the user's options."""

    name: str
    weights: list[Tensor]
    module: nn.Module
    options: Mapping[str, Any]

    @property
    def trained_types(self) -> set[torch.dtype]:
        return {weight.dtype for weight in self.weights if weight.requires_grad}

    def require(self, package: str) -> None:
        require(package, needed_by=f"LeanOptimizer's {self.name!r}")


@dataclass(frozen=True)
class Recipe:
    """Says how one of ``LeanOptimizer``'s optimizers is built, and which settings it takes."""

    build: Callable[[Order], tuple[Optimizer, str]]
    """Gives an optimizer with its own default settings, and what the report says of it."""
    settings: tuple[str, ...]
    """What is taken from the user's groups where it means the same, or from ``options``."""
    other_options: tuple[str, ...] = ()
    rate_means: str | None = None
    """How the learning rate differs from AdamW's, if it does."""

    @property
    def is_adamw(self) -> bool:
        return self.rate_means is None


def _torch_adamw(order: Order) -> tuple[Optimizer, str]:
    return torch.optim.AdamW(order.weights), "torch's AdamW"


def _apex_adamw(order: Order) -> tuple[Optimizer, str]:
    if not all(weight.is_cuda for weight in order.weights):
        return torch.optim.AdamW(order.weights), "torch's AdamW, since Apex's needs a GPU"
    if unusual := order.trained_types.difference(_USUAL_TYPES):
        return torch.optim.AdamW(order.weights), f"torch's AdamW, since Apex's cannot train {unusual.pop()} weights"
    try:
        order.require("apex.optimizers")
        from lit_efficient.techniques.optim.apex_adam import FusedAdam

        return FusedAdam(order.weights), "Apex's FusedAdam"
    except (SettingsError, RuntimeError):  # the latter from an Apex that was built without its kernels
        return torch.optim.AdamW(order.weights), "torch's AdamW, since Apex is not installed with its CUDA kernels"


def _eight_bit(kind: str, order: Order, *, paged: bool = False) -> tuple[Optimizer, str]:
    order.require("bitsandbytes")
    from lit_efficient.techniques.optim import eight_bit

    if unusual := order.trained_types.difference(_USUAL_TYPES):
        raise SettingsError(
            f"LeanOptimizer's {order.name!r} cannot train {unusual.pop()} weights. Use `precision: 32-true`, or "
            f"`name: {FUSED}`."
        )
    if any(weight.is_mps for weight in order.weights):
        raise SettingsError(
            f"bitsandbytes has no {order.name!r} for Apple's GPUs. Use LeanOptimizer's `name: adafactor`."
        )
    can_page = paged and any(weight.is_cuda for weight in order.weights)
    smallest = order.options.get("min_8bit_size", 4096)
    optimizer = getattr(eight_bit, kind)(order.weights, min_8bit_size=smallest, is_paged=can_page)
    tables = (layer for layer in order.module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    optimizer.precise = frozenset(weight for table in tables for weight in table.parameters())
    trained = [weight for weight in order.weights if weight.requires_grad and not nn.parameter.is_lazy(weight)]
    small = sum(each.numel() for each in trained if each in optimizer.precise or each.numel() < smallest)
    share = small / max(1, sum(each.numel() for each in trained))
    paging = "" if not paged else ", paged" if can_page else ", not paged, since that needs a GPU"
    return optimizer, f"bitsandbytes' {kind}{paging}; embeddings and small tensors ({share:.0%}) keep 32 bits"


def _adafactor(order: Order) -> tuple[Optimizer, str]:
    if any(kind.is_complex for kind in order.trained_types):
        raise SettingsError(f"LeanOptimizer's {order.name!r} cannot train complex weights. Use `name: {FUSED}`.")
    return Adafactor(order.weights), "Adafactor"


def _stochastic_adamw(order: Order) -> tuple[Optimizer, str]:
    if torch.bfloat16 not in order.trained_types:
        raise SettingsError(
            f"LeanOptimizer's {order.name!r} is for bf16 weights, and this model trains none. Set `precision: "
            "bf16-true`, or use `name: adamw_8bit`."
        )
    return AdamWStochastic(order.weights), "AdamW with stochastic rounding"


RECIPES = {
    "adamw_torch_fused": Recipe(_torch_adamw, _OF_ADAM),
    "adamw_apex_fused": Recipe(_apex_adamw, _OF_ADAM),
    "adamw_8bit": Recipe(partial(_eight_bit, "AdamW8bit"), _OF_ADAM, ("min_8bit_size",)),
    "adamw_8bit_paged": Recipe(partial(_eight_bit, "AdamW8bit", paged=True), _OF_ADAM, ("min_8bit_size",)),
    "adamw_bf16": Recipe(_stochastic_adamw, _OF_ADAM),
    "lion_8bit": Recipe(
        partial(_eight_bit, "Lion8bit"),
        _EVERYWHERE,
        ("betas", "min_8bit_size"),
        "Lion moves every weight by the full rate, so it wants a rate 3 to 10 times smaller than AdamW, and a weight "
        "decay as many times larger",
    ),
    "adafactor": Recipe(
        _adafactor,
        _EVERYWHERE,
        ("decay_rate", "clip_threshold"),
        "Adafactor has no momentum, so a step's root mean square is near the full rate, which AdamW's seldom reaches",
    ),
}

ALIASES = {"adamw_bnb_8bit": "adamw_8bit", "paged_adamw_8bit": "adamw_8bit_paged"}
"""Maps the names that transformers has for these optimizers to those in ``RECIPES``."""
