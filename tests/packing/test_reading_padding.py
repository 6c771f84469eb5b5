"""Whatever reads padding gets the plain step's values, also when it starts to only in mid-run."""

import random

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torchmetrics import MeanMetric

from lit_efficient import EfficientStrategy, MicroBatching, SequencePacking
from tests.packing.families import batches_for, family
from tests.packing.test_hand_written import PADDED, REAL, Block, Masked, key_mask, task
from tests.support.memory import peak_of_fit
from tests.support.models import gpt, text_batch, text_batches, token_loss
from tests.support.positions import Positions, packed_exactly
from tests.support.same_run import assert_fits_exactly
from tests.support.training import Evaluated, fit


def reading(read, since=0):
    def step(task, batch):
        task.steps += 1
        task.total.update(batch[0].float().mean())
        hidden = task.net.hidden(batch[0])
        loss = F.cross_entropy(task.net.head(hidden).flatten(0, 1), batch[1].flatten())
        task.log("loss", loss := loss + read(task, hidden) if task.global_step >= since else loss, on_epoch=True)
        return loss

    module = task(step=step)
    module.steps, module.total = 0, MeanMetric()
    return module


def gated(task, values):
    """By a tensor, so that the step's code and constants stay the same."""
    return values * values.new_tensor([task.global_step > 0])


READERS = {
    "a mean": lambda task, hidden: gated(task, hidden).mean(),
    "a square, which has no slope at zero": lambda task, hidden: gated(task, hidden).square().mean(),
    "the last column": lambda task, hidden: gated(task, hidden[:, -1]).sin().mean(),
    "logits": lambda task, hidden: gated(task, task.net.head(hidden).logsumexp(-1)).square().mean(),
}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", READERS)
def test_a_loss_that_starts_to_read_padding(name, accumulate, accelerator, caplog):
    options = {"accumulate_grad_batches": accumulate, "accelerator": accelerator}
    record, positions = packed_exactly(reading(READERS[name]), text_batches(6), **options)
    assert "the padding of its result is needed" in caplog.text
    assert (positions.calls, positions.most("blocks")) == (1, PADDED)
    assert record.module.steps == record.module.total.update_count == 6


def test_a_loss_that_reads_padding_from_the_start_is_never_packed():
    record, positions = packed_exactly(reading(lambda task, hidden: hidden.mean()), text_batches())
    assert (positions.calls, positions.most("blocks")) == (1, PADDED)
    assert "the padding of its result is needed, for `mean`" in record.no_effect[0]


def test_one_read_of_the_padding_leaves_the_blocks_padded():
    module = reading(lambda task, hidden: hidden.mean() if task.global_step == 1 else 0)
    assert packed_exactly(module, text_batches(4))[1].most("blocks") == PADDED


def test_a_term_with_a_factor_of_zero_reads_nothing_yet():
    packed_exactly(reading(lambda task, hidden: hidden.mean() * task.current_epoch), text_batches(), max_epochs=3)


