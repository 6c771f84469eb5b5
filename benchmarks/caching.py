"""Under one limit, the largest contrastive batch and the longest row that train exactly; and what slices cost."""

import copy
import importlib.util
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.environment import describe_hardware, silence, versions
from benchmarks.fitting import FirstGradient
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.reporting import markdown
from lit_efficient import ActivationCheckpointing, EfficientStrategy, GradientCaching, MemoryLimitError

_VOCABULARY, _QUERY, _PASSAGE = 300, 16, 128
_PRECISION_OF_THE_SEARCH = 1.07
# Beyond this many times the plain size, metering a run takes minutes. The figure is then a lower bound.
_FAR_ENOUGH = 40


@dataclass(frozen=True)
class Scale:
    limit: int
    width: int
    timed_width: int
    timed_pairs: int
    slice_rows: int
    rounds: int


SCALES = {
    "tiny": Scale(2 * 2**20, 8, 8, 8, 4, 1),
    "cpu": Scale(45 * 2**20, 64, 256, 128, 16, 7),
    "gpu": Scale(4 * 2**30, 512, 768, 512, 128, 7),
}


class Encoder(nn.Module):
    """A BERT of 4 layers with the first token's state as the embedding, in the form that both losses take."""

    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(2, width // 64)}
        still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = hf.BertConfig(
            vocab_size=_VOCABULARY, num_hidden_layers=4, max_position_embeddings=_PASSAGE, **sizes, **still
        )
        self.bert = hf.BertModel(config, add_pooling_layer=False)

    def forward(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"sentence_embedding": self.bert(input_ids=features["input_ids"]).last_hidden_state[:, 0]}


class Module(LightningModule):
    def __init__(self, net: nn.Module, loss: Callable[[nn.Module, Any], Tensor]) -> None:
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.loss(self.net, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5)


def in_batch_negatives(net: nn.Module, batch: list[dict[str, Tensor]]) -> Tensor:
    queries, passages = (F.normalize(net(side)["sentence_embedding"]) for side in batch)
    return F.cross_entropy(20 * queries @ passages.T, torch.arange(len(queries), device=queries.device))


def tokens(*shape: int) -> Tensor:
    return torch.randint(1, _VOCABULARY, shape, generator=torch.Generator().manual_seed(shape[-1]))


def contrastive(width: int, pairs: int) -> tuple[Module, Any]:
    torch.manual_seed(0)
    return Module(Encoder(width), in_batch_negatives), [
        {"input_ids": tokens(pairs, each)} for each in (_QUERY, _PASSAGE)
    ]


def long_row(width: int, length: int) -> tuple[Module, Any]:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 16 * width, "num_attention_heads": max(2, width // 64)}
    config = hf.LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=2, max_position_embeddings=length, **sizes)
    module = Module(hf.LlamaForCausalLM(config), lambda net, row: net(row, labels=row, use_cache=False).loss)
    return module, tokens(1, length)


def fit(module: Module, batch: Any, device: str, steps: int, *callbacks: Callback, **options: Any) -> None:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator=device, devices=1, callbacks=list(callbacks), max_epochs=1, **quiet, **options)
    trainer.fit(module, DataLoader([batch] * steps, None, collate_fn=copy.deepcopy))  # type: ignore[arg-type]


def largest(first: int, fits: Callable[[int], bool], enough: float = math.inf) -> int:
    good, bad = 0, math.inf
    while good < enough and bad > max(good + 1, _PRECISION_OF_THE_SEARCH * good):
        size = (2 * good or first) if math.isinf(bad) else int(good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    return good


def reach(job: Callable[[int, int], tuple[Module, Any]], first: int, scale: Scale, device: str) -> dict[str, Any]:
    """Two steps each, since the optimizer's state exists only from the second."""

    def peak(size: int, *callbacks: Callback, limit: int | None = None) -> float:
        strategy = "auto" if limit is None else EfficientStrategy(memory_limit=limit)
        try:
            return peak_tensor_bytes(
                lambda: fit(*job(scale.width, size), device, 2, *callbacks, strategy=strategy), device
            )
        except (MemoryLimitError, torch.OutOfMemoryError):
            return math.inf

    found, checkpointing, gradients = {}, ActivationCheckpointing(policy="full"), {}

    def fits_efficiently(size: int) -> bool:
        return peak(size, gradients.setdefault(size, FirstGradient()), limit=scale.limit) <= scale.limit

    found["plain"] = largest(first, lambda size: peak(size) <= scale.limit)
    found["checkpointed"] = largest(found["plain"] or first, lambda size: peak(size, checkpointing) <= scale.limit)
    enough = _FAR_ENOUGH * max(1, found["plain"])
    found["efficient"] = size = largest(2 * found["checkpointed"] or first, fits_efficiently, enough)
    # With all the memory that it takes. Checkpointed blocks give the plain gradient, and fit a card.
    peak(size, expected := FirstGradient(), *[checkpointing] * (device == "cuda"))
    return found | {"error": gradients[size].error_against(expected)}


class Stopwatch(Callback):
    def on_train_batch_start(self, *_: Any) -> None:
        self._start = self._now()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds = self._now() - self._start

    def _now(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()


def times(scale: Scale, device: str) -> dict[str, list[float]]:
    """Of the second step of a run, for each round."""
    module, batch = contrastive(scale.timed_width, scale.timed_pairs)
    contenders: dict[str, tuple[Module, list[Callback]]] = {
        "plain": (module, []),
        "GradientCaching": (module, [GradientCaching(size=scale.slice_rows)]),
    }
    if importlib.util.find_spec("sentence_transformers") is not None:
        from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

        peer = CachedMultipleNegativesRankingLoss(nn.Sequential(module.net), mini_batch_size=scale.slice_rows)
        contenders["sentence-transformers"] = Module(module.net, lambda _, batch: peer(batch, None)), []
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(scale.rounds):
        for name, (each, callbacks) in contenders.items():
            fit(each, batch, device, 2, stopwatch := Stopwatch(), *callbacks)
            seconds[name].append(stopwatch.seconds)
    return seconds


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("caching", __doc__)
    parser.add_argument("--parts", nargs="+", choices=["pairs", "tokens", "time"], default=["pairs", "tokens", "time"])
    parser.add_argument("--limit", type=float, metavar="GIB", help="in place of the scale's")
    options = parser.parse_args(argv)
    scale, device = SCALES[options.scale or ("gpu" if options.device == "cuda" else "cpu")], options.device
    scale = replace(scale, limit=int(options.limit * 2**30)) if options.limit else scale
    report: dict[str, Any] = {"hardware": describe_hardware(device), "versions": versions(), "limit": scale.limit}
    for part, job, first in (("pairs", contrastive, 8), ("tokens", long_row, 512)):
        if part in options.parts:
            with silence():
                found = report[part] = reach(job, first, scale, device)
            sizes = [f"{found[name]:,} ({found[name] / max(1, found['plain']):.1f}×)" for name in list(found)[:3]]
            print(markdown([f"Most {part}", *found], [["", *sizes, f"{found['error']:.1e}"]]), flush=True)
            techniques.save(report, options.json)
    if "time" in options.parts:
        with silence():
            seconds = report["time"] = times(scale, device)
        rows = []
        for name, own in seconds.items():
            ratios = [each / plain for each, plain in zip(own, seconds["plain"], strict=True)]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            rows.append([name, f"{statistics.median(own):.2f}", spread])
        print(markdown(["Step", "Seconds", "Against plain (range)"], rows))
        techniques.save(report, options.json)


if __name__ == "__main__":
    main()
