"""Blocks that users write themselves are packed where that is exact, and else trimmed or left alone."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from lit_efficient import ChunkedLoss, SequencePacking
from lit_efficient.core.errors import SettingsError
from tests.support.models import LENGTHS, VOCABULARY, gpt, text_batch, text_batches, token_loss
from tests.support.positions import packed_exactly
from tests.support.stacks import count_runs
from tests.support.training import Task, fit

REAL, PADDED = sum(LENGTHS), len(LENGTHS) * max(LENGTHS)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def attend(self, query, key, value, *extra):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    def forward(self, hidden, *extra):
        rows, length, width = hidden.shape
        parts = self.heads(self.norm(hidden)).view(rows, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        return hidden + self.out(self.attend(*parts, *extra).transpose(1, 2).contiguous().view(rows, length, width))


class Net(nn.Module):
    def __init__(self, kind, extra=lambda tokens: (), call=lambda block, *args: block(*args)):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.blocks, self.extra, self.call = nn.ModuleList(kind() for _ in range(2)), extra, call

    def hidden(self, tokens):
        hidden, extra = self.embedding(tokens), self.extra(tokens)
        for block in self.blocks:
            hidden = self.call(block, hidden, *extra)
        return hidden

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


def task(kind=Block, step=token_loss, **options):
    return Task(Net(kind, **options), step)


class ImportedByName(Block):
    def attend(self, query, key, value):
        return scaled_dot_product_attention(query, key, value, is_causal=True)


class Masked(Block):
    def attend(self, query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask)


def key_mask(tokens):
    return (tokens.ne(0)[:, None, None],)


def alibi(tokens):
    distance = torch.arange(tokens.shape[1])[:, None] - torch.arange(tokens.shape[1])
    return ((distance * torch.tensor([-0.5, -0.1])[:, None, None]).masked_fill(distance < 0, -torch.inf),)


class GivenAngles(Block):
    def attend(self, query, key, value, angles):
        return super().attend(query * angles.cos(), key * angles.sin(), value)


class Multihead(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.out = nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 16)

    def forward(self, hidden, padding):
        return hidden + self.out(self.attention(hidden, hidden, hidden, key_padding_mask=padding)[0])


class OwnRotation(Block):
    """Rotary positions, which a few rows would pass in a packed row, from a table that a batch would overrun."""

    def attend(self, query, key, value):
        angles = torch.outer(torch.arange(64.0), torch.tensor([1.0, 0.3, 0.1, 0.03]))[: query.shape[2]]
        turn = torch.polar(torch.ones_like(angles), angles)
        query, key = (torch.view_as_real(torch.complex(*each.chunk(2, -1)) * turn).flatten(-2) for each in (query, key))
        return super().attend(query, key, value)


class WrittenOut(Block):
    def attend(self, query, key, value):
        sees = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
        return (query @ key.mT).masked_fill(~sees, -torch.inf).softmax(-1) @ value


class Recurrent(Block):
    def attend(self, query, key, value):
        return (query * value).cumsum(2).tanh()


class GatedFromZero(Block):
    """At the start, nothing of the earlier token reaches the output."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(8))

    def attend(self, query, key, value):
        return super().attend(query, key + self.gate * F.pad(key, (0, 0, 1, -1)), value)


class CheckpointsItsAttention(Block):
    def attend(self, *parts):
        return checkpoint(super().attend, *parts, use_reentrant=True)


ONE_ROW = {
    "causal": task,
    "imported by name": lambda: task(ImportedByName),
    "a mask of keys": lambda: task(Masked, extra=key_mask),
    "a bias": lambda: task(Masked, extra=alibi),
    "given angles": lambda: task(
        GivenAngles, extra=lambda tokens: (torch.arange(tokens.shape[1])[:, None] * torch.arange(8.0),)
    ),
    "nn.MultiheadAttention": lambda: task(Multihead, extra=lambda tokens: (tokens.eq(0),)),
    "nn.TransformerEncoder": gpt,
    "changed in place between blocks": lambda: task(call=lambda block, hidden: block(hidden).mul_(0.5)),
}


@pytest.mark.parametrize("name", ONE_ROW)
def test_blocks_that_take_one_row(name, either_attention):
    positions = packed_exactly(ONE_ROW[name](), text_batches(3))[1]
    assert (positions.calls, positions.most()) == (1, REAL)


@pytest.mark.parametrize("kind", [OwnRotation, WrittenOut, Recurrent, GatedFromZero])
def test_blocks_that_take_groups_of_rows(kind, caplog):
    positions = packed_exactly(task(kind), text_batches(3))[1]
    assert positions.calls == 1
    assert positions.most() <= 1.2 * REAL
    assert "trimmed groups of rows" in caplog.text


def in_a_closure(block, hidden):
    return torch.utils.checkpoint.checkpoint(lambda x: block(x), hidden, use_reentrant=False)


