"""Counts what a real step computes, from below: by the matrix products that reach the dispatcher."""

from collections import Counter

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from lit_efficient import SequencePacking
from lit_efficient.techniques.batching import trial
from tests.support.training import Notes, assert_same_gradients, fit

_WEIGHT_AT = {torch.ops.aten.mm.default: 1, torch.ops.aten.addmm.default: 2}


class Positions(Callback):
    """``by_weight`` has the rows that each matrix multiplied in the last batch's forward, in ``calls`` calls."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        names = {weight.data_ptr(): name for name, weight in module.named_parameters() if weight.ndim == 2}
        by_weight = self.by_weight = Counter()
        self._calls = Notes()

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if (
                    func in _WEIGHT_AT
                    and not trial.is_running()
                    and (name := names.get(args[_WEIGHT_AT[func]].data_ptr()))
                ):
                    by_weight[name] += len(args[_WEIGHT_AT[func] - 1])
                return func(*args, **(kwargs or {}))

        self._step = module.training_step

        def counted(*args):
            self._calls.append(not trial.is_running())
            with Counting():
                return self._step(*args)

        module.training_step = counted

    def on_train_batch_end(self, trainer, module, *_):
        module.training_step = self._step

    @property
    def calls(self):
        return sum(self._calls)

    def most(self, part=""):
        """Of the matrices with ``part`` in their name."""
        return max(rows for name, rows in self.by_weight.items() if part in name)


def packed_exactly(module, batches, *callbacks, packing=None, tolerance=1e-5, **options):
    """Fits with packing, and compares gradients and logs with the plain run's. Gives the record and its positions."""
    positions = Positions()
    record = fit(module, batches, packing or SequencePacking(), positions, *callbacks, **options)
    plain = fit(module, batches, **options)
    assert_same_gradients(record, plain, tolerance)
    assert record.logged == [pytest.approx(row, rel=10 * tolerance, abs=1e-7) for row in plain.logged]
    return record, positions
