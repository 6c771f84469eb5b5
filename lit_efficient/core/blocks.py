"""Finds a model's blocks: its repeated layers, such as a transformer's, which are what most techniques act on."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from lit_efficient.core import layers
from lit_efficient.core.errors import SettingsError

Layers = dict[str, nn.Module]

NONE_FOUND = "no repeated blocks were found; name them with `blocks`"
# Where torch's and BERT's blocks, which have no layer for it, compute their feed-forward part.
FEED_FORWARD_METHODS = ("_ff_block", "feed_forward_chunk")

_MOST_DESCRIBED = 4
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def find_blocks(setting: str, wanted: Sequence[str] | None, module: nn.Module) -> Layers:
    """The layers that the patterns in ``wanted`` name, or with none the repeated ones. No block holds another."""
    found = _outermost(module, _blocks_in(module))
    if wanted is None:
        return found
    examples = {type(layer): (name, layer) for name, layer in module.named_modules() if name and _is_composite(layer)}
    blocks = {type(layer): (name, layer) for name, layer in found.items()}
    candidates = dict([each for kind, each in examples.items() if kind not in blocks] + list(blocks.values()))
    named = layers.matching(setting, wanted, module, candidates or dict(module.named_children()))
    runnable = _outermost(module, [member for layer in named.values() for member in _members(layer)])
    if not runnable:
        raise SettingsError(f"{setting} matches {', '.join(named)}, where there is no layer with a Python `forward`.")
    return runnable


def outer_layers(module: nn.Module) -> Layers:
    """The layers with weights that a step may call directly: all but the module and the layers inside a block."""
    inside = {layer for block in _blocks_in(module) for layer in block.modules() if layer is not block}
    return {name: each for name, each in module.named_modules() if name and each not in inside and has_weights(each)}


def talks_to_other_ranks(layer: nn.Module) -> bool:
    return any(isinstance(each, nn.SyncBatchNorm) for each in layer.modules())


def has_weights(layer: nn.Module) -> bool:
    """Whether the layer has both parameters and a ``forward``."""
    return has_forward(layer) and next(layer.parameters(), None) is not None


def layers_within(name: str, parent: nn.Module) -> Layers:
    """The children of the layer ``name``, with the members of lists and dictionaries in the place of those."""
    children = {f"{name}.{own}": child for own, child in parent.named_children()}
    inner = ({path: child} if has_forward(child) else layers_within(path, child) for path, child in children.items())
    return {path: layer for group in inner for path, layer in group.items()}


def router_in(module: nn.Module) -> str | None:
    """Name, as an obstacle, a router whose balancing loss joins all rows in backward, where no check sees it."""
    routers = (
        name for name, layer in module.named_modules() if hasattr(type(layer), "balances_rows") and layer.balances_rows
    )
    return next((f"the balancing loss of {name} is one of all rows together" for name in routers), None)


def batch_norm_in(module: nn.Module) -> str | None:
    """Name, as an obstacle, a BatchNorm that lets the rows of a batch see each other in its present mode."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None):
            return f"BatchNorm ({name}) takes its statistics from all rows together"
    return None


def kind_of(block: nn.Module) -> Hashable:
    """A key that is equal for blocks that are built alike, and so behave and compile alike."""
    shapes = tuple(None if nn.parameter.is_lazy(weight) else weight.shape for weight in block.parameters())
    return tuple(map(type, block.modules())), shapes


def describe(blocks: Layers) -> str:
    """Name the blocks for the report, as in ``12 × Block in net.layers``."""
    places = Counter((type(block).__name__, name.rpartition(".")[0]) for name, block in blocks.items())
    if len(places) > _MOST_DESCRIBED:
        places = Counter((type(block).__name__, "") for block in blocks.values())
    parts = [f"{count} × {kind}{place and f' in {place}'}" for (kind, place), count in places.items()]
    return ", ".join(parts[:_MOST_DESCRIBED] + ["..."] * (len(parts) > _MOST_DESCRIBED))


def has_forward(layer: nn.Module) -> bool:
    """False for a mere container, and for TorchScript, which never looks at a replaced ``forward``."""
    if isinstance(layer, torch.jit.ScriptModule):
        return False
    return type(layer).forward is not nn.Module.forward or "forward" in vars(layer)


