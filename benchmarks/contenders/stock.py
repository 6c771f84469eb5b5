"""Stock Lightning: `size` rows at a time, padded to the longest of them, with `accumulate_grad_batches`."""

import torch

from benchmarks.contenders.job import Job
from benchmarks.contenders.lightning_fit import fit


def usual(job: Job) -> None:
    fit(job, loader_rows=job.size)


def tuned(job: Job) -> None:
    """With fused AdamW and workers, and without cuDNN's attention, which builds a plan for each new shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    fit(job, loader_rows=job.size, is_tuned=True)
