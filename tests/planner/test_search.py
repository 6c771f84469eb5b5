"""The plan is the faster one. Steps sleep on a clock of their own, so that no outcome hangs on the machine's speed."""

import re

import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lit_efficient import ActivationCheckpointing
from lit_efficient.planner import permissions
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.attention import router
from lit_efficient.techniques.precision import plugin
from lit_efficient.techniques.precision.hardware import Hardware
from tests.planner.planning import Clock, Slow, StopAfter, planned, rows_of, setup_of, turns
from tests.support.models import GPT, class_loss, mlp, table_batch, table_batches, text_batch
from tests.support.stacks import Residual, decoder, stack
from tests.support.training import Task, assert_same_gradients, fit

LONG = {"steps": 2000, "exclude": ["Compile"]}
NAP = 0.06


def attending(seconds, dropout=0.0):
    return Task(GPT(dropout=dropout), Slow(seconds))


@pytest.mark.parametrize("is_faster", [True, False])
def test_attention_is_used_only_if_real_steps_are_faster_with_it(is_faster, caplog):
    module, batches = attending(lambda *_: NAP * (1 + (bool(router.active) != is_faster))), turns(text_batch([16] * 4))
    record = planned(module, batches, **LONG)
    assert setup_of(record).attention == is_faster
    assert record.calls == len(batches)
    assert ("FlashAttention: 2.00× as fast on real steps" in caplog.text) == is_faster
    assert_same_gradients(record, fit(module, batches), 1e-4)
    assert not router.active


@pytest.mark.gpu
def test_on_a_gpu_attention_with_dropout_is_fused_by_rule():
    module = attending(lambda *_: NAP, dropout=0.1)
    assert setup_of(planned(module, turns(text_batch([16] * 4), 6), accelerator="cuda", **LONG)).attention


@pytest.mark.parametrize("is_faster", [True, False])
def test_the_chunked_loss_stays_only_if_it_is_not_slower(is_faster):
    def step(task, batch):
        logits = task.net(batch[0])
        Clock.sleep(NAP * (1 + ((type(logits) is torch.Tensor) == is_faster)))
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())

    batches = turns(text_batch([64] * 8, vocabulary=8200), 9)
    assert (
        setup_of(planned(Task(GPT(8200), step), batches, steps=2000, exclude=["Compile", "FlashAttention"])).chunked
        == is_faster
    )


def test_a_machine_that_slows_down_in_a_comparison_does_not_decide_it():
    module = attending(lambda task, batch: NAP * (4 if task.global_step > 4 else 1) * (1 if router.active else 1.5))
    assert setup_of(planned(module, turns(text_batch([16] * 4)), **LONG)).attention


def test_a_step_that_compiles_is_not_timed(caplog):
    def slow_compiler(graph, _):
        Clock.sleep(100 * NAP)
        return graph

    compiled, was_fused = torch.compile(lambda x, flag: x + flag, backend=slow_compiler, dynamic=False), set()

    def seconds(task, batch):
        """The code compiles again at the first step without fused attention, after one with it."""
        was_fused.add(bool(router.active))
        compiled(torch.ones(1), len(was_fused) > 1 and not router.active)
        return NAP / (1.5 if router.active else 1)

    planned(attending(seconds), turns(text_batch([16] * 4)), **LONG)
    assert "FlashAttention: 1.50× as fast on real steps" in caplog.text


def test_timing_has_no_say_in_the_random_draws():
    batches, runs = turns(text_batch([16] * 4)), []
    for is_faster in (True, False):
        torch.manual_seed(0)
        module = attending(lambda *_, own=is_faster: NAP * (1 + (bool(router.active) != own)), dropout=0.2)
        runs.append(planned(module, batches, **LONG).weights)
    assert torch.equal(*runs)


def test_with_nothing_to_win_the_plan_is_plain(caplog):
    record = planned(mlp(), turns(table_batch()), steps=1_000_000, exclude=["Compile"])
    assert setup_of(record) == Switches()
    assert re.search("plan +plain steps", caplog.text)


@pytest.fixture
def _with_bf16(monkeypatch):
    for user in (permissions, plugin):
        monkeypatch.setattr(user, "inspect_hardware", lambda device: Hardware("it", "bf16-mixed", "says so"))