def test_a_late_read_of_the_padding_keeps_to_a_limit():
    def step(task, batch):
        output = task.net(**batch, output_hidden_states=True)
        task.predicted = output.logits.detach().argmax(-1) if task.global_step else None
        return output.loss + (output.hidden_states[-1].mean() if task.global_step else 0)

    module, batches = family("llama", step, num_hidden_layers=6), batches_for("llama", 3)
    assert_fits_exactly(module, batches, peak_of_fit(module, batches) // 2)


def logging(name):
    return lambda task, hidden: task.log(name(task), hidden.std(), on_epoch=False) or 0


@pytest.mark.parametrize("since", [0, 3])
def test_a_new_log_that_reads_padding(since):
    assert packed_exactly(reading(logging(lambda task: "spread"), since), text_batches(5))[1].most("blocks") == PADDED


def test_a_log_that_reads_padding_from_a_later_epoch():
    module = reading(
        lambda task, hidden: task.log("spread", (hidden if task.current_epoch else hidden[:, 0]).std()) or 0
    )
    packed_exactly(module, text_batches(), max_epochs=2)


WITHOUT_A_GRADIENT = {
    "a target whose factor starts at zero": lambda task, hidden: (
        task.global_step * F.mse_loss(hidden[:, 0], hidden.detach().mean(1))
    ),
    "the same before the mean": lambda task, hidden: (
        task.global_step * (hidden[:, 0] - hidden.detach().mean(1)).square()
    ).mean(),
    "a target from a later step": lambda task, hidden: F.mse_loss(
        hidden[:, 0], hidden.detach().mean(1) if task.global_step else hidden.detach()[:, 0]
    ),
}


@pytest.mark.parametrize("name", WITHOUT_A_GRADIENT)
def test_padding_that_is_read_without_a_gradient(name):
    assert packed_exactly(reading(WITHOUT_A_GRADIENT[name]), text_batches(3))[1].most("blocks") == PADDED


def test_what_the_step_stores_has_its_padding():
    module = reading(lambda task, hidden: setattr(task, "features", hidden.detach()) or 0)
    torch.testing.assert_close(
        packed_exactly(module, text_batches())[0].module.features, fit(module, text_batches()).module.features
    )


def test_a_logged_time_is_no_reason_to_keep_padding():
    ticks = iter(range(1, 1000))
    positions = Positions()
    fit(
        reading(lambda task, hidden: task.log("seconds", float(next(ticks))) or 0),
        text_batches(),
        SequencePacking(),
        positions,
    )
    assert positions.most("blocks") == REAL


def first_token_loss(task, batch, tokens=None):
    return task.net.hidden(batch[0] if tokens is None else tokens)[:, 0].square().mean()


class WrittenOutMasked(Block):
    def attend(self, query, key, value, mask):
        return (query @ key.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ value

    def forward(self, hidden, mask):
        return super().forward(hidden, mask)


@pytest.mark.parametrize("kind", [Masked, WrittenOutMasked])
def test_rows_that_the_step_reorders_later(kind, either_attention, caplog):
    """Only the first position reaches the loss, so only the mask shows that real tokens were taken for padding."""
    module = task(
        kind, lambda task, batch: first_token_loss(task, batch, batch[0].roll(task.global_step, 0)), extra=key_mask
    )
    packed_exactly(module, text_batches(3, lengths=[2, 24, 5, 11]))
    assert "attend to padding" in caplog.text


class Unmasked(Block):
    def attend(self, *parts):
        return F.scaled_dot_product_attention(*parts)


def test_attention_without_a_mask_keeps_its_padding():
    assert packed_exactly(task(Unmasked, first_token_loss), text_batches())[1].most("blocks") == PADDED


class Convolving(Block):
    def attend(self, query, key, value):
        return value + F.pad(value, (0, 0, -1, 1))


class Balancing(Block):
    """Returns a mean over all positions, which the loss takes in only later."""

    def forward(self, hidden):
        self.balance = hidden.square().mean()
        return super().forward(hidden)


def balanced(task, batch):
    return token_loss(task, batch) + task.global_step * task.net.blocks[1].balance


class Normalising(Block):
    def attend(self, *parts):
        return F.batch_norm(super().attend(*parts), None, None, training=True)


@pytest.mark.parametrize(
    "module", [lambda: task(Convolving), lambda: task(Balancing, balanced), lambda: task(Normalising)]
)
def test_blocks_that_read_padding_keep_it(module):
    assert packed_exactly(module(), text_batches(3))[0].no_effect


class Limited(Block):
    def forward(self, hidden):
        assert hidden.shape[1] <= 64, "the context has 64 positions"
        return super().forward(hidden)


def test_a_block_that_refuses_only_the_whole_packed_batch_gets_groups():
    assert packed_exactly(task(Limited), text_batches(3))[1].most("blocks") <= 1.2 * REAL


class Hooks(Callback):
    def __init__(self, target, kind, since=0):
        self.target, self.kind, self.since, self.seen = target, kind, since, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.since:
            getattr(module.get_submodule(self.target), self.kind)(
                lambda layer, *given: self.seen.append(given[-1][0].detach().clone())
            )


@pytest.mark.parametrize("since", [0, 1])
@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"])
@pytest.mark.parametrize("target", ["net.blocks.0", "net.blocks.0.out", "net.blocks.1.norm"])
def test_hooks_see_what_they_saw(target, kind, since):
    module, hooks, positions = task(), [Hooks(target, kind, since) for _ in range(2)], Positions()
    fit(module, text_batches(), hooks[0], SequencePacking(), positions)
    fit(module, text_batches(), hooks[1])
    torch.testing.assert_close(hooks[0].seen[-1], hooks[1].seen[-1])
    assert positions.most("blocks.1") == (PADDED if "blocks.1" in target else REAL)


def test_a_hook_on_a_hidden_state_gets_its_gradient():
    def call(block, hidden):
        hidden.register_hook(lambda gradient: 2 * gradient)
        return block(hidden)

    assert packed_exactly(task(call=call), text_batches())[1].most("blocks.1") == REAL


def test_validation_that_reads_padding():
    module = Evaluated(task().net, token_loss, evaluate=lambda task, batch: task.log("mean", task.net(batch[0]).mean()))
    assert packed_exactly(module, text_batches(), validation=text_batches())[1].most("blocks") == REAL


def test_a_step_that_counts_and_tosses_coins_runs_as_in_plain_lightning():
    def step(task, batch):
        task.tosses.append(random.random() < 0.5)
        return token_loss(task, batch) * min(1, len(task.tosses) / 4) * (1 + task.tosses[-1])

    runs, module = [], gpt(step, tosses=[])
    for options in ({"strategy": "efficient"}, {}):
        random.seed(0)
        runs.append(fit(module, text_batches(6), **options))
    assert runs[0].module.tosses == runs[1].module.tosses
    torch.testing.assert_close(runs[0].weights, runs[1].weights, rtol=1e-5, atol=1e-6)


def test_lightnings_hooks_keep_their_order():
    def run(**options):
        order, watcher = [], Callback()
        for name in ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"):
            setattr(
                watcher,
                name,
                lambda _, module, *args, name=name: order.append((name, module.net.head.weight.grad is None)),
            )
        fit(gpt(), text_batches(4), watcher, accumulate_grad_batches=2, **options)
        return order

    assert [name for name, _ in run(strategy="efficient")] == [name for name, _ in run()]
    assert [each for each in run(strategy="efficient") if each[0] != "on_before_backward"] == [
        each for each in run() if each[0] != "on_before_backward"
    ]


@pytest.mark.parametrize(
    ("callbacks", "exclude", "computed"),
    [
        ([], (), REAL),
        ([], ["MicroBatching"], REAL),
        ([], ["SequencePacking"], PADDED),
        ([MicroBatching()], ["SequencePacking"], PADDED),
        ([MicroBatching(trim_padding=False)], (), PADDED),
        ([MicroBatching(trim_padding=False), SequencePacking()], (), REAL),
    ],
)
def test_what_brings_it(callbacks, exclude, computed):
    fit(gpt(), text_batches(), *callbacks, positions := Positions(), strategy=EfficientStrategy(exclude=exclude))
    assert positions.most("blocks") == computed


def test_the_first_padded_batch_may_come_late():
    assert packed_exactly(gpt(), [text_batch([9] * 8), *text_batches()])[1].most("blocks") == REAL


def test_a_first_batch_of_one_row_clears_nothing_for_several():
    class Running(Block):
        def attend(self, query, key, value):
            return value.cumsum(2)

    packed_exactly(task(Running), [text_batch([5], width=24), *text_batches()])


def test_the_module_is_left_as_it_was():
    module = gpt()
    record = fit(module, text_batches(), SequencePacking())
    assert [set(vars(each)) for each in record.module.net.modules()] == [
        set(vars(each)) for each in module.net.modules()
    ]
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    assert torch.backends.mha.get_fastpath_enabled()
