"""Pairs of a query and its passage: the first paragraph of a docstring, and the rest of it."""

import random

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.utils.data import DataLoader

from examples.docstrings import read_docstrings

Pair = tuple[str, str]


class DocstringPairs(LightningDataModule):
    """One batch of pairs is held out for validation.

    Args:
        folder: Python source to read. `None` is the standard library.
        batch_size: Pairs in one step. Each query is told from that many passages.
        max_length: Most tokens of a text; the rest is cut off.
    """

    def __init__(self, folder: str | None = None, batch_size: int = 256, max_length: int = 96) -> None:
        super().__init__()
        self.folder, self.batch_size, self.max_length = folder, batch_size, max_length
        self.pairs: list[Pair] = []

    def setup(self, stage: str) -> None:
        paragraphs = (docstring.partition("\n\n") for docstring in read_docstrings(self.folder))
        # Two pairs with one query or one passage would be each other's false negatives.
        by_passage = {passage: query for query, _, passage in paragraphs if passage.strip()}
        self.pairs = list({query: passage for passage, query in by_passage.items()}.items())
        random.Random(0).shuffle(self.pairs)
        if len(self.pairs) < 2 * self.batch_size:
            raise MisconfigurationException(
                f"{self.folder or 'The standard library'} has {len(self.pairs)} docstrings of several paragraphs, "
                f"and two batches take {2 * self.batch_size}. Lower `--data.batch_size`, or set `--data.folder`."
            )

    def collate(self, pairs: list[Pair]) -> list[dict[str, Tensor]]:
        assert self.trainer is not None
        tokenizer = self.trainer.lightning_module.tokenizer
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        return [dict(tokenizer(list(texts), **options)) for texts in zip(*pairs, strict=True)]  # type: ignore[operator]

    def train_dataloader(self) -> DataLoader[Pair]:
        return self._loader(self.pairs[self.batch_size :], shuffle=True)

    def val_dataloader(self) -> DataLoader[Pair]:
        return self._loader(self.pairs[: self.batch_size], shuffle=False)

    def _loader(self, pairs: list[Pair], shuffle: bool) -> DataLoader[Pair]:
        return DataLoader(pairs, self.batch_size, shuffle, collate_fn=self.collate, drop_last=True)  # type: ignore[arg-type]
