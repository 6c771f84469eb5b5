"""The largest Llama that trains under one limit: in full, with 8-bit state, with QLoRA, and offloaded in two ways."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers as hf
from lightning.pytorch import Callback
from torch import Tensor, nn

from benchmarks import techniques
from benchmarks.caching import Module, fit, tokens
from benchmarks.environment import describe_hardware, silence, versions
from benchmarks.measuring.memory import held_bytes, peak_tensor_bytes
from benchmarks.reporting import markdown
from lit_efficient import (
    ActivationCheckpointing,
    ChunkedLoss,
    EfficientStrategy,
    LeanOptimizer,
    LoRA,
    Offloading,
    ZeroStrategy,
)
from lit_efficient.core.limits import free_memory

# An allocator holds more than its tensors.
_USABLE = 0.92
_DEPTHS = (2, 4)


@dataclass(frozen=True)
class Scale:
    limit: int
    width: int
    vocabulary: int
    length: int
    host: int | None = None
    """The host's memory. ``None`` is what it has free."""


SCALES = {
    "tiny": Scale(2**22, 64, 300, 16, host=2**24),
    "cpu": Scale(2**29, 512, 8192, 256),
    "gpu": Scale(24 * 2**30, 4096, 32_000, 2048),
}


def _by_hand(*callbacks: Callback, strategy: Any = "auto") -> tuple[Any, list[Callback]]:
    return strategy, [ChunkedLoss(), ActivationCheckpointing(policy="full"), *callbacks]


WAYS: dict[str, Callable[[int], tuple[Any, list[Callback]]]] = {
    "full": lambda limit: _by_hand(LeanOptimizer()),
    "adamw_8bit": lambda limit: _by_hand(LeanOptimizer(name="adamw_8bit")),
    "qlora": lambda limit: _by_hand(LoRA(quantize="nf4")),
    "zero_offload": lambda limit: _by_hand(strategy=ZeroStrategy(stage=3, offload=True)),
    "efficient": lambda limit: (EfficientStrategy(memory_limit=limit), []),
}
_OFFLOADED = ("zero_offload", "efficient")


class Held(NamedTuple):
    parameters: float
    peak_bytes: float
    host_bytes: float


class HostBytes(Callback):
    """Before the last update, when the host has weights, gradients and optimizer state all at once."""

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.held = held_bytes("cpu")


def next_token_loss(net: nn.Module, rows: Tensor) -> Tensor:
    return net(rows, labels=rows, use_cache=False).loss


def train(
    way: str, layers: int, scale: Scale, device: str, precision: str, batch: Tensor, steps: int, *more: Callback
) -> int:
    """Returns the number of parameters."""
    gc.collect()  # the host may not hold the last run's model beside this one
    sizes = {"hidden_size": scale.width, "intermediate_size": 11 * scale.width // 4, "vocab_size": scale.vocabulary}
    config = hf.LlamaConfig(num_hidden_layers=layers, num_attention_heads=max(2, scale.width // 128), **sizes)
    (strategy, callbacks), net = WAYS[way](scale.limit), hf.LlamaForCausalLM(config)
    parameters = net.num_parameters()
    fit(Module(net, next_token_loss), batch, device, steps, *callbacks, *more, strategy=strategy, precision=precision)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return parameters


def measure(way: str, layers: int, scale: Scale, device: str, precision: str, *more: Callback) -> Held:
    """Two steps on one row."""
    before, host, counts, row = held_bytes("cpu"), HostBytes(), [], tokens(1, scale.length)
    peak = peak_tensor_bytes(
        lambda: counts.append(train(way, layers, scale, device, precision, row, 2, host, *more)), device
    )
    return Held(counts[0], peak, (host.held - before) * (way in _OFFLOADED))


def capacity(way: str, scale: Scale, device: str, precision: str, *, confirms: bool) -> dict[str, Any]:
    """Memory grows evenly with the depth, so two shallow models show the deepest that both device and host hold."""
    host = scale.host or free_memory(torch.device("cpu"))
    # A shallow model would fit, so the strategy is told to offload it. It may keep some layers of the deep one.
    low, high = (
        measure(way, layers, scale, device, precision, *[Offloading(fraction=1.0)] * (way == "efficient"))
        for layers in _DEPTHS
    )
    a_layer = Held(*((more - less) / (_DEPTHS[1] - _DEPTHS[0]) for less, more in zip(low, high, strict=True)))
    further = {
        "device": (_USABLE * scale.limit - low.peak_bytes) / max(a_layer.peak_bytes, 1),
        "host": (_USABLE * host - low.host_bytes) / a_layer.host_bytes if a_layer.host_bytes > 0 else math.inf,
    }
    bound = min(further, key=further.__getitem__)
    layers = max(1, _DEPTHS[0] + math.floor(further[bound]))
    held = Held(*(first + (layers - _DEPTHS[0]) * each for first, each in zip(low, a_layer, strict=True)))
    held = measure(way, layers, scale, device, precision) if confirms else held
    return {"layers": layers, **held._asdict(), "bound": bound}


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("capacity", __doc__)
    parser.add_argument("--only", nargs="+", choices=WAYS, help="default: all, but on a CPU none that offloads")
    parser.add_argument("--confirm", action="store_true", help="train each model too; the host has to hold it in fp32")
    options = parser.parse_args(argv)
    device, on_gpu = options.device, options.device == "cuda"
    ways = options.only or [way for way in WAYS if on_gpu or way not in _OFFLOADED]
    if not on_gpu and set(ways) & set(_OFFLOADED):
        parser.error(f"{' and '.join(_OFFLOADED)} need CUDA, since a CPU has nothing to offload to")
    scale = SCALES[options.scale or ("gpu" if on_gpu else "cpu")]
    precision = options.precision or ("bf16-mixed" if on_gpu else "32-true")
    report: dict[str, Any] = {"hardware": describe_hardware(device), "versions": versions(), "limit": scale.limit}
    header = ["Training", "Layers", "Parameters", "Peak" + ", extrapolated" * (not options.confirm), "Host", "Bound"]
    for way in ways:
        with silence():
            found = report[way] = capacity(way, scale, device, precision, confirms=options.confirm)
        sizes = [f"{found[name] / 2**20:,.0f} MiB" for name in ("peak_bytes", "host_bytes")]
        row = [way, str(found["layers"]), f"{found['parameters']:,.0f}", *sizes, found["bound"]]
        print(markdown(header, [row]), flush=True)
        techniques.save(report, options.json)


if __name__ == "__main__":
    main()
