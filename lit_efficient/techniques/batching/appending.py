"""This module joins what micro-batches append to the module's own lists, as in ``self.outputs.append(loss)``."""

from typing import Any

from torch import nn

from lit_efficient.core import tree

ITEMS = ("all new items",)


class Appends:
    """A list with one entry a call has to end up with one a batch, so the micro-batches' entries are joined.

    ``once_a_call`` names the lists that a call on several rows has shown to be such. Others are right as they are,
    if the items are those of the whole batch.
    """

    def __init__(self, module: nn.Module, once_a_call: set[str]) -> None:
        self._module, self._once_a_call = module, once_a_call
        self._lengths = {name: len(items) for name, items in _lists_of(module).items()}
        self._calls = 0
        self._counts: dict[str, int] = {}

    def of_micro_batch(self, rows: int) -> dict[str, dict[tree.Path, Any]]:
        """For each list, the leaves of the entry that the last micro-batch added, or its ``ITEMS``."""
        found, self._calls = {}, self._calls + 1
        for name, items in _lists_of(self._module).items():
            new, self._lengths[name] = items[self._lengths.get(name, 0) :], len(items)
            if len(new) == 1 and (rows > 1 or name in self._once_a_call):
                self._once_a_call.add(name)
                found[name] = tree.leaves(new[0], is_leaf=lambda node: isinstance(node, list))
                self._counts[name] = self._counts.get(name, 0) + 1
            elif new:
                found[name] = {ITEMS: new}
        return found

    def join(self, name: str, leaves: dict[tree.Path, Any]) -> None:
        """Put one entry in place of the micro-batches', if each micro-batch added one."""
        if self._counts.get(name) == self._calls:
            items = _lists_of(self._module)[name]
            items[-self._calls :] = [tree.replace(items[-1], leaves)]


def _lists_of(module: nn.Module) -> dict[str, list[Any]]:
    return {name: value for name, value in vars(module).items() if type(value) is list}
