"""Counts what a real step computes, from below: by the matrix products that reach the dispatcher."""

from collections import Counter
from contextlib import ExitStack
from functools import wraps
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from lit_efficient import SequencePacking
from lit_efficient.core import ambient
from tests.support.training import Notes, assert_same_gradients, fit

_LINEAR = torch.ops.aten.linear.default  # inference mode does not take it apart
_WEIGHT_AT = {torch.ops.aten.mm.default: 1, torch.ops.aten.addmm.default: 2, _LINEAR: 1}


class Positions(Callback):
    """``by_weight`` has the rows that each matrix multiplied in the last call of that step, in ``calls`` calls."""

    def __init__(self, hook="training_step"):
        self._hook = hook

    def on_train_batch_start(self, trainer, module, *_):
        self._start(module, "training_step")

    def on_validation_batch_start(self, trainer, module, *_):
        self._start(module, "validation_step")

    def on_train_batch_end(self, trainer, module, *_):
        self._patch.close()

    on_validation_batch_end = on_train_batch_end

    def _start(self, module, hook):
        self._patch = ExitStack()
        if hook != self._hook:
            return
        names = {weight.data_ptr(): name for name, weight in module.named_parameters() if weight.ndim == 2}
        by_weight, step = Counter(), getattr(module, hook)
        self.by_weight, self._calls = by_weight, Notes()

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                is_counted = func in _WEIGHT_AT and not (ambient.trials or ambient.checks)
                if is_counted and (name := names.get(args[_WEIGHT_AT[func]].data_ptr())):
                    by_weight[name] += args[0 if func is _LINEAR else _WEIGHT_AT[func] - 1].shape[:-1].numel()
                return func(*args, **(kwargs or {}))

        @wraps(step)
        def counted(*args):
            self._calls.append(not ambient.trials)
            with Counting():
                return step(*args)

        self._patch.enter_context(mock.patch.object(module, hook, counted))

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
