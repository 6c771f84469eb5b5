"""The run of `configs/quickstart.yaml` without the planner, for the benchmarks that judge what a model learns."""

import argparse
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything

from benchmarks.environment import silence
from examples.quickstart import DocstringData, SmallGPT
from lit_efficient import ChunkedLoss, MicroBatching


@cache
def _data(tiny: bool) -> DocstringData:
    data = DocstringData(batch_size=4, max_length=16, validation_docstrings=4) if tiny else DocstringData()
    data.setup("fit")
    return data


@dataclass(frozen=True)
class Run:
    device: str
    seed: int
    tiny: bool = False

    def fit(self, *callbacks: Callback, **settings: Any) -> Trainer:
        data = _data(self.tiny)
        seed_everything(self.seed, verbose=False)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        length = {"max_epochs": 2, "limit_train_batches": 2 if self.tiny else None, "num_sanity_val_steps": 0}
        if self.device == "cpu":  # exact, and several times as fast there
            callbacks += (MicroBatching(size=data.batch_size), ChunkedLoss())
        with silence():
            trainer = Trainer(accelerator=self.device, devices=1, callbacks=[*callbacks], **quiet, **length, **settings)
            model = SmallGPT(width=64, layers=1) if self.tiny else SmallGPT()
            trainer.fit(model, data.train_dataloader(), data.val_dataloader())
        return trainer


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), metavar="1..10")
    parser.add_argument("--tiny", action="store_true", help="a few steps, to see that it runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser
