"""How DeepSpeed is configured and started."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from lit_efficient.compat import private
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.extras import require
from lit_efficient.strategies.zero.skeleton import Skeleton

_LARGEST_BUCKET = 2**26


def import_for(device: torch.device) -> ModuleType:
    """DeepSpeed chooses its kind of device once, when it is imported."""
    with _environment(DS_ACCELERATOR=os.environ.get("DS_ACCELERATOR", device.type)):
        deepspeed = require("deepspeed", needed_by="`engine: deepspeed`")
        chosen = deepspeed.get_accelerator().device_name()
    if chosen != device.type:
        raise SettingsError(f"DeepSpeed was imported for {chosen}. Start with DS_ACCELERATOR={device.type}")
    return deepspeed


def config(skeleton: Skeleton, stage: int, dtype: torch.dtype, *, offload: bool, pin: bool) -> dict[str, Any]:
    """Lightning accumulates, clips and autocasts. Buffers are as large as a block; DeepSpeed's own are 2 GB each."""
    sizes = [sum(weight.numel() for weight in block.parameters()) for block in skeleton.blocks]
    bucket = min(max(sizes or [weight.numel() for weight in skeleton.weights]), _LARGEST_BUCKET)
    bucket += -bucket % 1024
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": _LARGEST_BUCKET}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_max_reuse_distance": 0}
        zero["stage3_param_persistence_threshold"] = 0
        # Or its fetching would run further ahead with every block, until all are gathered.
        outside = sum(weight.numel() for weight in skeleton.outside_blocks)
        zero["stage3_max_live_parameters"] = outside + 2 * max(sizes, default=0)
        zero["memory_efficient_linear"] = False  # it would replace `F.linear` for good; the engine does so for a run
    if offload:
        host = {"device": "cpu", "pin_memory": pin}
        zero |= {"offload_optimizer": host, "offload_param": host} if stage == 3 else {"offload_optimizer": host}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only for its own reports
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


@contextmanager
def starting(deepspeed: ModuleType, device: torch.device) -> Iterator[None]:
    """Joins DeepSpeed to Lightning's process group. It takes ``LOCAL_RANK`` for the index of its device."""

    def is_news(record: logging.LogRecord) -> bool:
        return "untested optimizer" not in record.getMessage()  # it has just been tested

    place = {"RANK": dist.get_rank(), "WORLD_SIZE": dist.get_world_size(), "LOCAL_RANK": device.index or 0}
    with _environment(**{name: str(number) for name, number in place.items()}), ExitStack() as stack:
        deepspeed.utils.logger.addFilter(is_news)
        stack.callback(deepspeed.utils.logger.removeFilter, is_news)
        with private.deepspeed_without_inference_kernels():
            deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
        with private.deepspeed_with_a_hook_for_each_weight():
            yield


def running(device: torch.device) -> AbstractContextManager[None]:
    """Stage 3 reads ``LOCAL_RANK`` in every step, and SLURM sets none. Where there is one, Lightning goes by it."""
    return _environment(LOCAL_RANK=os.environ.get("LOCAL_RANK", str(device.index or 0)))


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in variables.items():
            stack.callback(os.environ.update, {name: os.environ[name]} if name in os.environ else {})
            stack.callback(os.environ.pop, name)
            os.environ[name] = value
        yield
