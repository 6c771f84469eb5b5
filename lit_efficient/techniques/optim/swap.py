"""Turns the user's optimizer into another one, in place, so that whatever refers to it keeps working."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lit_efficient.compat import private
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.optim.recipes import FUSED, Recipe

NOT_KEPT = ("amsgrad", "maximize", "differentiable")
_OF_THE_KERNEL = ("fused", "foreach", "capturable")


def innermost(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yield the optimizer itself, or the ones that it wraps, as Lookahead and SAM do."""
    held = [each for value in vars(optimizer).values() for each in (value if isinstance(value, list) else [value])]
    inner = [each for each in held if isinstance(each, Optimizer) and each is not optimizer]
    for each in dict.fromkeys(inner):
        yield from innermost(each)
    if not inner:
        yield optimizer


def is_adam(optimizer: Optimizer) -> bool:
    """Whether its rate, ``betas`` and ``eps`` mean what they mean in AdamW."""
    return any("adam" in kind.__name__.lower() for kind in type(optimizer).__mro__) and "betas" in optimizer.defaults


def has_coupled_decay(optimizer: Optimizer) -> bool:
    """Whether it adds weight decay to the gradient, where all the lean ones shrink the weight."""
    is_sgd = "dampening" in optimizer.defaults
    groups = optimizer.param_groups
    return any(group.get("weight_decay") and not group.get("decoupled_weight_decay", not is_sgd) for group in groups)


def has_sparse_gradients(optimizer: Optimizer, module: nn.Module) -> bool:
    tables = (layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    sparse = {table.weight for table in tables if table.sparse and table.weight.requires_grad}
    return any(weight in sparse for group in optimizer.param_groups for weight in group["params"])


def refuse_lost_settings(optimizer: Optimizer, name: str) -> None:
    for key in NOT_KEPT:
        if any(group.get(key) for group in optimizer.param_groups):
            raise SettingsError(
                f"LeanOptimizer's {name!r} cannot keep `{key}=True` of your {type(optimizer).__name__}. Remove that "
                f"setting, or use `name: {FUSED}`."
            )


def swap(optimizer: Optimizer, new: Optimizer, recipe: Recipe, options: Mapping[str, Any]) -> None:
    """Turn ``optimizer`` into ``new``. Its groups stay the same objects, with the old keys that schedulers may set."""
    is_same_family = is_adam(optimizer) or type(optimizer) is type(new)
    kept = recipe.settings if is_same_family else ("lr", "weight_decay")
    defaults = {**new.defaults, "weight_decay": 0.0}
    chosen = group_options(new, options)
    new.defaults = defaults | {key: optimizer.defaults[key] for key in kept if key in optimizer.defaults} | chosen
    if "lr" in options:  # for groups that are added later
        new.defaults["lr"] = options["lr"]
    for group in optimizer.param_groups:
        if group.get("lr") is None:
            raise SettingsError(f"LeanOptimizer needs a learning rate, and your {type(optimizer).__name__} has none.")
        # A cycle of momentum has already set the first beta.
        own = {key: group[key] for key in (*kept, *["betas"] * ("max_momentum" in group)) if key in group}
        for key in _OF_THE_KERNEL:
            group.pop(key, None)
        group.update(defaults | own | chosen)
    new.param_groups = optimizer.param_groups
    private.become(optimizer, new)


def group_options(optimizer: Optimizer, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that every parameter group takes as they are. ``lr`` is scaled instead, in ``rates``."""
    return {key: value for key, value in options.items() if key in optimizer.defaults and key != "lr"}
