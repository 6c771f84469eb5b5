"""The memory that fine-tuning a pretrained language model takes: in full, with LoRA and with QLoRA."""

import argparse
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.environment import describe_hardware, versions
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.reporting import markdown
from examples.finetune import PretrainedLM
from lit_efficient import ActivationCheckpointing, ChunkedLoss, LoRA

VARIANTS: dict[str, dict[str, Any] | None] = {
    "full": None,
    "lora": {},
    "int8": {"quantize": "int8"},
    "nf4": {"quantize": "nf4"},
}
_STEPS = 2  # the second has the optimizer's state


class Unsaved(PretrainedLM):
    def on_train_end(self) -> None:
        pass


def measure(settings: dict[str, Any] | None, options: argparse.Namespace) -> dict[str, int]:
    module = Unsaved(options.model)
    rows = torch.randint(len(module.tokenizer), (_STEPS * options.rows, options.length))
    loader = DataLoader([{"input_ids": row, "labels": row} for row in rows], options.rows)

    def fit(**limits: int) -> None:
        callbacks = [ChunkedLoss(), ActivationCheckpointing(policy="full")]
        callbacks += [] if settings is None else [LoRA(**settings)]
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = Trainer(accelerator=options.device, devices=1, max_epochs=1, callbacks=callbacks, **quiet, **limits)
        trainer.fit(module, loader)

    fit(limit_train_batches=0)  # adapts and quantizes, which lasts
    weights = sum(weight.nbytes for weight in module.parameters())
    # The meter sees what is made while it runs, which on a CPU the weights are not.
    peak = peak_tensor_bytes(fit, options.device) + weights * (options.device == "cpu")
    trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    return {"trained_parameters": trained, "weight_bytes": weights, "peak_bytes": peak}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lora", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the Hub, or a folder")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        results = {name: measure(VARIANTS[name], options) for name in options.only}
    rows = [
        [name, f"{trained:,}", *(f"{size / 2**20:,.0f} MiB" for size in sizes)]
        for name, (trained, *sizes) in ((name, each.values()) for name, each in results.items())
    ]
    hardware = describe_hardware(options.device)
    print(hardware, markdown(["Training", "Trained parameters", "Weights", "Peak"], rows), sep="\n")
    techniques.save({"hardware": hardware, "versions": versions(), "results": results}, options.json)


if __name__ == "__main__":
    main()
