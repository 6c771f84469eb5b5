"""Preloading and the monitor on two real processes, which run this file. They share one launch, as that is slow."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from lit_efficient import DataPreloading
from tests.data.loaders import Numbers, both
from tests.monitor.watched import watched
from tests.support.models import gpt, text_batches

LENGTHS = [[10, 4, 6], [20, 2, 2]]


def on_one_rank(folder, rank):
    ddp = {"strategy": "ddp", "devices": 2, "default_root_dir": folder}
    noisy = Numbers(96, value=lambda _: torch.rand(()))
    _, seen = both(
        lambda: DataLoader(noisy, 4, shuffle=True, generator=torch.Generator()), DataPreloading(num_workers=2), **ddp
    )
    batches = text_batches(5, lengths=LENGTHS[rank])
    record = watched(gpt(), batches, settings={"report": True}, use_distributed_sampler=False, **ddp)
    result = {"workers": seen.workers, "ids": seen.module.ids, "values": seen.module.values, "metrics": record.metrics}
    torch.save(result, f"{folder}/{rank}.pt")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ddp")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launch, "-m", "tests.data.test_ddp", str(folder)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-5000:]
    return folder


@pytest.fixture
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


def test_each_rank_keeps_its_share_and_order_and_has_its_own_draws(ranks):
    first, second = ranks
    assert first["workers"] == second["workers"] == 2
    assert sorted(index for rank in ranks for batch in rank["ids"][:12] for index in batch) == [*range(96)]
    assert first["values"][-1] != second["values"][-1]


def test_the_monitor_adds_the_ranks_up_and_writes_one_page(ranks, folder):
    first, second = (rank["metrics"] for rank in ranks)
    assert first == second
    assert first["padding_fraction"] == pytest.approx(1 - sum(map(sum, LENGTHS)) / (3 * 10 + 3 * 20))
    assert [path.name for path in folder.glob("*.html")] == ["efficiency.html"]


if __name__ == "__main__":
    on_one_rank(sys.argv[1], int(os.environ["RANK"]))
