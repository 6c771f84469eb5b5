"""Packing skips the padding only as long as nothing reads it, and only in blocks that treat each token alone."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn

from tests.cases import models
from tests.cases.models import GPT, HIDDEN, POSITIONS, WIDTH, texts, token_loss
from tests.cases.runs import AtStep, Products, Stepping, assert_close, run, same_as_plain


def encoded(net, batch):
    return net(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state


def assert_packed(products):
    assert sum(products.rows(HIDDEN)) < POSITIONS  # each of two blocks computes under half


def test_these_models_are_packed_where_nothing_reads_the_padding():
    def pooled(module, batch):
        return encoded(module.net, batch)[:, 0, 0].square().mean()

    for make in (lambda: Stepping(GPT(), token_loss), lambda: Stepping(models.bert(), pooled)):
        same_as_plain(make, texts(), added=[products := Products(3)])
        assert_packed(products)


def test_predicted_means_over_all_positions():
    def step(module, batch):
        return [{"id": key, "vector": vector} for key, vector in enumerate(encoded(module.net, batch).mean(1))]

    found, _ = same_as_plain(lambda: Stepping(models.bert(), step), texts(), stage="predict")
    assert len(found.returned) == 4


def test_features_that_the_step_saves_itself(tmp_path):
    def make():
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        return Stepping(models.bert(), step, folder=folder)

    def step(module, batch):
        np.save(module.folder / f"{int(batch['input_ids'].sum())}.npy", encoded(module.net, batch).mean(1).numpy())

    same_as_plain(make, texts(), stage="test")
    plain, found = ({file.name: np.load(file) for file in (tmp_path / name).iterdir()} for name in "01")
    assert len(plain) == 4
    assert_close(found, plain)


class NormWatch(Callback):
    def on_fit_start(self, trainer, module):
        module.net.norm.register_forward_hook(lambda layer, inputs, output: self.note(inputs[0]))

    def note(self, hidden):
        self.size = hidden.detach().norm(dim=-1).mean()

    def on_train_batch_end(self, trainer, module, *_):
        module.log("size", self.size)


def test_a_callbacks_hook_on_the_final_norm():
    found, _ = same_as_plain(lambda: Stepping(GPT(), token_loss), texts(), callbacks=lambda: [NormWatch()])
    assert len(found.logged) == 4


def test_a_head_on_the_first_positions_of_a_frozen_encoder_meets_a_shorter_row():
    def make():
        parts = {"encoder": models.bert().requires_grad_(False), "head": nn.Linear(4 * WIDTH, 3)}
        return Stepping(nn.ModuleDict(parts), step)

    def step(module, batch):
        logits = module.net.head(encoded(module.net.encoder, batch)[:, :4].flatten(1))
        return F.cross_entropy(logits, batch["input_ids"][:, 0] % 3)

    same_as_plain(make, [*texts(3), *texts(2, lengths=[64, 9, 2, 6, 1, 30, 2, 10])])


def test_an_accuracy_over_all_positions():
    def step(module, batch):
        logits = module.net(batch["input_ids"])
        module.log("accuracy", (logits.argmax(-1) == batch["input_ids"]).float().mean())
        return models.cross_entropy(logits, batch)

    def learn_the_padding(module):
        module.net.head.weight.data[0] = module.net.embedding.weight[0]

    def callbacks():
        return [AtStep(2, learn_the_padding)]

    found, _ = same_as_plain(lambda: Stepping(GPT(), step), texts(), callbacks=callbacks)
    assert found.logged[1]["accuracy"] < 0.1 < 0.5 < found.logged[3]["accuracy"]


class DropRows(nn.Module):
    def forward(self, x):
        return 2 * x * (torch.rand(len(x), 1, 1) < 0.5) if self.training else x


def bert_with_stochastic_depth():
    net = models.bert()
    for layer in net.encoder.layer:
        layer.output.dropout = DropRows()
    return net


@pytest.mark.parametrize("name", ["gpt", "bert"])
def test_each_row_has_its_own_coin_for_stochastic_depth(name):
    """Draws may differ from plain Lightning's, so this looks at fifteen equal rows, which only their coins part."""

    def step(module, batch):
        hidden = module.net.features(batch["input_ids"]) if name == "gpt" else encoded(module.net, batch)
        first = hidden[:, 0]
        module.log("spread", first[1:].std(0).max())
        return first[:, 0].square().mean() if name == "bert" else models.cross_entropy(module.net.head(hidden), batch)

    def make():
        return Stepping(GPT(DropRows) if name == "gpt" else bert_with_stochastic_depth(), step)

    batches = [{key: part[[0, *[1] * 15]] for key, part in batch.items()} for batch in texts()]
    spreads = [row["spread"] for row in run(make, batches, strategy="efficient").logged]
    assert len(spreads) == 4
    assert min(spreads) > 1e-3


class TokenShift(nn.Module):
    factor = 0.0

    def forward(self, x):
        return x + self.factor * F.pad(x, (0, 0, 1, -1))


def test_a_token_shift_that_is_warmed_up_from_zero():
    def warm_up(module):
        for block in module.net.blocks:
            block.extra.factor = 0.3 * module.global_step

    def callbacks():
        return [AtStep(step, warm_up) for step in (2, 3)]

    same_as_plain(lambda: Stepping(GPT(TokenShift), token_loss), texts(), callbacks=callbacks)


class TokenBatchNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH)
        self.eval()

    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


def test_batch_norm_in_blocks_that_begins_to_train_in_mid_epoch():
    def callbacks():
        return [AtStep(2, nn.Module.train)]

    found, _ = same_as_plain(lambda: Stepping(GPT(TokenBatchNorm), token_loss), texts(), callbacks=callbacks)
    assert found.module.net.blocks[0].extra.num_batches_tracked == 2


class SometimesConvolves(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return super().forward(x.mT).mT if random.random() < 0.5 else x


def test_a_convolution_that_runs_by_pythons_coin():
    found, _ = same_as_plain(lambda: Stepping(GPT(SometimesConvolves), token_loss), texts(6))
    assert len({len(each) for each in found.gradients}) > 1  # the coin fell both ways


class ExpertsWithCapacity(nn.Module):
    """Tokens beyond an expert's capacity pass it by. That happens only once the router has a favourite."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates, chosen = self.router(tokens).softmax(-1).max(-1)
        capacity, output = 2 * len(tokens) // 4, tokens
        for index, expert in enumerate(self.experts):
            is_taken = (chosen == index) & ((chosen == index).cumsum(0) <= capacity)
            output = output + expert(tokens) * (gates * is_taken)[:, None]
        return output.view_as(x)


def test_experts_whose_capacity_goes_by_the_number_of_tokens():
    def favour_one(module):
        for block in module.net.blocks:
            block.extra.router.bias.data[0] += 2

    def callbacks():
        return [AtStep(2, favour_one)]

    same_as_plain(lambda: Stepping(GPT(ExpertsWithCapacity), token_loss), texts(), callbacks=callbacks)
