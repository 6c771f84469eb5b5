"""What a checkpoint holds beside the merged weights: enough to resume exactly, and to export the adapters."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.core.errors import SettingsError
from lit_efficient.core.layers import is_transposed
from lit_efficient.techniques.lora.multihead import weight_key
from lit_efficient.techniques.lora.settings import Settings
from lit_efficient.techniques.lora.stand_in import StandIn, stand_ins
from lit_efficient.techniques.lora.widening import widened

KEY = "lit_efficient_lora"
# The two formats. A release that knows only the first has to refuse the second, which lacks the frozen weights.
MERGED, ADAPTERS_ONLY = 1, 2
_FIELDS = ("version", "settings", "layers", "also_changed", "attention", "transposed", "pretrained")
_START_ANEW = "To go on with other settings, start a new run from the merged weights (`lightning export`)."


def make(module: nn.Module, settings: Settings) -> dict[str, Any]:
    """The frozen weights are in it too: taking an adapter off a merged weight would not give them back to the bit."""
    layers = {layer: name for name, layer in reversed(list(stand_ins(module)))}
    parts = {part for layer in layers for part in layer.parts().values()}
    trained = [
        name
        for name, each in module.named_parameters(remove_duplicate=False)
        if each.requires_grad and each not in parts
    ]
    statistics = [
        f"{name}.running_mean"
        for name, each in module.named_modules()
        if getattr(each, "running_mean", None) is not None
    ]
    return {
        "version": MERGED,
        "settings": asdict(settings),
        "layers": {
            name: {key: part.detach() for key, part in layer.parts().items()}
            for layer, name in reversed(layers.items())
        },
        "also_changed": [name.replace(".base_layer.", ".") for name in trained] + statistics,
        "widened": {name: weight.detach() for name, weight in widened(module).items()},
        "attention": [name for name, layer in module.named_modules() if isinstance(layer, nn.MultiheadAttention)],
        "transposed": any(map(_is_transposed, layers)),
        "pretrained": {name: str(each.name_or_path) for name, each in module.named_modules() if _is_pretrained(each)},
    }


def read(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    record = checkpoint.get(KEY)
    if record is None:
        return None
    if isinstance(record, dict) and record.get("version", MERGED) not in (MERGED, ADAPTERS_ONLY):
        raise SettingsError(
            f"This checkpoint's adapters are in format {record.get('version')!r}, and this release of lit_efficient "
            f"reads formats up to {ADAPTERS_ONLY}. Upgrade lit_efficient to load them."
        )
    for field in (*_FIELDS, "base") if lacks_base(checkpoint) else _FIELDS:
        if not isinstance(record, dict) or field not in record:
            way_out = "" if lacks_base(checkpoint) else " Its merged weights still load without the LoRA callback."
            raise SettingsError(f"The checkpoint is damaged: its key {KEY!r} lacks {field!r}.{way_out}")
    return record


def lacks_base(checkpoint: dict[str, Any]) -> bool:
    """Whether the checkpoint was saved with ``save="adapters"``."""
    record = checkpoint.get(KEY)
    return isinstance(record, dict) and record.get("version") == ADAPTERS_ONLY


def changed_layers(record: dict[str, Any] | None) -> list[str]:
    """Return the names of what had adapters, or was trained in full."""
    if record is None:
        return []
    adapted = [name for name, parts in record["layers"].items() if any(key.startswith("lora_") for key in parts)]
    return adapted + [name for name in record["also_changed"] if not name.endswith(".running_mean")]


def refuse_other_settings(record: dict[str, Any], settings: Settings, *, fitting: bool) -> None:
    """``targets`` may be spelled in another way: the layers are compared when they are restored."""
    binding = ("rank", "alpha", "quantize", *(["also_train"] if fitting else []))
    if differences := settings.differences({name: record["settings"][name] for name in binding}):
        raise SettingsError(f"The checkpoint was trained with LoRA's {differences}. Set it back. {_START_ANEW}")


def restore(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Restore the stand-ins to the bit, and mark their merged weights in ``checkpoint`` as loaded."""
    stored, state = checkpoint[KEY]["layers"], checkpoint["state_dict"]
    layers = dict(stand_ins(module))
    first_names = {layer: name for name, layer in reversed(layers.items())}
    _refuse_other_parts(
        {f"{name}.{key}": part for layer, name in first_names.items() for key, part in layer.parts().items()},
        {f"{name}.{key}": part for name, parts in stored.items() for key, part in parts.items()},
    )
    for name, layer in layers.items():
        with torch.no_grad():
            for key, part in layer.parts().items():
                part.copy_(stored[first_names[layer]][key])
        if (key := weight_key(module, name)) in state and not state[key].is_meta:
            _refuse_edited(key, state[key], layer.plain_weight())
            state[key] = state[key].to("meta")
    _restore_widened(module, checkpoint[KEY].get("widened", {}), state)


