"""The strongest peer for causal language models: the flattened `Trainer` on a variable-length attention kernel.

Without such a kernel the flattened rows attend under one mask over all tokens, whose cost grows with their square.
"""

import importlib.util
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from benchmarks.contenders import trainer
from benchmarks.contenders.job import Job

_ON_TORCHS_KERNEL = "benchmarks_varlen"
_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
_ONLY_EARLIER_KEYS = (-1, 0)


def eager(job: Job) -> None:
    if (job.settings.device, job.settings.precision) != ("cuda", "bf16-mixed"):
        raise SystemExit("The kernels of `flash` need CUDA and bf16-mixed. Elsewhere, compare with `flattened`.")
    AttentionInterface.register(_ON_TORCHS_KERNEL, _attend_within_rows)
    has_package = importlib.util.find_spec("flash_attn") is not None
    job.model.set_attn_implementation("flash_attention_2" if has_package else _ON_TORCHS_KERNEL)
    trainer.flattened(job, with_bounds=True)


def compiled(job: Job) -> None:
    """Block by block, so that all blocks share one graph. The `Trainer` itself can compile only the whole model."""
    for block in job.workload.blocks(job.model):
        block.compile(dynamic=True)
    eager(job)


def _attend_within_rows(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    """transformers gives (1, heads, tokens, size), and passes on the rows' bounds from its collator."""
    # The rotary embedding leaves queries and keys in 32 bits, and autocast does not know this kernel.
    query, key, value = (each.squeeze(0).transpose(0, 1).to(torch.bfloat16) for each in (query, key, value))
    options = {"scale": given["scaling"], "window_size": _ONLY_EARLIER_KEYS}
    if _TAKES_GROUPED_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    bounds = (given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    return varlen_attn(query, key, value, *bounds, **options).unsqueeze(0), None
