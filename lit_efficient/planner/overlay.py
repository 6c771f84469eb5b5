"""The plan as a config to put on top of the user's: plain callbacks, with no strategy and no search."""

import json
from collections.abc import Iterator
from typing import Any

from lit_efficient.core import private, tree
from lit_efficient.core.technique import Run, Technique
from lit_efficient.planner.permissions import Permissions
from lit_efficient.planner.setup import Setup
from lit_efficient.step.callbacks import MicroBatching
from lit_efficient.step.tuner import Tuner
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.checkpointing.callback import ActivationCheckpointing
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.data.callback import DataPreloading, why_left_alone
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.optim.recipes import FUSED

FORMAT_VERSION = 1
RESET = "  strategy: auto # takes the planner's place; DDP on several devices\n"

_REASONS: dict[type[Technique], str] = {
    FlashAttention: "attention on the best exact kernel",
    ChunkedLoss: "the loss without its full logits",
    ActivationCheckpointing: "computes activations again, to make room",
    Compile: "wins its time back over this run",
    LeanOptimizer: "the update as one kernel",
    MicroBatching: "each batch in pieces, with the whole batch's gradient",
    DataPreloading: "adds workers only if the step waits for data",
}
_AS_MANY_AS_FIT = 1_000_000
_OF_MICRO_BATCHING = {"max_tokens": None, "weight_by": "auto", "trim_padding": True}


def overlay(run: Run, setup: Setup, permissions: Permissions, tuner: Tuner) -> str:
    lines = [
        f"# A plan of lit_efficient, format {FORMAT_VERSION}. It holds for the hardware and batch that it was made on.",
        "#   lightning fit --config YOUR_CONFIG --config THIS_FILE",
        "trainer:",
        RESET.rstrip("\n"),
    ]
    if not private.has_users_precision_plugin(run.trainer):
        lines.append(f"  precision: {run.trainer.precision}" + " # changes the numbers, as allowed" * setup.mixed)
    entries = list(_entries(run, setup, permissions, tuner))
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
    run: Run, setup: Setup, permissions: Permissions, tuner: Tuner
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
        # A size by hand would split a loss that cannot be split, where `auto` has nothing to search for.
        size = "auto" if tuner.stays_whole else tuner.sizer.size or _most_rows(run)
        arguments = {"size": size, **own, **({"trim_padding": False} if setup.uncut else {})}
        yield MicroBatching, arguments | {"memory_limit": _limit(run, tuner)}
    loaders = tree.leaves(run.trainer.train_dataloader).values()
    if permissions.is_free(DataPreloading) and not any(map(why_left_alone, loaders)):
        yield DataPreloading, {}


def _most_rows(run: Run) -> int:
    """A batch sampler's later batches may have far more rows than its first."""
    return getattr(run.trainer.train_dataloader, "batch_size", None) or _AS_MANY_AS_FIT


def _limit(run: Run, tuner: Tuner) -> object:
    """Without any, a size by hand would not shrink for long rows."""
    given = [getattr(each, "memory_limit", None) for each in (run.trainer.strategy, *run.techniques)]
    limits = [limit for limit in given if limit is not None]
    return "100%" if not limits else limits[0] if len(limits) == 1 else tuner.budget.limit.most
