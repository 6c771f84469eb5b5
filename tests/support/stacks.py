"""Models that are stacks of blocks, and a compiler backend that counts."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import VOCABULARY, class_loss, own_loss, token_loss
from tests.support.training import Notes, Task


class Residual(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def branch(self, x):
        return self.down(self.up(x).tanh())

    def forward(self, x):
        return x + self.branch(x)


class Averages(Residual):
    """Updates a buffer behind autograd's back, as codebooks and older spectral norms do."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("scale", torch.ones(6))

    def forward(self, x):
        out = self.branch(x) * self.scale
        average = 0.5 * self.scale + out.detach().mean()
        if self.in_place:
            self.scale.data.copy_(average)
        else:
            self.scale.data = average
        return x + out


class Stack(nn.Module):
    """Classifies ``table_batches``. ``run(stack, x)`` is how it calls its blocks."""

    def __init__(self, block=Residual, count=3, run=None):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 6), nn.Linear(6, 4)
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.run = run or in_turn

    def forward(self, x):
        return self.head(self.run(self, self.stem(x)))


def in_turn(stack, x):
    for block in stack.blocks:
        x = block(x)
    return x


def checkpointed_by_hand(stack, x, reentrant):
    for block in stack.blocks:
        x = checkpoint(block, x, use_reentrant=reentrant)
    return x


def stack(block=Residual, count=3, run=None, step=class_loss, **attributes):
    return Task(Stack(block, count, run), step, **attributes)


class BasicBlock(nn.Module):
    """As torchvision writes it, changes in place included."""

    def __init__(self, inputs, outputs, dropout):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.relu, self.dropout = nn.ReLU(inplace=True), nn.Dropout(dropout)
        self.downsample = None
        if inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        out = self.bn2(self.conv2(self.dropout(self.relu(self.bn1(self.conv1(x))))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, depths=(2, 2), dropout=0.2):
        super().__init__()
        self.conv1, self.fc = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(8, 4)
        self.layer1 = nn.Sequential(*(BasicBlock(4, 4, dropout) for _ in range(depths[0])))
        self.layer2 = nn.Sequential(*(BasicBlock(8 if at else 4, 8, dropout) for at in range(depths[1])))

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.conv1(x))).mean((2, 3)))


def resnet(**options):
    return Task(ResNet(**options), class_loss)


class ConvNet(nn.Module):
    def __init__(self, flatten, kind=nn.Conv2d, channels=3, features=8 * 64):
        super().__init__()
        self.first, self.second = kind(channels, 8, 3, padding=1), kind(8, 8, 3, padding=1)
        self.flatten, self.head = flatten, nn.Linear(features, 4)

    def forward(self, x):
        return self.head(self.flatten(self.second(self.first(x).tanh())))


def flatten(x):
    return x.flatten(1)


def image_batches(count=3):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(6, 3, 8, 8, generator=generator), torch.arange(6) % 4) for _ in range(count)]


class DecoderBlock(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def decoder(layers=2, width=16, dropout=0.0, step=token_loss, **attributes):
    blocks = nn.Sequential(*(DecoderBlock(width, dropout) for _ in range(layers)))
    return Task(
        nn.Sequential(nn.Embedding(VOCABULARY, width), blocks, nn.Linear(width, VOCABULARY)), step, **attributes
    )


def llama(layers=2, width=16, step=own_loss, **config):
    import transformers as hf

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return Task(
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, **sizes, **config)), step
    )


def cache_of(output):
    """As a keyword argument for the next call. Its name depends on the release of transformers."""
    name = "cache" if "cache" in output else "past_key_values"
    return {name: output[name]}


class Counting:
    """A backend that runs the captured graphs as they are."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, inputs):
        self.graphs.append(graph)

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def count_runs(layers):
    """How often each layer has been called, also in copies of it."""
    counts = Notes([0] * len(layers))

    def counting(kind, index):
        def forward(layer, *args, **kwargs):
            counts[index] += 1
            return kind.forward(layer, *args, **kwargs)

        return type(kind.__name__, (kind,), {"forward": forward})

    for index, layer in enumerate(layers):  # not by a hook, which a recomputation would leave out
        layer.__class__ = counting(type(layer), index)
    return counts
