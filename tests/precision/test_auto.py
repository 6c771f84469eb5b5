"""AutoPrecision chooses by hardware, says why, and reports what goes wrong."""

import copy
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lit_efficient import ActivationCheckpointing, AutoPrecision, MicroBatching
from lit_efficient.techniques.precision import plugin
from lit_efficient.techniques.precision.hardware import Hardware, inspect_hardware
from tests.support.models import class_loss, gpt, mlp, table_batches, text_batch, text_batches
from tests.support.training import Evaluated, Task, assert_same_gradients, fit, loader_of, make_trainer


@pytest.fixture
def pretend(monkeypatch):
    def hardware(mode, **abilities):
        monkeypatch.setattr(plugin, "inspect_hardware", lambda device: Hardware("it", mode, "says so", **abilities))
        return AutoPrecision()

    return hardware


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ((6, 1), ("16-mixed", False)),
        ((7, 5), ("16-mixed", False)),
        ((8, 0), ("bf16-mixed", False)),
        ((8, 9), ("bf16-mixed", True)),
        ((12, 0), ("bf16-mixed", True)),
        ("gfx1030", ("16-mixed", False)),
        ("gfx942:sramecc+", ("bf16-mixed", True)),
    ],
)
def test_gpus(card, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=card))
    monkeypatch.setattr(torch.version, "hip", "7" if isinstance(card, str) else None)
    found = inspect_hardware(torch.device("cuda", 0))
    assert (found.mode, found.has_float8) == expected


@pytest.mark.parametrize(
    ("abilities", "mode", "reason"),
    [({"avx512_f": True}, "32-true", "has no bf16 instructions"), ({"amx_bf16": True}, "bf16-mixed", "has bf16")],
)
def test_cpus(abilities, mode, reason, monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: abilities)
    record = fit(module := mlp(), table_batches(), plugins=AutoPrecision())
    assert record.trainer.precision == mode
    assert torch.equal(record.weights, fit(module, table_batches(), precision=mode).weights)
    assert caplog.text.count(f"AutoPrecision: {mode}: this CPU {reason}") == 1


