"""The strategy calls each step once for a batch, so whatever else a step does happens as in plain Lightning."""

import multiprocessing
import subprocess
import sys
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.cases import models
from tests.cases.models import TABLE_LIMIT, class_loss, classifier, tables
from tests.cases.runs import MIB, AtStep, Stepping, assert_close, assert_same, drained, run, same_as_plain, within_limit


def by_hand(module, batch):
    loss = class_loss(module, batch)
    if module.training:
        module.optimizers().zero_grad()
        module.manual_backward(loss)
        module.optimizers().step()
    return loss.detach()


@pytest.mark.parametrize("limit", [None, TABLE_LIMIT])
@pytest.mark.parametrize("automatic", [True, False])
def test_training_and_its_validation_are_called_as_in_plain_lightning(automatic, limit):
    class Validated(Stepping):
        def val_dataloader(self):
            return torch.utils.data.DataLoader(tables(3), batch_size=None)

    def make():
        return Validated(classifier(), class_loss if automatic else by_hand, automatic_optimization=automatic)

    options = {"limit_val_batches": 3, "max_epochs": 2}
    found, _ = (within_limit if limit else same_as_plain)(make, tables(2), limit=limit, **options)
    assert found.calls == 2 + 2 * (2 + 3)  # with the sanity check


@pytest.mark.parametrize("limit", [None, TABLE_LIMIT])
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_is_called_as_in_plain_lightning(stage, limit):
    def step(module, batch):
        loss = class_loss(module, batch)
        return loss if stage == "predict" else module.log("loss", loss)

    compare = within_limit if limit else same_as_plain
    found, _ = compare(lambda: Stepping(classifier(), step), tables(3, rows=2048), limit=limit, stage=stage)
    assert found.calls == 3