def _restore_widened(module: nn.Module, stored: dict[str, Tensor], state: dict[str, Any]) -> None:
    """``state`` has the widened weights rounded to 16 bits. One that was edited since goes by ``state``."""
    for key, weight in widened(module).items():
        if key in stored and key in state and torch.equal(stored[key].to(state[key]), state[key]):
            weight.data.copy_(stored[key])
            state[key] = state[key].to("meta")


def add_unaveraged(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Under weight averaging the record is of the average, like ``state_dict``; training goes on from these."""
    checkpoint[KEY]["unaveraged"] = {name: part.detach() for name, part in _trained_parts(module).items()}
    checkpoint[KEY]["unaveraged_widened"] = {name: weight.detach() for name, weight in widened(module).items()}


def restore_unaveraged(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    stored, state = checkpoint[KEY].get("unaveraged"), checkpoint.get("current_model_state")
    if stored is None or state is None:
        return
    _refuse_other_parts(parts := _trained_parts(module), stored)
    with torch.no_grad():
        for name, part in parts.items():
            part.copy_(stored[name])
    for key in {weight_key(module, name) for name, _ in stand_ins(module)} & state.keys():
        state[key] = state[key].to("meta")
    _restore_widened(module, checkpoint[KEY].get("unaveraged_widened", {}), state)


def _trained_parts(module: nn.Module) -> dict[str, Tensor]:
    parts = {f"{name}.{key}": part for name, layer in stand_ins(module) for key, part in layer.parts().items()}
    return {name: part for name, part in parts.items() if part.requires_grad}


def _refuse_other_parts(needed: dict[str, Tensor], stored: dict[str, Tensor]) -> None:
    for name in sorted(needed.keys() ^ stored.keys()):
        fault = f"lacks {name}" if name in needed else f"has {name}, which this run lacks"
        raise SettingsError(
            f"The checkpoint {fault}. Give LoRA the `targets` that it was trained with, on the same model. "
            + _START_ANEW
        )
    for name, part in needed.items():
        if part.shape != stored[name].shape:
            raise SettingsError(
                f"The checkpoint does not fit this model: {name} is {tuple(stored[name].shape)} there, and "
                f"{tuple(part.shape)} here."
            )


def _refuse_edited(key: str, saved: Tensor, merged: Tensor) -> None:
    rounding = max(1e-5, torch.finfo(saved.dtype).eps, torch.finfo(merged.dtype).eps)
    if saved.shape != merged.shape or (saved.cpu().float() - merged).norm() > rounding * merged.float().norm():
        raise SettingsError(
            f"The checkpoint's {key} was changed after LoRA had merged it, so its adapters no longer belong to it. "
            f"Load it without the LoRA callback, or delete its key {KEY!r}."
        )


def _is_transposed(layer: StandIn) -> bool:
    return any(is_transposed(each) or getattr(each, "is_transposed", False) for each in layer.modules())


def _is_pretrained(layer: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(layer).mro())
