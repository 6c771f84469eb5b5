"""The rate of large matrix products, which bounds any contender's."""

import time

import torch

from benchmarks.settings import Settings

_SIDE = {"cpu": 1536, "cuda": 8192}


def matmul_flops(settings: Settings) -> float:
    """FLOPs a second of `torch.mm` at the run's precision: the best of ten."""
    side, fastest = _SIDE[settings.device], float("inf")
    dtype = torch.bfloat16 if settings.precision == "bf16-mixed" else torch.float32
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=settings.device)
    for _ in range(10):
        settings.wait_for_device()
        start = time.perf_counter()
        torch.mm(left, right, out=product)
        settings.wait_for_device()
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * side**3 / fastest
