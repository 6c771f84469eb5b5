"""Models of each kind that LoRA serves, and what its tests ask of them."""

import torch
from torch import nn

from tests.support import models
from tests.support.training import Evaluated, Task


class Served(Evaluated):
    def predict_step(self, batch, batch_idx):
        return outputs(self, batch)


def logged_loss(task, batch):
    task.log("loss", task.step(task, batch), batch_size=1)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 4)
    return Task(nn.Sequential(*layers), models.class_loss)


def build(name, optimizer=adam, count=3):
    """A module, always with the same weights, and its batches."""
    torch.manual_seed(0)
    if name == "mlp":
        task, batches = models.mlp(), models.table_batches(count)
    elif name == "gpt":
        task, batches = Task(models.GPT(layers=2), models.token_loss), models.text_batches(count)
    elif name == "convolutional":
        task, batches = convolutional(), [(torch.randn(6, 3, 4, 4), torch.randint(4, (6,))) for _ in range(count)]
    else:
        task, batches = models.transformer(name), [models.transformer_batch(name, seed) for seed in range(count)]
    return Served(task.net, task.step, optimizer, evaluate=logged_loss), batches


def outputs(module, batch):
    """In evaluation, where torch's encoder layers read the weights and call no layer."""
    with torch.no_grad():
        net = module.net.eval()
        return net(**batch).logits if isinstance(batch, dict) else net(batch[0])


def adapted_layers(module):
    return [name for name, layer in module.named_modules() if hasattr(layer, "lora_A")]


def assert_same_bits(found, expected):
    torch.testing.assert_close(dict(found.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=0)
