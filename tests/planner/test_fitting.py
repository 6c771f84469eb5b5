"""The plan keeps to the limit with the least that it takes, and the gradients stay the same."""

import re

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LearningRateFinder, LearningRateMonitor
from torch import nn

from lit_efficient import ActivationCheckpointing, EfficientStrategy, LeanOptimizer, MemoryLimitError, MicroBatching
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.batching import sampling
from lit_efficient.techniques.loss import lazy_head
from lit_efficient.core import limits
from tests.planner.planning import deep, planned, rows_of, setup_of, tables, with_batch_norm
from tests.support.memory import MIB, Untrained, out_of_memory, peak_of_fit
from tests.support.models import adamw, class_loss, table_batches, text_batch, token_loss
from tests.support.stacks import Residual, decoder, stack
from tests.support.training import Task, assert_same_gradients, fit


def test_a_lower_limit_gets_more_checkpointing_and_the_same_gradients():
    module, batches = deep(), rows_of(256)
    plain, fractions = fit(module, batches), []
    for limit in (8, 3.8, 2.9):
        record = planned(module, batches, memory_limit=f"{limit}MiB")
        assert_same_gradients(record, plain)
        fractions.append(setup_of(record).fraction)
    assert 0 == fractions[0] < fractions[1] < fractions[2]


def test_the_limit_holds_by_another_meter_and_one_block_less_would_not_fit():
    module, batches, limit = deep(), rows_of(256), int(3.8 * MIB)
    assert peak_of_fit(module, batches, strategy=EfficientStrategy(memory_limit=limit)) <= limit
    fraction = setup_of(planned(module, batches, memory_limit=limit)).fraction
    fewer = ActivationCheckpointing(policy="full", fraction=fraction - 1 / 6)
    assert peak_of_fit(module, batches, fewer, MicroBatching(size=1), strategy="efficient") > 0.98 * limit


@pytest.mark.gpu
def test_the_allocator_keeps_to_the_limit_on_a_gpu():
    module, batches = decoder(layers=8, width=256, optimizer=adamw), rows_of(8192)
    plain = fit(module, batches, MicroBatching(size=1), accelerator="cuda")
    plain.module.cpu(), plain.trainer.optimizers[0].state.clear(), torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 800 * MIB
    torch.cuda.reset_peak_memory_stats()
    record = planned(module, batches, memory_limit=limit, accelerator="cuda")
    assert torch.cuda.max_memory_reserved() <= limit
    assert setup_of(record).fraction > 0
    assert_same_gradients(record, plain, 1e-3)


def test_dropout_draws_as_in_the_run_set_by_hand_so_planning_leaves_no_trace():
    module, batches = deep(dropout=0.3), rows_of(256, rows=2)
    record = planned(module, batches, MicroBatching(size=1), memory_limit="3.8MiB", steps=400)
    assert setup_of(record).fraction > 0
    assert_same_gradients(record, fit(module, batches, MicroBatching(size=1)))


def test_a_loss_that_cannot_be_split_is_fitted_by_checkpointing():
    module, batches = with_batch_norm(), tables(400, 400)
    record, plain = planned(module, batches, memory_limit="2.5MiB"), fit(module, batches)
    assert setup_of(record).fraction > 0
    assert [len(micro_batches) for micro_batches in record.micro_batches] == [1, 1]
    assert_same_gradients(record, plain)
    torch.testing.assert_close(record.module.state_dict(), plain.module.state_dict())


@pytest.mark.parametrize(("free", "cause"), [(0.3, "Before any activations"), (1.2, "little was left free")])
def test_a_machine_with_next_to_nothing_free_gets_the_cause(free, cause, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda *_, **__: int(free * MIB))
    with pytest.raises(MemoryLimitError, match=cause):
        planned(deep(), rows_of(256), Untrained())


def test_it_is_split_only_if_that_is_allowed():
    module, batches = with_batch_norm(), tables(400)
    with pytest.raises(MemoryLimitError, match=r"(?s)BatchNorm.*close the gap.*allow: \[inexact_split\]"):
        planned(module, batches, Untrained(), memory_limit="0.9MiB")
    record = planned(module, batches, memory_limit="0.9MiB", allow=["inexact_split"])
    assert len(record.micro_batches[0]) > 1
    assert not setup_of(record).fraction
    assert "do not give the whole batch's gradient" in record.warned


