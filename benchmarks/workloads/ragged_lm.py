"""The "ragged LM" workload: a transformers Llama on docstrings of very uneven length."""

import random
import re
import statistics
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from examples.docstrings import read_docstrings

Row = list[int]
Batch = list[Row]

PADDING = 0
IGNORED = -100
SHORTEST_ROW = 16
LEARNING_RATE = 3e-4
TOKEN = re.compile(r"[A-Za-z]{1,3}|\n| {2,}|\S")


@dataclass(frozen=True)
class Scale:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    longest_row: int
    batch_size: int
    rounds: int
    steps: int
    contenders: tuple[str, ...]
    """The first is the baseline. The number after a colon is the contender's size; see `benchmarks.contenders`."""


SCALES = {
    "tiny": Scale(
        vocabulary=512,
        width=32,
        mlp_width=64,
        layers=2,
        heads=2,
        kv_heads=1,
        longest_row=128,
        batch_size=32,
        rounds=2,
        steps=1,
        contenders=("stock:8", "flattened:8", "hand-written:512", "efficient"),
    ),
    "cpu": Scale(
        vocabulary=49_152,
        width=384,
        mlp_width=1024,
        layers=8,
        heads=6,
        kv_heads=2,
        longest_row=512,
        batch_size=32,
        rounds=3,
        steps=2,
        # On two cores, 4 flattened rows were faster than 2, 8 or 16.
        contenders=("stock:8", "flattened:4", "hand-written:512", "efficient"),
    ),
    "gpu": Scale(
        vocabulary=49_152,
        width=1024,
        mlp_width=2816,
        layers=12,
        heads=16,
        kv_heads=4,
        longest_row=512,
        batch_size=64,
        rounds=5,
        steps=6,
        # On an H200, 16 flattened rows and pieces of 4,096 tokens were slower.
        contenders=("stock:16", "stock-tuned:16", "flattened:64", "hand-written:8192", "efficient"),
    ),
}


@dataclass(frozen=True)
class RaggedLM:
    scale: Scale
    rows: list[Row]

    def import_model(self) -> None:
        """Do the slow imports now, which processes can do side by side."""
        from transformers import LlamaForCausalLM  # noqa: F401

    def build_model(self, *, tied: bool = True) -> nn.Module:
        """Return the model on the CPU, with the same weights at every call and in every process."""
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=self.scale.vocabulary,
            hidden_size=self.scale.width,
            intermediate_size=self.scale.mlp_width,
            num_hidden_layers=self.scale.layers,
            num_attention_heads=self.scale.heads,
            num_key_value_heads=self.scale.kv_heads,
            max_position_embeddings=self.scale.longest_row,
            tie_word_embeddings=tied,
            use_cache=False,
        )
        torch.manual_seed(0)
        return LlamaForCausalLM(config)

    def batches(self, count: int) -> list[Batch]:
        """Return the first `count` batches of one fixed random order."""
        size, shuffler, rows = self.scale.batch_size, random.Random(0), []
        while len(rows) < count * size:
            rows += shuffler.sample(self.rows, len(self.rows))
        return [rows[start : start + size] for start in range(0, count * size, size)]

    def true_gradient(self, batch: Batch, device: str) -> dict[str, Tensor]:
        """Return the fp32 gradient of the batch's mean token loss, row by row: no padding, masks or built-in loss."""
        model = self.build_model().to(device)
        targets = sum(len(row) - 1 for row in batch)
        for row in batch:
            ids = torch.tensor(row, device=device)
            logits = model(input_ids=ids[None]).logits[0]
            (nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum") / targets).backward()
        return {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}

    def describe(self) -> str:
        scale, lengths = self.scale, [len(row) for row in self.rows]
        return (
            f"Llama (vocabulary {scale.vocabulary:,}, width {scale.width}, MLP {scale.mlp_width}, {scale.layers} "
            f"layers, {scale.heads} heads, {scale.kv_heads} KV heads, tied), batch {scale.batch_size}, AdamW; "
            f"{len(lengths):,} docstrings of {min(lengths)} to {max(lengths)} tokens, "
            f"mean {statistics.mean(lengths):.1f}"
        )


def load(scale: Scale) -> RaggedLM:
    rows = (tokenize(docstring, scale.vocabulary) for docstring in read_docstrings())
    return RaggedLM(scale, [row[: scale.longest_row] for row in rows if len(row) >= SHORTEST_ROW])


def tokenize(text: str, vocabulary: int) -> Row:
    """Cut text into pieces about as long as a subword tokenizer's, and hash each to an id other than the padding's."""
    return [1 + zlib.crc32(piece.encode(errors="replace")) % (vocabulary - 1) for piece in TOKEN.findall(text)]


def pad_rows(rows: list[Row]) -> dict[str, Tensor]:
    """Pad on the right to the longest row, as transformers' collators do."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PADDING)
    return {
        "input_ids": ids,
        "attention_mask": (ids != PADDING).long(),
        "labels": ids.masked_fill(ids == PADDING, IGNORED),
    }
