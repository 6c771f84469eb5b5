"""``memory_limit`` holds, by a meter that shares no code with the library's."""

import re

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import BatchScaling, ChunkedLoss, EfficientStrategy, MemoryLimitError, MicroBatching
from lit_efficient.core import limits
from lit_efficient.core.errors import SettingsError
from tests.support import models
from tests.support.memory import MIB, Untrained, peak_of_fit
from tests.support.models import GPT, adamw, class_loss, ragged, table_batches, token_loss, wide_mlp
from tests.support.training import Task, assert_same_gradients, fit, sgd


def language_model(dropout=0.0, vocabulary=500, optimizer=adamw):
    return Task(GPT(vocabulary, 32, dropout, layers=2, positions=256), token_loss, optimizer)


def image_model():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return Task(nn.Sequential(*layers, nn.Linear(16, 4)), class_loss, adamw)


def image_batches(side=32, count=2):
    return [(torch.randn(64, 3, side, side), torch.randint(4, (64,))) for _ in range(count)]


def growing_batches():
    return [ragged(32, 0), ragged(32, 1), ragged(128, 2), ragged(32, 4)]


@pytest.mark.parametrize("mebibytes", [4, 12, 40])
@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["fused attention", "quadratic attention"])
def test_the_limit_holds_when_rows_four_times_longer_arrive(mebibytes, dropout):
    module, batches = language_model(dropout), growing_batches()
    assert peak_of_fit(module, batches[2:3]) > 40 * MIB
    peak = peak_of_fit(module, batches, MicroBatching(memory_limit=f"{mebibytes}MiB", trim_padding=False))
    assert peak <= mebibytes * MIB


@pytest.mark.parametrize(
    ("options", "callbacks"),
    [
        ({}, [MicroBatching(size=32, memory_limit=6 * MIB)]),
        ({"accumulate_grad_batches": 2}, [MicroBatching(memory_limit=6 * MIB), ChunkedLoss()]),
        ({"precision": "bf16-mixed"}, [MicroBatching(memory_limit=6 * MIB)]),
        ({"strategy": lambda: EfficientStrategy(memory_limit="6MiB", allow="inexact_split")}, []),
        ({"strategy": lambda: EfficientStrategy(memory_limit="6MiB")}, [MicroBatching(memory_limit="1GiB")]),
    ],
    ids=["size by hand", "accumulating", "bf16", "strategy", "the smallest wins"],
)
def test_the_limit_holds_with_other_settings(options, callbacks):
    options = {name: value() if callable(value) else value for name, value in options.items()}
    assert 3 * MIB < peak_of_fit(language_model(0.1), growing_batches(), *callbacks, **options) <= 6 * MIB


def test_the_limit_holds_for_larger_images_and_for_a_transformers_model():
    batches = [*image_batches(16), *image_batches(48)]
    assert peak_of_fit(image_model(), batches, MicroBatching(memory_limit="10MiB")) <= 10 * MIB
    llama = models.transformer("llama", vocabulary=2000)
    batches = [models.encoded([longest - row for row in range(24)]) for longest in (32, 128)]
    assert peak_of_fit(llama, batches, MicroBatching(memory_limit="4MiB")) <= 4 * MIB


def test_gradients_under_a_limit():
    module, batches = language_model(optimizer=sgd), growing_batches()
    assert_same_gradients(fit(module, batches, MicroBatching(memory_limit="4MiB")), fit(module, batches))


