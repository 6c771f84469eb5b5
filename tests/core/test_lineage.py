"""A technique that reshapes the module: when it is called, and what becomes of optimizers made before."""

import gc
import weakref

import pytest
import torch
from torch import nn

from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Technique
from tests.support.models import class_loss, mlp, table_batches
from tests.support.training import Evaluated, fit, loader_of, make_trainer


class Deepen(Technique):
    """Replaces the first layer with two new ones."""

    _stage = Stage.EXPERTS
    _in_evaluation = True

    def _reshape(self, run):
        self.saw_checkpoint = run.checkpoint is not None
        if isinstance(run.module.net[0], nn.Linear):
            run.module.net[0] = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 12))

    def _apply(self, run):
        return list


class Later(Deepen):
    _stage = Stage.ADAPTERS

    def _reshape(self, run):
        self.met = type(run.module.net[0])


class BuiltLate(Evaluated):
    def configure_model(self):
        self.net = self.net or mlp().net

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])


def built_late():
    return BuiltLate(None, class_loss, evaluate=class_loss)


def test_techniques_reshape_in_order_after_configure_model():
    later = Later()
    fit(built_late(), table_batches(), later, Deepen())
    assert later.met is nn.Sequential


@pytest.mark.parametrize("method", ["fit", "validate", "test", "predict"])
def test_the_module_is_reshaped_before_weights_are_restored(method, tmp_path):
    first = fit(built_late(), table_batches(), Deepen())
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    module, technique = built_late(), Deepen()
    getattr(make_trainer(technique), method)(module, loader_of(table_batches()), ckpt_path=tmp_path / "a.ckpt")
    assert technique.saw_checkpoint
    torch.testing.assert_close(module.state_dict(), first.module.state_dict())


@pytest.mark.parametrize("validates_first", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_an_optimizer_made_early_gets_the_new_parameters_in_their_relatives_groups(kind, validates_first):
    module = Evaluated(mlp().net, class_loss, evaluate=class_loss)
    groups = [{"params": [(n, p) for n, p in module.named_parameters() if p.ndim == axes]} for axes in (1, 2)]
    optimizer, replaced = kind(groups), weakref.ref(module.net[0].weight)
    module.make_optimizer = lambda _: optimizer
    del groups
    if validates_first:
        make_trainer(Deepen()).validate(module, loader_of(table_batches()), verbose=False)
    make_trainer(Deepen()).fit(module, loader_of(table_batches()))

    assert [group["param_names"] for group in optimizer.param_groups] == [
        [f"net.{layer}.{name}" for layer in ("3", "0.0", "0.1")] for name in ("bias", "weight")
    ]
    assert all(optimizer.state[weight]["step"] == 2 for weight in module.parameters())
    gc.collect()
    assert replaced() is None


def test_parameters_that_the_user_left_out_stay_out():
    module = mlp(optimizer=lambda weights: torch.optim.SGD(list(weights)[:-1], lr=0.1))
    record = fit(module, table_batches(), Deepen())
    assert torch.equal(record.module.net[3].bias, module.net[3].bias)
    assert not torch.equal(record.module.net[3].weight, module.net[3].weight)
