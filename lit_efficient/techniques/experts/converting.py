"""Turns a module's MLPs into mixtures, as settings ask or as a ``state_dict`` describes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from lit_efficient.core.errors import SettingsError
from lit_efficient.core.layers import is_transposed
from lit_efficient.techniques.experts.finding import Mlp, Role
from lit_efficient.techniques.experts.linear import FORMAT_VERSION, ExpertLinear
from lit_efficient.techniques.experts.routing import Router

_ROUTER = ".router.weight"
_DESCRIPTION = "._extra_state"


@dataclass(frozen=True)
class Mixture:
    mlps: list[Mlp]
    experts: int
    top_k: int

    def __str__(self) -> str:
        return f"{len(self.mlps)} MLP(s) of {self.experts} experts at top-{self.top_k}"


def convert(module: nn.Module, mixture: Mixture) -> None:
    for number, mlp in enumerate(mixture.mlps):
        dense = {name: _dense_layer(module, name) for name in mlp}
        first = next(iter(dense.values()))
        width = first.weight.shape[0 if is_transposed(first) else 1]
        router = Router(width, mixture.experts, mixture.top_k, first.weight, seed=number)
        new = {
            layer: ExpertLinear(layer, router, mlp[name], number, owns_router=layer is first)
            for name, layer in dense.items()
        }
        for name, layer in list(module.named_modules(remove_duplicate=False)):
            if layer in new:
                module.set_submodule(name, new[layer])
    _leave_fast_paths(module)


def _dense_layer(module: nn.Module, name: str) -> Any:
    layer = dict(module.named_modules(remove_duplicate=False)).get(name)
    if not (isinstance(layer, nn.Linear) or (layer is not None and is_transposed(layer))):
        raise SettingsError(f"These weights have experts in {name}, where this model has no linear layer.")
    return layer


def _leave_fast_paths(module: nn.Module) -> None:
    """In evaluation torch's encoder would hand the layers' weights to one kernel, past their ``forward``."""
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoder | nn.TransformerEncoderLayer) and routers_in(layer):
            setattr(layer, "use_nested_tensor" if hasattr(layer, "layers") else "activation_relu_or_gelu", False)


def routers_in(module: nn.Module) -> dict[str, Router]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, Router)}


def mixture_in(module: nn.Module) -> Mixture | None:
    layers = module.named_modules(remove_duplicate=False)
    described = {name + _DESCRIPTION: each.get_extra_state() for name, each in layers if isinstance(each, ExpertLinear)}
    return mixture_of({**described, **{f"{name}.weight": router.weight for name, router in routers_in(module).items()}})


def mixture_of(state_dict: Mapping[str, Any]) -> Mixture | None:
    """What a ``state_dict`` was saved from; ``None`` for a dense model, or one with experts of its own."""
    routers = [
        key for key in state_dict if key.endswith(_ROUTER) and _is_description(state_dict, key.removesuffix(_ROUTER))
    ]
    if not routers:
        return None
    mlps: dict[int, Mlp] = {}
    for name in (key.removesuffix(_DESCRIPTION) for key in state_dict if key.endswith(_DESCRIPTION)):
        if _is_description(state_dict, name):
            version, *fields = map(int, state_dict[name + _DESCRIPTION])
            if version > FORMAT_VERSION:
                raise SettingsError("A newer lit_efficient saved these experts. Upgrade lit-efficient to load them.")
            number, role, top_k = fields
            mlps.setdefault(number, {})[name] = Role(role)
    return Mixture([mlps[number] for number in sorted(mlps)], len(state_dict[routers[0]]), top_k)


def _is_description(state_dict: Mapping[str, Any], layer: str) -> bool:
    return getattr(state_dict.get(layer + _DESCRIPTION), "ndim", None) == 1


def spread_dense_weights(state_dict: dict[str, Any], module: nn.Module) -> None:
    """Make a dense model's ``state_dict`` that of ``module``, by giving every expert the dense weights."""
    for name, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, ExpertLinear):
            for key, own in layer.state_dict(prefix=f"{name}.").items():
                state_dict[key] = state_dict[key].expand(len(own), *state_dict[key].shape) if key in state_dict else own
