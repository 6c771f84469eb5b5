"""`predict` keeps the limit and packs, with the same outputs in the same order."""

import copy

import pytest
import torch

from lit_efficient import EfficientStrategy
from tests.support.memory import MIB
from tests.support.meters import matmul_flops, peak_bytes
from tests.support.models import encoded
from tests.support.same_run import tables, wide
from tests.support.stacks import llama
from tests.support.training import Task, loader_of, make_trainer


class Predicting(Task):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch)


def predict(module, *loaders, callback=None, **options):
    loaders = [loader_of(each) for each in loaders]
    trainer = make_trainer(*filter(None, [callback]), **options)
    return trainer.predict(copy.deepcopy(module), loaders if len(loaders) > 1 else loaders[0])


OUTPUTS = {
    "tensor": lambda task, batch: task.net(batch[0]),
    "tuple": lambda task, batch: (task.net(batch[0]).argmax(1), batch[1]),
    "records": lambda task, batch: {"scores": task.net(batch[0]).numpy(), "classes": batch[1].tolist()},
    "across rows": lambda task, batch: task.net(batch[0]).softmax(0),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_limit_holds(name):
    module, batches, found = Predicting(wide().net, OUTPUTS[name]), tables(2, 2048), []
    strategy = EfficientStrategy(memory_limit="3MiB")
    assert peak_bytes(lambda: found.extend(predict(module, batches, strategy=strategy))) <= 3 * MIB
    assert peak_bytes(lambda: torch.testing.assert_close(found, predict(module, batches))) > 8 * MIB


def test_a_module_with_only_forward_and_two_loaders():
    class Plain(Task):
        def forward(self, x):
            return self.net(x)

    module, loaders = Plain(wide().net, None), [[x for x, _ in tables(2, rows)] for rows in (1024, 7)]
    found = predict(module, *loaders, strategy=EfficientStrategy(memory_limit="3MiB"))
    torch.testing.assert_close(found, predict(module, *loaders))


def pooled(task, batch):
    mask = batch["attention_mask"][..., None]
    return (task.net(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize(
    ("step", "packs"), [(pooled, True), (lambda task, batch: task.net(**batch).last_hidden_state, False)]
)
def test_padding_goes_where_no_output_shows_it(step, packs):
    module, found = Predicting(llama().net.model, step), []
    batches = [encoded([3, 5, 40, 7] * 8, seed) for seed in range(6)]  # the first runs padded
    batches = [{name: batch[name] for name in ("input_ids", "attention_mask")} for batch in batches]
    ours = matmul_flops(lambda: found.extend(predict(module, batches, strategy="efficient")))
    plain = matmul_flops(lambda: torch.testing.assert_close(found, predict(module, batches)))
    assert (ours < 0.6 * plain) == packs