def _blocks_in(parent: nn.Module) -> list[nn.Module]:
    if isinstance(parent, torch.jit.ScriptModule) or _is_one_operation(parent):
        return []
    is_list = isinstance(parent, nn.ModuleList)
    children = [(name, child) for name, child in parent.named_children() if name != "parametrizations"]
    if is_list:  # also a list of (attention, feed-forward) lists
        children = [("", member) for member in _members(parent)]
    groups: dict[object, list[tuple[str, nn.Module]]] = {}
    for name, child in children:
        groups.setdefault(_family(child), []).append((name, child))
    found: list[nn.Module] = []
    for group in groups.values():
        members = [child for _, child in group]
        inner = [_blocks_in(member) for member in members]
        is_numbered = len({re.sub(r"\d+", "#", name) for name, _ in group}) < len(group)
        # Two towers or an encoder and a decoder are alike too, but their blocks are further in.
        is_stack = is_list or is_numbered or (len(group) > 1 and not any(inner))
        if is_stack and all(map(_is_composite, members)) and not any(map(_is_stage, members, inner)):
            found += map(_unwrapped, members)
        else:
            # A stage may have a single block, which only the other stages show to be one.
            kinds = {type(block) for blocks in inner for block in blocks} - {nn.Sequential}
            for member in members if is_stack else ():
                found += [layer for layer in member.modules() if type(layer) in kinds and layer is not member]
            found += [block for blocks in inner for block in blocks]
    return found


def _family(layer: nn.Module) -> object:
    """The class by which siblings count as alike. It ignores parametrizations, which give each layer its own class."""
    kind = type_before_parametrizations
    return frozenset(map(kind, layer)) if type(layer) is nn.Sequential else kind(layer)


def _unwrapped(layer: nn.Module) -> nn.Module:
    return layer[0] if type(layer) is nn.Sequential and len(layer) == 1 and _is_composite(layer[0]) else layer


def _is_stage(layer: nn.Module, inner: list[nn.Module]) -> bool:
    """Whether ``layer`` is itself a stack of blocks, as opposed to a block with several heads or experts."""
    if type(layer) is nn.Sequential:
        return 0 < len(inner) == len(layer) or _are_stacked(inner)
    listed = {member for each in layer.modules() if isinstance(each, nn.ModuleList | nn.Sequential) for member in each}
    return _are_stacked(inner if isinstance(layer, nn.ModuleDict) else [each for each in inner if each in listed])


def _are_stacked(inner: list[nn.Module]) -> bool:
    # Heads and experts have no norm (`_WeightNorm` is none), and a convolution with its norm has only one matrix.
    whole = [
        type(block)
        for block in inner
        if any(re.match("(?!_).*Norm", type(layer).__name__) for layer in block.modules()) and _matrices(block) > 1
    ]
    return len(set(whole)) < len(whole)


def _matrices(layer: nn.Module) -> int:
    if _is_one_operation(layer):
        return 1
    weights = layer.parameters(recurse=False)  # weight norm splits a matrix into itself and a column of lengths
    own = sum(nn.parameter.is_lazy(each) or (each.ndim > 1 and each.numel() > len(each)) for each in weights)
    return own + sum(map(_matrices, layer.children()))


def _is_one_operation(layer: nn.Module) -> bool:
    """Whether a layer with parts only stands in for a simple one, as a linear layer with an adapter does."""
    return getattr(type(layer), "is_one_operation", False)


def _is_composite(layer: nn.Module) -> bool:
    """Whether a layer does more than one operation, so that there is something to recompute or to fuse."""
    if not has_forward(layer) or _is_one_operation(layer) or next(layer.parameters(), None) is None:
        return False
    if any(name != "parametrizations" for name, _ in layer.named_children()):
        return True
    return not type(layer).forward.__module__.startswith("torch.") and _matrices(layer) > 1


def _members(layer: nn.Module) -> list[nn.Module]:
    if has_forward(layer):
        return [layer]
    children = [] if isinstance(layer, torch.jit.ScriptModule) else layer.children()
    return [member for child in children for member in _members(child)]


def _outermost(module: nn.Module, chosen: Iterable[nn.Module]) -> Layers:
    distinct = set(chosen)
    inside = {layer for block in distinct for layer in block.modules() if layer is not block}
    return {name: layer for name, layer in module.named_modules() if layer in distinct and layer not in inside}
