"""Each figure against an independent one."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from lit_efficient import (
    ActivationCheckpointing,
    ChunkedLoss,
    Compile,
    DataPreloading,
    EfficiencyMonitor,
    FlashAttention,
    LoRA,
    MicroBatching,
    MixtureOfExperts,
)
from lit_efficient.core import ambient
from lit_efficient.core.errors import SettingsError
from lit_efficient.monitor import hardware, timeline
from lit_efficient.monitor.counting import BatchCounter
from lit_efficient.monitor.history import History, Point
from tests.monitor.watched import flops_per_sample, watched
from tests.support import models
from tests.support.memory import peak_of_fit
from tests.support.training import Evaluated, Task, fit, loader_of, make_trainer


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test says so."""

    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

        def spend(self, seconds):
            self.now += seconds

    monkeypatch.setattr(timeline, "time", clock := Clock())
    return clock


class Manual(Task):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.step(self, batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize("way", ["plain", "manual", "in micro-batches"])
def test_time_goes_to_the_phase_that_spent_it(way, clock):
    def load(batch):
        clock.spend(80)
        return batch

    def step(task, batch):
        rows = len(batch[0]) * (not ambient.trials)
        clock.spend(0.5 * rows)
        loss = models.class_loss(task, batch)
        loss.register_hook(lambda _: clock.spend(1.0 * rows))
        return loss

    class Slow(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            clock.spend(3)

    class Busy(Callback):
        def on_train_batch_start(self, *_):
            clock.spend(2)

        def on_validation_batch_start(self, *_):
            clock.spend(1000)

    kind = Manual if way == "manual" else Evaluated
    module = kind(models.mlp().net, step, lambda weights: Slow(weights, 0.1))
    module.evaluate, module.validation_step = models.class_loss, lambda *_: None
    loader = DataLoader(models.table_batches(5), batch_size=None, collate_fn=load)
    micro_batches = [MicroBatching(size=5)] * (way == "in micro-batches")
    record = watched(module, loader, Busy(), *micro_batches, validation=models.table_batches(1), max_epochs=2)
    tally = record.summary.tally
    shares = [tally.share(phase) for phase in timeline.TRAINING_PHASES]
    assert shares == pytest.approx([0.8, 0.05, 0.1, 0.03, 0.02])
    assert record.metrics["data_wait_fraction"] == pytest.approx(0.8)
    assert record.metrics["samples_per_second"] == pytest.approx(0.1)
    assert record.summary.validation_seconds == pytest.approx(2000)


def llama(attention="sdpa"):
    import transformers as hf

    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=2048, num_hidden_layers=2, use_cache=False, attn_implementation=attention, **sizes
    )
    return Task(hf.LlamaForCausalLM(config), models.own_loss, models.adamw)


def full_rows(count=3, rows=4, length=96):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(2048, (count, rows, length))]


WAYS = {
    "plain": list,
    "eager attention": list,
    "recomputed": lambda: [ActivationCheckpointing(policy="full")],
    "in micro-batches, chunked": lambda: [MicroBatching(size=2), ChunkedLoss()],
    "compiled": lambda: [Compile(backend="aot_eager")],
    "all at once": lambda: [
        MicroBatching(),
        ChunkedLoss(),
        ActivationCheckpointing(),
        FlashAttention(),
        DataPreloading(),
    ],
}


@pytest.mark.parametrize("way", WAYS)
def test_counted_flops_are_a_llamas(way, accelerator):
    module = llama("eager" if way == "eager attention" else "sdpa")
    record = watched(module, full_rows(), *WAYS[way](), accelerator=accelerator)
    weights = sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Linear))
    assert flops_per_sample(record) == pytest.approx(96 * (6 * weights + 12 * 2 * 96 * 64), rel=0.01)


@pytest.mark.parametrize("strategy", ["auto", "efficient"])
def test_counted_flops_of_experts_are_those_that_a_token_meets(strategy, accelerator):
    module, experts, chosen = llama(), 4, 2
    mixture = MixtureOfExperts(experts=experts, top_k=chosen)
    record = watched(module, full_rows(), mixture, strategy=strategy, accelerator=accelerator)
    dense = sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Linear))
    weights = dense + 2 * ((chosen - 1) * 3 * 64 * 160 + 64 * experts)
    assert flops_per_sample(record) == pytest.approx(96 * (6 * weights + 12 * 2 * 96 * 64), rel=0.01)


