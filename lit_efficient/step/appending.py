"""Finds the one result that a step appends to a list of its module, as in ``self.outputs.append(loss)``."""

from typing import Any

from torch import Tensor, nn

from lit_efficient.core import tree
from lit_efficient.trials.snapshot import lists_of


class Appends:
    """An epoch's mean over such a list is right only with one entry a batch, so the micro-batches' entries are joined.

    Entries without a float scalar, such as predictions, are as good in micro-batches, and stay.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._lengths = {name: len(items) for name, items in lists_of(module).items()}
        self._calls = 0
        self._counts: dict[str, int] = {}

    def of_micro_batch(self) -> dict[str, dict[tree.Path, Any]]:
        """The leaves of the entry that the last micro-batch added, for each list."""
        found, self._calls = {}, self._calls + 1
        for name, items in lists_of(self._module).items():
            leaves = _leaves(items[-1]) if len(items) == self._lengths.get(name, 0) + 1 else {}
            self._lengths[name] = len(items)
            if any(map(_is_float_scalar, leaves.values())):
                found[name], self._counts[name] = leaves, self._counts.get(name, 0) + 1
        return found

    def join(self, name: str, leaves: dict[tree.Path, Any]) -> None:
        """Put one entry in place of the micro-batches', if each micro-batch added one."""
        if self._counts.get(name) == self._calls:
            items = lists_of(self._module)[name]
            items[-self._calls :] = [tree.replace(items[-1], leaves)]


def _leaves(entry: Any) -> dict[tree.Path, Any]:
    return tree.leaves(entry, is_leaf=lambda node: isinstance(node, list))


def _is_float_scalar(value: Any) -> bool:
    return value.ndim == 0 and value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)
