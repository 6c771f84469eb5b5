"""Float8Precision multiplies in float8 where it can, and changes nothing that is stored."""

import copy
from itertools import pairwise

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lit_efficient import ActivationCheckpointing, ChunkedLoss, Compile, Float8Precision, MicroBatching
from lit_efficient.core.errors import SettingsError
from tests.support.models import class_loss, encoded, mlp, table_batches, transformer
from tests.support.training import Evaluated, Task, error, fit


@pytest.fixture
def fit_float8(accelerator):
    """Emulated on the CPU, and for real on a GPU."""

    def run(module, batches, *callbacks, **settings):
        plugins = Float8Precision(emulate=accelerator == "cpu")
        return fit(module, batches, *callbacks, plugins=plugins, accelerator=accelerator, **settings)

    return run


def stack():
    sizes = [6, 32, 64, 40, 32, 16]
    return nn.Sequential(*(part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU(inplace=True))))[:-1]


@pytest.mark.parametrize("rows", [1, 7, 16, 33])
def test_any_number_of_rows_gives_nearly_the_plain_gradient(rows, fit_float8, caplog):
    module, batches = Task(stack(), class_loss), table_batches(1, rows)
    assert error(fit_float8(module, batches).gradients[0], fit(module, batches).gradients[0]) < 0.1
    assert "1 of 5 in" in caplog.text
    assert "3: sizes are not multiples of 16; 1: the head" in caplog.text


def test_the_products_are_in_float8(fit_float8):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        fit_float8(Task(stack(), class_loss), table_batches(1))
    assert any("Float8" in str(event.dtypes()) for event in profiler.profiler.kineto_results.events())


@pytest.mark.parametrize("compiled", [False, True])
def test_with_the_other_techniques_on_a_llama(compiled, fit_float8, caplog, accelerator):
    module, batches = transformer("llama"), [encoded()]
    callbacks = [MicroBatching(size=4), ChunkedLoss(), ActivationCheckpointing()]
    callbacks += [Compile(backend="aot_eager" if accelerator == "cpu" else "inductor")] * compiled
    record = fit_float8(module, batches, *callbacks)
    rounded = error(fit(module, batches, precision="bf16-mixed").gradients[0], fit(module, batches).gradients[0])
    assert rounded < error(record.gradients[0], fit(module, batches).gradients[0]) < 0.1
    assert len(record.micro_batches[0]) > 1
    assert "10 of 15 in" in caplog.text
    assert not record.no_effect


def test_checkpoints_validation_and_copies_are_plain(fit_float8, tmp_path, accelerator):
    outputs, copies = [], []

    class Copies(Callback):
        def on_train_end(self, trainer, module):
            copies.append(copy.deepcopy(module.net))

    module = Evaluated(stack(), class_loss, evaluate=lambda task, batch: outputs.append(task.net(batch[0])))
    record = fit_float8(module, table_batches(), Copies(), validation=table_batches(1))
    record.trainer.save_checkpoint(tmp_path / "a.ckpt")
    module.load_state_dict(torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"])
    with torch.autocast(accelerator, torch.bfloat16):
        for net in (module.net, record.module.net, copies[0]):
            assert torch.equal(net.to(accelerator)(table_batches(1)[0][0].to(accelerator)), outputs[0])
    assert not any("forward" in vars(layer) for layer in record.module.net)


def test_it_refuses_hardware_without_float8():
    with pytest.raises(SettingsError, match=r"this CPU has none.*emulate: true"):
        fit(mlp(), table_batches(), plugins=Float8Precision())


def test_it_warns_when_no_layer_qualifies():
    assert (
        "no linear layer qualifies" in fit(mlp(), table_batches(), plugins=Float8Precision(emulate=True)).no_effect[0]
    )
