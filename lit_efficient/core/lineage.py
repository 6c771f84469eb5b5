"""Keeps optimizers true to a module whose parameters a technique has added to or replaced.

An optimizer can be older than the change (the command's ``optimizer:``), or be made from a list or from names that are.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_lineages: "WeakKeyDictionary[nn.Module, Lineage]" = WeakKeyDictionary()


class Lineage:
    """What has become of one module's parameters. It outlives a run: ``validate`` may reshape, and ``fit`` follow."""

    def __init__(self) -> None:
        self.to_train: set[str] = set()
        """The names of parameters that have to be in an optimizer."""
        self._replaced: WeakValueDictionary[tuple[str, int], Tensor] = WeakValueDictionary()

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        """Note the parameters that are added, unfrozen or taken away inside."""
        before = WeakValueDictionary(module.named_parameters())  # weak, so that replaced weights are freed at once
        were_trained = {name for name, weight in before.items() if weight.requires_grad}
        yield
        trained = {weight for name, weight in before.items() if name in were_trained}
        now = {weight: name for name, weight in module.named_parameters()}
        self.to_train |= {name for weight, name in now.items() if weight not in trained}
        self._replaced.update({(name, id(weight)): weight for name, weight in before.items() if weight not in now})

    def mend(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Put each missing parameter in the group of its nearest relative, and take the replaced ones out.

        The groups stay the same in number, so schedulers need no change.
        """
        # For a module without an optimizer, Lightning makes a placeholder that has no groups.
        if not any(each.param_groups for each in optimizers) or not (self.to_train or self._replaced):
            return
        replaced = {weight: name for (name, _), weight in self._replaced.items()}
        names: dict[Tensor, str] = {**replaced, **{weight: name for name, weight in module.named_parameters()}}
        homes = {
            weight: (each, group) for each in optimizers for group in each.param_groups for weight in group["params"]
        }
        relatives = {weight: names.get(weight, "").split(".") for weight in homes}
        for name, weight in module.named_parameters():
            if name in self.to_train and weight.requires_grad and weight not in homes:
                _add(*homes[_nearest(name.split("."), weight, relatives)], name, weight)
        for optimizer in optimizers:
            remove_from(optimizer, replaced)


def lineage_of(module: nn.Module) -> Lineage:
    return _lineages.setdefault(module, Lineage())


def remove_from(optimizer: Optimizer, weights: Iterable[Tensor]) -> None:
    """Take ``weights`` and their state out of ``optimizer``."""
    unwanted = set(weights)
    for group in optimizer.param_groups:
        kept = [weight not in unwanted for weight in group["params"]]
        for listed in (group[key] for key in ("params", "param_names") if key in group):
            listed[:] = [each for each, is_kept in zip(listed, kept, strict=True) if is_kept]  # LBFGS shares the list
    for weight in unwanted:
        optimizer.state.pop(weight, None)


def _nearest(path: list[str], weight: Tensor, relatives: dict[Tensor, list[str]]) -> Tensor:
    """The one in the closest layer; of those, a matrix for a matrix, since groups mostly differ in weight decay."""

    def closeness(other: Tensor) -> tuple[int, bool, bool]:
        own = relatives[other]
        shared = max(depth for depth in range(len(path)) if path[:depth] == own[:depth])
        return shared, _is_matrix(own, other) == _is_matrix(path, weight), own[-1] == path[-1]

    return max(relatives, key=closeness)


def _is_matrix(path: list[str], weight: Tensor) -> bool:
    return "bias" not in path[-1] and (nn.parameter.is_lazy(weight) or weight.ndim > 1)  # stacked biases have two axes


def _add(optimizer: Optimizer, group: dict[str, Any], name: str, weight: Tensor) -> None:
    group["params"].append(weight)
    if "param_names" in group:
        group["param_names"].append(name)
    if isinstance(optimizer, torch.optim.Adagrad):  # the one that makes its state in the constructor
        optimizer.state.update(torch.optim.Adagrad([weight], **optimizer.defaults).state)
