"""Whether time and memory grow linearly under `strategy: efficient`, at 10 times the batch and 10 times the steps."""

from dataclasses import replace
from typing import Any

import psutil
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.environment import describe_hardware, versions
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.reporting import markdown
from benchmarks.settings import Settings
from benchmarks.workloads import ragged_lm
from benchmarks.workloads.toy import timed_fit

SCALES = {
    "tiny": replace(ragged_lm.SCALES["tiny"], batch_size=2, steps=1),
    "cpu": replace(ragged_lm.SCALES["cpu"], vocabulary=4096, width=96, mlp_width=288, layers=4, heads=2, steps=20),
    "gpu": replace(ragged_lm.SCALES["gpu"], steps=20),
}
# The largest comes last, since a heap does not shrink.
GROWTH = {"base": (1, 1), "10 × the steps": (1, 10), "10 × the batch": (10, 1)}


def measure(text: ragged_lm.RaggedLM, steps: int, settings: Settings) -> dict[str, Any]:
    def fit(steps: int) -> float:
        loader = DataLoader(text.batches(steps), batch_size=None, collate_fn=text.collate)
        place = {"accelerator": settings.device, "precision": settings.precision}
        return timed_fit(LanguageModel(text.build_model()), loader, strategy="efficient", max_epochs=1, **place)[0]

    return {
        "seconds": fit(steps),
        "tokens": sum(len(row) for batch in text.batches(steps) for row in batch),
        "resident_bytes": psutil.Process().memory_info().rss,
        "peak_bytes": peak_tensor_bytes(lambda: fit(2), settings.device),
    }


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("growth", __doc__)
    options = parser.parse_args(argv)
    scale, settings = techniques.choose(parser, options, SCALES)
    text, results = ragged_lm.load(scale), {}
    measure(text, 1, settings)  # imports
    for name, (rows, steps) in GROWTH.items():
        grown = replace(text, scale=replace(scale, batch_size=rows * scale.batch_size))
        results[name] = measure(grown, steps * scale.steps, settings)
    base = results["base"]
    lines = [
        [name, *(f"{result[key] / base[key]:.2f}" for key in ("tokens", "seconds", "peak_bytes", "resident_bytes"))]
        for name, result in results.items()
    ]
    print(markdown(["Run", "Tokens", "Time of `fit`", "Peak of tensors", "Resident memory at the end"], lines))
    techniques.save({"hardware": describe_hardware(settings.device), "versions": versions(), **results}, options.json)


if __name__ == "__main__":
    main()
