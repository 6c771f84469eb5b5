"""The plan is the faster one. Steps sleep on a clock of their own, so that no outcome hangs on the machine's speed."""

import re
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lit_efficient import MicroBatching
from lit_efficient.planner import permissions, search
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.attention import router
from lit_efficient.techniques.precision import plugin
from lit_efficient.techniques.precision.hardware import Hardware
from tests.planner.planning import Clock, Slow, StopAfter, deep, planned, rows_of, setup_of
from tests.support.models import class_loss, mlp, table_batches, text_batch
from tests.support.stacks import Residual, decoder, stack
from tests.support.training import Notes, assert_same_gradients, fit

LONG = {"steps": 2000, "exclude": ["Compile"]}
NAP = 0.06


def test_checkpointing_is_used_when_the_larger_micro_batches_are_faster():
    module, batches = deep(Slow(lambda *_: 2 * NAP)), rows_of(128, count=1, rows=2)
    others = ["ChunkedLoss", "Compile", "FlashAttention"]
    short, long = (planned(module, batches, memory_limit="4MiB", exclude=others, steps=each) for each in (None, 20_000))
    assert not setup_of(short).fraction
    assert setup_of(long).fraction > 0
    assert len(long.micro_batches[0]) < len(short.micro_batches[0])
    assert_same_gradients(long, fit(module, batches))


@pytest.mark.parametrize("is_faster", [True, False])
def test_attention_and_the_chunked_loss_are_used_only_if_they_are_faster(is_faster, accelerator):
    def seconds(task, batch):
        return NAP * ((bool(router.active) != is_faster) + (("forward" in vars(task.net[-1])) != is_faster))

    module, batches = decoder(step=Slow(seconds)), [text_batch([16] * 4)]
    record = planned(module, batches, accelerator=accelerator, steps=20_000, exclude=["Compile"])
    assert setup_of(record) == Switches(attention=is_faster, chunked=is_faster)
    assert_same_gradients(record, fit(module, batches), 1e-5 if accelerator == "cpu" else 1e-3)
    assert not router.active


class Quadratic(Residual):
    """On three axes, torch keeps every score."""

    def forward(self, x):
        bounded = x.tanh()
        return super().forward(x + F.scaled_dot_product_attention(bounded, bounded, bounded, is_causal=True))


@pytest.mark.parametrize("is_faster", [True, False])
def test_attention_that_was_added_to_fit_gives_way_to_checkpointing_if_that_is_faster(is_faster):
    module, batches = decoder(step=Slow(lambda *_: NAP * (1 + (bool(router.active) != is_faster)))), rows_of(256, 1, 1)
    module.net[1] = nn.Sequential(*(Quadratic(16) for _ in range(8)))
    options = {"memory_limit": "2MiB", "exclude": ["ChunkedLoss", "Compile"]}
    assert setup_of(planned(module, batches, **options)) == Switches(attention=True)
    record = planned(module, batches, steps=20_000, **options)
    assert (setup_of(record).attention, bool(setup_of(record).fraction)) == (is_faster, not is_faster)
    assert_same_gradients(record, fit(module, batches))


def test_candidates_are_listed_at_their_speed_side_by_side(monkeypatch):
    """The machine gets four times slower between two comparisons."""
    seen, fastest = UserDict(), search.Search.fastest

    def seconds(task, batch):
        is_chunked = "forward" in vars(task.net[-1])
        seen["slow"] = seen.get("slow") or (seen.get("attention") and not is_chunked)
        seen["attention"] = seen.get("attention") or bool(router.active)
        return NAP * (4 if seen["slow"] else 1) * (1 if is_chunked else 1.5)

    monkeypatch.setattr(search.Search, "fastest", lambda self, *args: fastest(seen.setdefault("search", self), *args))
    planned(decoder(step=Slow(seconds)), [text_batch([16] * 4)], steps=20_000, exclude=["Compile"])
    times = {setup: each.seconds for setup, each in seen["search"].candidates.items()}
    assert times[Switches()] / times[Switches(chunked=True)] == pytest.approx(1.5, rel=0.01)


def test_with_nothing_to_win_the_plan_is_plain(caplog):
    record = planned(mlp(), table_batches(), steps=1_000_000, exclude=["Compile"])
    assert len(record.micro_batches[0]) == 1
    assert re.search("plan +plain steps", caplog.text)


