"""Where only one row fits, micro-batches are still checked: on a few columns."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lit_efficient import MicroBatching
from lit_efficient.core.rows import RowFinder
from lit_efficient.techniques.batching.layout import RowLayout
from lit_efficient.techniques.batching.sampling import may_point_past, narrowed
from tests.support.models import encoded, text_batch, token_loss
from tests.support.stacks import decoder, llama
from tests.support.training import assert_same_gradients, fit

LONG = [400, 512, 450, 430]


def hidden_count(task, batch):
    return token_loss(task, batch, reduction="sum") * (1 / batch[1].ge(0).sum().item())


def mean_of_rows(task, batch):
    tokens, labels = batch
    losses = F.cross_entropy(task.net(tokens).transpose(1, 2), labels, reduction="none")
    return (losses.sum(1) / labels.ge(0).sum(1)).mean()


CASES = {
    "tokens": lambda: (decoder(4, 32), text_batch(LONG), "6.5MiB"),
    "no padding": lambda: (decoder(4, 32), text_batch([512] * 4), "6.5MiB"),
    "prompts": lambda: (decoder(4, 32), text_batch(LONG, prompts=[300, 390, 100, 410]), "6.5MiB"),
    "a count outside the graph": lambda: (decoder(4, 32, step=hidden_count), text_batch(LONG), "6.5MiB"),
    "a mean of rows": lambda: (decoder(4, 32, step=mean_of_rows), text_batch(LONG), "6.5MiB"),
    "left padding": lambda: (llama(4, 32), encoded(LONG, left=True), "13MiB"),
}


@pytest.mark.parametrize("case", CASES)
def test_rows_that_fit_only_alone_are_checked(case, caplog):
    module, batch, limit = CASES[case]()
    record = fit(module, [batch], MicroBatching(memory_limit=limit))
    assert len(record.micro_batches[0]) == 4
    assert "on 3 rows of 44 columns" in caplog.text
    assert not [each for each in record.warnings if "MicroBatching" in str(each.message)]
    assert_same_gradients(record, fit(module, [batch]))


def test_rows_that_interact_are_noticed_on_a_few_columns():
    def step(task, batch):
        logits = task.net(batch[0])
        return F.cross_entropy((logits - logits.mean(0)).flatten(0, 1), batch[1].flatten())

    record = fit(decoder(4, 32, step=step), [text_batch([512] * 4)], MicroBatching(size=1, memory_limit="6.5MiB"))
    assert any("on 3 rows of 44 columns; likely cause: rows interact" in str(each.message) for each in record.warnings)


def test_columns_in_which_the_rows_are_alike_prove_nothing(caplog):
    batch = text_batch([512] * 4)
    batch[1][0, 200:300] = -100
    fit(decoder(4, 32), [batch], MicroBatching(size=1, memory_limit="6.5MiB"))
    assert "not checked: two rows do not fit" in caplog.text


def layout_of(batch):
    return RowLayout(RowFinder().find(batch), torch.device("cpu"))


@given(st.lists(st.integers(1, 198), min_size=1, max_size=3), st.booleans())
def test_the_columns_hold_the_end_of_the_shortest_row(lengths, left):
    lengths = [200, *lengths]
    batch = encoded(lengths, left=left) | {"lengths": torch.tensor(lengths)}
    narrow = narrowed(layout_of(batch), 44).batch
    real = narrow["attention_mask"].sum(1)
    assert narrow["input_ids"].shape == (len(lengths), 44)
    assert 0 < real.min() < real.max() == 44
    assert torch.equal(narrow["lengths"], real)


def test_numbers_of_columns_are_told_from_other_integers():
    batch = {"input_ids": torch.full((2, 200), 5000), "position_ids": torch.arange(200).repeat(2, 1)}
    assert not may_point_past(layout_of(batch | {"labels": torch.tensor([0, 2])}).rows, 44, 200)
    assert may_point_past(layout_of(batch | {"start": torch.tensor([3, 150])}).rows, 44, 200)
