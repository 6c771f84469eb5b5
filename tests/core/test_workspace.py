"""Pieces share the vocabulary-sized gradients instead of making their own."""

import pytest
import torch

from lit_efficient import ChunkedLoss, MicroBatching
from tests.support.meters import allocations
from tests.support.models import GPT, text_batch, token_loss
from tests.support.training import Task, assert_same_gradients, fit

CLASSES, WIDTH = 2**16, 16
BATCHES = [text_batch(seed=seed, vocabulary=CLASSES) for seed in range(2)]


def large(step=token_loss, tied=True):
    module = Task(GPT(vocabulary=CLASSES, width=WIDTH), step)
    if not tied:
        module.net.head.weight = torch.nn.Parameter(module.net.head.weight.clone())
    return module


@pytest.mark.parametrize("tied", [True, False])
def test_more_micro_batches_make_no_more_large_gradients(tied, accelerator):
    def count(size):
        sizes = allocations(
            lambda: records.append(
                fit(module, BATCHES, MicroBatching(size=size), ChunkedLoss(chunk_tokens=7), accelerator=accelerator)
            )
        )
        return int((sizes == CLASSES * WIDTH * 4).sum())

    module, records = large(tied=tied), []
    # Scratch is shared on the CPU only: an accelerator's allocator keeps freed blocks itself.
    assert count(1) == count(3) or accelerator != "cpu"
    assert_same_gradients(records[0], fit(module, BATCHES))


def test_a_hook_on_the_weight_still_sees_every_dense_gradient():
    class Hooked(Task):
        def on_train_start(self):
            self.net.head.weight.register_hook(lambda gradient: gradient * torch.linspace(0, 1, WIDTH))

    module = Hooked(large().net, token_loss)
    assert_same_gradients(fit(module, BATCHES, MicroBatching(size=2), ChunkedLoss()), fit(module, BATCHES))


def test_a_steps_own_autograd_call_adds_nothing():
    def looks_at_the_gradient(task, batch):
        loss = token_loss(task, batch)
        torch.autograd.grad(loss, task.net.head.weight, retain_graph=True)
        return loss

    module = large(looks_at_the_gradient)
    assert_same_gradients(fit(module, BATCHES, MicroBatching(size=2), ChunkedLoss()), fit(module, BATCHES))
