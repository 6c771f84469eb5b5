"""Writes the plan as a config to put on top of the user's, with plain callbacks in the place of the strategy."""

from collections.abc import Iterator
from typing import Any

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.core.snippets import entry, trainer_yaml
from lit_efficient.core.technique import Run, Technique
from lit_efficient.planner.permissions import WORKERS, Permissions
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.batching.callbacks import AveragedAccumulation, MicroBatching
from lit_efficient.techniques.batching.training import TrainingExecutor
from lit_efficient.techniques.data.callback import DataPreloading, why_left_alone
from lit_efficient.techniques.offloading.callback import Offloading
from lit_efficient.techniques.offloading.placement import Placement
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.optim.recipes import FUSED
from lit_efficient.techniques.packing.callback import SequencePacking
from lit_efficient.techniques.packing.packer import Packer
from lit_efficient.techniques.recomputation.caching import GradientCaching
from lit_efficient.techniques.recomputation.callback import ActivationCheckpointing

FORMAT_VERSION = 1
_HEADING = f"""\
# A plan of lit_efficient, format {FORMAT_VERSION}. It holds for the hardware and batch that it was made on.
#   lightning fit --config YOUR_CONFIG --config THIS_FILE
"""


def overlay(run: Run, setup: Switches, permissions: Permissions, limit: int, *, for_ddp: bool) -> dict[str, Any]:
    """Return the plan as Trainer settings. ``strategy: auto`` replaces the planner, and is DDP on several devices."""
    settings: dict[str, Any] = {"strategy": "auto"}
    if not private.has_users_precision_plugin(run.trainer):
        settings["precision"] = run.trainer.precision
    if setup.cudnn_benchmark:
        settings["benchmark"] = True
    return settings | callbacks(dict(_entries(run, setup, permissions, limit, for_ddp)))


def callbacks(entries: dict[type[Technique], dict[str, Any]]) -> dict[str, Any]:
    return {"callbacks+": [entry(kind.__name__, arguments) for kind, arguments in entries.items()]} if entries else {}


def as_yaml(settings: dict[str, Any]) -> str:
    return _HEADING + trainer_yaml(settings)


def _entries(
    run: Run, setup: Switches, permissions: Permissions, limit: int, for_ddp: bool
) -> Iterator[tuple[type[Technique], dict[str, Any]]]:
    yield from setup.arguments().items()
    if permissions.is_free(LeanOptimizer):
        yield LeanOptimizer, {"name": setup.optimizer or FUSED}
    if permissions.is_free(SequencePacking) and (packer := run.services.get(Packer)) and packer.padding is not None:
        yield SequencePacking, {}
    is_shared = run.accumulates or run.trainer.world_size > 1 or for_ddp
    if (batching := run.find(MicroBatching)) is not None and batching._origin == "strategy":
        executor = run.services.get(TrainingExecutor)
        size = executor and executor.inexact_size  # without the strategy's `allow`, only a size splits such a step
        padding = {"trim_padding": False} if "SequencePacking" in permissions.exclude else {}
        yield MicroBatching, ({"size": size} if size else {}) | padding
    elif is_shared and run.module.automatic_optimization and permissions.is_free(AveragedAccumulation) and not batching:
        yield AveragedAccumulation, {}
    listed = run.find(ActivationCheckpointing)
    names = ("policy", "fraction", "blocks", "offload")
    own = {"fraction": "auto" if permissions.is_free(ActivationCheckpointing) else 0}
    yield (
        ActivationCheckpointing,
        ({name: getattr(listed, name) for name in names} if listed else own) | _limit(run, limit),
    )
    if "GradientCaching" in permissions.exclude and run.find(GradientCaching) is None:
        yield GradientCaching, {"targets": []}  # else a batch that does not fit would be sliced
    if permissions.is_free(Offloading) and Placement in run.services and run.services[Placement].on_host:
        yield Offloading, {}
    loaders = tree.leaves(run.trainer.train_dataloader).values()
    if permissions.is_free(DataPreloading) and not any(map(why_left_alone, loaders)):
        yield DataPreloading, {} if permissions.allows(WORKERS) else {"num_workers": 0}


def _limit(run: Run, smallest: int) -> dict[str, object]:
    given = [getattr(each, "memory_limit", None) for each in (run.trainer.strategy, *run.techniques)]
    limits = [limit for limit in given if limit is not None]
    return {"memory_limit": limits[0] if len(limits) == 1 else smallest} if limits else {}
