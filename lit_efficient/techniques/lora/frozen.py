"""``save="adapters"``: leaves frozen tensors out of a checkpoint, and takes them from the module when it is loaded.

A tensor is left out only if it is still as it was when LoRA first saw the module, so whatever a run changes is stored.
The checkpoint keeps a digest of each one that it lacks, by which another base model is noticed.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lit_efficient.core import tree
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.experts.converting import routers_in
from lit_efficient.techniques.lora import record
from lit_efficient.techniques.lora.multihead import weight_key
from lit_efficient.techniques.lora.stand_in import stand_ins

NOTICE = (
    'This checkpoint holds no frozen weights, as LoRA saved it with `save="adapters"`. Give it as `ckpt_path` to a '
    "Trainer that lists LoRA, or merge it with `lightning export --config`."
)
_STATES = ("state_dict", "current_model_state")  # weight averaging saves the second
_PARTS = ("weight", "codes", "scales")
_SMALL_BUFFER = 4096

Digest = set[int]
"""Checksums of the forms that a tensor may take. Two tensors count as the same if they have one in common."""

_at_start: WeakKeyDictionary[nn.Module, dict[str, Digest]] = WeakKeyDictionary()


@contextmanager
def noting_start(module: nn.Module, *, quantizes: bool) -> Iterator[None]:
    """Goes around the surgery. Codes also get their plain weight's digest, since another device may round otherwise."""
    is_new = module not in _at_start
    plain = {name: _digest(each) for name, each in _tensors(module).items()} if is_new and quantizes else {}
    yield
    if is_new:
        start = _at_start[module] = {name: plain.get(name) or _digest(each) for name, each in _tensors(module).items()}
        for name, layer in stand_ins(module):
            for part in layer.parts().keys() & {"codes", "scales"}:
                start[f"{name}.{part}"] |= plain.get(weight_key(module, name), set())


def leave_out(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Take the merged weights, and all that is frozen and unchanged, out of a whole checkpoint."""
    stored, start = checkpoint[record.KEY], _at_start.get(module, {})
    states = [checkpoint[key] for key in _STATES if key in checkpoint]
    merged = [weight_key(module, name) for name, _ in stand_ins(module)]
    for state in states:
        for key in merged:
            state.pop(key, None)
    stored.update(version=record.ADAPTERS_ONLY, base={})
    for name in sorted(start.keys() - _always_stored(module, stored)):
        places = _places(checkpoint, name)
        if all(key in table and _digest(table[key]) & start[name] for table, key in places):
            stored["base"][name] = sorted(start[name])
            for table, key in places:
                del table[key]
    # A strict load shows the key. Text in the place of a weight stops any other load, even of one stack of layers.
    one_of_each_stack = {re.split(r"\.\d", key)[0]: key for key in merged}.values()
    checkpoint["state_dict"].update(dict.fromkeys([NOTICE, *one_of_each_stack], NOTICE))


def put_back(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Complete a checkpoint with the module's frozen tensors, if they are the ones that it was trained on."""
    tensors, start = _tensors(module), _at_start[module]
    for name, expected in checkpoint[record.KEY]["base"].items():
        found = _digest(tensors[name]) if name in tensors else set()
        found |= start[name] if found & start.get(name, set()) else set()
        if found.isdisjoint(expected):
            fault = f"its {name} has other values" if found else f"it has no {name}"
            raise SettingsError(
                f'The checkpoint holds only what was trained (`save="adapters"`), and this module is not the base that '
                f"it was trained on: {fault}. Build the module with the same pretrained weights, or the same seed, and "
                "give LoRA the same `targets`. Weights with the adapters merged in are another base."
            )
        for table, key in _places(checkpoint, name):
            table[key] = tensors[name].detach()
    checkpoint["state_dict"].pop(NOTICE, None)
    for name, layer in stand_ins(module):
        restored = torch.empty(layer.plain_shape, device="meta")  # the record restores such a layer
        for key in checkpoint.keys() & _STATES:
            checkpoint[key][weight_key(module, name)] = restored


def is_refusal(error: RuntimeError) -> bool:
    """Whether ``load_state_dict`` has failed on the text that ``leave_out`` puts in the place of weights."""
    return f"but received {str}" in str(error)


def _always_stored(module: nn.Module, stored: dict[str, Any]) -> set[str]:
    """A digest could miss the change of a counter, peft's files hold trained layers whole, and routers mark experts."""
    trained = {name.rpartition(".")[0] for name in stored["also_changed"]} - stored["layers"].keys()
    owners = trained | routers_in(module).keys()
    small = (name for name, each in module.named_buffers(remove_duplicate=False) if each.numel() <= _SMALL_BUFFER)
    return {*stored["also_changed"], *small, *(name for name in _tensors(module) if name.rpartition(".")[0] in owners)}


def _places(checkpoint: dict[str, Any], name: str) -> list[tuple[dict[str, Any], str]]:
    """Return each table of a whole checkpoint that holds the tensor ``name``, and its key there."""
    layers, (layer, _, part) = checkpoint[record.KEY]["layers"], name.rpartition(".")
    if layer in layers and part in _PARTS:
        return [(layers[layer], part)]
    return [(checkpoint[key], name) for key in _STATES if key in checkpoint]


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """All but the adapters, under the names that they would have without adapters."""
    named = *module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)
    adapters = {part for _, layer in stand_ins(module) for key, part in layer.parts().items() if key not in _PARTS}
    kept = ((name, each) for name, each in named if tree.is_plain(each) and each not in adapters)
    return {name.replace(".base_layer.", "."): each for name, each in kept}


def _digest(tensor: Tensor) -> Digest:
    """Floats are rounded to bf16, directly and by way of fp16, so that it does not matter how a run casts them."""
    values = tensor.detach().cpu()
    forms = [values]
    if values.is_floating_point():
        forms = [each.bfloat16().view(torch.int16) for each in (values, values.half())]
    shape = zlib.crc32(repr(tuple(values.shape)).encode())
    return {zlib.crc32(form.numpy().tobytes(), shape) for form in forms}
