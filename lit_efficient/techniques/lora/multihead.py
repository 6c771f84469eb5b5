"""Gives ``nn.MultiheadAttention``'s input projection a layer of its own, so that it can have an adapter.

peft's layer for it merges and unmerges in every forward, which makes new parameters and lets the frozen ones drift.
"""

from typing import Any

from torch import Tensor, nn


class SplitAttention(nn.MultiheadAttention):
    """Its ``state_dict`` has the plain layer's keys."""

    in_proj: nn.Linear

    @property
    def in_proj_weight(self) -> Tensor:  # type: ignore[override]
        return self.in_proj.weight


def can_split(layer: nn.Module) -> bool:
    return type(layer) is nn.MultiheadAttention and isinstance(layer.in_proj_weight, nn.Parameter)


def split(layer: Any) -> None:
    projection = nn.Linear(layer.embed_dim, 3 * layer.embed_dim, bias=False, device="meta")
    projection.weight = layer.in_proj_weight
    del layer.in_proj_weight
    layer.__class__ = SplitAttention
    layer.in_proj = projection.train(layer.training)
    layer.register_state_dict_post_hook(_save_plain_key)
    layer.register_load_state_dict_pre_hook(_load_plain_key)


def weight_key(module: nn.Module, name: str) -> str:
    """The key in the ``state_dict`` of the weight of the layer ``name``."""
    parent, _, own = name.rpartition(".")
    is_split_off = own == "in_proj" and isinstance(module.get_submodule(parent), SplitAttention)
    return f"{name}_weight" if is_split_off else f"{name}.weight"


def _save_plain_key(_: nn.Module, state: dict[str, Any], prefix: str, __: object) -> None:
    state[f"{prefix}in_proj_weight"] = state.pop(f"{prefix}in_proj.weight")


def _load_plain_key(_: nn.Module, state: dict[str, Any], prefix: str, *__: object) -> None:
    if f"{prefix}in_proj_weight" in state:
        state[f"{prefix}in_proj.weight"] = state.pop(f"{prefix}in_proj_weight")
