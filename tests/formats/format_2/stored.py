"""The modules and data that the files in this folder were made with."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(4), nn.Linear(4, 12)
        self.mlp = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4))

    def forward(self, hidden):
        query, key, value = self.heads(self.norm(hidden)).unflatten(-1, (3, 1, 4)).permute(2, 0, 3, 1, 4)
        hidden = hidden + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return hidden + self.mlp(hidden)


class Model(LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr, self.embedding, self.head = lr, nn.Embedding(20, 4), nn.Linear(4, 20)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))

    def training_step(self, tokens):
        return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class Data(LightningDataModule):
    def __init__(self, lengths: tuple[int, ...] = (60, 14, 32, 9)):
        super().__init__()
        self.lengths = lengths

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(0)
        rows = [torch.randint(1, 20, (length,), generator=generator) for length in 2 * self.lengths]
        return DataLoader(rows, len(self.lengths), collate_fn=lambda each: pad_sequence(each, batch_first=True))


class Contrastive(Model):
    def __init__(self):
        super().__init__(lr=0.02)
        self.embedding = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GELU(), nn.Conv2d(4, 4, 3, padding=1))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh(), nn.GELU()) for _ in range(2)))

    def training_step(self, images):
        first, second = (self.embedding(each) for each in (images, images.flip(3)))
        first, second = ((each + self.blocks(each)).flatten(1)[:, ::8] for each in (first, second))
        return F.cross_entropy(first @ second.T, torch.arange(len(images)))


class Images(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.randn(32, 3, 24, 24, generator=torch.Generator().manual_seed(0)), 16)
