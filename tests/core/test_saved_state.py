"""A saved state is put back, so that trials of a step and looks at a loader leave no trace."""

import copy
import random
from collections import defaultdict

import pytest
import torch
from lightning.pytorch import seed_everything
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import SumMetric

from lit_efficient import EfficientStrategy, MemoryLimitError, MicroBatching
from lit_efficient.core.meter import MemoryMeter
from lit_efficient.core.saved_state import SMALL_TENSOR, Contents, SavedState
from lit_efficient.techniques.batching.peek import Peek
from tests.support.memory import At, Tight, peak_of_fit
from tests.support.models import class_loss, mlp, table_batches
from tests.support.training import Task, error, fit, sgd


def test_buffers_metrics_attributes_and_generators_are_put_back(accelerator):
    net = Task(nn.BatchNorm1d(2), None, rows=SumMetric(), names=["a"], history=[0] * 2000, count=0).to(accelerator)
    net.total, before = torch.zeros((), device=accelerator), copy.deepcopy(net.state_dict())
    saved, draws = SavedState(Contents(net), [net], net.device), []
    for _ in range(2):
        inputs = torch.randn(4, 2, device=accelerator)
        draws.append((inputs.tolist(), random.random()))
        net.total += net.net(inputs).detach().square().sum()
        net.rows.update(4)
        net.names.append("b")
        net.history.append(1)
        net.count, net.new = net.count + 1, True
        assert saved.is_complete
        saved.restore()
        torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
        assert (net.total, net.rows.sum_value, net.names, len(net.history), net.count) == (0, 0, ["a"], 2000, 0)
        assert not hasattr(net, "new")
    assert draws[0] == draws[1]


@pytest.mark.parametrize(
    "write",
    [lambda net: net.weight.detach().add_(1), lambda net: net.weight.data.mul_(2), lambda net: net.table.add_(1)],
    ids=["a weight", "a weight's data", "a large buffer"],
)
def test_a_write_of_which_there_is_no_copy_is_noticed(write):
    net = nn.Linear(4, 4)
    net.register_buffer("table", torch.zeros(SMALL_TENSOR + 1))
    saved = SavedState(Contents(net), [net], torch.device("cpu"))
    write(net)
    assert not saved.is_complete


def test_looking_for_writes_takes_none_of_the_room():
    class Full(MemoryMeter):
        def before_operator(self, operator, args, kwargs):
            raise torch.OutOfMemoryError

    net, cpu = nn.Linear(4, 4), torch.device("cpu")
    saved = SavedState(Contents(net), [net], cpu)
    with Full(cpu):
        assert saved.is_complete


def test_trials_need_no_second_copy_of_the_model():
    layers = [nn.Linear(6, 512), *(nn.Linear(512, 512) for _ in range(12)), nn.Linear(512, 4)]
    module = Task(nn.Sequential(*layers), class_loss, sgd)
    assert peak_of_fit(module, table_batches(), MicroBatching()) < 1.2 * peak_of_fit(module, table_batches())


@pytest.mark.parametrize("own_generator", [False, True])
def test_peeking_leaves_the_order(own_generator):
    def order(*, peeks):
        generator = torch.manual_seed(0) and (torch.Generator().manual_seed(1) if own_generator else None)
        loader = DataLoader(TensorDataset(torch.arange(20)), 4, shuffle=True, generator=generator)
        assert not peeks or len(Peek(loader).first_batch()[0]) == 4
        return [batch[0].tolist() for batch in loader]

    assert order(peeks=True) == order(peeks=False)