def test_frozen_weights_cost_no_flops_for_their_gradients():
    module = llama()
    weights = sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Linear))
    record = watched(module, full_rows(), LoRA(rank=1))
    assert flops_per_sample(record) == pytest.approx(96 * (4 * weights + 12 * 2 * 96 * 64), rel=0.03)


@pytest.mark.parametrize(("listed", "used"), [(1.25e12, 1.25e12), (2.5e12, 1e12), (0.3e12, 1e12), (None, 1e12)])
def test_a_data_sheet_is_believed_only_near_what_the_device_does(listed, used, monkeypatch):
    monkeypatch.setattr(hardware.private, "peak_flops_of", lambda *_: listed)
    monkeypatch.setattr(hardware.timer, "seconds", lambda work, _: 2 * len(work()) ** 3 / 1e12)
    summary = watched(models.mlp(), models.table_batches(2), settings={"peak_flops": None}).summary
    assert summary.metrics["mfu"] == pytest.approx(summary.tally.flops / summary.tally.seconds / used)


def test_counted_flops_of_a_recurrent_layer(accelerator):
    module = Task(nn.LSTM(16, 32, batch_first=True), lambda task, batch: task.net(batch)[0].square().mean())
    record = watched(module, list(torch.randn(3, 4, 10, 16)), accelerator=accelerator)
    assert flops_per_sample(record) == pytest.approx(10 * 6 * 4 * 32 * (16 + 32), rel=0.15)


@pytest.mark.parametrize(
    "case",
    [
        "plain",
        "a long batch late",
        "accumulated",
        "in micro-batches",
        "a check late",
        "efficient",
        "large in validation",
    ],
)
def test_peak_memory_agrees_with_the_allocators_events(case):
    module, batches, options = llama(), full_rows(6), {"accumulate_grad_batches": 1 + (case == "accumulated")}
    if case == "a long batch late":
        batches[4:5] = full_rows(1, length=200)
    if case == "a check late":
        batches[4]["input_ids"][0, -4:] = 0  # the first that looks like padding
    if case == "efficient":
        options["strategy"] = "efficient"
    if case == "large in validation":
        module = Evaluated(module.net, models.own_loss, models.adamw, evaluate=models.own_loss)
        options["validation"] = full_rows(1, rows=32)

    def callbacks():
        return [MicroBatching(size=2)] * (case in ("in micro-batches", "a check late"))

    expected = peak_of_fit(module, batches, *callbacks(), **options)
    record = watched(module, batches, *callbacks(), **options)
    assert record.metrics["peak_memory_bytes"] == pytest.approx(expected, rel=0.05)
    weights, memory = sum(weight.nbytes for weight in module.parameters()), record.summary.memory
    assert [memory.weights, memory.gradients, memory.optimizer / 2] == pytest.approx([weights] * 3, rel=0.01)


@pytest.mark.gpu
def test_peak_memory_on_a_gpu_is_this_runs():
    earlier_peak = torch.empty(2**30, dtype=torch.uint8, device="cuda").nbytes + torch.cuda.memory_allocated()
    record = watched(llama(), full_rows(), accelerator="cuda", settings={"peak_flops": None})
    assert record.metrics["peak_memory_bytes"] == torch.cuda.max_memory_allocated() < earlier_peak
    assert 0 < record.metrics["mfu"] < 1


