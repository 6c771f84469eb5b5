"""The plan keeps to the limit with the least that it takes, and the gradients stay the same."""

import re

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LearningRateFinder, LearningRateMonitor
from torch import nn

from lit_efficient import ActivationCheckpointing, EfficientStrategy, LeanOptimizer, MemoryLimitError, MicroBatching
from lit_efficient.core import limits
from lit_efficient.core.errors import SettingsError
from tests.planner.planning import deep, planned, rows_of, setup_of, tables, with_batch_norm
from tests.support.memory import MIB, Untrained, out_of_memory, peak_of_fit
from tests.support.models import adamw, class_loss, table_batches
from tests.support.same_run import assert_fits_exactly
from tests.support.stacks import Residual, decoder, stack
from tests.support.training import Task, assert_same_gradients, fit


def recomputed(caplog):
    """The blocks, by the last report."""
    found, _ = re.findall(r"(\d+) of \d+ blocks recomputed", caplog.text), caplog.clear()
    return int(found[-1]) if found else 0


def test_a_lower_limit_gets_more_recomputation_and_the_same_gradients(caplog):
    module, batches = deep(), rows_of(256, rows=1)
    plain, counts = fit(module, batches), []
    for limit in (8, 4.4, 3.4):
        assert_same_gradients(planned(module, batches, memory_limit=f"{limit}MiB"), plain)
        counts.append(recomputed(caplog))
    assert 0 == counts[0] < counts[1] < counts[2]


@torch.library.custom_op("lit_efficient_tests::first_values", mutates_args=())
def first_values(table: torch.Tensor) -> torch.Tensor:
    return table[:6].clone()


def test_another_librarys_operator_is_counted_by_its_result_and_not_by_its_input(caplog):
    table = torch.ones(MIB)

    class LooksUp(Residual):
        def branch(self, x):
            return super().branch(x) * first_values(table)

    module, batches = stack(LooksUp), table_batches()
    assert_same_gradients(planned(module, batches, memory_limit="2MiB"), fit(module, batches))
    assert "of 2.00 MiB allowed" in caplog.text
    assert "recomputed" not in caplog.text
    assert "slices" not in caplog.text


@pytest.mark.parametrize("mebibytes", [3.4, 3.8, 6, 9])
def test_the_limit_holds_by_another_meter(mebibytes):
    assert_fits_exactly(deep(), rows_of(256), int(mebibytes * MIB))


@pytest.mark.gpu
def test_the_allocator_keeps_to_the_limit_on_a_gpu(caplog):
    module, batches = decoder(layers=8, width=256, optimizer=adamw), rows_of(8192)
    plain = fit(module, batches, MicroBatching(size=1), accelerator="cuda")
    plain.module.cpu(), plain.trainer.optimizers[0].state.clear(), torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 800 * MIB
    torch.cuda.reset_peak_memory_stats()
    record = planned(module, batches, memory_limit=limit, accelerator="cuda")
    assert torch.cuda.max_memory_reserved() <= limit
    assert "Fitting: " in caplog.text
    assert_same_gradients(record, plain, 1e-3)


def test_recomputed_blocks_draw_as_in_the_plain_run(caplog):
    module, batches = deep(dropout=0.3), rows_of(256, rows=1)
    assert_same_gradients(planned(module, batches, memory_limit="4.4MiB"), fit(module, batches))
    assert recomputed(caplog)


def test_a_loss_that_cannot_be_split_is_fitted_by_checkpointing(caplog):
    module, batches = with_batch_norm(), tables(400, 400)
    record, plain = planned(module, batches, memory_limit="2.5MiB"), fit(module, batches)
    assert recomputed(caplog)
    assert record.calls == 2
    assert_same_gradients(record, plain)
    torch.testing.assert_close(record.module.state_dict(), plain.module.state_dict())


@pytest.mark.parametrize(("free", "cause"), [(0.3, "Before any activations"), (1.2, "Nothing fits")])
def test_a_machine_with_next_to_nothing_free_gets_the_cause(free, cause, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda *_, **__: int(free * MIB))
    with pytest.raises(MemoryLimitError, match=cause):
        planned(deep(), rows_of(256), Untrained())


def test_it_is_split_only_if_that_is_allowed():
    module, batches = with_batch_norm(), tables(400)
    with pytest.raises(MemoryLimitError, match=r"(?s)BatchNorm.*MicroBatching"):
        planned(module, batches, Untrained(), memory_limit="0.9MiB")
    record = planned(module, batches, memory_limit="0.9MiB", allow=["inexact_split"])
    assert len(record.micro_batches[0]) > 1
    assert "do not give the whole batch's gradient" in record.warned


@pytest.mark.parametrize(
    ("make", "batches", "limit"),
    [(deep, [*rows_of(32), *rows_of(256)], "3.8MiB"), (with_batch_norm, tables(100, 100, 400, 400), "2.5MiB")],
)
def test_a_later_batch_that_does_not_fit_is_fitted_too(make, batches, limit, caplog):
    module = make()
    record = planned(module, batches, memory_limit=limit)
    assert caplog.text.count("to fit in memory, `training_step` now runs with") == 1
    assert not record.messages
    assert_same_gradients(record, fit(module, batches))
    strategy = EfficientStrategy(memory_limit=limit)
    assert peak_of_fit(module, batches, strategy=strategy) <= float(limit.removesuffix("MiB")) * MIB


