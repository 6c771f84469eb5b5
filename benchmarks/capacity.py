"""The largest Llama that trains under one limit: in full, with 8-bit state, with ZeRO's offload and with QLoRA."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from lightning.pytorch import Callback

from benchmarks import techniques
from benchmarks.caching import Module, fit, tokens
from benchmarks.environment import describe_hardware, silence, versions
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.reporting import markdown
from lit_efficient import ActivationCheckpointing, ChunkedLoss, LeanOptimizer, LoRA, ZeroStrategy

# The allocator holds more than its tensors.
_USABLE = 0.92
_DEPTHS = (2, 4)


@dataclass(frozen=True)
class Scale:
    limit: int
    width: int
    vocabulary: int
    length: int


SCALES = {
    "tiny": Scale(2**22, 64, 300, 16),
    "cpu": Scale(2**29, 512, 8192, 256),
    "gpu": Scale(24 * 2**30, 4096, 32_000, 2048),
}
WAYS: dict[str, Callable[[], tuple[Any, list[Callback]]]] = {
    "full": lambda: ("auto", [LeanOptimizer()]),
    "adamw_8bit": lambda: ("auto", [LeanOptimizer(name="adamw_8bit")]),
    "offload": lambda: (ZeroStrategy(stage=3, offload=True), []),
    "qlora": lambda: ("auto", [LoRA(quantize="nf4")]),
}


def measure(way: str, layers: int, scale: Scale, device: str, precision: str) -> tuple[int, int]:
    """The parameters, and the peak of two steps on one row."""
    sizes = {"hidden_size": scale.width, "intermediate_size": 11 * scale.width // 4, "vocab_size": scale.vocabulary}
    config = hf.LlamaConfig(num_hidden_layers=layers, num_attention_heads=max(2, scale.width // 128), **sizes)
    (strategy, callbacks), counts = WAYS[way](), []

    def train() -> None:
        net = hf.LlamaForCausalLM(config)
        counts.append(net.num_parameters())
        module = Module(net, lambda net, row: net(row, labels=row, use_cache=False).loss)
        exact = ChunkedLoss(), ActivationCheckpointing(policy="full")
        fit(module, tokens(1, scale.length), device, 2, *exact, *callbacks, strategy=strategy, precision=precision)

    peak = peak_tensor_bytes(train, device)
    return counts[0], peak


def capacity(way: str, scale: Scale, device: str, precision: str, *, confirms: bool) -> dict[str, float]:
    """The peak grows evenly with the depth, so two shallow models show the deepest that fits."""
    (small, low), (large, high) = (measure(way, layers, scale, device, precision) for layers in _DEPTHS)
    steps = (_USABLE * scale.limit - low) / max(high - low, 1)
    layers = max(1, math.floor(_DEPTHS[0] + steps * (_DEPTHS[1] - _DEPTHS[0])))
    share = (layers - _DEPTHS[0]) / (_DEPTHS[1] - _DEPTHS[0])
    parameters, peak = small + share * (large - small), low + share * (high - low)
    if confirms:
        parameters, peak = measure(way, layers, scale, device, precision)
    return {"layers": layers, "parameters": parameters, "peak_bytes": peak}


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("capacity", __doc__)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--confirm", action="store_true", help="train each model too; the host has to hold it in fp32")
    options = parser.parse_args(argv)
    device, on_gpu = options.device, options.device == "cuda"
    scale, precision = (
        SCALES[options.scale or ("gpu" if on_gpu else "cpu")],
        options.precision or ("bf16-mixed" if on_gpu else "32-true"),
    )
    report: dict[str, Any] = {"hardware": describe_hardware(device), "versions": versions(), "limit": scale.limit}
    for way in options.only:
        with silence():
            found = report[way] = capacity(way, scale, device, precision, confirms=options.confirm)
        row = [way, str(found["layers"]), f"{found['parameters']:,.0f}", f"{found['peak_bytes'] / 2**20:,.0f} MiB"]
        print(
            markdown(["Training", "Layers", "Parameters", "Peak" if options.confirm else "Peak, extrapolated"], [row]),
            flush=True,
        )
        techniques.save(report, options.json)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
