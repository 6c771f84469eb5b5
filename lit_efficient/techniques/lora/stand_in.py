"""The base of the layers that take a plain layer's place and store its weight in another form."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core.tf32 import without_tf32


class StandIn(nn.Module):
    """From outside it is the plain layer: ``weight`` is the weight in effect, and ``state_dict`` has the plain keys.

    So code that reads the weight and never calls the layer, as torch's own attention does, still gets the adapter.
    """

    is_one_operation = True  # and so no block, whatever it is made of

    @property
    def weight(self) -> Tensor:
        raise NotImplementedError

    @property
    def plain_shape(self) -> torch.Size:
        raise NotImplementedError

    def parts(self) -> dict[str, Tensor]:
        """The tensors that the weight is made of, by their names in a checkpoint."""
        raise NotImplementedError

    def take_weight(self, weight: Tensor) -> None:
        """Make ``weight`` the weight in effect, as nearly as this form allows."""
        raise NotImplementedError

    def unrounded_weight(self) -> Tensor:
        """In 16 bits, most of what a short run has learnt would round away."""
        return self.weight

    def plain_weight(self) -> Tensor:
        """On the host, since the device may not have room for the plain model. Without TF32, as any host merges."""
        device = next(self.parameters()).device
        with torch.no_grad(), torch.autocast(device.type, enabled=False), without_tf32():
            return self.unrounded_weight().to("cpu").contiguous()

    def use_plain_keys(self) -> None:
        """Called on the outermost stand-in only."""
        self.register_state_dict_post_hook(_save_plain_keys)
        self.register_load_state_dict_pre_hook(_load_plain_keys)


def stand_ins(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, StandIn]]:
    """The outermost stand-ins, under every name that they have."""
    for name, child in private.children_under_every_name(module):
        if isinstance(child, StandIn):
            yield prefix + name, child
        else:
            yield from stand_ins(child, f"{prefix}{name}.")


def put_in_place(module: nn.Module, name: str, new: nn.Module) -> None:
    """Replace the layer ``name`` wherever ``module`` holds it. Its hooks go to ``new``, to see the whole output."""
    old = module.get_submodule(name)
    for place in [place for place, layer in module.named_modules(remove_duplicate=False) if layer is old]:
        module.set_submodule(place, new)
    private.swap_call_hooks(old, new)


def _own_keys(layer: StandIn, prefix: str) -> dict[str, str]:
    """Plain key by real key, for what is not part of the weight."""
    parts = set(layer.parts().values())
    named = [*layer.named_parameters(), *layer.named_buffers()]
    return {prefix + name: prefix + name.removeprefix("base_layer.") for name, each in named if each not in parts}


def _part_keys(layer: StandIn, prefix: str) -> dict[str, Tensor]:
    parts = set(layer.parts().values())
    return {prefix + name: each for name, each in layer.named_parameters() if each in parts}


def _save_plain_keys(layer: StandIn, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in _part_keys(layer, prefix):
        del state[key]
    state[f"{prefix}weight"] = layer.plain_weight()
    state.update({plain: state.pop(real) for real, plain in _own_keys(layer, prefix).items() if real in state})


def _load_plain_keys(layer: StandIn, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A weight on the meta device says that the layer has been restored already."""
    missing, _, errors = rest[-3:]
    state.update({real: state.pop(plain) for real, plain in _own_keys(layer, prefix).items() if plain in state})
    weight = state.pop(key := f"{prefix}weight", None)
    if weight is None:
        missing.append(key)
    elif isinstance(weight, str):  # a checkpoint with only adapters says so here
        errors.append(weight)
    elif weight.shape != layer.plain_shape:
        errors.append(f"size mismatch for {key}: {tuple(weight.shape)} does not fit {tuple(layer.plain_shape)}.")
    elif not weight.is_meta and not torch.equal(weight.cpu(), layer.plain_weight().to(weight.dtype)):
        with torch.no_grad():
            layer.take_weight(weight)
    state.update(_part_keys(layer, prefix))
