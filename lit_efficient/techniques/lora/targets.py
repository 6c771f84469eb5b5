"""Chooses the layers that get adapters, those that are quantized, and the parameters that train in full."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_efficient.core import layers
from lit_efficient.core.blocks import Layers, find_blocks
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.generators import generators_restored
from lit_efficient.core.layers import is_transposed
from lit_efficient.techniques.lora import multihead
from lit_efficient.techniques.lora.settings import ALSO_TRAIN, TARGETS, Settings

Item = TypeVar("Item")

_ONLY_BY_NAME = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Choice:
    """This holds only names, so that a plain weight is freed as soon as its layer is replaced."""

    adapted: list[str]
    quantized: list[str]
    passed_over: dict[str, str]
    """Why some linear layers of the blocks get no adapter."""


def choose(module: nn.Module, settings: Settings, trained: set[Tensor], frozen: set[str]) -> Choice:
    """This changes nothing. A split-off input projection is listed by the name of its attention layer."""
    owners = Counter(weight for layer in module.modules() for weight in layer.parameters(recurse=False))
    blocks = find_blocks(TARGETS, None, module)
    linear = _linear_inside(module, blocks.values()) or _linear_inside(module, [module])
    wanted = _outside(frozen, linear) if settings.targets is None else _named(module, settings.targets, frozen)
    candidates = {name: layer for name, layer in (linear | wanted).items() if _weight(layer) not in trained}
    obstacles = {name: reason for name, layer in candidates.items() if (reason := _obstacle(layer, owners))}
    passed_over = {name: reason for name, reason in obstacles.items() if name in wanted}
    usable = [name for name in candidates if name not in obstacles]
    adapted = [name for name in usable if name in wanted]
    if passed_over and (settings.targets is not None or not adapted):
        name, reason = next(iter(passed_over.items()))
        raise SettingsError(f"LoRA cannot adapt {name}: {reason}. Choose other `targets`, or name it in `also_train`.")
    if not adapted:
        cause = "`also_train` covers every target" if wanted else "the module has no linear layer"
        raise SettingsError(f"LoRA has nothing to adapt: {cause}. Name layers in `targets`, or remove the callback.")
    quantized = [name for name in usable if settings.quantize and _is_linear(candidates[name])]
    return Choice(adapted, quantized, passed_over)


def fully_trained(module: nn.Module, patterns: Sequence[str] | None, frozen: set[str]) -> set[Tensor]:
    """The parameters that ``also_train`` names, or whose layers it names."""
    weights = dict(module.named_parameters(remove_duplicate=False))
    owners = {name: layer for name, layer in module.named_modules() if name and list(layer.parameters(recurse=False))}
    found: set[Tensor] = set()
    for pattern in patterns or ():
        named = {name: weight for name, weight in weights.items() if fnmatchcase(f".{name}", f"*.{pattern}")}
        if not named or any(layers.fits(pattern, *each) for each in module.named_modules()):
            for name, layer in layers.matching(ALSO_TRAIN, [pattern], module, owners).items():
                named |= dict(layer.named_parameters(name))
        found.update(_outside(frozen, named).values())
    return found


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed(layer) or multihead.can_split(layer)


def _weight(layer: Any) -> Tensor:
    return layer.in_proj_weight if multihead.can_split(layer) else layer.weight


def _linear_inside(module: nn.Module, holders: Iterable[nn.Module]) -> Layers:
    inside = {layer for holder in holders for layer in holder.modules()}
    return {name: layer for name, layer in module.named_modules() if layer in inside and _is_linear(layer)}


def frozen_models(module: nn.Module) -> set[str]:
    """Beside a model that trains, one that the user froze whole is a teacher or a reference, and has to stay so."""
    return {name for name, child in module.named_children() if not any(w.requires_grad for w in child.parameters())}


def _outside(frozen: set[str], named: dict[str, Item]) -> dict[str, Item]:
    """Leave out what lies in a frozen model, unless nothing else is named."""
    return {name: each for name, each in named.items() if name.partition(".")[0] not in frozen} or named


def _named(module: nn.Module, patterns: Sequence[str], frozen: set[str]) -> Layers:
    """A layer that holds others stands for the linear layers in it."""
    every_linear = _linear_inside(module, [module])
    found: Layers = {}
    for pattern in patterns:
        named = layers.matching(TARGETS, [pattern], module, every_linear or dict(module.named_children()))
        parents = [module.get_submodule(name.rpartition(".")[0]) for name in named]
        # peft knows torch's attention only as a whole.
        fitting = _linear_inside(module, [*named.values(), *filter(multihead.can_split, parents)])
        fitting |= {name: layer for name, layer in named.items() if isinstance(layer, _ONLY_BY_NAME)}
        if not fitting:
            raise SettingsError(
                f"{TARGETS} {pattern!r} matches {next(iter(named))}, which is no linear layer, convolution or "
                "embedding, and holds no linear layer. To train it, name it in `also_train`."
            )
        found |= _outside(frozen, fitting)
    return found


def _obstacle(layer: Any, owners: Counter[nn.Parameter]) -> str | None:
    """Why an adapter on this layer could not be merged into its weight."""
    weight = _weight(layer)
    if nn.parameter.is_lazy(weight) or weight.is_meta:
        return "its weight does not exist yet"
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        return "its weight is computed, or is quantized already (load the plain model, and set `quantize`)"
    if owners[weight] > 1:
        return "its weight is tied to another layer's, which a merged adapter would change too"
    if getattr(layer, "groups", 1) != 1:
        return "it is a grouped convolution"
    if getattr(layer, "padding_mode", "zeros") != "zeros" or getattr(layer, "max_norm", None) is not None:
        return "peft's adapter does not follow its `padding_mode` or `max_norm`"
    return None if _acts_as_its_base(layer) else f"{type(layer).__name__} has a forward of its own"


def _acts_as_its_base(layer: Any) -> bool:
    base: Any = next((kind for kind in (nn.Linear, *_ONLY_BY_NAME) if isinstance(layer, kind)), None)
    if base is None or (type(layer).forward is base.forward and "forward" not in vars(layer)):
        return True
    with torch.no_grad(), generators_restored(layer.weight.device):
        try:
            sample = _sample_input(layer)
            expected = F.linear(sample, layer.weight, layer.bias) if base is nn.Linear else base.forward(layer, sample)
            rounding = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * float(expected.abs().max())
            torch.testing.assert_close(layer.forward(sample), expected, rtol=0, atol=rounding)
        except Exception:  # other arguments, other outputs, or other values
            return False
    return True


def _sample_input(layer: Any) -> Tensor:
    if isinstance(layer, nn.Embedding):
        return torch.randint(layer.num_embeddings, (2, 8), device=layer.weight.device)
    if isinstance(layer, nn.Linear):
        return torch.randn(2, 3, layer.in_features).to(layer.weight)
    sides = [size * dilation + 3 for size, dilation in zip(layer.kernel_size, layer.dilation, strict=True)]
    return torch.randn(2, layer.in_channels, *sides).to(layer.weight)