class Unfreeze(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.requires_grad_(trainer.global_step > 0)
        module.net[-1].requires_grad_(True)


def test_the_limit_holds_while_unfrozen_layers_are_measured():
    module, limit = decoder(layers=3, width=32, optimizer=adamw), int(1.9 * MIB)
    strategy = EfficientStrategy(memory_limit=limit, exclude=["ChunkedLoss", "FlashAttention"])
    assert peak_of_fit(module, rows_of(256, rows=2), Unfreeze(), strategy=strategy) <= limit


class NeedsCheckpointing(Residual):
    """Fails from the second update on, unless its activations are dropped."""

    is_armed = False

    def forward(self, x):
        if self.is_armed and torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
            raise out_of_memory()
        return super().forward(x)


def test_a_real_failure_inside_a_layer_gets_recomputation():
    def step(task, batch):
        task.net.blocks[2].is_armed = task.global_step > 0 and task.is_tight
        return class_loss(task, batch)

    module = stack(NeedsCheckpointing, step=step, is_tight=True)
    record = planned(module, table_batches(3))
    module.is_tight = False
    assert_same_gradients(record, fit(module, table_batches(3)))


def heavy():
    """4 MiB of weights, and hardly any activations."""
    layers = [nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(16)), nn.Linear(256, 4)]

    def optimizer(weights):
        return {"optimizer": (own := adamw(weights)), "lr_scheduler": torch.optim.lr_scheduler.StepLR(own, 1, 0.5)}

    return Task(nn.Sequential(*layers), class_loss, optimizer)


def test_nothing_fits_and_the_error_says_what_would():
    with pytest.raises(MemoryLimitError) as raised:
        planned(heavy(), table_batches(), Untrained(), memory_limit="14MiB")
    facts, advice = str(raised.value).split("close the gap")
    assert re.search(r"16.\d MiB \(weights 4.0\d MiB, gradients 4.0\d MiB, optimizer state 8.\d+ MiB", facts)
    assert "`allow: [lean_optimizer]`" in advice
    assert "LoRA" in advice


@pytest.mark.parametrize(("limit", "name"), [(20, None), (14, "adamw_8bit"), (9.9, "adafactor")])
def test_the_mildest_optimizer_that_fits_is_taken_and_resumes(limit, name, tmp_path):
    module, batches = heavy(), table_batches()
    options = {"memory_limit": f"{limit}MiB", "allow": ["lean_optimizer"]}
    record = planned(module, batches, LearningRateMonitor(), **options)
    assert setup_of(record).optimizer == name
    assert peak_of_fit(module, batches, strategy=EfficientStrategy(**options)) <= limit * MIB
    record.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    resumed = planned(module, batches, ckpt_path=path, max_epochs=2, **options)
    by_hand = fit(module, batches, LeanOptimizer(name=name or "fused"), max_epochs=2)
    torch.testing.assert_close(resumed.weights, by_hand.weights)


def test_a_swapped_optimizer_trains_on_after_the_learning_rate_finder(tmp_path):
    module, finder = heavy(), LearningRateFinder(num_training_steps=2, update_attr=False)
    options = {"memory_limit": "9.9MiB", "allow": ["lean_optimizer"], "default_root_dir": tmp_path}
    record = planned(module, table_batches(), finder, **options)
    assert setup_of(record).optimizer == "adafactor"
    torch.testing.assert_close(record.weights, planned(module, table_batches(), **options).weights)


def test_a_resumed_run_is_advised_only_the_optimizer_that_can_take_its_state(tmp_path):
    fit(heavy(), table_batches()).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    options = {"memory_limit": "14MiB", "ckpt_path": path, "max_epochs": 2}
    with pytest.raises(MemoryLimitError, match="`name: adamw_8bit`, which converts") as raised:
        planned(heavy(), table_batches(), allow=["lean_optimizer"], **options)
    assert "adafactor" not in str(raised.value)
    assert planned(heavy(), table_batches(), LeanOptimizer(name="adamw_8bit"), **options).trainer.global_step == 4


def test_what_the_user_has_set_is_kept(caplog):
    module, batches = deep(), rows_of(256)
    own = ActivationCheckpointing(policy="selective", fraction=0.5)
    assert_same_gradients(planned(module, batches, own, memory_limit="3.8MiB"), fit(module, batches))
    assert "selective: keeps" in caplog.text
    with pytest.raises(MemoryLimitError, match="taking `ActivationCheckpointing` out of `exclude`"):
        planned(module, batches, memory_limit="3.8MiB", exclude=["activationcheckpointing"])


def test_checkpointing_acts_only_while_the_run_lasts():
    record = planned(deep(), rows_of(256, 1), memory_limit="2.9MiB")
    assert [set(vars(layer)) for layer in record.module.net.modules()] == [
        set(vars(layer)) for layer in deep().net.modules()
    ]
    assert not {"training_step", "validation_step", "on_train_batch_start"} & set(vars(record.trainer.strategy))
    assert "backward" not in vars(record.trainer.precision_plugin)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allow": ["mixed precision"]}, "Did you mean 'mixed_precision'"),
        ({"allow": "lora"}, "must be one of"),
        ({"allow": ["lean_optimizer"], "exclude": ["LeanOptimizer"]}, "Remove one"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(SettingsError, match=message):
        EfficientStrategy(**settings)
