"""Finds MLPs by the shapes of their linear layers, whether they are a module or just parts of a block."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise, takewhile

from torch import nn

from lit_efficient.core import layers
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.layers import is_transposed

_SETTING = "MixtureOfExperts's `targets`"
_NOT_AN_MLP = re.compile(r"(att(n|ention)\w*|experts?\.\w+)\.\w+$|\.(to_)?(v|kv|value)(_proj)?$", re.IGNORECASE)


class Role(IntEnum):
    """Checkpoints hold these numbers."""

    ENTRY = 0
    """An entry takes the tokens. A gated MLP has two."""
    INNER = 1
    EXIT = 2


Mlp = dict[str, Role]
"""The names of an MLP's linear layers, an entry first."""


@dataclass(frozen=True)
class _Matrix:
    name: str
    sizes: tuple[int, int] | None
    """(inputs, outputs), if it is a linear layer that can be copied."""


def find_mlps(module: nn.Module, targets: Sequence[str] | None) -> list[Mlp]:
    matrices = list(_matrices(module))
    usable = [each if _may_be_in_an_mlp(module, each) else _Matrix(each.name, None) for each in matrices]
    found = list(_mlps_among(usable))
    if targets is None:
        return found
    candidates = {name: module.get_submodule(name) for name in map(holder_of, found) if name}
    chosen: dict[str, Mlp] = {}
    for target in layers.matching(_SETTING, targets, module, candidates or dict(module.named_children())):
        inside = [each for each in matrices if f"{each.name}.".startswith(f"{target}.")]
        # An MLP that is only a part of its block is named by any one of its layers.
        named = [mlp for mlp in found if mlp.keys() & {each.name for each in inside}] or _chain(inside)
        if not named:
            raise SettingsError(
                f"{_SETTING} matches {target}, which holds no MLP: plain linear layers, each feeding the next. "
                f"Candidates: {', '.join(candidates) or 'none'}."
            )
        chosen |= {
            next(iter(mlp)): mlp for mlp in named if not any(mlp.keys() & other.keys() for other in chosen.values())
        }
    return list(chosen.values())


def holder_of(mlp: Mlp) -> str:
    """The name of the smallest module that holds all its layers."""
    levels = zip(*(name.split(".") for name in mlp), strict=False)
    return ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))


def _matrices(module: nn.Module) -> Iterator[_Matrix]:
    """The layers that own a matrix or a kernel, in order. One that lies between two linear layers may mix tokens."""
    owners = Counter(weight for layer in module.modules() for weight in layer.parameters(recurse=False))
    for name, layer in module.named_modules():
        own = list(layer.parameters(recurse=False))
        if any(nn.parameter.is_lazy(weight) or weight.ndim > 1 for weight in own):
            is_stock = type(layer) is nn.Linear or (is_transposed(layer) and type(layer).__name__ == "Conv1D")
            is_plain = is_stock and "forward" not in vars(layer)
            if is_plain and all(type(weight) is nn.Parameter and owners[weight] == 1 for weight in own):
                rows, columns = layer.get_parameter("weight").shape
                yield _Matrix(name, (rows, columns) if is_transposed(layer) else (columns, rows))
            else:
                yield _Matrix(name, None)


def _may_be_in_an_mlp(module: nn.Module, matrix: _Matrix) -> bool:
    is_trained = any(weight.requires_grad for weight in module.get_submodule(matrix.name).parameters())
    return is_trained and not _NOT_AN_MLP.search(f".{matrix.name}")


def _mlps_among(matrices: list[_Matrix]) -> Iterator[Mlp]:
    start = 0
    while start < len(matrices):
        if len({each.sizes for each in matrices[start : start + 3]}) == 1 and start + 2 < len(matrices):
            start += 3 if matrices[start].sizes else 1  # query, key and value
            continue
        mlp = _widening(matrices[start : start + 3], matrices[start + 3 : start + 4]) or _widening(
            matrices[start : start + 2], []
        )
        if mlp:
            yield mlp
        start += len(mlp) or 1


def _widening(run: list[_Matrix], following: list[_Matrix]) -> Mlp:
    """``run`` as one or two layers that widen the tokens and one that narrows them again, or nothing."""
    if len(run) < 2 or run[0].sizes is None or run[0].sizes[1] <= run[0].sizes[0]:
        return {}
    width, hidden = run[0].sizes
    exits = [each for each in run[1:] if each.sizes in ((hidden, width), (hidden / 2, width))]  # half is a gate
    if len(exits) != 1 or any(each.sizes != run[0].sizes for each in run if each not in exits):
        return {}
    if len(run) == 3 and run[1] in exits:  # as in w1, w2, w3, unless the third begins the next MLP
        is_sibling = len({each.name.rpartition(".")[0] for each in run}) == 1
        if not is_sibling or [each.sizes for each in following] == [run[1].sizes]:
            return {}
    return {each.name: Role.EXIT if each in exits else Role.ENTRY for each in run}


def _chain(run: list[_Matrix]) -> list[Mlp]:
    """For a named target the sizes are free, as long as each layer can feed the next."""
    sizes = [each.sizes for each in run if each.sizes is not None]
    if len(run) < 2 or len(sizes) < len(run):
        return []
    is_gated = len(run) == 3 and sizes[0] == sizes[1] and sizes[0][0] != sizes[0][1]
    if any(first[1] != second[0] for first, second in pairwise(sizes[is_gated:])):
        return []
    roles = [Role.ENTRY] * (1 + is_gated) + [Role.INNER] * (len(run) - 2 - is_gated) + [Role.EXIT]
    return [{each.name: role for each, role in zip(run, roles, strict=True)}]
