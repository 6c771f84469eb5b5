"""Run by ``torch.distributed.run``."""

import os
import sys

import torch
from torch.utils.data import DataLoader

from lit_efficient import DataPreloading
from tests.data.loaders import Numbers, both

if __name__ == "__main__":
    _, seen = both(
        lambda: DataLoader(Numbers(96, value=lambda _: torch.rand(())), 4, shuffle=True),
        DataPreloading(num_workers=2),
        strategy="ddp",
        devices=2,
    )
    result = {"workers": seen.workers, "ids": seen.module.ids, "values": seen.module.values}
    torch.save(result, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
