"""What ``nn.Module``, its averaged copies and transformers' models keep to themselves."""

import sys
from collections.abc import Callable, Container, Iterable
from operator import attrgetter
from typing import Any

from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lit_efficient.compat.attach import Attachments


def layers_of(module: nn.Module, apart_from: Container[nn.Module] = ()) -> list[nn.Module]:
    """``modules()`` at a fifth of its cost, for what runs at every step."""
    found: dict[nn.Module, None] = {}
    pending: list[Any] = [module]
    while pending:
        if (layer := pending.pop()) is not None and layer not in found and (layer is module or layer not in apart_from):
            found[layer] = None
            if children := layer._modules:
                pending += list(children.values())[::-1]
    return list(found)


def weights_of(module: nn.Module) -> list[nn.Parameter]:
    """``parameters()``, likewise."""
    return weights_in(layers_of(module))


def weights_in(layers: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The layers' own, each once."""
    return list(
        {id(each): each for layer in layers for each in layer._parameters.values() if each is not None}.values()
    )


def buffer_table(layer: nn.Module) -> dict[str, Tensor | None]:
    """The dictionary in which the layer itself keeps its buffers."""
    return layer._buffers


def weight_table(layer: nn.Module) -> dict[str, Any]:
    """The dictionary in which the layer itself keeps its weights."""
    return layer._parameters


def parametrizations_are_cached() -> bool:
    """Whether the running code is inside ``parametrize.cached()``."""
    return bool(nn.utils.parametrize._cache_enabled)


def has_forward_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks)


def attention_implementation(model: nn.Module) -> str | None:
    """What a transformers model has set as ``attn_implementation``."""
    return getattr(model.config, "_attn_implementation", None)


def works_without_attention_weights(model: nn.Module) -> bool:
    """Whether a transformers model can do with SDPA, and collects attention weights only through forward hooks."""
    return bool(getattr(model, "_supports_sdpa", False) and getattr(model, "can_record_outputs", None))


CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)


def forward_hook_tables(layer: nn.Module) -> tuple[dict[int, Any], ...]:
    return layer._forward_pre_hooks, layer._forward_hooks


_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_tables_of = attrgetter(*_HOOK_TABLES)


def call_hooks(layers: Iterable[nn.Module]) -> list[Callable[..., Any]]:
    """Those that calls of the layers run in forward or backward, the global ones among them."""
    return [getattr(hook, "hook", hook) for table in hook_tables(layers) for hook in table.values()]


def hook_tables(layers: Iterable[nn.Module]) -> list[dict[int, Any]]:
    return [*(table for layer in layers for table in _tables_of(layer) if table), *global_hook_tables()]


def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_TABLES]


TABLES_OF_A_CALL = frozenset({"_parameters", "_buffers", "_modules", *_HOOK_TABLES})
"""Those of every layer that decide what a call of it does."""


def outputs_being_collected() -> set[str]:
    """What the running transformers model gathers through hooks, such as ``hidden_states`` or ``router_logits``."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return {name for name in (collector and collector.get()) or () if not name.startswith("_")}


HAS_COLLECTING_HOOKS = "_output_capturing_hooks_installed"


def install_collecting_hooks(module: nn.Module) -> bool:
    """Do now what a transformers model does when first asked for hidden states. Gives whether any was installed."""
    utilities, layers = sys.modules.get("transformers.utils.output_capturing"), layers_of(module)
    if utilities is None or any(HAS_COLLECTING_HOOKS in vars(each) for each in layers):  # they would be doubled
        return False
    for model in (each for each in layers if getattr(each, "_can_record_outputs", None)):
        utilities.maybe_install_capturing_hooks(model)
    return any(HAS_COLLECTING_HOOKS in vars(each) for each in layers)


def children_under_every_name(layer: nn.Module) -> list[tuple[str, nn.Module]]:
    """``named_children`` names a child that is held twice only once."""
    return [(name, child) for name, child in layer._modules.items() if child is not None]


def swap_call_hooks(first: nn.Module, second: nn.Module) -> None:
    """Exchange the forward and backward hooks of two layers. Their handles still remove them."""
    for name in (*CALL_HOOKS, "_is_full_backward_hook"):
        vars(first)[name], vars(second)[name] = vars(second)[name], vars(first)[name]


TORCHS_OWN_WEIGHT_LISTS = ("_parameters", "_flat_weights")


def weight_slots(layer: nn.Module) -> dict[str, nn.Parameter | None]:
    return dict(layer._parameters.items())


def set_weight_slots(layer: nn.Module, slots: dict[str, nn.Parameter | None], attachments: Attachments) -> None:
    """Replaces the table itself, which DeepSpeed has swapped for one that gathers when it is read."""
    attachments.set(layer, "_parameters", slots)


def averaged_model(averaging: WeightAveraging) -> AveragedModel | None:
    return averaging._average_model
