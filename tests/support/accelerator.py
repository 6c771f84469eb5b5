"""Counts what an accelerator would pay for."""

import sys

import torch
from lightning.pytorch import Callback
from lightning.pytorch.core.hooks import DataHooks
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_READS = ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")


class Costs(Callback):
    """For each batch, from its transfer on: the file of each of our reads of the device, and the count of operators."""

    def __init__(self, monkeypatch):
        self.reads, self.operators = [], []
        self._on_host, self._mode = WeakIdKeyDictionary(), None
        for name in _READS:
            monkeypatch.setattr(Tensor, name, self._noting(getattr(Tensor, name)), raising=False)
        transfer = DataHooks.transfer_batch_to_device

        def noting_the_host(module, batch, *args):
            self._on_host.update(dict.fromkeys(each for each in tree_leaves(batch) if isinstance(each, Tensor)))
            return transfer(module, batch, *args)

        monkeypatch.setattr(DataHooks, "transfer_batch_to_device", noting_the_host)

    def _noting(self, method):
        def noted(tensor, *args, **kwargs):
            file = sys._getframe(1).f_globals["__name__"]
            if self._mode and file.startswith("lit_efficient") and tensor not in self._on_host:
                self.reads[-1].append(file.removeprefix("lit_efficient."))
            return method(tensor, *args, **kwargs)

        return noted

    def on_train_batch_start(self, *_):
        costs = self

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                inputs = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
                if inputs and all(each in costs._on_host for each in inputs):
                    costs._on_host.update(
                        dict.fromkeys(tree_leaves(result)) if isinstance(result, Tensor | tuple) else {}
                    )
                else:
                    costs.operators[-1] += 1
                return result

        self.reads.append([])
        self.operators.append(0)
        self._mode = Counting().__enter__()

    def on_train_batch_end(self, *_):
        self._mode = self._mode.__exit__(None, None, None)


def ragged_lengths(rows, seed, longest=40):
    lengths = torch.randint(3, longest, (rows,), generator=torch.Generator().manual_seed(seed)).tolist()
    return [3, *lengths[1:]]
