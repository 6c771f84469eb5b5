"""Padding is cut where that is harmless, and only there."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lit_efficient import MicroBatching
from tests.support import models
from tests.support.models import LENGTHS, gpt, text_batch, text_batches, token_loss
from tests.support.training import Task, assert_same_gradients, fit


def widths(record, part=0):
    return [piece[part].shape[1] for piece in record.micro_batches[-1]]


def exact_run(module, batches, **settings):
    record = fit(module, batches, MicroBatching(**settings))
    assert_same_gradients(record, fit(module, batches))
    assert not record.messages
    return record


def test_rows_of_like_length_share_a_piece_at_their_own_width():
    assert widths(exact_run(gpt(), text_batches(width=40), size=2)) == [24, 17, 9, 5]


def test_trim_padding_false_keeps_width_and_order():
    record = exact_run(gpt(), text_batches(), size=2, trim_padding=False)
    assert torch.equal(torch.cat([tokens for tokens, _ in record.micro_batches[0]]), text_batch()[0])


@pytest.mark.parametrize("trim_padding", [True, False])
def test_max_tokens_bounds_every_piece_but_a_longer_row(trim_padding):
    record = exact_run(gpt(), text_batches(), max_tokens=20, trim_padding=trim_padding)
    assert all(tokens.numel() <= 20 or len(tokens) == 1 for tokens, _ in record.micro_batches[0])
    assert max(len(tokens) for tokens, _ in record.micro_batches[0]) == (3 if trim_padding else 1)


def test_auto_splits_off_long_rows_but_makes_no_needless_pieces():
    assert widths(exact_run(gpt(), [text_batch([120] + [4, 6] * 10)])) == [120, 6]
    assert widths(exact_run(gpt(), [text_batch([10, 11] * 10, width=64)])) == [11]


def classify(pool):
    def step(task, batch):
        return F.cross_entropy(task.out(pool(task, task.net(batch[0]), batch)), batch[1])

    return step


def classifier(pool, **attributes):
    return Task(nn.Embedding(models.VOCABULARY, 8), classify(pool), out=nn.Linear(8, 3), **attributes)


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
    assert widths(exact_run(HARMFUL[name](), labelled(text_batches()), size=2)) == [24] * 4
    assert "kept:" in caplog.text


def test_a_loss_averaged_over_padding_too_is_not_cut():
    module = gpt(lambda task, batch: token_loss(task, batch, reduction="none").mean())
    assert widths(exact_run(module, text_batches(), size=2)) == [24] * 4


def test_a_model_that_fails_on_a_later_narrower_piece_gets_its_padding_back(caplog):
    def needs_eight_columns(task, states, batch):
        states.unfold(1, 8, 1)
        return (states * batch[0].ne(0)[..., None]).sum(1)

    batches = labelled([text_batch([10, 24, 12, 9, 15, 20]), text_batch([3, 24, 4, 9, 15, 20])])
    record = exact_run(classifier(needs_eight_columns), batches, size=2)
    assert widths(record)[-3:] == [24] * 3
    assert "kept from now on" in caplog.text


@pytest.mark.parametrize(("name", "is_cut"), [("llama", True), ("gpt2", False)])
def test_left_padding_is_cut_only_where_positions_are_relative(name, is_cut):
    record = exact_run(models.transformer(name), [models.encoded(seed=seed, left=True) for seed in range(2)], size=2)
    assert (min(widths(record, "input_ids")) < 10) == is_cut


def test_source_and_target_are_cut_each_to_its_own_length():
    record = exact_run(models.transformer("t5"), [models.transformer_batch("t5")], size=1)
    assert sorted(widths(record, "input_ids")) == sorted(LENGTHS)
    assert sorted(widths(record, "labels")) == [2, 3, 3, 4, 5, 7, 9, 11]


def test_end_of_text_as_padding_is_kept_where_it_has_a_label():
    batch = models.encoded()
    batch["input_ids"] = batch["input_ids"].masked_fill(batch["attention_mask"].roll(-1, 1) == 0, 1)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert sorted(widths(exact_run(models.transformer("llama"), [batch], size=1), "labels")) == sorted(LENGTHS)


def test_stated_lengths_protect_a_last_token_that_equals_the_padding():
    def by_lengths(task, states, batch):
        return (states * (torch.arange(states.shape[1]) < batch[2][:, None])[..., None]).sum(1)

    batches = [(*batch, torch.tensor(LENGTHS)) for batch in labelled(text_batches())]
    batches[1][0][4, 14:] = 0
    assert sorted(widths(exact_run(classifier(by_lengths), batches, size=1))) == sorted(LENGTHS)


def test_float_features_and_square_masks_are_cut_too():
    def step(task, batch):
        features, allowed = batch
        return (allowed.float() @ task.net(features)).square().sum((1, 2)).mean()

    is_real = text_batch()[0].ne(0)
    batch = (torch.randn(8, 24, 5) * is_real[..., None], is_real[:, :, None] & is_real[:, None])
    record = exact_run(Task(nn.Linear(5, 2), step), [batch], size=2)
    assert [tuple(allowed.shape) for _, allowed in record.micro_batches[0]][-1] == (2, 5, 5)








@pytest.mark.parametrize(("trim", "is_cudnn_on"), [(True, False), (False, True)])
def test_cudnn_attention_is_off_only_while_shapes_vary(trim, is_cudnn_on):
    seen = set()

    def step(task, batch):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return token_loss(task, batch)

    fit(gpt(step), text_batches(2), MicroBatching(size=3, trim_padding=trim))
    assert seen == {is_cudnn_on}
    assert torch.backends.cuda.cudnn_sdp_enabled()
