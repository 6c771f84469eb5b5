"""Docstrings as right-padded rows of word ids."""

import random
import re
from collections import Counter

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples.docstrings import read_docstrings
from examples.quickstart.gpt import IGNORED

SPECIAL_WORDS = ("<padding>", "<unknown>", "<boundary>")
PADDING, UNKNOWN, BOUNDARY = range(len(SPECIAL_WORDS))
WORD = re.compile(r"[^\W_]+|\S")


class DocstringData(LightningDataModule):
    """One row for each docstring; a docstring longer than `max_length` continues in further rows.

    Args:
        batch_size: Rows in one optimizer step.
        vocab_size: Number of token ids. Rarer words become `<unknown>`.
        max_length: Most tokens in a row.
        validation_docstrings: How many docstrings are held out.
        folder: Python source to read in place of the standard library.
    """

    def __init__(
        self,
        batch_size: int = 32,
        vocab_size: int = 4096,
        max_length: int = 256,
        validation_docstrings: int = 256,
        folder: str | None = None,
    ) -> None:
        super().__init__()
        if min(batch_size, max_length, validation_docstrings) < 1 or vocab_size <= len(SPECIAL_WORDS):
            raise MisconfigurationException(
                "`batch_size`, `max_length` and `validation_docstrings` must be at least 1, "
                f"and `vocab_size` more than {len(SPECIAL_WORDS)}."
            )
        self.batch_size = batch_size
        self.vocab_size = vocab_size
        self.max_length = max_length
        self.validation_docstrings = validation_docstrings
        self.folder = folder

    def setup(self, stage: str) -> None:
        documents = [WORD.findall(docstring.lower()) for docstring in read_docstrings(self.folder)]
        if len(documents) <= self.validation_docstrings:
            raise MisconfigurationException(
                f"{self.folder or 'The standard library'} has {len(documents)} docstrings, too few to hold out "
                f"{self.validation_docstrings}. Set `folder` to more Python source, or lower `validation_docstrings`."
            )
        random.Random(0).shuffle(documents)
        validation, training = documents[: self.validation_docstrings], documents[self.validation_docstrings :]
        common = Counter(word for words in training for word in words).most_common(self.vocab_size - len(SPECIAL_WORDS))
        self.vocabulary = {word: index for index, word in enumerate([*SPECIAL_WORDS, *dict(common)])}
        self.training_rows = self._rows(training)
        # Order does not matter in validation, and rows of like length need little padding.
        self.validation_rows = sorted(self._rows(validation), key=len)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training_rows, self.batch_size, shuffle=True, collate_fn=pad_rows)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation_rows, self.batch_size, collate_fn=pad_rows)

    def _rows(self, documents: list[list[str]]) -> list[Tensor]:
        rows = []
        for words in documents:
            ids = torch.tensor([BOUNDARY, *(self.vocabulary.get(word, UNKNOWN) for word in words), BOUNDARY])
            # A row's last id is only a target, so the next row starts with it.
            rows += [ids[start : start + self.max_length + 1] for start in range(0, len(ids) - 1, self.max_length)]
        return rows


def pad_rows(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the tokens and the token that follows each, padded on the right to the longest row."""
    tokens = pad_sequence([row[:-1] for row in rows], batch_first=True, padding_value=PADDING)
    targets = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
    return tokens, targets
