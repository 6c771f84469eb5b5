import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LearningRateMonitor

from lit_efficient import ChunkedLoss, EfficientMixin, MicroBatching
from lit_efficient.core.errors import SettingsError
from tests.support.models import GPT, text_batches, token_loss
from tests.support.training import assert_same_gradients, fit, loader_of, make_trainer, sgd


class Plain(LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.net = GPT(width=width)

    def training_step(self, batch, batch_idx):
        return token_loss(self, batch)

    def configure_optimizers(self):
        return sgd(self.parameters())


def techniques(self):
    return [MicroBatching(size=1), ChunkedLoss()]


class MixinFirst(EfficientMixin, Plain):
    configure_efficiency = techniques


class MixinLast(Plain, EfficientMixin):
    configure_efficiency = techniques


class OwnCallbacks(MixinLast):
    def configure_callbacks(self):
        return LearningRateMonitor()


class CallsSuper(MixinFirst):
    def configure_callbacks(self):
        return [*super().configure_callbacks(), LearningRateMonitor()]


def kinds(trainer):
    return sorted(type(callback).__name__ for callback in trainer.callbacks)


@pytest.mark.parametrize("kind", [MixinFirst, MixinLast, OwnCallbacks, CallsSuper])
def test_declared_techniques_apply(kind):
    module, plain = kind(), Plain()
    plain.load_state_dict(module.state_dict())
    record = fit(module, text_batches())
    assert_same_gradients(record, fit(plain, text_batches()))
    assert len(record.micro_batches[0]) == 8
    own = ["LearningRateMonitor"] * (kind in (OwnCallbacks, CallsSuper))
    assert kinds(record.trainer) == ["ChunkedLoss", *own, "MicroBatching", "Record"]


@pytest.mark.parametrize("kind", [MixinFirst, MixinLast])
def test_load_from_checkpoint(kind, tmp_path):
    record = fit(kind(width=8), text_batches())
    record.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    for loaded in (kind.load_from_checkpoint(path), Plain.load_from_checkpoint(path)):
        assert loaded.hparams.width == 8
        assert torch.equal(loaded.net.head.weight, record.module.net.head.weight)


def test_the_trainers_callback_wins_over_the_modules_which_wins_over_the_strategys():
    assert len(fit(MixinLast(), text_batches(), MicroBatching(size=4)).micro_batches[0]) == 2
    assert len(fit(MixinLast(), text_batches(), strategy="efficient").micro_batches[0]) == 8


def test_a_second_fit_adds_nothing_twice():
    trainer, module = make_trainer(strategy="efficient"), MixinFirst()
    for _ in range(2):
        trainer.fit(module, loader_of(text_batches()))
    assert kinds(trainer) == [
        "AveragedAccumulation",
        "ChunkedLoss",
        "DataPreloading",
        "Fitting",
        "FusedNorms",
        "LeanOptimizer",
        "MicroBatching",
        "Offloading",
        "Planner",
        "Retry",
        "SequencePacking",
    ]


def test_something_that_is_no_callback():
    class Wrong(EfficientMixin, Plain):
        def configure_efficiency(self):
            return [MicroBatching]

    with pytest.raises(SettingsError, match="must return callbacks"):
        fit(Wrong(), text_batches())
