"""The rate of large matrix products, which bounds any contender's."""

import time

import torch

from benchmarks.settings import Settings

_LARGEST_SIDE = {"cpu": 1536, "cuda": 8192}
_SECONDS_OF_A_LARGE_PRODUCT = 0.02


def matmul_flops(settings: Settings) -> float:
    """FLOPs a second of `torch.mm` at the run's precision. A slow device reaches its rate on smaller matrices."""
    for side in (_LARGEST_SIDE[settings.device] // part for part in (8, 4, 2, 1)):
        if (seconds := _best_of_ten(side, settings)) > _SECONDS_OF_A_LARGE_PRODUCT:
            break
    return 2 * side**3 / seconds


def _best_of_ten(side: int, settings: Settings) -> float:
    fastest = float("inf")
    dtype = torch.bfloat16 if settings.precision == "bf16-mixed" else torch.float32
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=settings.device)
    for _ in range(10):
        settings.wait_for_device()
        start = time.perf_counter()
        torch.mm(left, right, out=product)
        settings.wait_for_device()
        fastest = min(fastest, time.perf_counter() - start)
    return fastest
