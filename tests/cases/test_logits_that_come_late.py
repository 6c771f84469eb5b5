"""A deferred head gives the logits of the weights and inputs that it was called with, whenever they are read."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_efficient import ChunkedLoss
from tests.cases import models
from tests.cases.models import WIDTH, cross_entropy
from tests.cases.runs import MIB, Products, Stepping, assert_close, same_as_plain

LENGTHS = [64] * 16


@dataclass(frozen=True)
class Head:
    """The strategy defers logits from 2**22 values, and a listed callback any."""

    vocabulary: int
    is_listed: bool = False

    @property
    def is_deferred(self):
        return self.is_listed or self.vocabulary * sum(LENGTHS) >= 2**22

    def net(self):
        return models.GPT(vocabulary=self.vocabulary, depth=0)

    def compare(self, step, count=2, net=None, added=(), **options):
        batches = models.texts(count, lengths=LENGTHS, vocabulary=self.vocabulary)
        added = [*added, *[ChunkedLoss(chunk_tokens=32)] * self.is_listed]
        return same_as_plain(lambda: Stepping((net or self.net)(), step), batches, added=added, **options)

    @contextmanager
    def may_refuse(self):
        """For what cannot be done to deferred logits once a loss has used them. The error has to name the way out."""
        try:
            yield
        except RuntimeError as error:
            if not (self.is_deferred and "ChunkedLoss" in str(error)):
                raise


HEADS = {"small": Head(300), "large": Head(2**12), "listed": Head(300, is_listed=True)}


@pytest.fixture(params=HEADS)
def head(request):
    return HEADS[request.param]


@pytest.mark.parametrize("head", ["large", "listed"], indirect=True)
def test_these_heads_are_chunked_under_a_plain_loss(head):
    head.compare(models.token_loss, added=[products := Products(1)])
    assert max(products.rows(head.vocabulary)) < sum(LENGTHS)


@contextmanager
def averaged_weights(net):
    """As an EMA does it, past the weights' version counters."""
    own = [weight.detach().clone() for weight in net.parameters()]
    for weight in net.parameters():
        weight.data.mul_(0.8)
    yield
    for weight, values in zip(net.parameters(), own, strict=True):
        weight.data.copy_(values)


@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_logits_of_averaged_weights_are_read_after_the_weights_are_back(head, stage):
    def step(module, batch):
        with averaged_weights(module.net):
            logits = module.net(batch["input_ids"])
        if stage == "predict":
            return logits.logsumexp(-1)
        return module.log("loss", cross_entropy(logits, batch), batch_size=1)

    head.compare(step, stage=stage)


def test_the_heads_input_is_overwritten_before_its_logits_are_read(head):
    def step(module, batch):
        hidden, outputs = module.net.features(batch["input_ids"]), []
        for _ in range(2):
            outputs.append(module.net.head(hidden))
            hidden += 0.5
        return [each[..., :8].clone() for each in outputs]

    head.compare(step, stage="predict")


def test_an_autoencoder_walks_through_its_code_in_place(head):
    def net():
        return nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, head.vocabulary))

    def step(module, batch):
        code, outputs = module.net[:2](batch["input_ids"].flatten()[:, None] / head.vocabulary), []
        for _ in range(2):
            outputs.append(module.net[2](code))
            code += 0.5
        return torch.stack([each.square().mean(-1) for each in outputs])

    head.compare(step, net=net, stage="predict")


def penalised(is_due):
    def step(module, batch):
        embedded = module.net.embedding(batch["input_ids"])
        loss = cross_entropy(module.net.head(module.net.norm(embedded)), batch)
        if is_due(module.global_step):
            (gradient,) = torch.autograd.grad(loss, embedded, create_graph=True)
            loss = loss + 100 * gradient.square().sum()
        return loss

    return step


def test_a_gradient_penalty_every_fourth_step(head):
    head.compare(penalised(lambda step: step % 4 == 3), count=4)


def test_a_gradient_penalty_from_the_first_step_under_a_limit(head):
    head.compare(penalised(lambda step: True), limit=(256 if head.vocabulary > 300 else 32) * MIB)


class SecondOrder(Stepping):
    """Adds a product with the Hessian to each gradient, as AdaHessian does."""

    def backward(self, loss):
        loss.backward(create_graph=True)
        weights = list(self.parameters())
        gradients = [weight.grad for weight in weights]
        products = torch.autograd.grad(gradients, weights, [each.detach() for each in gradients])
        for weight, product in zip(weights, products, strict=True):
            weight.grad = weight.grad.detach() + 10 * product


def test_a_backward_that_creates_a_graph(head):
    batches = models.texts(2, lengths=LENGTHS, vocabulary=head.vocabulary)
    same_as_plain(lambda: SecondOrder(head.net(), models.token_loss), batches, added=[ChunkedLoss()] * head.is_listed)


def test_a_hook_on_the_logits_after_the_loss_from_the_second_epoch(head):
    def step(module, batch):
        logits = module.net(batch["input_ids"])
        loss = cross_entropy(logits, batch)
        if module.current_epoch:
            logits.register_hook(lambda gradient: gradient / 2)
        return loss

    with head.may_refuse():
        head.compare(step, count=1, max_epochs=2)


def test_a_gradient_with_respect_to_the_logits_in_a_later_step(head):
    def step(module, batch):
        logits = module.net(batch["input_ids"])
        loss = cross_entropy(logits, batch)
        if module.global_step:
            module.log("slope", torch.autograd.grad(loss, logits, retain_graph=True)[0].norm())
        return loss

    with head.may_refuse():
        head.compare(step)


def test_a_checkpointed_loss_in_a_later_step(head):
    def step(module, batch):
        logits = module.net(batch["input_ids"])
        if module.global_step:
            return checkpoint(cross_entropy, logits, batch, use_reentrant=module.global_step == 1)
        return cross_entropy(logits, batch)

    head.compare(step, count=3)


@pytest.mark.parametrize("transform", ["vmap", "jacrev"])
def test_function_transforms_through_the_head(head, transform):
    def step(module, batch):
        hidden = module.net.features(batch["input_ids"])
        if transform == "vmap":
            return cross_entropy(torch.vmap(module.net.head)(hidden), batch)
        jacobian = torch.func.jacrev(lambda each: module.net.head(each).logsumexp(-1).mean())(hidden)
        return cross_entropy(module.net.head(hidden), batch) + 100 * jacobian.square().sum()

    head.compare(step)


@pytest.mark.parametrize("head", ["small", "listed"], indirect=True)
def test_the_logits_of_a_llama_retain_their_gradient(head):
    def step(module, batch):
        output = module.net(**batch)
        output.logits.retain_grad()
        module.logits = output.logits
        return output.loss

    with head.may_refuse():
        found, plain = head.compare(step, net=lambda: models.llama(vocab_size=head.vocabulary))
        assert_close(1000 * found.module.logits.grad, 1000 * plain.module.logits.grad)


def test_a_bad_label_raises_the_error_that_the_step_expects(head):
    def step(module, batch):
        logits, labels = module.net(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten()
        labels[5] = head.vocabulary if module.global_step else 0
        try:
            return F.cross_entropy(logits, labels)
        except IndexError:
            module.log("bad", 1.0)
            return F.cross_entropy(logits, labels.clamp(max=head.vocabulary - 1))

    found, _ = head.compare(step)
    assert found.logged[-1]["bad"] == 1