def test_free_memory_and_the_containers_limit_bound_the_micro_batches(tmp_path, monkeypatch):
    group = tmp_path / "job"
    group.mkdir()
    (tmp_path / "own").write_text("0::/job\n")
    files = {"memory.max": 100 * MIB, "memory.current": 96 * MIB, "memory.stat": f"inactive_file {4 * MIB}"}
    for name, text in files.items():
        (group / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    assert 3 * MIB < peak_of_fit(wide_mlp(), table_batches(rows=2048), MicroBatching()) < 8 * MIB
    assert peak_of_fit(wide_mlp(), table_batches(rows=2048), MicroBatching(memory_limit="4%")) <= 4 * MIB


class Unfreezes(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.net[:3].requires_grad_(batch_idx > 0)


class KeepsACopy(Callback):
    def on_fit_start(self, trainer, module):
        self.average = {"table": torch.zeros(MIB // 2)}


def with_a_large_buffer():
    module = wide_mlp()
    module.constant = nn.Buffer(torch.zeros(MIB))
    return module


def reads_the_loggers_name():
    module = wide_mlp()
    module.step = lambda task, batch: class_loss(task, batch) if task.logger.name == "memory" else 1 / 0
    return module


@pytest.mark.parametrize(
    ("build", "callbacks"),
    [(wide_mlp, [Unfreezes]), (wide_mlp, [KeepsACopy]), (with_a_large_buffer, []), (reads_the_loggers_name, [])],
    ids=["unfrozen layers", "a callback's tensors", "a constant buffer", "the logger"],
)
def test_the_limit_holds_with_what_else_a_run_does(build, callbacks):
    peak = peak_of_fit(
        build(), table_batches(3, rows=1024), MicroBatching(memory_limit="7MiB"), *(each() for each in callbacks)
    )
    assert peak <= 7 * MIB


def test_sparse_gradients_count_as_large_as_they_are():
    module = Task(nn.Embedding(20_000, 64, sparse=True), lambda task, batch: task.net(batch[0]).tanh().square().mean())
    batches = [(torch.randint(20_000, (128, 32)),)] * 2
    assert peak_of_fit(module, batches, MicroBatching(memory_limit="8MiB")) <= 8 * MIB


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("100KiB", r"Before any activations.*weights [\d.]+ KiB.*limit of 100 KiB"),
        ("1MiB", r"optimizer state [\d.]+ KiB, activations .*limit of 1.00 MiB.*\n  - .*rows half as long"),
    ],
)
def test_when_nothing_fits_the_error_comes_first_and_says_what_would_help(limit, expected):
    with pytest.raises(MemoryLimitError, match=re.compile(expected, re.DOTALL)):
        fit(language_model(), [ragged(128, 0)], MicroBatching(memory_limit=limit), Untrained())


def test_the_limit_that_the_error_suggests_works():
    module, batches = language_model(), [ragged(128, 0)] * 2
    with pytest.raises(MemoryLimitError) as raised:
        fit(module, batches, MicroBatching(memory_limit="1MiB"))
    enough = float(re.search(r"`memory_limit` of ([\d.]+) MiB", str(raised.value))[1]) * MIB
    assert peak_of_fit(module, batches, MicroBatching(memory_limit=int(enough))) <= enough


def test_an_inexact_loss_that_fits_only_in_micro_batches_names_the_size_and_its_error():
    module, batches = wide_mlp(nn.BatchNorm1d(2048)), table_batches(rows=512)
    with pytest.raises(MemoryLimitError, match=r"gradient error \d+%.*BatchNorm.*`size: \d+`") as raised:
        fit(module, batches, MicroBatching(memory_limit="4MiB"), Untrained())
    size = int(re.search(r"`size: (\d+)`", str(raised.value))[1])
    record = fit(module, batches, MicroBatching(size=size, memory_limit="4MiB"))
    assert len(record.micro_batches[1][0][0]) == size


@pytest.mark.parametrize("kind", [MicroBatching, BatchScaling, EfficientStrategy])
@pytest.mark.parametrize("limit", ["8 gigs", -1, "150%", 0, "0%", 0.9, True, "", "GiB", float("nan"), [8]])
def test_a_malformed_limit_names_the_accepted_forms(kind, limit):
    with pytest.raises(SettingsError, match=r"memory_limit.*bytes.*'8GiB', '8 GB'.*'90%'"):
        kind(memory_limit=limit)


@pytest.mark.parametrize(
    ("limit", "size"),
    [("8GiB", 2**33), ("8 GB", 8e9), (" 1.5 mib ", 1.5 * MIB), (4096, 4096), (8e9, 8e9), ("8e9", 8e9), ("90%", 900)],
)
def test_the_forms_of_a_limit(limit, size):
    assert MicroBatching(memory_limit=limit)._memory_limit.bytes_of(1000) == size


@pytest.mark.gpu
def test_the_cuda_allocator_keeps_to_the_limit_and_is_restored():
    module, batches, limit = wide_mlp(), table_batches(rows=2**16), 512 * MIB
    before = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    found = fit(module, batches, MicroBatching(memory_limit=limit), accelerator="cuda")
    assert torch.cuda.max_memory_reserved() <= limit
    assert torch.cuda.get_per_process_memory_fraction() == before
    assert_same_gradients(found, fit(module, batches, accelerator="cuda"), tolerance=1e-4)
