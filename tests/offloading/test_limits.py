"""The one line trains a model whose weights alone pass the limit."""

import gc
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from lit_efficient import EfficientStrategy, MemoryLimitError, NoEffectWarning, Offloading, SettingsError
from tests.offloading.models import UNet, assert_same_run, denoising, llama, on_gpu, task_of, texts, vit
from tests.support.models import mlp, table_batches, transformer_batch
from tests.support.training import error, fit, make_trainer

JOBS = {
    "llama": lambda: (task_of(llama(16, 128)), texts()),
    "vit": lambda: (task_of(vit()), [transformer_batch("vit", seed) for seed in range(3)]),
    "unet": lambda: (task_of(UNet(), denoising), list(torch.randn(3, 2, 3, 4, 4))),
}


def size_of(module):
    return sum(each.nbytes for each in module.parameters())


def within(share, module, **settings):
    """What earlier tests have left on the device counts toward the limit."""
    gc.collect()
    return EfficientStrategy(memory_limit=int(torch.cuda.memory_allocated() + share * size_of(module)), **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("name", JOBS)
def test_the_one_line_trains_in_three_fifths_of_the_weights(name, caplog):
    module, batches = JOBS[name]()
    options = {"gradient_clip_val": 0.1, "validation": batches[:1]}
    expected, _ = on_gpu(module, batches, **options)
    found, places = on_gpu(module, batches, strategy=within(0.6, module), **options)
    assert_same_run(found, expected)
    assert places.peak <= 0.6 * size_of(module)
    assert found.calls == len(batches)
    assert "of host memory; each step moves up to" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_resumes_with_and_without_it(first, second, tmp_path):
    module, batches, path = task_of(llama(12, 128)), texts(2), tmp_path / "saved.ckpt"
    expected, _ = on_gpu(module, batches, max_epochs=2)
    on_gpu(module, batches, strategy=within(0.6, module) if first else "auto")[0].trainer.save_checkpoint(path)
    assert path.stat().st_size < 3.2 * size_of(module)
    strategy = within(0.6, module) if second else "auto"
    found, places = on_gpu(module, batches, strategy=strategy, max_epochs=2, ckpt_path=path)
    assert error(found.weights, expected.weights) < 1e-6
    assert (places.peak <= 0.6 * size_of(module)) == second


@pytest.mark.gpu
def test_only_as_many_layers_go_as_the_limit_needs(tmp_path):
    module = task_of(llama(16, 128))
    offloaded = {}
    for share in (6, 3.6):
        _, places = on_gpu(module, texts(2), strategy=within(share, module), logger=CSVLogger(tmp_path, version=share))
        offloaded[share] = {name.split(".")[3] for name in places.on_host}
    assert not offloaded[6]
    assert 2 <= len(offloaded[3.6]) <= 6
    plans = [yaml.safe_load(each.read_text()) for each in sorted(tmp_path.rglob("plan.yaml"))]
    assert ["Offloading" in str(each) for each in plans] == [True, False]


def distilling(task, batch):
    with torch.no_grad():
        targets = task.teacher(**batch).logits
    return (task.net(**batch).logits - targets).square().mean()


@pytest.mark.gpu
def test_a_frozen_teacher_goes_first():
    module = task_of(llama(2, 64), distilling, teacher=llama(16, 128).requires_grad_(False))
    found, places = on_gpu(module, texts(2), strategy=within(0.8, module))
    assert_same_run(found, on_gpu(module, texts(2))[0])
    assert {name.partition(".")[0] for name in places.on_host} == {"teacher"}


@pytest.mark.gpu
def test_layers_that_are_unfrozen_in_mid_run_are_offloaded_then(caplog):
    class Unfreezes(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            module.net.model.layers.requires_grad_(index >= 2)

    module = task_of(llama(16, 128), optimizer=lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-4))
    module.net.model.layers.requires_grad_(False)
    found, places = on_gpu(module, texts(4), Unfreezes(), strategy=within(2, module))
    assert_same_run(found, on_gpu(module, texts(4), Unfreezes())[0])
    assert places.peak <= 2 * size_of(module)
    assert "layers are now offloaded" in caplog.text


@pytest.mark.gpu
def test_an_allowed_lean_optimizer_comes_first():
    module = task_of(llama(16, 128))
    found, places = on_gpu(module, texts(2), strategy=within(3.4, module, allow="lean_optimizer"))
    assert not places.on_host
    assert type(found.trainer.optimizers[0]) is not torch.optim.AdamW


@pytest.mark.gpu
def test_prediction_needs_no_room_for_the_weights_either():
    module, batches = task_of(llama(16, 128)), texts(2)
    module.predict_step = lambda batch, batch_idx: module.net(**batch).loss
    expected = make_trainer(accelerator="gpu").predict(module, iter(batches))
    found = make_trainer(accelerator="gpu", strategy=within(0.4, module)).predict(module, iter(batches))
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
def test_a_host_without_the_memory_is_an_error_at_once(monkeypatch):
    module = task_of(llama(16, 128))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=size_of(module), total=2**40))
    with pytest.raises(MemoryLimitError, match=r"host lacks the memory to offload it: .* need [\d.]+ MiB there"):
        on_gpu(module, texts(), strategy=within(0.6, module))


@pytest.mark.gpu
def test_if_it_is_excluded_the_error_names_it():
    module = task_of(llama(16, 128))
    with pytest.raises(MemoryLimitError, match="`Offloading`"):
        on_gpu(module, texts(), strategy=within(2, module, exclude="Offloading"))


def test_on_a_cpu_there_is_nothing_to_offload_to(caplog):
    module = mlp()
    found = fit(module, table_batches(), Offloading(fraction=1))
    assert error(found.weights, fit(module, table_batches()).weights) == 0
    assert [each.category for each in found.warnings].count(NoEffectWarning) == 1
    assert "the model is on cpu, so there is nothing to offload to" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"fraction": 2}, "from 0 to 1"), ({"fraction": "all"}, "or 'auto'"), ({"targets": "Sequentail"}, "Did you mean")],
)
def test_wrong_settings(settings, message):
    with pytest.raises(SettingsError, match=message):
        fit(mlp(), table_batches(), Offloading(**settings))
