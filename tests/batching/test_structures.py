"""Any batch structure is split, with every part staying with its row."""

import dataclasses
from collections import OrderedDict, namedtuple
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lit_efficient import ChunkedLoss, MicroBatching
from lit_efficient.core.errors import SettingsError
from tests.support import models
from tests.support.models import class_loss, gpt, mlp, table_batch, table_batches, text_batch, token_loss
from tests.support.training import Task, assert_same_gradients, fit

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Fields:
    first: object
    second: object
    source: str = "train"


def batch_encoding(first, second):
    from transformers import BatchEncoding

    return BatchEncoding({"first": first, "second": second})


def by_key(batch):
    return batch["first"], batch["second"]


def by_attribute(batch):
    return batch.first, batch.second


CONTAINERS = {
    "tuple": (lambda first, second: (first, second), tuple),
    "list": (lambda first, second: [first, second], tuple),
    "named tuple": (Pair, by_attribute),
    "dict": (lambda first, second: {"first": first, "second": second, "epoch": 3, "none": None}, by_key),
    "ordered dict": (lambda first, second: OrderedDict(first=first, second=second), by_key),
    "namespace": (lambda first, second: SimpleNamespace(first=first, second=second), by_attribute),
    "dataclass": (Fields, by_attribute),
    "BatchEncoding": (batch_encoding, by_attribute),
}
ROW_TAGS = {
    "strings": (lambda ids: [f"row {each}" for each in ids], lambda tags: [int(tag[4:]) for tag in tags]),
    "array": (np.array, lambda tags: tags.tolist()),
    "dicts": (lambda ids: [{"id": each} for each in ids], lambda tags: [tag["id"] for tag in tags]),
    "ragged tensors": (
        lambda ids: [torch.full((9 + row,), each) for row, each in enumerate(ids)],
        lambda tags: [int(tag[0]) for tag in tags],
    ),
}


@settings(max_examples=35)
@given(
    outer=st.sampled_from(list(CONTAINERS)),
    inner=st.sampled_from(list(CONTAINERS)),
    tags=st.sampled_from(list(ROW_TAGS)),
    lengths=st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=9), min_size=1, max_size=3),
    size=st.one_of(st.just("auto"), st.integers(1, 6)),
    max_tokens=st.one_of(st.none(), st.integers(8, 64)),
    chunked=st.booleans(),
)
def test_any_structure_lengths_and_size(outer, inner, tags, lengths, size, max_tokens, chunked):
    (pack_outer, unpack_outer), (pack_inner, unpack_inner) = CONTAINERS[outer], CONTAINERS[inner]
    write_tags, read_tags = ROW_TAGS[tags]

    def step(task, batch):
        text, row_tags = unpack_outer(batch)
        tokens, labels = unpack_inner(text)
        assert type(batch) is type(batches[0])
        assert read_tags(row_tags) == tokens[:, 0].tolist()
        return token_loss(task, (tokens, labels))

    texts = [text_batch(each, seed) for seed, each in enumerate(lengths)]
    batches = [pack_outer(pack_inner(*text), write_tags(text[0][:, 0].tolist())) for text in texts]
    torch.manual_seed(0)
    module = gpt(step)
    record = fit(module, batches, MicroBatching(size=size, max_tokens=max_tokens), *[ChunkedLoss()] * chunked)
    assert_same_gradients(record, fit(module, batches))
    assert record.messages == record.no_effect
    for micro_batches, text in zip(record.micro_batches, texts, strict=True):
        rows = [len(unpack_inner(unpack_outer(micro_batch)[0])[0]) for micro_batch in micro_batches]
        assert sum(rows) == len(text[0])
        assert size == "auto" or max(rows) <= size


def split_exactly(module, batches, size):
    record = fit(module, batches, MicroBatching(size=size))
    assert_same_gradients(record, fit(module, batches))
    assert not record.messages
    return record


def test_a_shared_tensor_stays_whole_even_in_a_last_batch_of_its_size():
    module = mlp(lambda task, batch: class_loss(task, batch[:2], weight=batch[2]))
    batches = [(*table_batch(rows), torch.tensor([1.0, 2.0, 3.0, 4.0])) for rows in (10, 4)]
    assert len(split_exactly(module, batches, 2).micro_batches[1]) == 2


