"""Puts adapters and quantized layers into a module, and freezes the rest."""

from typing import Any

import torch
from torch import nn

from lit_efficient.core.errors import SettingsError
from lit_efficient.core.extras import require
from lit_efficient.techniques.lora import multihead, targets
from lit_efficient.techniques.lora.settings import Settings
from lit_efficient.techniques.lora.stand_in import StandIn, put_in_place, stand_ins


def require_packages(settings: Settings) -> None:
    require("peft", needed_by="LoRA")
    if settings.quantize is not None:
        require("bitsandbytes", needed_by="LoRA's `quantize`")


def add_adapters(
    module: nn.Module, settings: Settings, device: torch.device, changed_before: list[str]
) -> dict[str, str]:
    """Leave only the adapters and ``also_train`` to train, and return why some layers were passed over."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if any(isinstance(layer, BaseTunerLayer) for layer in module.modules()):
        raise SettingsError("The module has peft adapters of its own. Remove either those or the LoRA callback.")
    frozen = targets.frozen_models(module) - {name.partition(".")[0] for name in changed_before}
    trained = targets.fully_trained(module, settings.also_train, frozen)
    choice = targets.choose(module, settings, trained, frozen)
    module.requires_grad_(False)
    for name in dict.fromkeys([*choice.adapted, *choice.quantized]):
        adapts, quantizes = name in choice.adapted, name in choice.quantized
        if multihead.can_split(layer := module.get_submodule(name)):
            multihead.split(layer)
            name, layer = f"{name}.in_proj", layer.get_submodule("in_proj")
        put_in_place(module, name, _stand_in(layer, settings, device, adapts=adapts, quantizes=quantizes))
    for weight in trained:
        weight.requires_grad_(weight.is_floating_point() or weight.is_complex())
    return choice.passed_over


def settings_in(module: nn.Module) -> Settings | None:
    """The settings of the adapters that ``module`` has already."""
    return next((vars(layer)["settings"] for _, layer in stand_ins(module) if "settings" in vars(layer)), None)


def adapters_of(module: nn.Module) -> dict[str, list[torch.Tensor]]:
    """The two matrices of each adapter, by the name of its layer."""
    from lit_efficient.techniques.lora.adapters import Adapted

    return {name: [*each.matrices.values()] for name, each in module.named_modules() if isinstance(each, Adapted)}


def _stand_in(layer: nn.Module, settings: Settings, device: torch.device, *, adapts: bool, quantizes: bool) -> StandIn:
    from lit_efficient.techniques.lora.adapters import adapted

    new: Any = adapted(layer, settings) if adapts else None
    if settings.quantize is not None and quantizes:
        from lit_efficient.techniques.lora.quantized import QuantizedLinear

        base = QuantizedLinear(layer, settings.quantize, device)
        if new is None:
            new = base
        else:
            new.base_layer = base
    new.use_plain_keys()
    return new
