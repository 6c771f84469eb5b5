"""The memory meter and its model, against the profiler's allocator events."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from lit_efficient import MicroBatching
from lit_efficient.core import timer
from lit_efficient.techniques.batching.memory_model import MemoryModel
from lit_efficient.core.meter import MemoryMeter, Shape
from tests.support.meters import peak_bytes
from tests.support.models import GPT, mlp, table_batches
from tests.support.training import assert_same_gradients, fit

CPU = torch.device("cpu")


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.MaxPool2d(2))


def step_of(net, inputs):
    def step():
        outputs = net(inputs)
        loss = (outputs[0] if isinstance(outputs, tuple) else outputs).tanh().mean()
        if loss.requires_grad:
            loss.backward()
        net.zero_grad()

    return step


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: GPT(500, 32, dropout=0.1, layers=2), lambda: torch.randint(500, (16, 48))),
        (convolutions, lambda: torch.randn(16, 3, 32, 32)),
        (lambda: convolutions().to(memory_format=torch.channels_last), lambda: torch.randn(16, 3, 32, 32)),
        (lambda: nn.GRU(32, 64, batch_first=True), lambda: torch.randn(32, 48, 32)),
    ],
    ids=["transformer", "convolutions", "channels last", "recurrent"],
)
def test_the_meter_agrees_with_the_profiler(build, inputs, mode):
    step = step_of(build(), inputs())
    with mode():
        expected = peak_bytes(step)
        with MemoryMeter(CPU) as meter:
            step()
    # Under a dispatch mode, recurrent cells give up working in place.
    assert 0.9 * expected < meter.peak < (1.1 if mode is torch.enable_grad else 1.25) * expected


def test_the_meter_stops_work_that_goes_over():
    made = []
    with pytest.raises(torch.OutOfMemoryError), MemoryMeter(CPU, most=10_000):
        made.extend(torch.zeros(1000) for _ in range(100))
    assert len(made) == 2


def test_a_buffer_that_would_go_over_is_never_made():
    def work():
        with pytest.raises(torch.OutOfMemoryError), MemoryMeter(CPU, most=10_000):
            _kept = torch.zeros(1000), torch.empty(10**6)

    assert 4000 <= peak_bytes(work) <= 10_000


@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["fused attention", "quadratic attention"])
@pytest.mark.parametrize(("rows", "length"), [(4, 25), (32, 25), (4, 100), (16, 100)])
def test_one_measurement_predicts_more_and_longer_rows(dropout, rows, length):
    net, model, shape = GPT(500, 32, dropout, layers=2), MemoryModel(), Shape(4, (25,), 25)
    with MemoryMeter(CPU, shape, net.parameters()) as meter:
        step_of(net, torch.randint(500, (4, 25)))()
    model.add(shape, meter.timeline)
    measured = peak_bytes(step_of(net, torch.randint(500, (rows, length))))
    assert model.peak(Shape(rows, (length,), length)) == pytest.approx(measured, rel=0.1)


@pytest.mark.gpu
def test_the_timer_waits_for_the_device():
    device, done = torch.device("cuda"), torch.cuda.Event()
    matrix = torch.randn(8192, 8192, device=device)
    timer.seconds(lambda: (matrix @ matrix @ matrix, done.record()), device)
    assert done.query()


def test_flex_attention_runs_under_a_limit():
    def step(task, batch):
        hidden = task.net(batch[0])
        with torch.no_grad():  # on a CPU it has no backward
            heads = hidden.detach()[:, None, None].expand(-1, 1, 16, -1).repeat(1, 1, 1, 4)
            teacher = flex_attention(heads, heads, heads)[:, 0, 0, :4]
        return (hidden + teacher).square().mean()

    module, batches = mlp(step), table_batches(1)
    found = fit(module, batches, MicroBatching(memory_limit="1GiB"))
    assert_same_gradients(found, fit(module, batches))
    assert not found.messages