def test_bf16_instructions_do_not_count_with_onednn_off(monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    with torch.backends.mkldnn.flags(enabled=False):
        assert fit(mlp(), table_batches(), plugins=AutoPrecision()).trainer.precision == "32-true"
    assert "runs without oneDNN" in caplog.text


def test_the_real_hardware_trains_as_the_mode_that_it_names(accelerator):
    record = fit(module := gpt(), text_batches(), plugins=AutoPrecision(), accelerator=accelerator)
    stock = fit(module, text_batches(), precision=record.trainer.precision, accelerator=accelerator)
    assert_same_gradients(record, stock, 1e-2)


def test_fp16_has_a_scaler_whose_state_resumes(pretend, tmp_path):
    first = fit(module := mlp(), table_batches(), plugins=pretend("16-mixed"))
    assert torch.equal(first.weights, fit(module, table_batches(), plugins=MixedPrecision("16-mixed", "cpu")).weights)
    first.trainer.precision_plugin.scaler.update(512.0)
    first.trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    resumed = fit(module, table_batches(), plugins=pretend("16-mixed"), ckpt_path=path, max_epochs=2)
    assert resumed.trainer.precision_plugin.scaler.get_scale() == 512
    elsewhere = fit(module, table_batches(), plugins=pretend("bf16-mixed"), ckpt_path=path, max_epochs=2)
    assert elsewhere.trainer.global_step == 4


def test_rotary_angles_from_a_matrix_product_keep_all_bits(accelerator, monkeypatch):
    """TF32 would round positions above 2,048, in the forward pass or in a recomputation."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    monkeypatch.setattr(plugin, "inspect_hardware", lambda device: inspect_hardware(torch.device("cuda", 0)))
    seen = []

    def angles(*_):
        positions = torch.arange(4096.0, device=accelerator)[:, None].repeat(1, 8)
        with torch.autocast(accelerator, enabled=False):
            is_exact = torch.equal(positions @ torch.eye(8, device=accelerator), positions)
        seen.append((torch.get_float32_matmul_precision(), is_exact))

    def step(task, batch):
        angles()
        (loss := class_loss(task, batch)).register_hook(angles)
        return loss

    record = fit(mlp(step), table_batches(1), plugins=AutoPrecision(), accelerator=accelerator)
    assert record.trainer.precision == "bf16-mixed"
    assert seen == [("highest", True)] * 2


def test_with_techniques_there_is_one_table_and_micro_batches_stay_exact(pretend, caplog):
    split = fit(module := gpt(), text_batches(), MicroBatching(size=3), plugins=pretend("bf16-mixed"))
    assert len(re.findall("lit_efficient +what", caplog.text)) == 1
    assert "AutoPrecision" in caplog.text
    assert len(split.micro_batches[0]) > 1
    assert_same_gradients(split, fit(module, text_batches()), 3e-2)


def test_every_stage_uses_it_and_nothing_stays(pretend):
    seen = []
    module = Evaluated(mlp().net, class_loss, evaluate=lambda task, batch: seen.append(task.net(batch[0]).dtype))
    trainer = make_trainer(plugins=pretend("bf16-mixed"))
    for stage in (trainer.validate, trainer.fit, trainer.test):
        stage(module, loader_of(table_batches(1)))
    assert seen == [torch.bfloat16] * 2
    assert pickle.loads(pickle.dumps(trainer.precision_plugin)).precision == "bf16-mixed"
    assert type(copy.deepcopy(module)) is Evaluated


@pytest.mark.parametrize(("rows", "checkpointed", "costs"), [(2, False, True), (1024, False, False), (2, True, False)])
def test_it_says_when_the_copies_of_the_weights_cost_memory(rows, checkpointed, costs, pretend, caplog, accelerator):
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)) for _ in range(2)]
    module = Task(nn.Sequential(nn.Linear(6, 256), *blocks), class_loss)
    callbacks = [ActivationCheckpointing(policy="full")] * checkpointed
    fit(module, table_batches(1, rows), *callbacks, plugins=pretend("bf16-mixed"), accelerator=accelerator)
    assert ("16-bit copies of the weights take 512 KiB" in caplog.text) == ("costs memory" in caplog.text) == costs


def spoiled(value):
    batches = table_batches(4)
    batches[2][0][3, 1] = value
    return batches


@pytest.mark.parametrize(
    ("mode", "step", "batches", "message"),
    [
        ("32-true", class_loss, spoiled(torch.nan), "NaN at step 2. The likely cause is the data: batch[0] holds NaN"),
        ("32-true", lambda task, batch: task.net(batch[0]).sum() + batch[0].sum(), spoiled(torch.inf), "an infinity"),
        ("32-true", lambda task, batch: task.net(batch[0]).mul(0).log().sum(), table_batches(), "infinite at step 0"),
        ("16-mixed", lambda task, batch: (task.net(batch[0]) * 1e6).float().std(), table_batches(), "65,504"),
        (
            "32-true",
            lambda task, batch: 99 * F.mse_loss(task.net(batch[0]), batch[0][:, :4]),
            table_batches(40),
            "diverged",
        ),
    ],
)
def test_a_loss_that_is_not_finite_is_reported_once(mode, step, batches, message, pretend, accelerator):
    warned = fit(mlp(step), batches, plugins=pretend(mode), accelerator=accelerator).warned
    assert message in warned
    assert warned.count("The loss is") == 1


def test_a_batch_without_labels_is_named_but_a_micro_batch_without_is_fine(pretend, accelerator):
    settings = {"plugins": pretend("32-true"), "accelerator": accelerator}
    assert "every label in batch[1] is ignored" in fit(gpt(), [text_batch([4, 4], prompts=[4, 4])], **settings).warned
    batch = text_batch([4, 5, 6, 7], prompts=[4, 0, 0, 0])
    assert "The loss is" not in fit(gpt(), [batch] * 2, MicroBatching(size=1), **settings).warned


@pytest.mark.gpu
def test_watching_the_loss_never_waits_for_the_gpu():
    watch, loss = plugin.LossWatch(in_fp16=False), torch.full((), torch.nan, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.warns(UserWarning, match="NaN at step 7"):  # noqa: PT031
            watch.see(loss, None, 7)
            torch.cuda.set_sync_debug_mode("default")
            watch.look(wait=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
