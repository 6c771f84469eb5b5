"""The memory meter and an optimizer's arithmetic, against the profiler's allocator events."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from lit_efficient import EfficientStrategy, MicroBatching
from lit_efficient.core import timer
from lit_efficient.core.meter import MemoryMeter
from lit_efficient.core.optimizer_memory import state_bytes, state_tensors, update_bytes
from lit_efficient.techniques.batching.trial import OverLimitError, StoppingMeter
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


def test_a_trials_meter_stops_work_that_goes_over():
    made = []
    with pytest.raises(OverLimitError), StoppingMeter(CPU, most=10_000):
        made.extend(torch.zeros(1000) for _ in range(100))
    assert len(made) == 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.RMSprop, {"centered": True}),
        (torch.optim.Adagrad, {}),
        (torch.optim.Adafactor, {}),
    ],
)
def test_an_optimizers_memory_is_known_before_its_first_step(kind, options):
    net = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 128))
    optimizer = kind([each for each in net.parameters() if each.requires_grad], lr=0.1, **options)
    state, update = state_bytes(optimizer, CPU), update_bytes(optimizer, CPU)
    net(torch.randn(2, 256)).sum().backward()
    optimizer.step()
    held, slack = sum(each.nbytes for each in state_tensors(optimizer)), 0.02 * net[0].weight.nbytes
    assert state == pytest.approx(held, abs=slack)
    assert state_bytes(optimizer, CPU) == held
    assert peak_bytes(lambda: (torch.zeros(1), optimizer.step())) <= update + slack


@pytest.mark.gpu
def test_the_timer_waits_for_the_device():
    device, done = torch.device("cuda"), torch.cuda.Event()
    matrix = torch.randn(8192, 8192, device=device)
    timer.seconds(lambda: (matrix @ matrix @ matrix, done.record()), device)
    assert done.query()


@pytest.mark.parametrize("is_split", [False, True])
def test_flex_attention_runs_under_a_limit(is_split):
    def step(task, batch):
        hidden = task.net(batch[0])
        with torch.no_grad():  # on a CPU it has no backward
            heads = hidden.detach()[:, None, None].expand(-1, 1, 16, -1).repeat(1, 1, 1, 4)
            teacher = flex_attention(heads, heads, heads)[:, 0, 0, :4]
        return (hidden + teacher).square().mean()

    module, batches = mlp(step), table_batches(1)
    if is_split:
        found = fit(module, batches, MicroBatching(memory_limit="1GiB"))
    else:
        found = fit(module, batches, strategy=EfficientStrategy(memory_limit="1GiB"))
    assert_same_gradients(found, fit(module, batches))
    assert not found.messages
