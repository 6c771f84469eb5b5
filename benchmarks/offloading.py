"""Offloading's speed against ZeRO's, the host's time for an update, and the longest row of an 8B Llama under QLoRA."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers as hf

from benchmarks import capacity, techniques
from benchmarks.caching import Module, Stopwatch, fit, largest, tokens
from benchmarks.environment import describe_hardware, silence, versions
from benchmarks.measuring.memory import peak_tensor_bytes
from lit_efficient import EfficientStrategy, LoRA, MemoryLimitError

_WEIGHTS_IN_A_TENSOR, _UPDATES = 2**22, 5


@dataclass(frozen=True)
class Scale:
    model: capacity.Scale
    """With the limit, and the length of a row."""
    layers: int
    """So many that weights, gradients and state are well over the limit."""
    rows: int
    updated_tensors: int
    long_model: dict[str, int]
    longest_row: int
    """The search ends here, at the model's context."""


def _sizes(width: int, mlp_width: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary}
    return {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers, **attention}


SCALES = {
    "tiny": Scale(capacity.SCALES["tiny"], 8, 2, 1, _sizes(64, 256, 2, 2, 1, 300), 256),
    "cpu": Scale(capacity.SCALES["cpu"], 16, 2, 48, _sizes(256, 896, 4, 4, 1, 8192), 8192),
    "gpu": Scale(
        replace(capacity.SCALES["gpu"], length=2000), 16, 8, 48, _sizes(4096, 14_336, 32, 32, 8, 128_256), 131_072
    ),
}


def speed(scale: Scale, device: str, precision: str) -> dict[str, float]:
    """Tokens a second in a run's fourth step. The runs follow each other, since the host holds only one."""
    batch, found = tokens(scale.rows, scale.model.length), {}
    for name, way in (("ZeroStrategy", "zero_offload"), ("efficient", "efficient")):
        capacity.train(way, scale.layers, scale.model, device, precision, batch, 4, stopwatch := Stopwatch())
        found[name] = batch.numel() / stopwatch.seconds
        print(f"{name}: {found[name]:,.0f} tokens a second, at {batch.numel():,} a step", flush=True)
    print(f"The one line is {found['efficient'] / found['ZeroStrategy']:.2f}× as fast.")
    return found


def update(scale: Scale, *_: str) -> dict[str, float]:
    """The first update makes the state, and does not count."""
    weights = [torch.nn.Parameter(torch.randn(_WEIGHTS_IN_A_TENSOR)) for _ in range(scale.updated_tensors)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer, seconds = torch.optim.AdamW(weights, fused=True), []
    optimizer.step()
    for _ in range(_UPDATES):
        start = time.perf_counter()
        optimizer.step()
        seconds.append((time.perf_counter() - start) * 1e9 / (len(weights) * _WEIGHTS_IN_A_TENSOR))
    median = statistics.median(seconds)
    print(f"Fused AdamW on the host: {median:.2f} s a billion parameters ({min(seconds):.2f} to {max(seconds):.2f})")
    return {"seconds_a_billion": median}


def row(scale: Scale, device: str, precision: str) -> dict[str, float]:
    limit = scale.model.limit
    config = hf.LlamaConfig(max_position_embeddings=scale.longest_row, **scale.long_model)

    def train(length: int) -> None:
        with torch.device(device):  # a host takes minutes to draw that many weights
            net = hf.AutoModelForCausalLM.from_config(config, dtype="float32" if precision == "32-true" else "bfloat16")
        options = {"strategy": EfficientStrategy(memory_limit=limit), "precision": precision}
        fit(Module(net, capacity.next_token_loss), tokens(1, length), device, 2, LoRA(quantize="nf4"), **options)

    def fits(length: int) -> bool:
        try:
            peak = peak_tensor_bytes(lambda: train(length), device)
        except (MemoryLimitError, torch.OutOfMemoryError):
            print(f"A row of {length:,} tokens does not fit.", flush=True)
            return False
        print(f"A row of {length:,} tokens takes {peak / 2**20:,.1f} of {limit / 2**20:,.0f} MiB.", flush=True)
        return peak <= limit

    longest = largest(scale.longest_row // 4, fits, enough=scale.longest_row)
    print(f"The longest row under QLoRA: {'at least ' * (longest == scale.longest_row)}{longest:,} tokens")
    return {"tokens": longest}


PARTS = {"speed": speed, "update": update, "row": row}


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("offloading", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all on a GPU, and `update` on a CPU")
    options = parser.parse_args(argv)
    device, on_gpu = options.device, options.device == "cuda"
    parts = options.parts or (list(PARTS) if on_gpu else ["update"])
    if "speed" in parts and not on_gpu:
        parser.error("the part `speed` needs CUDA, since a CPU has nothing to offload to")
    scale = SCALES[options.scale or ("gpu" if on_gpu else "cpu")]
    report: dict[str, Any] = {"hardware": describe_hardware(device), "versions": versions()}
    print(report["hardware"], flush=True)
    for part in parts:
        with silence():
            report[part] = PARTS[part](scale, device, options.precision or ("bf16-mixed" if on_gpu else "32-true"))
        techniques.save(report, options.json)


if __name__ == "__main__":
    main()