def test_two_views_stay_two_in_a_last_batch_of_two():
    module = mlp(lambda task, batch: class_loss(task, (batch[0][0] - batch[0][1], batch[1])))
    batches = [[[inputs, inputs.flip(1)], labels] for inputs, labels in (table_batch(5), table_batch(2))]
    assert len(split_exactly(module, batches, 1).micro_batches[1]) == 2


@pytest.mark.parametrize("rows", [2, 3, 10])
def test_a_list_of_samples(rows):
    def step(task, batch):
        return class_loss(task, (torch.stack([row["x"] for row in batch]), torch.stack([row["y"] for row in batch])))

    samples = [{"x": x, "y": y} for x, y in zip(*table_batch(2 * rows), strict=True)]
    record = split_exactly(mlp(step), DataLoader(samples, batch_size=rows, collate_fn=list), 1)
    assert len(record.micro_batches[0]) == rows


def test_a_read_only_mapping():
    batches = DataLoader([dict(enumerate(table_batch()))], batch_size=None, collate_fn=MappingProxyType)
    module = mlp(lambda task, batch: class_loss(task, (batch[0], batch[1])))
    module.transfer_batch_to_device = lambda batch, *_: batch
    assert len(split_exactly(module, batches, 5).micro_batches[0]) == 2


def test_a_tokenizers_encodings_follow_their_rows():
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({"[PAD]": 0, "a": 1, "b": 2, "c": 3}, unk_token="[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")

    def step(task, batch):
        assert [batch.tokens(row)[0] for row in range(len(batch.input_ids))] == [
            "_abc"[at] for at in batch.input_ids[:, 0]
        ]
        return models.own_loss(task, {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)})

    batch = tokenizer(
        ["a b", "b c a c b a", "c a b", "b b a c"], padding=True, return_tensors="pt", return_token_type_ids=False
    )
    assert len(split_exactly(Task(models.transformer("llama").net, step), [batch], 2).micro_batches[0]) == 2


class Graphs:
    """A batch that only its author can split."""

    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels


def graph_loss(task, batch):
    return class_loss(task, (batch.inputs, batch.labels), weight=torch.tensor([0.2, 1.0, 3.3, 0.6]))


class SplitsGraphs(Task):
    def efficient_split_batch(self, batch, size):
        return [Graphs(*pair) for pair in zip(batch.inputs.split(size), batch.labels.split(size), strict=True)]


class SplitsTimeFirst(Task):
    def efficient_split_batch(self, batch, size):
        return list(zip(*(part.split(size, dim=1) for part in batch), strict=True))


def test_the_modules_own_split():
    record = split_exactly(SplitsGraphs(mlp().net, graph_loss), [Graphs(*each) for each in table_batches()], 4)
    assert [len(micro_batch.labels) for micro_batch in record.micro_batches[0]] == [4, 4, 2]


def test_the_modules_own_split_of_time_first_tensors():
    module = SplitsTimeFirst(gpt().net, lambda task, batch: token_loss(task, (batch[0].T, batch[1].T)))
    record = split_exactly(module, [tuple(part.T for part in text_batch())], 3)
    assert [tokens.shape for tokens, _ in record.micro_batches[0]] == [(24, 3), (24, 3), (24, 2)]


def test_a_batch_without_rows_stays_whole_and_names_the_hook():
    record = fit(mlp(graph_loss), [Graphs(*table_batch())], MicroBatching(size=4))
    assert "efficient_split_batch" in record.no_effect[0]


def test_a_split_hook_that_returns_no_list():
    with pytest.raises(SettingsError, match="must return a list of batches"):
        fit(mlp(efficient_split_batch=lambda batch, size: None), table_batches(), MicroBatching(size=4))


def test_a_step_that_changes_its_batch_in_place():
    def step(task, batch):
        return class_loss(task, (batch[0].mul_(2), batch[1]))

    split_exactly(mlp(step), table_batches(), 4)


def test_a_batch_with_a_graph_of_its_own_stays_whole():
    class Projects(Task):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.projection(batch[0]), batch[1]

    module = Projects(mlp().net, class_loss, projection=torch.nn.Linear(6, 6))
    record = fit(module, table_batches(), MicroBatching(size=4))
    assert_same_gradients(record, fit(module, table_batches()))
    assert "computed with gradients" in record.no_effect[0]