class Lookahead(torch.optim.Optimizer):
    """Wraps another optimizer, and skips the base class's constructor, as timm's does."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, lr=0.05)
        self.param_groups, self.defaults, self.state, self.count = self.inner.param_groups, {}, {}, 0

    def step(self, closure):
        self.count += 1
        self.inner.param_groups[0]["lr"] = 0.05 / self.count
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()


@pytest.mark.parametrize("strategy", ["auto", "efficient"])
@pytest.mark.parametrize("kind", [Lookahead, torch.optim.Adam])
def test_wrapped_optimizers_hooks_and_overrides_see_only_real_steps(kind, strategy):
    calls = []

    class Overrides(Task):
        def configure_optimizers(self):
            optimizer = kind(self.parameters())
            getattr(optimizer, "inner", optimizer).register_step_post_hook(lambda *_: calls.append("hook"))
            return optimizer

        def optimizer_step(self, *args):
            calls.append("override")
            super().optimizer_step(*args)

    module = Overrides(mlp().net, class_loss)
    found = fit(module, table_batches(3), MicroBatching(), strategy=strategy)
    assert calls == ["override", "hook"] * 3
    assert error(found.weights, fit(module, table_batches(3)).weights) < 1e-6


def test_what_a_step_keeps_in_nested_attributes_counts_each_row_once():
    class Counter:
        def __init__(self):
            self.rows = 0

    def step(task, batch):
        task.by_name["ids"] += batch[1].tolist()
        task.metrics["rows"].update(torch.ones(len(batch[1])))
        task.large[0] += len(batch[1])
        task.counter.rows += len(batch[1])
        return class_loss(task, batch)

    module = mlp(
        step, by_name=defaultdict(list), metrics={"rows": SumMetric()}, large=torch.zeros(2**17), counter=Counter()
    )
    found = fit(module, table_batches(3), strategy=EfficientStrategy(memory_limit="1GiB")).module
    assert len(found.by_name["ids"]) == found.metrics["rows"].compute() == found.large[0] == found.counter.rows == 30


@pytest.mark.parametrize("writes_a_large_tensor", [False, True])
def test_a_batch_that_is_run_again_counts_each_row_once_or_ends_the_run(writes_a_large_tensor):
    def step(task, batch):
        task.ids += batch[1].tolist()
        task.rows.update(torch.ones(len(batch[1])))
        task.counts[0] += len(batch[1])
        return class_loss(task, batch)

    tight = Tight(step, 10, "backward")
    module = mlp(tight, ids=[], rows=SumMetric(), counts=torch.zeros(SMALL_TENSOR + writes_a_large_tensor))
    callbacks = MicroBatching(size=10), At({0: lambda: setattr(tight, "most", 4)})
    if writes_a_large_tensor:
        with pytest.raises(MemoryLimitError, match="cannot be put back"):
            fit(module, table_batches(3), *callbacks)
    else:
        found = fit(module, table_batches(3), *callbacks).module
        assert tight.failures
        assert len(found.ids) == found.rows.compute() == found.counts[0] == 30


class Draws(IterableDataset):
    def __iter__(self):
        return (torch.rand(()) + random.random() for _ in range(24))


class DrawsOnce(Draws):
    def __init__(self):
        self.source = (row + torch.rand(()) for row in range(24))

    def __iter__(self):
        yield from self.source


def test_a_stream_that_draws_random_numbers_gives_what_it_would_have():
    def samples(stream, *, peeks):
        seed_everything(0, verbose=False)
        loader = DataLoader(stream, 8)
        if peeks:
            peek = Peek(loader)
            assert len(peek.first_batch()) == 8
            peek.give_back(loader)
        return torch.cat(list(loader)).tolist()

    assert samples(Draws(), peeks=True) == samples(Draws(), peeks=False)
    assert list(map(int, samples(DrawsOnce(), peeks=True))) == list(range(24))


def test_trials_print_nothing(capsys):
    def step(task, batch):
        task.print("a step")
        return class_loss(task, batch)

    record = fit(mlp(step), table_batches(2, rows=2000), MicroBatching(memory_limit="256KiB"))
    assert capsys.readouterr().out.count("a step") == sum(map(len, record.micro_batches)) < record.calls
