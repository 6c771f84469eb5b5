"""Modules that optimize by hand get what happens inside layers, and train as they would without it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

from lit_efficient import ChannelsLast, ChunkedLoss, Compile, EfficientStrategy, MemoryLimitError, SequencePacking
from tests.support.memory import MIB, Tight, peak_of_fit
from tests.support.models import class_loss, own_loss, table_batches, text_batches, token_loss, transformer_batch
from tests.support.same_run import Wide, tables, wide
from tests.support.stacks import ConvNet, decoder, flatten, image_batches, llama
from tests.support.training import Task, fit


class Gan(LightningModule):
    def __init__(self, critic_steps=1, penalty=False, middle=nn.GELU):
        super().__init__()
        self.automatic_optimization, self.critic_steps, self.penalty = False, critic_steps, penalty
        self.generator = nn.Sequential(nn.Linear(6, 16), *(Wide(middle) for _ in range(4)), nn.Linear(16, 6))
        self.critic = nn.Sequential(nn.Linear(6, 16), *(Wide(middle) for _ in range(2)), nn.Linear(16, 1))

    def training_step(self, batch, batch_idx):
        (real, _), (of_generator, of_critic) = batch, self.optimizers()
        self.toggle_optimizer(of_critic)
        fake = self.generator(torch.randn_like(real))
        loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        if self.penalty:
            real = real.clone().requires_grad_()
            loss = loss + torch.autograd.grad(self.critic(real).sum(), real, create_graph=True)[0].square().mean()
        self.update(of_critic, loss, "critic")
        if (batch_idx + 1) % self.critic_steps == 0:
            self.toggle_optimizer(of_generator)
            loss = F.softplus(-self.critic(self.generator(torch.randn_like(real)))).mean()
            self.update(of_generator, loss, "generator")
            self.lr_schedulers().step()

    def update(self, optimizer, loss, name):
        self.log(name, loss)
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(net.parameters(), 0.05, momentum=0.9) for net in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


class ByHand(Task):
    """``every`` batches make an update. The accuracy is taken after it."""

    def __init__(self, task, every=1, plainly=False):
        super().__init__(task.net, task.step)
        self.automatic_optimization, self.every, self.plainly = False, every, plainly

    def training_step(self, batch, batch_idx):
        loss, optimizer = self.step(self, batch), self.optimizers(use_pl_optimizer=not self.plainly)
        self.log("loss", loss)
        loss.backward() if self.plainly else self.manual_backward(loss)
        if (batch_idx + 1) % self.every == 0:
            optimizer.step()
            self.zero_grad()
        return loss.detach()


def same_run(module, batches, *callbacks, **options):
    found, plain = fit(module, batches, *callbacks, **options), fit(module, batches)
    torch.testing.assert_close(found.module.state_dict(), plain.module.state_dict(), rtol=1e-4, atol=1e-5)
    assert found.logged == [pytest.approx(row, rel=1e-4) for row in plain.logged]
    assert found.trainer.global_step == plain.trainer.global_step
    for own, known in zip(found.trainer.optimizers, plain.trainer.optimizers, strict=True):
        torch.testing.assert_close(own.state_dict()["state"], known.state_dict()["state"], rtol=1e-3, atol=1e-5)
    assert all(each.requires_grad for each in found.module.parameters())
    return found


@pytest.mark.parametrize(
    "options", [{}, {"critic_steps": 3}, {"middle": lambda: nn.BatchNorm1d(512)}], ids=["gan", "resting", "normalised"]
)
def test_a_gan_keeps_the_limit(options):
    module, batches, limit = Gan(**options), tables(3, 512), 9 * MIB
    assert peak_of_fit(module, batches) > 1.4 * limit
    assert peak_of_fit(module, batches, strategy=EfficientStrategy(memory_limit=limit)) <= limit
    same_run(module, batches, strategy=EfficientStrategy(memory_limit=limit))


def test_a_gradient_penalty():
    same_run(Gan(penalty=True), tables(2, 512), strategy=EfficientStrategy(memory_limit="20MiB"))


def test_what_cannot_fit_is_refused_before_any_update():
    module = Gan()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(MemoryLimitError):
        fit(module, tables(1, rows=8), strategy=EfficientStrategy(memory_limit="0.5MiB"))
    torch.testing.assert_close(module.state_dict(), before)


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"plainly": True}], ids=["usual", "accumulating", "plain torch"])
def test_a_language_model_is_packed_and_its_loss_chunked(options, caplog):
    batches = [transformer_batch("llama", seed) for seed in range(4)]
    same_run(ByHand(llama(step=own_loss), **options), batches, ChunkedLoss(), strategy="efficient")
    assert "of the positions computed" in caplog.text
    assert "tokens at a time" in caplog.text


def test_a_loss_that_starts_to_read_padding():
    def step(task, batch):
        logits = task.net(batch[0])
        labels = batch[1].clamp(min=0) if task.trainer.fit_loop.epoch_loop.batch_idx > 1 else batch[1]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    same_run(ByHand(decoder(step=step), every=4), text_batches(4), SequencePacking())


def test_logits_that_are_read_after_the_update_are_those_from_before_it():
    class Late(ByHand):
        def training_step(self, batch, batch_idx):
            logits, optimizer = self.net(batch[0]), self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(F.cross_entropy(logits.flatten(0, 1), batch[1].flatten()))
            optimizer.step()
            self.log("confidence", logits.max(-1).values.mean())
            self.log("seen", self.trainer.callback_metrics["confidence"])

    assert not same_run(Late(decoder(step=token_loss)), text_batches(), ChunkedLoss(), SequencePacking()).messages


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_before_the_first_update_costs_a_retry(where):
    step, module = Tight(class_loss, 0, where), ByHand(wide())

    def once(task, batch):
        return (step if task.global_step == 1 and not step.failures else class_loss)(task, batch)

    plain, module.step = fit(module, table_batches(3)), once
    found = fit(module, table_batches(3), strategy="efficient")
    assert step.failures == 1
    torch.testing.assert_close(found.weights, plain.weights)


@pytest.mark.parametrize(
    "callback", [ChannelsLast, lambda: Compile(backend="aot_eager", scope="model")], ids=["layout", "compiled"]
)
def test_other_techniques(callback):
    assert not same_run(ByHand(Task(ConvNet(flatten), class_loss)), image_batches(), callback()).no_effect


def test_a_view_that_the_layout_breaks():
    same_run(ByHand(Task(ConvNet(lambda x: x.view(len(x), -1)), class_loss)), image_batches(), ChannelsLast())
