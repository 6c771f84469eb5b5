"""Three unlike models with two batches each, small enough for a grid: a ragged LM, a BERT classifier and a ViT."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from benchmarks.workloads import ragged_lm

# (width, layers, rows)
SCALES = {"tiny": (16, 2, 4), "cpu": (96, 4, 16), "gpu": (768, 12, 64)}


@dataclass(frozen=True)
class Workload:
    build_model: Callable[[], nn.Module]
    batches: list[dict[str, Tensor]]
    has_logits: bool = False

    @property
    def rows(self) -> int:
        return len(self.batches[0]["labels"])


def _text(scale: str) -> ragged_lm.RaggedLM:
    width, layers, rows = SCALES[scale]
    vocabulary = {"tiny": 512, "cpu": 4096, "gpu": 49_152}[scale]
    sizes = {"width": width, "mlp_width": 3 * width, "layers": layers, "heads": max(2, width // 64), "kv_heads": 2}
    return ragged_lm.load(replace(ragged_lm.SCALES[scale], vocabulary=vocabulary, batch_size=rows, **sizes))


def _encoder(scale: str) -> dict[str, int]:
    width, layers, _ = SCALES[scale]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": max(2, width // 64), "num_labels": 10}


def language(scale: str) -> Workload:
    text = _text(scale)
    return Workload(text.build_model, list(map(ragged_lm.pad_rows, text.batches(2))), has_logits=True)


def classifier(scale: str) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    text = _text(scale)
    config = BertConfig(vocab_size=text.scale.vocabulary, **_encoder(scale))
    batches = [ragged_lm.pad_rows(rows) | {"labels": torch.arange(len(rows)) % 10} for rows in text.batches(2)]
    return Workload(lambda: BertForSequenceClassification(config), batches)


def images(scale: str) -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    (side, patch), rows = {"tiny": (16, 4), "cpu": (96, 8), "gpu": (224, 16)}[scale], SCALES[scale][2]
    config = ViTConfig(image_size=side, patch_size=patch, **_encoder(scale))
    batches = [{"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.arange(rows) % 10} for _ in range(2)]
    return Workload(lambda: ViTForImageClassification(config), batches)


WORKLOADS = {"ragged-lm": language, "bert": classifier, "vit": images}