def test_a_probe_with_its_own_optimizer():
    def make():
        probe = nn.Linear(4, 4)
        return Stepping(classifier(), step, probe=probe, own=torch.optim.SGD(probe.parameters(), 0.1, momentum=0.9))

    def step(module, batch):
        outputs = module.net(batch[0])
        F.cross_entropy(module.probe(outputs.detach()), batch[1]).backward()
        module.own.step()
        module.own.zero_grad()
        return F.cross_entropy(outputs, batch[1])

    same_as_plain(make, tables(rows=32))


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.05, momentum=0.9)

    @torch.no_grad()
    def climb(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["climbed"] = 0.05 * weight.grad
            weight.add_(self.state[weight]["climbed"])
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(self.state[weight]["climbed"])
        self.inner.step()
        self.zero_grad()


def test_a_sharpness_aware_optimizer_that_steps_an_inner_one():
    class Sharp(Stepping):
        def configure_optimizers(self):
            return SharpnessAware(self.parameters())

    def step(module, batch):
        for half in (module.optimizers().climb, module.optimizers().descend):
            module.manual_backward(class_loss(module, batch))
            half()

    same_as_plain(lambda: Sharp(classifier(), step, automatic_optimization=False), tables(rows=32))


def test_many_lists_and_a_shared_value_hold_only_what_real_steps_wrote():
    def make():
        return Stepping(classifier(), step, seen={key: [] for key in range(384)}, rows=multiprocessing.Value("i"))

    def step(module, batch):
        for history in module.seen.values():
            history.append(len(batch[0]))
        module.rows.value += len(batch[0])
        return class_loss(module, batch)

    found, plain = same_as_plain(make, tables(rows=32))
    assert found.module.seen == plain.module.seen
    assert found.module.rows.value == 4 * 32


def test_a_gradient_hook_behind_a_first_step_flag_is_registered_once():
    def step(module, batch):
        if not module.is_hooked:
            module.is_hooked = True
            module.net[-1].weight.register_hook(lambda gradient: gradient / 2)
        return class_loss(module, batch)

    same_as_plain(lambda: Stepping(classifier(), step, is_hooked=False), tables(rows=32))


def test_predictions_that_are_appended_to_a_file(tmp_path):
    files = iter([tmp_path / "plain", tmp_path / "found"])

    def step(module, batch):
        classes = module.net.head(module.net.features(batch["input_ids"])[:, 0]).argmax(-1)
        with module.file.open("a") as file:
            print(*classes.tolist(), sep="\n", file=file)

    same_as_plain(lambda: Stepping(models.GPT(), step, file=next(files)), models.texts(12), stage="test")
    assert (tmp_path / "found").read_text() == (tmp_path / "plain").read_text()
    assert len((tmp_path / "found").read_text().split()) == 96


def test_the_step_writes_to_the_logger_itself_under_a_limit():
    def step(module, batch):
        loss = class_loss(module, batch)
        module.logger.log_metrics({"loss": loss.item()}, module.global_step)
        return loss

    found, _ = within_limit(lambda: Stepping(classifier(), step), tables(6), TABLE_LIMIT)
    assert sum("loss" in row for row in found.logged) == 6


def test_an_averaged_model_in_a_list_under_a_limit():
    def make():
        net = classifier()
        return Stepping(net, step, averaged=[AveragedModel(net)])

    def step(module, batch):
        module.averaged[0].update_parameters(module.net)
        return class_loss(module, batch)

    found, plain = same_as_plain(make, tables(), limit=TABLE_LIMIT)
    assert_close(found.module.averaged[0].state_dict(), plain.module.averaged[0].state_dict())


@pytest.mark.parametrize("limit", [None, TABLE_LIMIT])
def test_a_logged_value_can_be_read_back_at_once(limit):
    def step(module, batch):
        module.log("loss", loss := class_loss(module, batch))
        module.log("twice", 2 * module.trainer.callback_metrics["loss"])
        return loss

    found, _ = same_as_plain(lambda: Stepping(classifier(), step), tables(), limit=limit)
    assert [row["twice"] for row in found.logged] == pytest.approx([2 * row["loss"] for row in found.logged])


def test_a_step_that_reads_its_loggers_folder_keeps_the_limit(tmp_path):
    def step(module, batch):
        assert Path(module.logger.experiment.log_dir).is_relative_to(tmp_path)
        return class_loss(module, batch)

    within_limit(lambda: Stepping(classifier(), step), tables(), TABLE_LIMIT, logger=CSVLogger(tmp_path))


def test_a_hook_that_joins_a_block_in_mid_run_keeps_the_limit():
    def hook(module):
        module.net[2].register_forward_hook(lambda layer, inputs, output: module.means.put(output.mean().item()))

    def make():
        return Stepping(classifier(), class_loss, means=SimpleQueue())

    found, plain = within_limit(make, tables(), TABLE_LIMIT, callbacks=lambda: [AtStep(2, hook)])
    assert found.module.means.qsize() == 2
    assert_close(drained(found.module.means), drained(plain.module.means))


def test_lazy_layers_whose_first_step_runs_out_of_memory():
    failures = SimpleQueue()

    def make():
        return Stepping(nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), classifier()), step)

    def step(module, batch):
        loss = class_loss(module, batch)
        if not failures.empty():
            raise failures.get()
        return loss

    plain = run(make, tables(rows=32))
    failures.put(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"))
    found = run(make, tables(rows=32), strategy="efficient")
    assert_same(found, plain)
    assert found.calls == plain.calls + 1


def test_on_several_devices_an_unused_weight_raises_as_under_ddp(tmp_path):
    script = Path(__file__).with_name("unused_weight.py")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0, done.stdout
    assert "parameters that were not used in producing the loss" in done.stderr


def test_long_rows_with_a_large_vocabulary_keep_the_limit():
    class WithAdam(Stepping):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-4, eps=1e-4)

    def make():
        return WithAdam(models.GPT(vocabulary=8000, depth=4, width=64, hidden=256), models.token_loss)

    lengths = [[440, 452, 431, 460, 449, 425, 455, 447], [470, 466, 458, 473, 450, 469, 461, 472]]
    within_limit(make, [models.text(each, vocabulary=8000) for each in lengths], 64 * MIB)
