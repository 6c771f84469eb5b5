"""Trials of whole steps, and looking at loaders, leave no trace."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_efficient import MicroBatching
from lit_efficient.measure import limits, peek
from lit_efficient.measure.optimizer_trial import step_taken_back
from tests.support.memory import peak_of_fit
from tests.support.models import class_loss, table_batches
from tests.support.training import Task, sgd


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