CHECKPOINTED = {
    "around the block": lambda: task(call=lambda *args: checkpoint(*args, use_reentrant=False)),
    "around the block, reentrant": lambda: task(call=lambda *args: checkpoint(*args, use_reentrant=True)),
    "around a closure": lambda: task(call=in_a_closure),
    "inside it, reentrant": lambda: task(CheckpointsItsAttention),
}


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_blocks_that_the_step_checkpoints_are_packed_and_recomputed(name):
    module = CHECKPOINTED[name]()
    runs = count_runs([module.net.blocks[1].norm])
    assert packed_exactly(module, text_batches(3))[1].most("blocks") == REAL
    if "around" in name:  # both fits have run it twice in each step
        assert runs[0] >= 2 * 3 * 2


def test_a_checkpoint_around_more_than_blocks_stays_where_it_is():
    norm = nn.BatchNorm1d(max(LENGTHS), affine=False)
    module = task(call=lambda block, hidden: checkpoint(lambda x: norm(block(x)), hidden, use_reentrant=False))
    assert packed_exactly(module, text_batches(3))[1].most("blocks") == PADDED


@pytest.mark.parametrize("lengths", [LENGTHS, [8, 3, 2, 5, 8, 1, 4, 2]], ids=["wide", "as wide as it has rows"])
def test_an_encoder_with_time_first(lengths, either_attention):
    def step(task, batch):
        hidden = task.encoder(task.net.embedding(batch[0].T), src_key_padding_mask=batch[0].eq(0))
        return F.cross_entropy(task.net.head(hidden.transpose(0, 1)).flatten(0, 1), batch[1].flatten())

    module = task(step=step)
    module.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0), 2, enable_nested_tensor=False)
    assert packed_exactly(module, text_batches(lengths=lengths))[1].most() == sum(lengths)


def test_a_decoder_with_cross_attention(either_attention):
    def step(task, batch):
        (source, _), (target, labels) = batch
        masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), source.eq(0))
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        hidden = task.both(task.net.embedding(source), task.net.embedding(target), tgt_mask=causal, **masks)
        return F.cross_entropy(task.net.head(hidden).flatten(0, 1), labels.flatten())

    module = task(step=step)
    module.both = nn.Transformer(16, 2, 2, 2, 32, 0.0, batch_first=True)
    batches = [(text_batch(seed=seed), text_batch([4, 2, 9, 7, 3, 3, 11, 5], seed)) for seed in range(2)]
    positions = packed_exactly(module, batches)[1]
    assert (positions.most("encoder"), positions.most("decoder.layers.1.linear1")) == (REAL, 44)


def test_padding_that_shows_only_in_the_labels():
    batches = [(torch.randint(1, VOCABULARY, labels.shape), labels) for _, labels in text_batches()]
    assert packed_exactly(task(), batches)[1].most() == REAL


def test_padded_features():
    def step(task, batch):
        hidden = task.project(batch[0])
        for block in task.net.blocks:
            hidden = block(hidden)
        return (hidden.square().sum(-1) * batch[0].ne(0).any(-1)).mean()

    module = task(step=step)
    module.project = nn.Linear(5, 16)
    batches = [(torch.randn(8, 24, 5) * tokens.ne(0)[..., None],) for tokens, _ in text_batches(3)]
    assert packed_exactly(module, batches)[1].most("blocks") == REAL


def squared_logits(task, batch):
    return (task.net(batch[0]).square().sum(-1) * batch[1].ge(0)).mean()


def with_accuracy(task, batch):
    logits, counted = task.net(batch[0]), batch[1] != -100
    task.log("accuracy", (logits.argmax(-1) == batch[1])[counted].float().mean())
    return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


@pytest.mark.parametrize("others", [[], [ChunkedLoss()]], ids=["alone", "beside ChunkedLoss"])
@pytest.mark.parametrize("step", [squared_logits, with_accuracy])
def test_the_head_skips_padding_where_the_loss_cannot_be_chunked(step, others):
    positions = packed_exactly(task(step=step), text_batches(), *others)[1]
    # A chunked loss and an `argmax` each take the product once.
    assert positions.most("head") <= (2 if others and step is with_accuracy else 1) * REAL


def test_blocks_by_name():
    positions = packed_exactly(task(), text_batches(), packing=SequencePacking(blocks="blocks.1"))[1]
    assert (positions.most("blocks.0"), positions.most("blocks.1")) == (PADDED, REAL)
    with pytest.raises(SettingsError, match="SequencePacking's `blocks` 'blokcs' matches no layer"):
        fit(task(), text_batches(), SequencePacking(blocks="blokcs"))


def test_a_model_without_blocks_is_named():
    module = Task(nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)), token_loss)
    assert "no repeated blocks" in packed_exactly(module, text_batches())[0].no_effect[0]


@settings(max_examples=30)
@given(
    lengths=st.lists(st.lists(st.integers(1, 17), min_size=1, max_size=9), min_size=1, max_size=4),
    name=st.sampled_from(["causal", "a mask of keys", "given angles", "nn.MultiheadAttention", "groups"]),
    width=st.sampled_from([None, 17]),
)
def test_any_lengths(lengths, name, width):
    """Rows, widths and totals that happen to equal each other or a feature size are among them."""
    torch.manual_seed(0)
    module = task(WrittenOut) if name == "groups" else ONE_ROW[name]()
    packed_exactly(module, [text_batch(each, seed, width) for seed, each in enumerate(lengths)])
