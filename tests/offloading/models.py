"""Models whose weights dwarf their activations, and what the tests of offloading do with them."""

import torch
import torch.nn.functional as F
import transformers as hf
from lightning.pytorch import Callback
from torch import nn

from tests.support.models import VOCABULARY, own_loss, transformer_batch
from tests.support.training import Evaluated, error, fit, flat


def scheduled_adamw(parameters, **options):
    optimizer = torch.optim.AdamW([each for each in parameters if each.requires_grad], lr=1e-3, eps=1e-4, **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def log_loss(task, batch):
    task.log("val", task.step(task, batch), batch_size=1)


def task_of(net, step=own_loss, optimizer=scheduled_adamw, evaluate=log_loss, **attributes):
    return Evaluated(net, step, optimizer, evaluate=evaluate, **attributes)


def llama(layers=3, width=32, **config):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = {"vocab_size": VOCABULARY, "tie_word_embeddings": True, **sizes, **config}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, **config))


def texts(count=3):
    return [transformer_batch("llama", seed) for seed in range(count)]


def vit():
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12, "num_attention_heads": 2}
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **sizes))


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first, self.second = nn.Conv2d(before, after, 3, padding=1), nn.Conv2d(after, after, 3, padding=1)
        self.norm, self.skip = nn.BatchNorm2d(after), nn.Conv2d(before, after, 1)

    def forward(self, images):
        return self.skip(images) + self.second(F.silu(self.norm(self.first(images))))


class UNet(nn.Module):
    def __init__(self, width=64, depth=6):
        super().__init__()
        self.stem, self.out = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 1)
        self.down = nn.ModuleList(Residual(width, width) for _ in range(depth))
        self.shrink, self.grow = nn.Conv2d(width, width, 2, 2), nn.ConvTranspose2d(width, width, 2, 2)
        self.middle = Residual(width, width)
        self.up = nn.ModuleList(Residual(2 * width, width) for _ in range(depth))

    def forward(self, images):
        hidden, skips = self.stem(images), []
        for block in self.down:
            skips.append(hidden := block(hidden))
        hidden = self.grow(self.middle(self.shrink(hidden)))
        for block in self.up:
            hidden = block(torch.cat([hidden, skips.pop()], 1))
        return self.out(hidden)


def denoising(task, images):
    return F.mse_loss(task.net(images + torch.randn_like(images)), images)


class Places(Callback):
    """Notes where the weights lie during the run, and the most memory that the device has held."""

    def setup(self, trainer, module, stage):
        torch.cuda.reset_peak_memory_stats()
        self.before = torch.cuda.memory_allocated()

    def on_train_end(self, trainer, module):
        self.on_host = {name for name, each in module.named_parameters() if each.is_cpu and each.is_pinned()}
        self.peak = torch.cuda.max_memory_allocated() - self.before


def on_gpu(module, batches, *callbacks, **options):
    """Gives the record of the run, and its ``Places``."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return fit(module, batches, places := Places(), *callbacks, accelerator="gpu", **options), places


def assert_same_run(found, expected, tolerance=1e-5):
    assert len(found.gradients) == len(expected.gradients) > 0
    assert max(error(*pair) for pair in zip(found.gradients, expected.gradients, strict=True)) < tolerance
    assert error(found.weights, expected.weights) < tolerance
    assert error(*(flat([torch.ones(1), *each.module.buffers()]) for each in (found, expected))) < tolerance
    torch.testing.assert_close(
        found.trainer.callback_metrics, expected.trainer.callback_metrics, rtol=tolerance, atol=0
    )
