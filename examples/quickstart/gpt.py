"""A GPT in plain PyTorch, written with no thought for speed or memory."""

import math

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

IGNORED = -100


class Block(nn.Module):
    """Causal self-attention and an MLP, each behind a layer norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        packed = self.query_key_value(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        # Padding is on the right, so the causal mask already hides it from every real token.
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class SmallGPT(LightningModule):
    """Predicts the next token, on batches of `(tokens, targets)` that are both shaped `(rows, length)`.

    Args:
        vocab_size: Number of token ids; at least the data's `vocab_size`.
        max_length: Number of positions; at least the data's `max_length`.
        width: Size of the hidden state.
        layers: Number of blocks.
        heads: Attention heads in a block; must divide `width`.
        learning_rate: Peak learning rate of AdamW.
        warmup_steps: Steps over which the learning rate rises, before it decays along a cosine.
    """

    def __init__(
        self,
        vocab_size: int = 4096,
        max_length: int = 256,
        width: int = 128,
        layers: int = 3,
        heads: int = 4,
        learning_rate: float = 3e-3,
        warmup_steps: int = 20,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise MisconfigurationException(f"`heads` ({heads}) must divide `width` ({width}).")
        self.save_hyperparameters()
        self.token_embedding = nn.Embedding(vocab_size, width)
        self.position_embedding = nn.Embedding(max_length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.token_embedding.weight
        # The default of 1 would make the tied head's first logits huge.
        nn.init.normal_(self.token_embedding.weight, std=0.02)
        nn.init.normal_(self.position_embedding.weight, std=0.02)

    def setup(self, stage: str) -> None:
        for name in ("vocab_size", "max_length"):
            needed = getattr(self.trainer.datamodule, name, 0)
            if needed > self.hparams[name]:
                raise MisconfigurationException(
                    f"The data's `{name}` is {needed} but the model's is {self.hparams[name]}. "
                    f"Add `--model.{name} {needed}`."
                )

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = self.blocks(self.token_embedding(tokens) + self.position_embedding(positions))
        return self.head(self.norm(hidden))

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self(tokens).flatten(0, 1), targets.flatten(), ignore_index=IGNORED)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = self.loss(*batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        tokens, targets = batch
        # Weighting by tokens makes the epoch's mean independent of how the rows are batched.
        self.log("val_loss", self.loss(tokens, targets), prog_bar=True, batch_size=int((targets != IGNORED).sum()))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"], betas=(0.9, 0.95))
        warmup_steps, total_steps = self.hparams["warmup_steps"], max(self.trainer.estimated_stepping_batches, 1)

        def factor(step: int) -> float:
            return min(1.0, (step + 1) / (warmup_steps + 1)) * (0.55 + 0.45 * math.cos(math.pi * step / total_steps))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
