"""How many workers there are, what ends them, and the copies to the device."""

import copy
import gc
import os
import pickle
import shutil
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from lit_efficient import DataPreloading, EfficiencyMonitor
from lit_efficient.core import limits
from lit_efficient.core.errors import SettingsError
from lit_efficient.monitor.tally import Tally
from lit_efficient.techniques.data import iterator, pace
from lit_efficient.techniques.data.transfer import Transfer
from tests.data.loaders import Numbers, Picks, Reader, both, children, read, shuffled
from tests.support.training import make_trainer

MB = 10**6


def test_only_a_loader_that_makes_the_step_wait_gets_workers(seconds, monkeypatch):
    """The one test of the measuring itself, on a clock that only loading and the step move."""
    now = [0.0]

    def taking(time):
        return lambda *_: now.__setitem__(0, now[0] + time) or 0.0

    monkeypatch.setattr(pace.Pace, "reading", seconds.measure)
    monkeypatch.setattr(pace, "time", SimpleNamespace(perf_counter=lambda: now[0], process_time=lambda: now[0]))
    working = partial(Reader, on_step=taking(1))
    starved, fed = (read(shuffled(taking(time)), DataPreloading(), module=working) for time in (0.5, 0.01))
    assert starved.workers == 3
    assert "the step waited 67% of the time" in starved.log
    assert (fed.workers, fed.reasons) == (0, [])
    assert "left alone" in fed.log


def test_the_monitor_advises_more_workers_than_there_were(seconds, monkeypatch):
    monkeypatch.setattr(limits, "usable_cpus", lambda: 1)
    monkeypatch.setattr(Tally, "share", lambda _, *phases: float(phases == ("data",)))
    seconds.computing = 0
    seen = read(shuffled(), EfficiencyMonitor(report=False), DataPreloading(), max_epochs=1)
    assert seen.workers == 4
    assert "num_workers: 8" in seen.log


