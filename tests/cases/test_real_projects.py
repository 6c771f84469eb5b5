"""What real projects do around their step. ``make projects`` runs four such projects themselves."""

import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

import lit_efficient
from tests.cases import models
from tests.cases.runs import MIB, Products, Stepping, run, same_as_plain


class Configured(Stepping):
    def setting(self, name):
        return self.__dict__.get(name, 1.0)


def test_a_method_that_reads_the_modules_dict_leaves_batch_norm_alone():
    def step(module, batch):
        return module.setting("scale") * models.class_loss(module, batch)

    def make():
        return Configured(models.classifier(partial(nn.BatchNorm1d, 256)), step, scale=0.5)

    found, _ = same_as_plain(make, models.tables(rows=32))
    assert found.module.net[1].middle.num_batches_tracked == 4


def test_a_trained_models_large_logits_are_still_chunked():
    """As in SmolLM2, all of a token's logits share a large part, which cancels in the gradient and rounds."""

    def make():
        net = models.GPT(vocabulary=2**14)
        with torch.no_grad():
            net.head.weight.mul_(2).add_(6 * torch.randn(models.WIDTH))
        return Stepping(net, models.token_loss)

    products, batches = Products(1), models.texts(2, lengths=[64] * 10, vocabulary=2**14)
    plain = run(make, batches)
    found = run(make, batches, products, strategy="efficient")
    assert np.linalg.norm(found.gradients[0] - plain.gradients[0]) < 1e-3 * np.linalg.norm(plain.gradients[0])
    assert max(products.rows(2**14)) < 10 * 64


class Allocations(Callback):
    """The peak of Python's own objects in the last batch."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.is_last_batch:
            tracemalloc.start()

    def on_train_batch_end(self, trainer, *_):
        self.peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


@pytest.mark.parametrize("limit", [None, models.TABLE_LIMIT])
def test_a_million_entries_in_the_module_are_not_copied(limit):
    names, counts = list(range(10**6)), dict.fromkeys(range(10**6), 1)

    def step(module, batch):
        return module.counts[module.names[7]] * models.class_loss(module, batch)

    def make():
        return Stepping(models.classifier(), step, names=names, counts=counts)

    same_as_plain(make, models.tables(), limit=limit, added=[allocations := Allocations()])
    assert allocations.peak < 2 * MIB  # a copy of the list takes 8


class PythonCalls(Callback):
    """The file of each call into the package during one batch."""

    def __init__(self, batch_index):
        self.batch_index, self.files, self.package = batch_index, [], str(Path(lit_efficient.__file__).parent)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.batch_index:
            sys.setprofile(self.note)

    def on_train_batch_end(self, *_):
        sys.setprofile(None)

    def note(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(self.package):
            self.files.append(frame.f_code.co_filename.removeprefix(self.package))


def test_a_steady_packed_step_makes_few_calls():
    def make():
        return Stepping(models.llama(num_hidden_layers=12), models.own_loss)

    calls, products = PythonCalls(10), Products(11)
    run(make, models.texts(12), calls, products, strategy="efficient")
    assert max(products.rows(models.HIDDEN)) < models.POSITIONS / 2
    assert len(calls.files) <= 2500
