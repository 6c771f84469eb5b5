"""What counts as padding, and what micro-batches look like."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_efficient import MicroBatching
from tests.support import models
from tests.support.models import LENGTHS, gpt, text_batch, text_batches, token_loss
from tests.support.positions import Positions
from tests.support.training import Task, assert_same_gradients, fit


def exact_run(module, batches, **settings):
    """Gives the record, with the positions that the blocks computed in the last batch."""
    record = fit(module, batches, MicroBatching(**settings), positions := Positions())
    assert_same_gradients(record, fit(module, batches))
    assert not record.messages
    record.computed = max(rows for name, rows in positions.by_weight.items() if "blocks" in name or "layers" in name)
    return record


@pytest.mark.parametrize("trim_padding", [True, False])
def test_micro_batches_keep_width_and_order(trim_padding):
    record = exact_run(gpt(), text_batches(), size=2, trim_padding=trim_padding)
    assert torch.equal(torch.cat([tokens for tokens, _ in record.micro_batches[0]]), text_batch()[0])
    assert record.computed == (sum(LENGTHS) if trim_padding else 8 * 24)


@pytest.mark.parametrize(("max_tokens", "rows"), [(20, 1), (80, 3)])
def test_max_tokens_bounds_every_micro_batch_but_a_wider_row(max_tokens, rows):
    assert (
        max(len(tokens) for tokens, _ in exact_run(gpt(), text_batches(), max_tokens=max_tokens).micro_batches[0])
        == rows
    )


def test_auto_keeps_a_batch_whole_that_fits():
    record = exact_run(gpt(), [text_batch([120] + [4, 6] * 10)])
    assert (len(record.micro_batches[0]), record.computed) == (1, 220)


def classify(pool):
    def step(task, batch):
        return F.cross_entropy(task.out(pool(task, task.blocks(task.net(batch[0])), batch)), batch[1])

    return step


def classifier(pool, **attributes):
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(2)))
    return Task(nn.Embedding(models.VOCABULARY, 8), classify(pool), blocks=blocks, out=nn.Linear(8, 3), **attributes)


def labelled(batches):
    return [(tokens, torch.arange(len(tokens)) % 3) for tokens, _ in batches]


def convolved(task, states, batch):
    mask = batch[0].ne(0)[..., None]
    return (task.conv(states.transpose(1, 2)).transpose(1, 2) * mask).sum(1)


HARMFUL = {
    "mean over all columns": lambda: classifier(lambda task, states, batch: states.mean(1)),
    "last column": lambda: classifier(lambda task, states, batch: states.cumsum(1)[:, -1]),
    "fixed width": lambda: classifier(lambda task, states, batch: task.flat(states.flatten(1)), flat=nn.Linear(192, 8)),
    "convolution": lambda: classifier(convolved, conv=nn.Conv1d(8, 8, 5, padding=2)),
}


@pytest.mark.parametrize("name", HARMFUL)
def test_padding_that_matters_is_kept(name, caplog):
    assert exact_run(HARMFUL[name](), labelled(text_batches()), size=2).computed == 8 * 24
    assert "kept:" in caplog.text


def test_a_mean_over_ignored_positions_too_is_exact():
    module = gpt(lambda task, batch: token_loss(task, batch, reduction="none").mean())
    assert exact_run(module, text_batches(), size=2).computed == sum(LENGTHS)


def test_end_of_text_as_padding_is_kept_where_it_has_a_label():
    batch = models.encoded()
    batch["input_ids"] = batch["input_ids"].masked_fill(batch["attention_mask"].roll(-1, 1) == 0, 1)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert exact_run(models.transformer("llama"), [batch], size=4).computed == sum(LENGTHS)


@pytest.mark.parametrize("product", [torch.matmul, torch.bmm])
@pytest.mark.parametrize("weight_of_padding", [0, 0.5])
def test_pooling_by_a_matrix_product_skips_the_padding_if_its_weights_hide_that(product, weight_of_padding):
    def pooled(task, states, batch):
        return product(batch[0].ne(0).float().clamp_min(weight_of_padding)[:, None], states)[:, 0]

    record = exact_run(classifier(pooled), labelled(text_batches()), size=4)
    assert (record.computed == sum(LENGTHS)) == (weight_of_padding == 0)


def test_stated_lengths_protect_a_last_token_that_equals_the_padding():
    def by_lengths(task, states, batch):
        return (states * (torch.arange(states.shape[1]) < batch[2][:, None])[..., None]).sum(1)

    batches = [(*batch, torch.tensor(LENGTHS)) for batch in labelled(text_batches())]
    batches[1][0][4, 14:] = 0
    assert exact_run(classifier(by_lengths), batches, size=4).computed == sum(LENGTHS)
