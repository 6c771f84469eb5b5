"""On an accelerator's paths, a steady step waits only for padding, masks and labels, and more rows add no launches."""

import pytest

from lit_efficient import ChunkedLoss, SequencePacking
from tests.packing.families import batches_for, family
from tests.support.accelerator import Costs, ragged_lengths
from tests.support.models import own_loss
from tests.support.training import assert_same_gradients, fit

pytestmark = pytest.mark.usefixtures("like_an_accelerator")


def ragged(name, rows=8, count=4, **options):
    return [batches_for(name, 1, lengths=ragged_lengths(rows, seed), **options)[0] for seed in range(count)]


@pytest.mark.parametrize(
    ("name", "left"), [("llama", False), ("llama", True), ("mistral", False), ("bert", False), ("bart", False)]
)
def test_a_steady_step_reads_its_padding_each_stacks_mask_and_its_labels_once(name, left, monkeypatch, caplog):
    module, batches = family(name), ragged(name, left=left)
    record = fit(module, batches, costs := Costs(monkeypatch), strategy="efficient")
    assert_same_gradients(record, fit(module, batches))
    assert "one packed row" in caplog.text
    masks = ["core.attention.masks"] * (2 if name == "bart" else 1)
    assert costs.reads[-2:] == [["core.padding", *masks, "deferred.losses"]] * 2
    assert record.calls == 4


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_more_rows_take_no_more_operators(name, monkeypatch):
    counts = []
    for rows in (8, 48):
        fit(family(name), ragged(name, rows, 3), costs := Costs(monkeypatch), strategy="efficient")
        counts.append(costs.operators[-1])
    assert counts[0] >= counts[1] > 100


def test_the_head_still_skips_the_ignored_labels(monkeypatch):
    from lit_efficient.techniques.loss import head_products

    rows, write = [], head_products.write_logits
    monkeypatch.setattr(head_products, "write_logits", lambda out, *args: (rows.append(len(out)), write(out, *args)))
    fit(family("llama"), batches := ragged("llama"), ChunkedLoss(), strategy="efficient")
    assert rows[-1] == (batches[-1]["labels"][:, 1:] != -100).sum() < 0.8 * batches[-1]["labels"].numel()


def test_a_step_that_starts_to_make_more_labels_than_its_batch_has():
    def step(task, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return own_loss(task, batch | {"labels": labels} if task.global_step > 1 else batch)

    module, batches = family("bert", step), ragged("bert")
    record = fit(module, batches, SequencePacking(), ChunkedLoss())
    assert_same_gradients(record, fit(module, batches))
    assert record.calls == 4


def test_a_window_that_only_a_later_and_longer_row_shows(caplog):
    module = family("mistral", sliding_window=20)
    batches = [
        batches_for("mistral", 1, lengths=ragged_lengths(8, seed, longest))[0]
        for seed, longest in enumerate([18, 18, 60, 60])
    ]
    record = fit(module, batches, SequencePacking())
    assert_same_gradients(record, fit(module, batches))
    assert record.calls == 4
    assert "one packed row" in caplog.text
    assert "runs padded" not in caplog.text
