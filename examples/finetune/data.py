"""The user's file as right-padded batches for a transformers model."""

import random
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples.finetune.reading import read_examples
from examples.finetune.tokenizing import IGNORED, Row, tokenize


class TextFileData(LightningDataModule):
    """Reads one file, and tokenizes it with the tokenizer of the `PretrainedLM` being trained.

    Args:
        path: A text file with blank lines between its examples, or a JSON Lines file.
        batch_size: Rows in one optimizer step.
        max_length: Most tokens in a row. A longer text continues in further rows; a longer chat or prompt with
            its completion is an error.
        validation_fraction: Share of the examples that is held out, rounded down.
        encoding: Needed only for a file that is not UTF-8, UTF-16 or UTF-32, for example `cp1252`.
    """

    def __init__(
        self,
        path: str,
        batch_size: int = 16,
        max_length: int = 1024,
        validation_fraction: float = 0.1,
        encoding: str | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise MisconfigurationException(f"`batch_size` must be at least 1, not {batch_size}.")
        if max_length < 2:
            raise MisconfigurationException(f"`max_length` must be at least 2, not {max_length}.")
        if not 0 <= validation_fraction < 1:
            raise MisconfigurationException(
                f"`validation_fraction` must be at least 0 and below 1, not {validation_fraction}."
            )
        self.path = Path(path).expanduser()
        self.batch_size = batch_size
        self.max_length = max_length
        self.validation_fraction = validation_fraction
        self.encoding = encoding

    def setup(self, stage: str) -> None:
        module = self.trainer.lightning_module
        if module.max_positions is not None and self.max_length > module.max_positions:
            raise MisconfigurationException(
                f"`max_length` is {self.max_length}, but the model has only {module.max_positions} positions. "
                f"Add `--data.max_length {module.max_positions}`."
            )
        examples = read_examples(self.path, self.encoding)
        # Rows stay grouped by example until after the split, so that no text is on both sides of it.
        groups = [tokenize(example, module.tokenizer, self.max_length) for example in examples]
        random.Random(0).shuffle(groups)
        held_out = int(len(groups) * self.validation_fraction)
        self.validation_rows = [row for rows in groups[:held_out] for row in rows]
        self.training_rows = [row for rows in groups[held_out:] for row in rows]

        rank_zero_info(f"{self.path}: {len(groups) - held_out} examples to train on, {held_out} held out to validate.")
        if continued := sum(len(rows) > 1 for rows in groups):
            rank_zero_info(f"Texts longer than {self.max_length} tokens, which continue in further rows: {continued}.")

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training_rows, self.batch_size, shuffle=True, collate_fn=pad_rows)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        if not self.validation_rows:
            return []
        # One row a batch, since without the strategy the logits of a long row take hundreds of megabytes.
        return DataLoader(self.validation_rows, batch_size=1, collate_fn=pad_rows)


def pad_rows(rows: list[Row]) -> dict[str, Tensor]:
    """Pad on the right to the longest row. The padding is masked, so its id need not be the tokenizer's."""

    def padded(sequences: list[list[int]], value: int) -> Tensor:
        return pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True, padding_value=value)

    return {
        "input_ids": padded([row.input_ids for row in rows], 0),
        "attention_mask": padded([[1] * len(row.input_ids) for row in rows], 0),
        "labels": padded([row.labels for row in rows], IGNORED),
    }
