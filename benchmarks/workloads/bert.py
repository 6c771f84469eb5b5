"""The "bert" workload: a classifier on the docstrings of the ragged LM."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.workloads import ragged_lm
from benchmarks.workloads.base import Row, Scale, Workload

CLASSES = 10
SCALES = {
    "tiny": replace(ragged_lm.SCALES["tiny"], batch_size=8, contenders=("stock:8", "hand-written:512", "efficient")),
    "cpu": replace(
        ragged_lm.SCALES["cpu"],
        vocabulary=30_522,
        width=256,
        layers=4,
        heads=4,
        steps=3,
        contenders=("stock:32", "stock-tuned:1", "trainer:32", "trainer-tuned:1", "hand-written:512", "efficient"),
    ),
    "gpu": replace(
        ragged_lm.SCALES["gpu"],
        vocabulary=30_522,
        width=768,
        mlp_width=3072,
        heads=12,
        contenders=("stock:64", "stock-tuned:64", "trainer-tuned:64", "hand-written:16384", "efficient"),
    ),
}


def encoder_settings(scale: Scale, dropout: float) -> dict[str, float]:
    return {
        "hidden_size": scale.width,
        "intermediate_size": scale.mlp_width,
        "num_hidden_layers": scale.layers,
        "num_attention_heads": scale.heads,
        "num_labels": CLASSES,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
    }


class Bert(Workload):
    def build_model(self, *, dropout: float = 0.0) -> nn.Module:
        """Dropout is off unless asked for, so that gradients can be compared."""
        from transformers import BertConfig, BertForSequenceClassification

        torch.manual_seed(0)
        config = BertConfig(vocab_size=self.scale.vocabulary, **encoder_settings(self.scale, dropout))
        return BertForSequenceClassification(config)

    def blocks(self, model: nn.Module) -> nn.ModuleList:
        return model.bert.encoder.layer

    @staticmethod
    def collate(rows: list[Row]) -> dict[str, Tensor]:
        return ragged_lm.pad_rows(rows) | {"labels": torch.tensor([row[0] % CLASSES for row in rows])}

    def describe(self) -> str:
        return f"BERT (width {self.scale.width}, {self.scale.layers} layers, no dropout), {self.describe_text()}"


def load(scale: Scale) -> Bert:
    return Bert(scale, ragged_lm.load(scale).rows)
