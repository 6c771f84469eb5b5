"""The planner's choices of layout, cuDNN's mode and CUDA graphs. Steps sleep on a clock of their own."""

import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lit_efficient.core import ambient
from tests.planner.planning import Clock, Slow, planned, setup_of, turns
from tests.support.models import class_loss, text_batch
from tests.support.stacks import ConvNet, Counting, decoder, flatten, image_batches
from tests.support.training import Notes, Task, assert_same_gradients, fit


class NotesItsLayout(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.flatten, self.seen = flatten, Notes()

    def forward(self, images):
        self.seen.append(images.stride(1) == 1)
        return self.flatten(images)


def convolutional(seconds, flatten=flatten):
    def step(task, batch):
        loss = class_loss(task, batch)
        Clock.sleep(seconds(task, batch))
        return loss

    return Task(ConvNet(NotesItsLayout(flatten)), step)


def is_channels_last(task):
    return task.net.flatten.seen[-1]


@pytest.mark.parametrize("is_faster", [True, False])
def test_channels_last_stays_only_if_it_is_not_slower(is_faster, tmp_path):
    module = convolutional(lambda task, batch: 1 + (is_channels_last(task) != is_faster))
    record = planned(module, turns(image_batches()[0], 12), steps=1000, logger=CSVLogger(tmp_path))
    assert setup_of(record).channels_last == is_faster
    assert ("lit_efficient.ChannelsLast" in next(tmp_path.rglob("plan.yaml")).read_text()) == is_faster
    assert_same_gradients(record, fit(module, turns(image_batches()[0], 12)))


def test_a_view_or_exclude_keeps_the_usual_layout():
    module = convolutional(lambda task, batch: 1, lambda x: x.view(len(x), -1))
    record = planned(module, turns(image_batches()[0], 12), steps=1000)
    assert not is_channels_last(record.module)
    assert_same_gradients(record, fit(module, turns(image_batches()[0], 12)))
    excluded = planned(
        convolutional(lambda task, batch: 1), turns(image_batches()[0], 12), steps=1000, exclude="ChannelsLast"
    )
    assert not setup_of(excluded).channels_last


@pytest.mark.gpu
@pytest.mark.parametrize(("gain", "shapes", "is_kept"), [(2, 1, True), (1, 1, False), (2, 5, False)])
def test_cudnns_benchmark_mode_needs_a_gain_and_fixed_shapes(gain, shapes, is_kept, tmp_path):
    seen = Notes()

    def seconds(task, batch):
        seen.append(torch.backends.cudnn.benchmark)
        return len(batch[0]) / (gain if seen[-1] else 1)

    batches = [tuple(part[: 6 - index % shapes] for part in image_batches()[0]) for index in range(36)]
    planned(convolutional(seconds), batches, steps=1000, logger=CSVLogger(tmp_path), accelerator="cuda")
    assert (True in seen) == (shapes == 1)
    assert seen[-1] == is_kept
    assert yaml.safe_load(next(tmp_path.rglob("plan.yaml")).read_text())["trainer"].get("benchmark", False) == is_kept
    assert not torch.backends.cudnn.benchmark


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("compiling_gains", "outcome"), [(True, "faster"), (False, "faster"), (False, "slower"), (True, "fails")]
)
def test_cuda_graphs_are_a_candidate_with_and_without_compiling(compiling_gains, outcome, monkeypatch, caplog):
    def backend(name, mode):
        if outcome == "fails" and mode == "reduce-overhead":
            return lambda graph, inputs: lambda *args: torch.ones(2).view(3)
        return Counting()

    def seconds(task, batch):
        if not ambient.graphs:
            return 4
        return (1 if outcome == "faster" else 8) if ambient.graphs[-1].are_captured else 2 if compiling_gains else 4

    monkeypatch.setattr("lit_efficient.compat.private.compiler_backend", backend)
    module, batches = decoder(step=Slow(seconds)), turns(text_batch([16] * 4), 64)
    record = planned(module, batches, steps=20_000, exclude=["FlashAttention", "ChunkedLoss"], accelerator="cuda")
    assert (setup_of(record).compiled, setup_of(record).graphs) == (compiling_gains, outcome == "faster")
    assert ("goes on without CUDA graphs" in caplog.text) == (outcome == "fails")
    assert_same_gradients(record, fit(module, batches), 1e-2)
