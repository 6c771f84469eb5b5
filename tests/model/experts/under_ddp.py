"""Run by two processes for test_together.py: fits a mixture under DDP, and saves what each rank ends with."""

import os
import sys

import torch

from lit_efficient import MicroBatching, MixtureOfExperts
from tests.support.models import gpt, rows_of, text_batches
from tests.support.training import fit


def build():
    torch.manual_seed(0)
    return gpt(), text_batches(3, lengths=[5, 9, 3, 2, 8, 4])


if __name__ == "__main__":
    rank, (module, batches) = int(os.environ["RANK"]), build()
    shares = [rows_of(batch, 3 * rank, 3 * rank + 3) for batch in batches]
    settings = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    runs = [[MixtureOfExperts(aux_weight=0), MicroBatching(size=2)], [MixtureOfExperts(experts=64, top_k=1)]]
    torch.save([fit(module, shares, *callbacks, **settings).weights for callbacks in runs], f"{sys.argv[1]}/{rank}.pt")
