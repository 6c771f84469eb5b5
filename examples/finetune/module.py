"""A pretrained causal language model as a LightningModule."""

from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor

from examples.finetune.tokenizing import IGNORED


class PretrainedLM(LightningModule):
    """Trains every weight of the model, and saves it for `from_pretrained` in the run's `model` folder.

    Args:
        name: The model's name on the Hugging Face Hub, or a folder written by `save_pretrained`.
        learning_rate: Learning rate of AdamW.
    """

    def __init__(self, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", learning_rate: float = 5e-5) -> None:
        super().__init__()
        self.save_hyperparameters()
        try:
            from transformers import AutoModelForCausalLM, AutoTokenizer
        except ModuleNotFoundError as error:
            raise MisconfigurationException("This example needs transformers: pip install 'transformers>=5'") from error
        try:
            # Many models are stored in bf16, which rounds the small updates of fine-tuning away.
            self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            self.tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise MisconfigurationException(
                f"Cannot load the model {name!r}. Set `--model.name` to a causal language model on the Hugging Face "
                f"Hub, or to a folder with its weights and tokenizer. transformers says: {error}"
            ) from error
        # `from_pretrained` returns a model in eval mode, and Lightning leaves modes as it finds them.
        self.model.train()

    @property
    def max_positions(self) -> int | None:
        return getattr(self.model.config, "max_position_embeddings", None)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = self.model(**batch, use_cache=False).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        loss = self.model(**batch, use_cache=False).loss
        # Weighting by tokens makes the epoch's mean independent of how the rows are batched.
        tokens = int((batch["labels"][:, 1:] != IGNORED).sum())
        self.log("val_loss", loss, prog_bar=True, batch_size=tokens, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"])

    def on_train_end(self) -> None:
        folder = Path(self.trainer.log_dir or ".", "model")  # every rank has to ask for `log_dir`
        if self.trainer.is_global_zero and not self.trainer.fast_dev_run:
            self.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            rank_zero_info(f"Saved the fine-tuned model in {folder}")
