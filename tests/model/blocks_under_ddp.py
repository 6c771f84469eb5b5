"""Run by two processes for test_blocks_together.py: fits under DDP, and saves the gradients that each rank saw."""

import os
import sys

import torch

from lit_efficient import ActivationCheckpointing, ChunkedLoss, Compile, MicroBatching
from tests.support.models import rows_of, text_batches
from tests.support.stacks import Counting, decoder
from tests.support.training import fit


def build():
    """Both halves of a batch have as many labels, so that plain DDP gives the whole batch's gradient too."""
    torch.manual_seed(0)
    return decoder(), text_batches(lengths=[5, 9, 3, 9, 3, 5])


if __name__ == "__main__":
    rank, results = int(os.environ["RANK"]), []
    module, batches = build()
    shares = [rows_of(batch, 3 * rank, 3 * rank + 3) for batch in batches]
    for others in ([], [MicroBatching(size=2), ChunkedLoss()]):
        backend = Counting()
        callbacks = [Compile(backend=backend), ActivationCheckpointing(), *others]
        found = fit(module, shares, *callbacks, strategy="ddp", devices=2, use_distributed_sampler=False)
        results.append({"gradients": found.gradients, "runs": backend.runs})
    torch.save(results, f"{sys.argv[1]}/{rank}.pt")
