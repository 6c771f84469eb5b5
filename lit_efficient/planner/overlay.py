"""The plan as a config to put on top of the user's: plain callbacks, with no strategy and no search."""

import json
from collections.abc import Iterator
from typing import Any

from lit_efficient.core import private, tree
from lit_efficient.core.technique import Run, Technique
from lit_efficient.planner.permissions import WORKERS, Permissions
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.channels_last import ChannelsLast
from lit_efficient.techniques.checkpointing.callback import ActivationCheckpointing
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.data.callback import DataPreloading, why_left_alone
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.micro_batching import MicroBatching
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.optim.recipes import FUSED
from lit_efficient.techniques.packing.callback import SequencePacking

FORMAT_VERSION = 1
RESET = "  strategy: auto # takes the planner's place; DDP on several devices\n"

_REASONS: dict[type[Technique], str] = {
    FlashAttention: "attention on the best exact kernel",
    ChunkedLoss: "the loss without its full logits",
    ActivationCheckpointing: "computes activations again, to make room",
    ChannelsLast: "the layout that convolutions are fastest in",
    Compile: "wins its time back over this run",
    LeanOptimizer: "the update as one kernel",
    MicroBatching: "packs the rows, and splits a batch that does not fit",
    DataPreloading: "early copies to a GPU; unless num_workers is 0, workers if the step waits",
}
_OF_MICRO_BATCHING = {"size": "auto", "max_tokens": None, "weight_by": "auto", "trim_padding": True}


def overlay(run: Run, setup: Switches, permissions: Permissions, limit: int, inexact_size: int | None) -> str:
    lines = [
        f"# A plan of lit_efficient, format {FORMAT_VERSION}. It holds for the hardware and batch that it was made on.",
        "#   lightning fit --config YOUR_CONFIG --config THIS_FILE",
        "trainer:",
        RESET.rstrip("\n"),
    ]
    if not private.has_users_precision_plugin(run.trainer):
        lines.append(f"  precision: {run.trainer.precision}" + " # changes the numbers, as allowed" * setup.mixed)
    lines += ["  benchmark: true # cuDNN times its kernels for each shape"] * setup.cudnn_benchmark
    entries = list(_entries(run, setup, permissions, limit, inexact_size))
    lines += ["  callbacks+:"] * bool(entries)
    for kind, arguments in entries:
        is_lean = kind is LeanOptimizer and setup.optimizer
        reason = "less optimizer state; changes the numbers, as allowed" if is_lean else _REASONS[kind]
        lines.append(f"    - class_path: lit_efficient.{kind.__name__} # {reason}")
        # JSON is YAML, and keeps a user's text on its line.
        lines += [
            "      init_args:",
            *(f"        {key}: {json.dumps(value)}" for key, value in arguments.items()),
        ] * bool(arguments)
    return "\n".join(lines) + "\n"


def _entries(
    run: Run, setup: Switches, permissions: Permissions, limit: int, inexact_size: int | None
) -> Iterator[tuple[type[Technique], dict[str, Any]]]:
    yield from setup.arguments().items()
    if permissions.is_free(LeanOptimizer):
        yield LeanOptimizer, {"name": setup.optimizer or FUSED}
    batching = run.find(MicroBatching)
    if type(batching) is MicroBatching:
        own = {
            key: getattr(batching, key)
            for key, default in _OF_MICRO_BATCHING.items()
            if getattr(batching, key) != default
        }
        if run.find(SequencePacking) is None:
            own["trim_padding"] = False
        if inexact_size is not None:
            own["size"] = inexact_size  # only a size by hand splits such a loss
        yield MicroBatching, own | _limit(run, limit)
    loaders = tree.leaves(run.trainer.train_dataloader).values()
    if permissions.is_free(DataPreloading) and not any(map(why_left_alone, loaders)):
        yield DataPreloading, {} if permissions.allows(WORKERS) else {"num_workers": 0}


def _limit(run: Run, smallest: int) -> dict[str, object]:
    given = [getattr(each, "memory_limit", None) for each in (run.trainer.strategy, *run.techniques)]
    limits = [limit for limit in given if limit is not None]
    return {"memory_limit": limits[0] if len(limits) == 1 else smallest} if limits else {}
