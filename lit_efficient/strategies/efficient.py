"""Defines ``EfficientStrategy``, where a run starts: it adds the default techniques to the Trainer's callbacks."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lit_efficient.compat import packages, private
from lit_efficient.core.errors import SettingsError, one_of
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import Technique, callbacks_of, is_covered
from lit_efficient.planner.callback import Planner
from lit_efficient.planner.permissions import ALLOWABLE, INEXACT_SPLIT, LEAN_OPTIMIZER, WORKERS
from lit_efficient.planner.switches import SWITCHED
from lit_efficient.strategies.adaptable import Adaptable, register
from lit_efficient.techniques.batching.callbacks import AveragedAccumulation, MicroBatching
from lit_efficient.techniques.batching.retry import Retry
from lit_efficient.techniques.data.callback import DataPreloading
from lit_efficient.techniques.fused_norms import FusedNorms
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.offloading.callback import Offloading
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.packing.callback import SequencePacking
from lit_efficient.techniques.recomputation.caching import GradientCaching
from lit_efficient.techniques.recomputation.fitting import Fitting

_DEFAULTS: tuple[type[Technique], ...] = (
    ChunkedLoss,
    SequencePacking,
    LeanOptimizer,
    AveragedAccumulation,
    Offloading,
    FusedNorms,
)
_OTHERS = (*SWITCHED, GradientCaching, MicroBatching, DataPreloading)
_EXCLUDABLE = [kind.__name__ for kind in dict.fromkeys([*_DEFAULTS, *_OTHERS])]

if TYPE_CHECKING:
    _Strategy = SingleDeviceStrategy
else:  # each instance builds on the strategy that its devices need
    _Strategy = Strategy


class EfficientStrategy(Adaptable, _Strategy):
    """Trains with the fastest combination of techniques that fits, and calls your step once for each batch.

    It acts only inside the calls of layers. On several devices it is Lightning's DDP.

    A technique that is listed under ``callbacks``, or that the module declares, is kept and planned around.

    Example::

        Trainer(strategy="efficient")

    Args:
        memory_limit: The peak of all tensors on each device: bytes, ``"8GiB"``, ``"8 GB"`` or ``"90%"``. ``None`` is
            what is free, less a margin.
        allow: What may change the numbers: ``"mixed_precision"``, ``"lean_optimizer"``, ``"inexact_split"`` or
            ``"workers"``.
        exclude: The names of techniques not to apply, such as ``"Compile"``.
    """

    strategy_name = "efficient"
    parallel_devices: list[torch.device]
    num_nodes: int
    _first_base = SingleDeviceStrategy
    _only_plans = False
    _plans_for_ddp = False

    def __init__(
        self,
        *,
        memory_limit: int | float | str | None = None,
        allow: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.allow = _names("EfficientStrategy's `allow`", allow, ALLOWABLE)
        self.exclude = _names("EfficientStrategy's `exclude`", exclude, _EXCLUDABLE)
        if LEAN_OPTIMIZER in self.allow and "LeanOptimizer" in self.exclude:
            raise SettingsError(
                f"`allow` has {LEAN_OPTIMIZER}, and `exclude` has LeanOptimizer. Remove one of the two."
            )
        self._memory_limit = memory_amount("EfficientStrategy's `memory_limit`", memory_limit)
        self.memory_limit = memory_limit
        private.prepare_for_ddp(self)

    @override
    def _base(self) -> type[Strategy]:
        return DDPStrategy if len(self.parallel_devices) > 1 or self.num_nodes > 1 else SingleDeviceStrategy

    @property
    @override
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank] if self.parallel_devices else super().root_device

    @override
    def setup(self, trainer: Trainer) -> None:
        if packages.is_a(self, DDPStrategy):  # a GAN's backward reaches one network at a time
            private.allow_unused_parameters(self, not trainer.lightning_module.automatic_optimization)
        super().setup(trainer)

    @override
    def setup_environment(self) -> None:
        """Add the default callbacks: after the module has declared its own, and before any is set up."""
        super().setup_environment()
        assert self.lightning_module is not None
        callbacks = callbacks_of(self.lightning_module.trainer)
        callbacks[:] = [each for each in callbacks if not (isinstance(each, Technique) and each._origin == "strategy")]
        keeps_padding = any(isinstance(each, MicroBatching) and not each.trim_padding for each in callbacks)
        for technique in self._defaults():
            if not is_covered(technique, callbacks) and not (keeps_padding and isinstance(technique, SequencePacking)):
                technique._origin = "strategy"
                if isinstance(technique, DataPreloading):
                    technique._is_asked = WORKERS in self.allow
                # Lightning wants checkpoint callbacks last.
                callbacks.insert(sum(not packages.is_a(each, Checkpoint) for each in callbacks), technique)

    def _defaults(self) -> list[Technique]:
        assert self.lightning_module is not None
        is_fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        kinds = [
            *_DEFAULTS,
            Fitting,
            Retry,
            *[MicroBatching] * (INEXACT_SPLIT in self.allow),
            *[DataPreloading] * is_fitting,
        ]
        if "MicroBatching" in self.exclude:  # it stands for all weighting of batches
            kinds.remove(AveragedAccumulation)
        planner = Planner(self.allow, self.exclude, only_plans=self._only_plans, for_ddp=self._plans_for_ddp)
        return [*(kind() for kind in kinds if kind.__name__ not in self.exclude), *[planner] * is_fitting]


def _names(setting: str, given: object, choices: Collection[str]) -> tuple[str, ...]:
    names = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return tuple(one_of(setting, name, choices) for name in names)


register(EfficientStrategy, EfficientStrategy.strategy_name, "The fastest way that fits")