@pytest.mark.parametrize(("steps", "most"), [(10, 1), (100, 4), (400, 33)])
def test_planning_takes_three_steps_and_a_tenth_of_a_longer_run(steps, most):
    """Counted in rows, which is what this step's time goes by."""
    seen = Notes()
    step = Slow(lambda task, batch: seen.append(len(batch[0])) or 0.004 * len(batch[0]))
    step.__deepcopy__ = lambda memo: step
    planned(decoder(step=step), [text_batch([16] * 32)], steps=steps)
    assert 0 < sum(seen) / 32 - 1 <= most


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
def test_mixed_precision_is_only_suggested_until_it_is_allowed(caplog, accelerator):
    module, options = autocasting(NAP / 2, NAP), LONG | {"accelerator": accelerator}
    assert not planned(module, table_batches(), **options).module.was_mixed
    assert re.search(r"allow: \[mixed_precision\] +would run \d.\d× as fast", caplog.text)
    record = planned(module, table_batches(), allow=["mixed_precision"], **options)
    assert record.module.was_mixed
    assert record.trainer.precision == "32-true"  # again, after the run
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.usefixtures("_with_bf16")
def test_mixed_precision_is_left_out_if_it_is_slower_or_the_precision_is_set(caplog):
    module = autocasting(NAP, NAP / 4)
    record = planned(module, table_batches(), allow=["mixed_precision"], **LONG)
    assert_same_gradients(record, fit(module, table_batches()))
    record = planned(mlp(), table_batches(), allow=["mixed_precision"], precision="64-true")
    assert not setup_of(record).mixed
    assert "the precision is set by hand" in caplog.text


class SlowUnlessCompiled(Residual):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            Clock.sleep(NAP / 3)
        return super().forward(x)


def test_compile_is_used_only_on_a_run_long_enough(caplog, accelerator):
    module, batches = stack(SlowUnlessCompiled), table_batches()
    assert not setup_of(planned(module, batches, steps=1000, accelerator=accelerator)).compiled
    assert "too short to win back" in caplog.text
    record = planned(module, batches, steps=1_000_000, accelerator=accelerator)
    assert setup_of(record).compiled
    assert re.search(r"Compile +3 × SlowUnlessCompiled.*inductor: 1 graph", caplog.text)
    assert_same_gradients(record, fit(module, batches), 1e-5 if accelerator == "cpu" else 1e-3)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(table_batches())


@pytest.mark.parametrize(
    ("length", "reason"), [({}, "length is unknown"), ({"max_epochs": -1, "max_time": {"minutes": 9}}, "too short")]
)
def test_a_stream_or_a_run_by_the_clock_is_not_taken_for_endless(length, reason, caplog, tmp_path):
    loader, logger = DataLoader(Stream(), batch_size=None), CSVLogger(tmp_path, name="", version="")
    planned(stack(), loader, StopAfter(2), logger=logger, **length)
    assert re.search(f"Compile +not tried: .*{reason}", caplog.text)
    plan = (tmp_path / "plan.yaml").read_text()
    assert "DataPreloading" not in plan  # it would warn that it has no effect
    assert "size:" not in plan  # later batches may be larger


def test_a_resume_on_the_same_hardware_reuses_the_plan(tmp_path, caplog, monkeypatch):
    module, batches = decoder(step=Slow(lambda *_: NAP * (not router.active))), [text_batch([16] * 4)]
    first = planned(module, batches, **LONG)
    assert setup_of(first).attention
    first.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert not setup_of(planned(module, batches, ckpt_path=path, max_epochs=3, memory_limit="1GiB")).attention
    monkeypatch.setattr(search.Search, "fastest", None)
    assert setup_of(planned(module, batches, ckpt_path=path, **LONG)) == setup_of(first)
    assert re.search("plan +FlashAttention.*: from the checkpoint", caplog.text)


def test_the_plan_is_saved_with_the_logs_beside_any_other(tmp_path):
    for _ in range(2):
        logger = CSVLogger(tmp_path, name="", version="run")
        options = {"memory_limit": "1.3MiB", "exclude": ["ChunkedLoss", "FlashAttention"], "logger": logger}
        planned(decoder(width=32), rows_of(256, 1, 2), MicroBatching(size=1, weight_by="tokens"), **options)
    first, second = (yaml.safe_load((tmp_path / "run" / name).read_text()) for name in ("plan.yaml", "plan-1.yaml"))
    assert first == second
    entries = {each["class_path"].split(".")[1]: each.get("init_args") for each in first["trainer"]["callbacks+"]}
    assert entries["MicroBatching"] == {"size": 1, "weight_by": "tokens", "memory_limit": "1.3MiB"}
    assert entries["ActivationCheckpointing"]["fraction"] > 0


def test_lazy_layers_are_planned_once_they_exist(caplog):
    def run(**options):
        torch.manual_seed(0)
        module = mlp()
        module.net = nn.Sequential(nn.LazyLinear(12), nn.Linear(12, 4))
        return fit(module, table_batches(3), **options)

    assert_same_gradients(record := run(strategy="efficient"), run())
    assert setup_of(record) == Switches(chunked=True)
