"""The "ragged LM" workload: a transformers Llama on docstrings of very uneven length."""

import re
import zlib

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads.base import Batch, Row, Scale, Workload
from examples.docstrings import read_docstrings

PADDING = 0
IGNORED = -100
SHORTEST_ROW = 16
TOKEN = re.compile(r"[A-Za-z]{1,3}|\n| {2,}|\S")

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
        # On two cores, the tuned sizes were faster than their neighbours.
        contenders=("stock:8", "stock-tuned:1", "trainer:8", "flattened:4", "hand-written:1024", "efficient"),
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


class RaggedLM(Workload):
    def build_model(self, *, tied: bool = True) -> nn.Module:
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

    def blocks(self, model: nn.Module) -> nn.ModuleList:
        return model.model.layers

    @staticmethod
    def collate(rows: list[Row]) -> dict[str, Tensor]:
        return pad_rows(rows)

    def share_of_loss(self, model: nn.Module, row: Row, batch: Batch, device: str) -> Tensor:
        """With no mask, and without the model's own loss."""
        ids = torch.tensor(row, device=device)
        total = nn.functional.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="sum")
        return total / sum(len(each) - 1 for each in batch)

    def describe(self) -> str:
        scale = self.scale
        return (
            f"Llama (vocabulary {scale.vocabulary:,}, width {scale.width}, MLP {scale.mlp_width}, {scale.layers} "
            f"layers, {scale.heads} heads, {scale.kv_heads} KV heads, tied), {self.describe_text()}"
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