@pytest.mark.parametrize(("seconds_to_start", "late_in_the_first_epoch"), [(0, 3), (100, 2)])
def test_workers_grow_in_mid_epoch_only_if_starting_them_pays(seconds_to_start, late_in_the_first_epoch, monkeypatch):
    monkeypatch.setattr(pace.Reading, "workers_needed", lambda _, now: 3 if now else 2)
    clock = count(0, seconds_to_start)
    monkeypatch.setattr(iterator, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    _, seen = both(shuffled(size=128), DataPreloading())
    assert (seen.module.workers[30], seen.module.workers[-2]) == (late_in_the_first_epoch, 3)


def test_workers_that_do_not_help_are_stopped(seconds):
    def slow_down(module):
        seconds.wait = 0.3 + bool(module.workers[-1])

    _, seen = both(shuffled(size=128), DataPreloading(), module=partial(Reader, on_step=slow_down), max_epochs=1)
    assert (seen.workers, seen.module.workers[-5]) == (4, 0)
    assert "no shorter" in seen.reasons[0]


def test_one_slow_worker_gets_help_within_its_epoch():
    _, seen = both(shuffled(num_workers=1), DataPreloading(), max_epochs=1)
    assert seen.workers > 2


@pytest.mark.parametrize(("computing", "workers"), [(0.3, 1), (0, 4)])
def test_workers_keep_to_the_real_cpus_of_the_container(computing, workers, seconds, tmp_path, monkeypatch):
    seconds.computing, seconds.step = computing, 0.01
    (tmp_path / "own").write_text("0::/job\n")
    (tmp_path / "job").mkdir()
    (tmp_path / "job/cpu.max").write_text("max 100000\n")
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    seen = read(shuffled(), DataPreloading(), max_epochs=1)
    assert seen.workers == workers
    assert "limited by 1 CPU" in seen.log


@pytest.mark.parametrize(("free", "workers"), [(64 * MB, 0), (170 * MB, 2)])
def test_little_shared_memory_means_fewer_workers_and_a_reason(free, workers, monkeypatch):
    def with_ballast(samples):
        return {"main": torch.utils.data.default_collate(samples), "ballast": torch.zeros(32 * MB, dtype=torch.uint8)}

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    seen = read(
        lambda: DataLoader(Numbers(24), 4, collate_fn=with_ballast), DataPreloading(num_workers=4), max_epochs=1
    )
    assert seen.workers == workers
    assert "a batch takes 30.5 MiB" in seen.log + "".join(seen.reasons)


@pytest.mark.parametrize("own_workers", [0, 1])
def test_a_datasets_error_surfaces_and_no_process_is_left(own_workers):
    def broken(index):
        return {}["no such image"] if index == 40 else 0.0

    before = children()
    with pytest.raises(KeyError, match="no such image") as caught:
        read(lambda: DataLoader(Numbers(value=broken), 4, num_workers=own_workers), DataPreloading(num_workers=2))
    assert "broken" in str(caught.getrepr())
    assert children() <= before


def test_an_error_in_the_step_leaves_no_process():
    def fail(module):
        if module.workers[-1]:
            raise RuntimeError("in the step")

    before = children()
    with pytest.raises(RuntimeError, match="in the step"):
        read(shuffled(), DataPreloading(num_workers=2), module=partial(Reader, on_step=fail))
    assert children() <= before


def test_what_fails_only_in_a_worker_is_loaded_in_the_main_process():
    main = os.getpid()
    _, seen = both(
        lambda: DataLoader(Numbers(value=lambda _: 1 / (os.getpid() == main)), 4), DataPreloading(num_workers=2)
    )
    assert "ZeroDivisionError" in seen.reasons[0]


def test_the_loader_and_the_callback_keep_nothing():
    def copy_loader(module):
        assert len(list(pickle.loads(pickle.dumps(module.trainer.train_dataloader)))) == 12

    loader, callback = DataLoader(Numbers(), 4), DataPreloading(num_workers=2)
    attributes = copy.copy(vars(loader))
    for _ in range(2):
        assert read(lambda: loader, callback, module=partial(Reader, on_epoch=copy_loader), max_epochs=1).workers == 2
        assert vars(loader) == attributes


def test_validating_alone_gets_workers_too():
    module = Reader()
    make_trainer(DataPreloading(num_workers=2)).validate(module, DataLoader(Numbers(), 4), verbose=False)
    assert module.validated[-2] == ([40, 41, 42, 43], 2)


def test_a_copy_that_began_early_is_used_unless_its_source_changed(accelerator):
    transfer = Transfer(torch.device(accelerator))
    batch = {"kept": torch.ones(3), "changed": torch.ones(3), "name": "x", "wide": torch.ones(1).expand(3)}
    transfer.start(batch)
    if accelerator == "cuda":
        torch.cuda.synchronize()
    batch["kept"].numpy()[:] = 5  # unseen by torch, so the result shows when the copy was made
    batch["changed"].add_(1)
    moved = transfer.to_device(lambda batch: batch, batch)
    assert [moved[name].tolist() for name in ("kept", "changed")] == [[1] * 3, [2] * 3]
    assert moved["kept"].device.type == accelerator
    assert moved["wide"] is batch["wide"]


@dataclass
class Packed:
    values: torch.Tensor
    lengths: torch.Tensor

    def to(self, *args, **kwargs):
        return replace(self, values=self.values.to(*args, **kwargs))


def unusual(samples):
    main = tuple(torch.utils.data.default_collate(samples))
    return {"main": main, "positions": torch.arange(3).expand(4, 3), "packed": Packed(main[1], torch.ones(4))}


@pytest.mark.parametrize(("own_workers", "pins_itself"), [(0, False), (1, False), (2, False), (0, True), (1, True)])
def test_batches_are_pinned_and_copied_one_step_early(own_workers, pins_itself, gpu_or_its_likeness, monkeypatch):
    early, arrived, start = [], [], Transfer.start

    def watched(self, batch):
        early.extend(tensor.is_pinned() for tensor in batch["main"])
        start(self, batch)

    def collate(samples):
        return {name: part for name, part in unusual(samples).items() if name == "main" or not pins_itself}

    class Noting(Reader):
        def on_train_batch_start(self, batch, batch_idx):
            arrived.append(batch)

    monkeypatch.setattr(Transfer, "start", watched)
    options = {"num_workers": own_workers, "pin_memory": pins_itself, "collate_fn": collate}
    plain, seen = both(
        lambda: DataLoader(Numbers(), 4, shuffle=True, **options),
        DataPreloading(num_workers=2),
        module=Noting,
        accelerator=gpu_or_its_likeness,
        max_epochs=2,
    )
    assert (seen.module.values, seen.reasons) == (plain.module.values, [])
    assert set(early) == {True}
    assert len(early) >= 2 * 16
    assert "side stream" in seen.log
    assert {batch["main"][1].device.type for batch in arrived} == {gpu_or_its_likeness}
    if not pins_itself:
        assert all(type(batch["main"]) is tuple and batch["packed"].lengths.is_cpu for batch in arrived)


def test_copying_early_asks_the_sampler_no_sooner_and_hides_no_batch_behind_a_later_error(gpu_or_its_likeness):
    def loader():
        return DataLoader(Numbers(), batch_sampler=Picks(lambda: torch.randint(9, (4,)).tolist()), num_workers=1)

    both(loader, DataPreloading(num_workers=0), accelerator=gpu_or_its_likeness)
    broken = DataLoader(Numbers(value=lambda index: 1 / (index < 20)), 4, num_workers=1)
    both(lambda: broken, DataPreloading(num_workers=0), accelerator=gpu_or_its_likeness, limit_train_batches=5)


def test_a_batch_with_a_to_of_its_own_is_left_to_that():
    batch = [Packed(torch.ones(2), torch.ones(2)), SimpleNamespace(values=torch.ones(2))]
    assert Transfer(torch.device("cpu")).to_device(lambda batch: batch, batch) is batch


@pytest.mark.gpu
def test_large_copies_are_whole_and_kept_while_a_busy_gpu_reads_them():
    class Busy(Reader):
        def training_step(self, batch, batch_idx):
            at_once = batch[1].mean(1)
            for _ in range(4):
                torch.ones(4096, 4096, device=self.device).matrix_power(2)  # the host runs ahead meanwhile
            self.values.append(torch.stack([batch[0].float(), at_once, batch[1].mean(1)]))
            return self.layer(at_once[:, None] / 100).mean()

    images = Numbers(64, value=lambda index: torch.full([2**18], index))
    seen = read(lambda: DataLoader(images, 2), DataPreloading(num_workers=2), module=Busy, accelerator="cuda")
    assert not seen.reasons
    assert torch.equal(torch.cat(seen.module.values, 1).round().cpu(), torch.arange(64.0).repeat(3, 2))


@pytest.mark.parametrize("own_workers", [0, 1])
def test_workers_do_not_free_the_garbage_of_the_main_process(own_workers, tmp_path):
    main = os.getpid()

    class Garbage:
        """Like a CUDA tensor in a cycle."""

        def __init__(self):
            self.cycle = self

        def __del__(self):
            (tmp_path / ("main" if os.getpid() == main else "worker")).touch()

    def value(index):
        if os.getpid() != main:
            assert gc.isenabled()
            gc.collect()
        return index

    littering = partial(Reader, on_step=lambda _: Garbage())
    loader = DataLoader(Numbers(value=value), 4, num_workers=own_workers)
    seen = read(lambda: loader, DataPreloading(num_workers=2), module=littering, max_epochs=2)
    gc.collect()
    assert (seen.reasons, [file.name for file in tmp_path.iterdir()], gc.isenabled()) == ([], ["main"], True)


@pytest.mark.parametrize(
    "setting", [{"num_workers": -1}, {"num_workers": "many"}, {"num_workers": True}, {"pin_memory": 2}, {"prefetch": 0}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(SettingsError, match=next(iter(setting))):
        DataPreloading(**setting)