@pytest.mark.gpu
def test_steps_do_not_wait_for_the_gpu(monkeypatch):
    class Strict(Callback):
        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error")

        def on_train_batch_end(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("default")

    module = Task(nn.Linear(6, 4), lambda task, batch: task.net(batch[0]).square().mean())
    monitor = EfficiencyMonitor(report=False)
    try:
        make_trainer(monitor, Strict(), accelerator="cuda").fit(module, loader_of(models.table_batches(10)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(point.losses == 1 for point in monitor._summary.points)


def test_a_device_that_lags_behind_is_waited_for_only_at_the_end(monkeypatch):
    events, waits = [], []

    class Lagging(timeline.HostEvent):
        def record(self):
            super().record()
            self.number = len(events)
            events.append(self)

        def query(self):
            return bool(waits) or self.number < len(events) - 25

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, end):
            assert end.query()
            return super().elapsed_time(end)

    monkeypatch.setattr(timeline, "new_event", lambda _: Lagging())
    record = watched(models.mlp(), models.table_batches(12))
    assert waits == events[-1:]
    assert len(record.summary.points) == 12


@settings(max_examples=30)
@given(st.lists(st.integers(2, 20), min_size=2, max_size=6), st.booleans(), st.booleans())
def test_real_tokens_are_those_that_are_not_padding(lengths, has_mask, left):
    batch = models.encoded([*lengths, 24], left=left)
    size = BatchCounter(nn.Embedding(2, 2)).count(batch if has_mask else (batch["input_ids"], batch["labels"]), None)
    assert (size.samples, size.cells) == (len(lengths) + 1, 24 * (len(lengths) + 1))
    assert size.tokens == pytest.approx(sum(lengths) + 24)


def test_all_metrics_are_logged_at_the_trainers_interval(accelerator):
    settings = {"price_per_hour": 3600, "peak_flops": None}
    record = watched(
        models.gpt(), models.text_batches(8), settings=settings, log_every_n_steps=4, accelerator=accelerator
    )
    assert len(record.rows) == 3 or accelerator == "cuda"
    metrics, real = record.metrics, sum(models.LENGTHS)
    assert metrics["padding_fraction"] == pytest.approx(1 - real / (8 * 24))
    assert metrics["tokens_per_second"] == pytest.approx(metrics["samples_per_second"] * real / 8)
    assert metrics["cost"] == record.summary.seconds * 3600 / 3600 > record.rows[0]["cost"]
    assert 0 < metrics["mfu"] < 1
    assert record.trainer.callback_metrics["efficiency/peak_memory_bytes"] == metrics["peak_memory_bytes"]


def test_what_does_not_apply_is_left_out():
    @dataclass
    class Graphs:
        num_graphs: int = 7

    module = models.mlp(lambda task, _: models.class_loss(task, models.table_batch()))
    record = watched(module, [Graphs()] * 3)
    assert record.metrics.keys() == {"samples_per_second", "data_wait_fraction", "mfu", "peak_memory_bytes"}
    assert record.summary.tally.samples == 7


@pytest.mark.parametrize("strategy", ["auto", "efficient"])
def test_training_is_unchanged_to_the_bit(strategy):
    options = {"strategy": strategy, "deterministic": True, "accumulate_grad_batches": 2}
    module, batches = models.gpt(dropout=0.1), models.text_batches(6)
    try:
        plain, record = fit(module, batches, **options), watched(module, batches, **options)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(record.weights, plain.weights)
    assert vars(record.module).keys() == vars(plain.module).keys()
    assert pickle.loads(pickle.dumps(copy.deepcopy(record.module)))


def test_the_loss_is_not_divided_by_the_accumulation():
    module = models.mlp(lambda task, batch: 2 + 0 * models.class_loss(task, batch))
    assert {
        each.loss for each in watched(module, models.table_batches(4), accumulate_grad_batches=4).summary.points
    } == {2}


def test_a_reused_monitor_starts_afresh():
    monitor = EfficiencyMonitor(report=False)
    fit(models.gpt(), models.text_batches(5), monitor)
    fit(models.mlp(), models.table_batches(1), monitor)
    assert "tokens_per_second" not in monitor._summary.metrics
    assert len(monitor._summary.points) == 1


def test_the_history_of_100_000_steps_is_small_and_loses_nothing():
    history = History()
    for step in range(100_000):
        history.add(Point(end=step, batches=1, samples=3))
    assert len(history.points) <= 400
    assert (sum(point.samples for point in history.points), history.points[-1].end) == (300_000, 99_999)


@pytest.mark.parametrize(
    "setting", [{"price_per_hour": -1}, {"price_per_hour": "$2"}, {"peak_flops": 989}, {"report": "page.html"}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(SettingsError, match=next(iter(setting))):
        EfficiencyMonitor(**setting)
