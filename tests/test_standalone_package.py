"""Everything works with `import pytorch_lightning` as it does with `lightning.pytorch`."""

import copy
import logging
import pickle
import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
from lightning_utilities.core import rank_zero
from pytorch_lightning.callbacks import ModelCheckpoint, StochasticWeightAveraging
from pytorch_lightning.utilities import CombinedLoader
from pytorch_lightning.utilities.exceptions import MisconfigurationException

import lit_efficient
from lit_efficient import AutoPrecision, EfficientMixin, EfficientStrategy, LoRA, MicroBatching, ZeroStrategy
from tests.support.memory import MIB
from tests.support.meters import peak_bytes
from tests.support.models import class_loss, text_batches, token_loss
from tests.support.same_run import tables, wide
from tests.support.stacks import decoder
from tests.support.training import loader_of

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Standalone(pl.LightningModule):
    def __init__(self, net=None, step=class_loss):
        super().__init__()
        self.net, self.step = net or wide().net, step

    def training_step(self, batch, batch_idx):
        loss = self.step(self, batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.step(self, batch))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trained(module, batches, **options):
    trainer, module = pl.Trainer(**QUIET | {"accelerator": "cpu", "max_epochs": 1} | options), copy.deepcopy(module)
    trainer.fit(module, loader_of(batches), CombinedLoader(loader_of(batches)))
    return module.state_dict(), dict(trainer.callback_metrics), trainer.predict(module, loader_of(batches))


def test_the_one_line_keeps_a_limit_and_changes_nothing():
    module, batches, found = Standalone(), tables(2, 512), []
    limited = {"strategy": EfficientStrategy(memory_limit="3MiB")}
    assert peak_bytes(lambda: found.extend(trained(module, batches, **limited))) <= 3 * MIB
    assert peak_bytes(lambda: torch.testing.assert_close(found, list(trained(module, batches)))) > 5 * MIB


@pytest.mark.parametrize(
    "name", ["ActivationCheckpointing", "ChunkedLoss", "GradientCaching", "LeanOptimizer", "SequencePacking"]
)
def test_callbacks(name, caplog, recwarn):
    module, batches = Standalone(decoder().net, token_loss), text_batches()
    torch.testing.assert_close(
        trained(module, batches, callbacks=getattr(lit_efficient, name)()), trained(module, batches)
    )
    assert name in caplog.text
    assert lit_efficient.NoEffectWarning not in [each.category for each in recwarn]


def test_the_name_a_plugin_the_mixin_and_a_checkpoint(tmp_path, caplog):
    class Declaring(EfficientMixin, Standalone):
        def configure_efficiency(self):
            return [MicroBatching(size=4), lit_efficient.EfficiencyMonitor(report=False), ModelCheckpoint()]

    trained(
        Declaring(),
        tables(2, 12),
        strategy="efficient",
        plugins=AutoPrecision(),
        enable_checkpointing=True,
        default_root_dir=tmp_path,
    )
    assert all(text in caplog.text for text in ("micro-batches of 4", "AutoPrecision", "Planner"))
    Standalone.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")))


def test_errors_are_the_packages_own():
    with pytest.raises(MisconfigurationException, match="StochasticWeightAveraging"):
        trained(Standalone(), tables(1), callbacks=[LoRA(), StochasticWeightAveraging(0.1)])


@pytest.mark.parametrize(
    ("strategy", "devices", "base"),
    [("efficient", 1, "SingleDevice"), ("efficient", 2, "DDP"), ("zero", 2, "DDP"), (ZeroStrategy(stage=1), 2, "DDP")],
)
def test_a_strategy_builds_on_the_packages_own_and_can_be_pickled(strategy, devices, base):
    made = pl.Trainer(accelerator="cpu", strategy=strategy, devices=devices, **QUIET).strategy
    for each in (made, pickle.loads(pickle.dumps(made))):
        assert isinstance(each, getattr(pl.strategies, f"{base}Strategy"))
        assert isinstance(each, EfficientStrategy if strategy == "efficient" else ZeroStrategy)
        assert (each.world_size, each.root_device.type) == (devices, "cpu")


def test_whichever_is_imported_first():
    program = """
import logging, {}, {}
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
print(type(pytorch_lightning.Trainer(strategy="efficient", logger=False).strategy).__name__)
"""
    orders = [("pytorch_lightning", "lit_efficient"), ("lit_efficient", "pytorch_lightning")]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for process in [subprocess.Popen([sys.executable, "-c", program.format(*each)], **options) for each in orders]:
        assert process.communicate()[0] == "EfficientStrategy\n"


def test_the_other_package_does_not_hold_back_debug_messages(caplog, monkeypatch):
    monkeypatch.setattr(rank_zero.log, "handlers", [caplog.handler])
    with caplog.at_level(logging.DEBUG, logger=rank_zero.log.name):
        rank_zero.rank_zero_debug("asked for")
    assert "asked for" in caplog.messages


def test_zero_refuses_the_packages_own_weight_averaging():
    with pytest.raises(MisconfigurationException, match="averages whole weights"):
        trained(Standalone(), tables(1), strategy=ZeroStrategy(), callbacks=[StochasticWeightAveraging(0.1)])
