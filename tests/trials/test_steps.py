"""Trials of whole steps, and looking at loaders, leave no trace."""

import copy
import random
from collections import defaultdict

import pytest
import torch
from lightning.pytorch import seed_everything
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import SumMetric

from lit_efficient import MicroBatching
from lit_efficient.techniques.batching import limits, peek
from lit_efficient.core.gradients import relative_error, sketch
from lit_efficient.techniques.batching.optimizer_trial import step_taken_back
from tests.support.memory import At, Tight, peak_of_fit
from tests.support.models import class_loss, mlp, table_batches
from tests.support.training import Task, error, fit, sgd


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Adagrad, torch.optim.ASGD])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_an_optimizers_step_is_taken_back(kind, dtype, earlier_steps, accelerator):
    net = nn.Conv2d(3, 4, 2).to(accelerator, dtype, memory_format=torch.channels_last)
    optimizer = kind(net.parameters(), lr=0.1)
    net(torch.randn(2, 3, 4, 4).to(accelerator, dtype)).sum().backward()
    for _ in range(earlier_steps):
        optimizer.step()
    before = copy.deepcopy((net.state_dict(), optimizer.state_dict()["state"]))
    with step_taken_back(optimizer):
        optimizer.step()
        assert not torch.equal(net.weight, before[0]["weight"])
    torch.testing.assert_close((net.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_trials_need_no_second_copy_of_the_model():
    layers = [nn.Linear(6, 512), *(nn.Linear(512, 512) for _ in range(12)), nn.Linear(512, 4)]
    module = Task(nn.Sequential(*layers), class_loss, sgd)
    assert peak_of_fit(module, table_batches(), MicroBatching()) < 1.2 * peak_of_fit(module, table_batches())


@pytest.mark.parametrize("own_generator", [False, True])
def test_peeking_leaves_the_order(own_generator):
    def order(*, peeks):
        generator = torch.manual_seed(0) and (torch.Generator().manual_seed(1) if own_generator else None)
        loader = DataLoader(TensorDataset(torch.arange(20)), 4, shuffle=True, generator=generator)
        assert not peeks or len(peek.first_batch(loader)[0]) == 4
        return [batch[0].tolist() for batch in loader]

    assert order(peeks=True) == order(peeks=False)


def test_a_version_1_container_and_its_parent(tmp_path, monkeypatch):
    for folder, limit in (("memory/pod", 5000), ("memory/pod/job", 2**62)):
        (tmp_path / folder).mkdir(parents=True)
        files = {"limit_in_bytes": limit, "usage_in_bytes": 3000, "stat": "total_inactive_file 500"}
        for name, text in files.items():
            (tmp_path / folder / f"memory.{name}").write_text(f"{text}\n")
    (tmp_path / "own").write_text("5:cpu,cpuacct:/pod/job\n4:memory:/pod/job\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    assert (limits.total_memory(torch.device("cpu")), limits.free_memory(torch.device("cpu"))) == (5000, 2500)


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
    found = fit(module, table_batches(3), MicroBatching(memory_limit="1GiB")).module
    assert len(found.by_name["ids"]) == found.metrics["rows"].compute() == found.large[0] == found.counter.rows == 30

    module.step = tight = Tight(step, 10, "backward")
    found = fit(module, table_batches(3), MicroBatching(size=10), At({0: lambda: setattr(tight, "most", 4)})).module
    assert len(found.by_name["ids"]) == found.metrics["rows"].compute() == 30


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
        assert not peeks or len(peek.first_batch(loader)) == 8
        return torch.cat(list(loader)).tolist()

    assert samples(Draws(), peeks=True) == samples(Draws(), peeks=False)
    assert list(map(int, samples(DrawsOnce(), peeks=True))) == list(range(24))


def test_sparse_gradients_are_sketched_like_dense_ones():
    table = nn.Embedding(10_000, 8, sparse=True)
    table(torch.tensor([3, 3, 5000, 9999])).square().sum().backward()
    assert relative_error(sketch({"": table.weight.grad}), sketch({"": table.weight.grad.to_dense()})) < 1e-6


def test_a_users_limit_on_cuda_has_one_margin(monkeypatch):
    state = {
        "mem_get_info": (70e9, 80e9),
        "memory_allocated": 1e9,
        "memory_reserved": 1e9,
        "get_per_process_memory_fraction": 0.1,
    }
    for name, value in state.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    monkeypatch.setattr(limits, "total_memory", lambda device: 80e9)
    assert limits.find_limit(8 * 10**9, torch.device("cuda"), 9 * 10**8, 1) == limits.Limit(8e9, 7.36e9, is_users=True)


def test_trials_print_nothing(capsys):
    def step(task, batch):
        task.print("a step")
        return class_loss(task, batch)

    fit(mlp(step), table_batches(2), strategy="efficient")
    assert capsys.readouterr().out.count("a step") == 2