def autocasting(seconds_on, seconds_off):
    def step(task, batch):
        task.was_mixed = torch.is_autocast_enabled(task.device.type)
        Clock.sleep(seconds_on if task.was_mixed else seconds_off)
        return class_loss(task, batch)

    return mlp(step)


@pytest.mark.usefixtures("_with_bf16")
def test_mixed_precision_is_used_only_if_it_is_allowed(accelerator):
    module, options = autocasting(NAP / 2, NAP), LONG | {"accelerator": accelerator}
    assert not planned(module, turns(table_batch()), **options).module.was_mixed
    record = planned(module, turns(table_batch()), allow=["mixed_precision"], **options)
    assert record.module.was_mixed
    assert record.trainer.precision == "32-true"  # again, after the run
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.usefixtures("_with_bf16")
def test_mixed_precision_is_left_out_if_it_is_slower_or_the_precision_is_set(caplog):
    record = planned(autocasting(NAP, NAP / 4), turns(table_batch()), allow=["mixed_precision"], **LONG)
    assert not record.module.was_mixed
    assert not setup_of(record).mixed
    record = planned(mlp(), table_batches(), allow=["mixed_precision"], precision="64-true")
    assert not setup_of(record).mixed
    assert "the precision is set by hand" in caplog.text


class SlowUnlessCompiled(Residual):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            Clock.sleep(NAP / 3)
        return super().forward(x)


def test_compile_is_used_only_on_a_run_long_enough(caplog, accelerator):
    module, batches = stack(SlowUnlessCompiled), turns(table_batch(), 28)
    assert not setup_of(planned(module, batches, steps=1000, accelerator=accelerator)).compiled
    assert "too short to win back" in caplog.text
    record = planned(module, batches, steps=1_000_000, accelerator=accelerator)
    assert setup_of(record).compiled
    assert re.search(r"Compile: [\d.]+× as fast on real steps", caplog.text)
    assert_same_gradients(record, fit(module, batches), 1e-4 if accelerator == "cpu" else 1e-2)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(turns(table_batch()))


@pytest.mark.parametrize(
    ("length", "reason"), [({}, "length is unknown"), ({"max_epochs": -1, "max_time": {"minutes": 9}}, "too short")]
)
def test_a_stream_or_a_run_by_the_clock_is_not_taken_for_endless(length, reason, caplog, tmp_path):
    loader, logger = DataLoader(Stream(), batch_size=None), CSVLogger(tmp_path, name="", version="")
    planned(stack(), loader, StopAfter(18), logger=logger, **length)
    assert re.search(f"Compile: not tried: .*{reason}", caplog.text)
    assert "DataPreloading" not in (tmp_path / "plan.yaml").read_text()  # it would warn that it has no effect


def test_a_resume_on_the_same_hardware_reuses_the_plan(tmp_path, caplog):
    module, batches = attending(lambda *_: NAP * (2 - bool(router.active))), turns(text_batch([16] * 4))
    first = planned(module, batches, **LONG)
    assert setup_of(first).attention
    first.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert setup_of(planned(module, batches[:2], ckpt_path=path, **LONG)) == setup_of(first)
    assert re.search("plan +FlashAttention.*: from the checkpoint", caplog.text)


def test_the_plan_is_saved_with_the_logs_beside_any_other(tmp_path):
    for _ in range(2):
        logger = CSVLogger(tmp_path, name="", version="run")
        options = {"memory_limit": "1.3MiB", "exclude": ["ChunkedLoss", "FlashAttention"], "logger": logger}
        planned(decoder(width=32), rows_of(128, 1, 2), ActivationCheckpointing(policy="full"), **options)
    first, second = (yaml.safe_load((tmp_path / "run" / name).read_text()) for name in ("plan.yaml", "plan-1.yaml"))
    assert first == second
    entries = {each["class_path"].split(".")[1]: each.get("init_args") for each in first["trainer"]["callbacks+"]}
    listed = {"policy": "full", "fraction": 1.0, "blocks": None, "offload": False}
    assert entries["ActivationCheckpointing"] == listed | {"memory_limit": "1.3MiB"}


def test_lazy_layers():
    def run(**options):
        torch.manual_seed(0)
        module = mlp()
        module.net = nn.Sequential(nn.LazyLinear(12), nn.Linear(12, 4))
        return fit(module, table_batches(3), **options)

    assert_same_gradients(run(strategy="efficient"), run())
