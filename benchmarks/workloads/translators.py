"""Two models with an encoder and a decoder: whisper-tiny and t5-small, with random weights, on random ragged rows."""

import random
from functools import partial

import torch
import transformers as hf
from torch import Tensor, nn

from benchmarks.workloads.ragged_lm import pad_rows
from benchmarks.workloads.unlike import Workload

_SPECIAL_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)


def whisper(batches: int, *, tiny: bool) -> Workload:
    """Sound has one length, so only transcripts are ragged. That is 8 seconds here, since 30 are slow on a CPU."""
    width, layers, heads, vocabulary, frames = (16, 2, 2, 512, 32) if tiny else (384, 4, 6, 51_865, 800)
    each = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in each.items()}
    config = hf.WhisperConfig(
        vocab_size=vocabulary, d_model=width, max_source_positions=frames // 2, **sizes, **_SPECIAL_TOKENS
    )
    sound = torch.randn(2, config.num_mel_bins, frames, generator=torch.Generator().manual_seed(0))
    made = [{"input_features": sound, "labels": _rows(seed, len(sound), 96)["labels"]} for seed in range(batches)]
    return Workload(partial(_build, hf.WhisperForConditionalGeneration, config), made)


def t5(batches: int, *, tiny: bool) -> Workload:
    width, layers, heads, vocabulary = (16, 2, 2, 512) if tiny else (512, 6, 8, 32_128)
    sizes = {"d_model": width, "d_kv": width // heads, "d_ff": 4 * width, "num_layers": layers, "num_heads": heads}
    config = hf.T5Config(vocab_size=vocabulary, **sizes, **_SPECIAL_TOKENS)
    made = [_rows(seed, 4, 96) | {"labels": _rows(batches + seed, 4, 32)["labels"]} for seed in range(batches)]
    return Workload(partial(_build, hf.T5ForConditionalGeneration, config), made)


def _build(kind: type[nn.Module], config: hf.PreTrainedConfig) -> nn.Module:
    torch.manual_seed(0)
    config.use_cache = False
    return kind(config)


def _rows(seed: int, count: int, longest: int) -> dict[str, Tensor]:
    """Most rows are short, as in real text."""
    draws = random.Random(seed)
    lengths = (round(draws.triangular(4, longest, 4)) for _ in range(count))
    return pad_rows([draws.choices(range(1, 512), k=length) for length in lengths])