@pytest.mark.parametrize(
    ("make", "batches", "limit"),
    [(deep, [*rows_of(64), *rows_of(256)], "3.8MiB"), (with_batch_norm, tables(100, 100, 400, 400), "2.5MiB")],
)
def test_a_later_batch_that_does_not_fit_tightens_the_plan(make, batches, limit, caplog):
    module = make()
    record = planned(module, batches, memory_limit=limit)
    assert len(re.findall("Planner, step 2: .* checkpointing", caplog.text)) == caplog.text.count("Planner, step") == 1
    assert setup_of(record).fraction > 0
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


def masked_if_padded(task, batch):
    """Keeps 1 MiB more for a row with padding, as a mask does."""
    tokens, _ = batch
    extra = task.net[-1].bias[0].expand(len(tokens), 2**17 if (tokens == 0).any() else 1).exp().exp()
    return token_loss(task, batch) + 0 * extra.mean()


def test_rows_that_no_check_has_room_for_stay_padded_and_whole(monkeypatch):
    monkeypatch.setattr(sampling, "WIDTHS", ())  # as for rows that cannot be narrowed
    module, batches = decoder(width=32), [text_batch([240, 256])]
    options = {"exclude": ["ActivationCheckpointing", "ChunkedLoss", "FlashAttention"], "memory_limit": "2MiB"}
    record = planned(module, batches, **options)
    assert [tokens.shape for tokens, _ in record.micro_batches[0]] == [(2, 256)]
    assert setup_of(record).sliced
    assert_same_gradients(record, fit(module, batches))
    with pytest.raises(MemoryLimitError, match="Nothing fits"):
        planned(decoder(width=32, step=masked_if_padded), batches, Untrained(), **options | {"memory_limit": "1MiB"})


def test_shorter_batches_get_more_rows_than_a_first_that_ran_as_single_rows():
    batches = [text_batch([length] * 4) for length in (256, 16)]
    record = planned(decoder(width=32), batches, memory_limit="2MiB", exclude=["ChunkedLoss"])
    assert [len(micro_batches) for micro_batches in record.micro_batches] == [4, 1]


class NeedsCheckpointing(Residual):
    """Fails from the second update on, unless its activations are dropped."""

    is_armed = False

    def forward(self, x):
        if self.is_armed and torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
            raise out_of_memory()
        return super().forward(x)


def test_a_real_failure_on_single_rows_tightens_it_too():
    def step(task, batch):
        task.net.blocks[2].is_armed = task.global_step > 0 and task.is_tight
        return class_loss(task, batch)

    module = stack(NeedsCheckpointing, step=step, is_tight=True)
    record = planned(module, table_batches(3))
    assert setup_of(record).fraction == 1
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
    assert re.search(r"16.\d MiB \(weights 4.0\d MiB, gradients 4.0\d MiB, optimizer state 8.0\d MiB, activ", facts)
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


def test_the_error_names_only_techniques_that_act():
    with pytest.raises(MemoryLimitError, match="With full checkpointing of all blocks, the whole batch"):
        planned(with_batch_norm(), tables(100), memory_limit="0.1MiB")


def test_what_the_user_has_set_is_kept():
    module, batches = deep(), rows_of(256)
    own = ActivationCheckpointing(policy="selective", fraction=0.5)
    record = planned(module, batches, own, memory_limit="8MiB")
    assert not setup_of(record).fraction
    with pytest.raises(MemoryLimitError):
        planned(module, batches, own, memory_limit="2.9MiB")
    with pytest.raises(MemoryLimitError, match="taking `ActivationCheckpointing` out of `exclude`"):
        planned(module, batches, memory_limit="3.8MiB", exclude=["activationcheckpointing"])


def test_a_technique_that_fails_its_trial_is_dropped_with_the_reason(caplog, monkeypatch):
    def fails(*args):
        raise TypeError("not on this model")

    monkeypatch.setattr(lazy_head, "chunked_cross_entropy", fails)
    module, batches = decoder(), rows_of(64)
    assert_same_gradients(planned(module, batches), fit(module, batches))
    assert re.search("ChunkedLoss +not used: its trial failed .TypeError: not on this model", caplog.text)


def test_a_technique_that_changes_the_gradient_is_dropped(caplog):
    def step(task, batch):
        is_chunked = type(task.net(batch[0])) is not torch.Tensor
        return token_loss(task, batch) * (1.01 if is_chunked else 1)

    module, batches = decoder(step=step), rows_of(64)
    assert_same_gradients(planned(module, batches), fit(module, batches))
    assert re.search("ChunkedLoss +not used: error 1.0e-02 against the plain step", caplog.text)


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
