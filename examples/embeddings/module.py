"""A pretrained encoder that learns to put each query nearest to its own passage."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor

Texts = dict[str, Tensor]


class TextEncoder(LightningModule):
    """Every other passage of the batch is a negative, so a larger batch is a harder and better task.

    Args:
        name: The encoder's name on the Hugging Face Hub, or a folder written by `save_pretrained`.
        temperature: Divides the cosine similarities.
        learning_rate: Learning rate of AdamW.
    """

    def __init__(
        self,
        name: str = "sentence-transformers/all-MiniLM-L6-v2",
        temperature: float = 0.05,
        learning_rate: float = 5e-5,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        try:
            from transformers import AutoModel, AutoTokenizer
        except ModuleNotFoundError as error:
            raise MisconfigurationException("This example needs transformers: pip install 'transformers>=5'") from error
        try:
            self.encoder = AutoModel.from_pretrained(name, dtype=torch.float32).train()
            self.tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise MisconfigurationException(
                f"Cannot load the model {name!r}. Set `--model.name` to a text encoder on the Hugging Face Hub, or to "
                f"a folder with its weights and tokenizer. transformers says: {error}"
            ) from error

    def forward(self, texts: Texts) -> Tensor:
        """The mean of each text's tokens, at length 1."""
        tokens = self.encoder(**texts).last_hidden_state
        return F.normalize((texts["attention_mask"][:, None].to(tokens) @ tokens).squeeze(1))

    def _rank(self, batch: list[Texts], stage: str) -> Tensor:
        queries, passages = map(self, batch)
        scores, own = queries @ passages.T / self.hparams["temperature"], torch.arange(len(queries), device=self.device)
        loss = F.cross_entropy(scores, own)
        found = (scores.argmax(1) == own).float().mean()
        self.log_dict({f"{stage}_loss": loss, f"{stage}_accuracy": found}, prog_bar=True, batch_size=len(own))
        return loss

    def training_step(self, batch: list[Texts], batch_idx: int) -> Tensor:
        return self._rank(batch, "train")

    def validation_step(self, batch: list[Texts], batch_idx: int) -> None:
        self._rank(batch, "val")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"])
