"""Turns the adapters in a checkpoint into the files that ``peft.PeftModel.from_pretrained`` reads."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from lit_efficient.core.errors import SettingsError
from lit_efficient.core.extras import require

_VERSION = "1"
_MERGED_INSTEAD = "Export the merged weights instead."
_PAIRS = ({"lora_A.weight", "lora_B.weight"}, {"lora_embedding_A", "lora_embedding_B"})


def default_root(record: dict[str, Any]) -> str:
    """The transformers model that holds all that was trained, or failing that the whole module."""
    trained = [*_adapters(record), *record["also_changed"]]
    return next((root for root in record["pretrained"] if all(_is_inside(root, name) for name in trained)), "")


def write(record: dict[str, Any], state: dict[str, Tensor], root: str, folder: Path) -> None:
    """Names in the files start below the layer ``root``. Tensors that a checkpoint lacks are on the meta device."""
    peft = require("peft", needed_by="Exporting adapters")
    adapters = _adapters(record)
    for name in (*adapters, *record["also_changed"]):
        if not _is_inside(root, name):
            raise SettingsError(f"{name} was trained, and is not inside {root}. Leave `--submodule` out.")
    start = len(root) + bool(root)
    places = {name: _place(name, adapters, record["attention"]) for name in adapters}
    targets = list(dict.fromkeys(target[start:] for target, _ in places.values()))
    plain = {key[start:]: tensor for key, tensor in state.items() if _is_inside(root, key)}
    whole = _saved_whole([name[start:] for name in record["also_changed"]], plain, targets)
    tensors = {f"{places[n][1][start:]}.{key}": each for n, pair in adapters.items() for key, each in pair.items()}
    tensors |= {key: tensor for key, tensor in plain.items() if any(_is_inside(name, key) for name in whole)}
    for key in (key for key, tensor in tensors.items() if tensor.is_meta):
        raise SettingsError(f"peft would save {key} too, which the checkpoint does not hold. {_MERGED_INSTEAD}")
    config = peft.LoraConfig(
        r=record["settings"]["rank"],
        lora_alpha=record["settings"]["alpha"],
        lora_dropout=record["settings"]["dropout"],
        target_modules=_target_modules(targets, plain),
        modules_to_save=whole or None,
        fan_in_fan_out=record["transposed"],
        base_model_name_or_path=record["pretrained"].get(root) or None,
        inference_mode=True,
    )
    config.save_pretrained(folder)
    save_tensors(
        {f"base_model.model.{key}": each for key, each in tensors.items()}, folder / "adapter_model.safetensors"
    )


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Tied tensors are written once for each name, so that the file loads strictly."""
    safetensors = require("safetensors.torch", needed_by="Writing a .safetensors file")
    seen: set[int] = set()
    separate = {}
    for key, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        separate[key] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors would let only the owner read it
    safetensors.save_file(separate, path, metadata={"format": "pt", "lit_efficient_export": _VERSION})
    path.chmod(usual_mode)


def _adapters(record: dict[str, Any]) -> dict[str, dict[str, Tensor]]:
    found: dict[str, dict[str, Tensor]] = {}
    for name, parts in record["layers"].items():
        matrices = {key: part for key, part in parts.items() if key.startswith("lora_")}
        if matrices and set(matrices) not in _PAIRS:
            raise SettingsError(f"The checkpoint is damaged: the adapter on {name} has only {', '.join(matrices)}.")
        found |= {name: matrices} if matrices else {}
    return found


def _is_inside(outer: str, name: str) -> bool:
    return not outer or name.startswith(f"{outer}.")


def _place(name: str, adapters: Collection[str], attention: list[str]) -> tuple[str, str]:
    """The layer for peft to target, and the name under which it keeps this adapter."""
    parent, _, own = name.rpartition(".")
    if parent not in attention or own not in ("in_proj", "out_proj"):
        return name, name
    if f"{parent}.in_proj" not in adapters or f"{parent}.out_proj" not in adapters:
        raise SettingsError(f"peft cannot load an adapter on only one projection of {parent}. {_MERGED_INSTEAD}")
    return parent, parent if own == "in_proj" else f"{parent}.base_layer.out_proj"


def _layer_names(keys: Collection[str]) -> list[str]:
    return list(dict.fromkeys(key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)))


def _target_modules(targets: list[str], keys: Collection[str]) -> list[str] | str:
    """Short names where they select the same layers, since inference servers read only those."""
    short = {name.rpartition(".")[2] for name in targets}
    selected = {name for name in _layer_names(keys) if name.rpartition(".")[2] in short}
    return sorted(short) if selected == set(targets) else "|".join(map(re.escape, targets))


def _saved_whole(changed: list[str], keys: Collection[str], targets: list[str]) -> list[str]:
    """peft saves whole layers, and takes each name for every layer whose name ends so."""
    owners = {key: key.rpartition(".")[0] for key in changed}
    endings = tuple(owners.values())
    layers = [name for name in _layer_names(keys) if name.endswith(endings)]
    for key, owner in owners.items():
        holders = [owner, *(name for name in layers if name.endswith(owner))]
        if any(_is_inside(holder, f"{target}.") for holder in holders for target in targets):
            raise SettingsError(f"peft cannot save {key} apart from the adapted layers around it. {_MERGED_INSTEAD}")
    return [name for name in layers if not any(_is_inside(outer, name) for outer in layers)]
