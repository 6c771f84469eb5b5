"""``EfficientStrategy``."""

from collections.abc import Collection, Sequence

import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lit_efficient.core.errors import SettingsError, one_of
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import Technique, callbacks_of, is_covered
from lit_efficient.planner.callback import Planner
from lit_efficient.planner.permissions import ALLOWABLE, LEAN_OPTIMIZER, WORKERS
from lit_efficient.planner.switches import SWITCHED
from lit_efficient.techniques.caching import GradientCaching
from lit_efficient.techniques.data.callback import DataPreloading
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.micro_batching import MicroBatching
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.packing.callback import SequencePacking

_DEFAULTS: tuple[type[Technique], ...] = (ChunkedLoss, SequencePacking, LeanOptimizer, MicroBatching)
_EXCLUDABLE = [kind.__name__ for kind in dict.fromkeys([*_DEFAULTS, *SWITCHED, GradientCaching, DataPreloading])]

_SEVERAL_DEVICES = """`strategy: efficient` trains on one device, but the Trainer has {count}. Set `devices: 1`, or \
list the techniques as callbacks under DDP:

trainer:
  strategy: ddp
  callbacks:
    - class_path: lit_efficient.MicroBatching
    - class_path: lit_efficient.ChunkedLoss"""


class EfficientStrategy(SingleDeviceStrategy):
    """Trains on one device with the fastest combination of techniques that fits, found by trials on the first batch.

    A technique that is listed under ``callbacks``, or that the module declares, is kept and planned around.

    Example::

        Trainer(strategy="efficient")

    Args:
        memory_limit: The peak of all tensors on the device: bytes, ``"8GiB"``, ``"8 GB"`` or ``"90%"``. ``None`` is
            what is free, less a margin.
        allow: What may change the numbers: ``"mixed_precision"``, ``"lean_optimizer"``, ``"inexact_split"`` or
            ``"workers"``.
        exclude: The names of techniques not to apply, such as ``"Compile"``.
    """

    strategy_name = "efficient"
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
        if memory_limit is not None and "MicroBatching" in self.exclude:
            raise SettingsError(
                "MicroBatching is what keeps to `memory_limit`. Take it out of `exclude`, or remove the limit."
            )
        self._devices: list[torch.device] = []

    # The Trainer hands the devices and nodes that it chose to any strategy that has these two attributes.
    @property
    def parallel_devices(self) -> list[torch.device]:
        return self._devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        if len(devices) > 1:
            raise SettingsError(_SEVERAL_DEVICES.format(count=f"{len(devices)} devices"))
        self._devices = devices

    @property
    def num_nodes(self) -> int:
        return 1

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        if count > 1:
            raise SettingsError(_SEVERAL_DEVICES.format(count=f"{count} nodes"))

    @property
    @override
    def root_device(self) -> torch.device:
        return self._devices[0] if self._devices else super().root_device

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
                callbacks.insert(sum(not isinstance(each, Checkpoint) for each in callbacks), technique)

    def _defaults(self) -> list[Technique]:
        assert self.lightning_module is not None
        is_fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        kinds = [*_DEFAULTS, DataPreloading] if is_fitting else _DEFAULTS
        planner = Planner(self.allow, self.exclude, only_plans=self._only_plans, for_ddp=self._plans_for_ddp)
        return [*(kind() for kind in kinds if kind.__name__ not in self.exclude), *[planner] * is_fitting]


def _names(setting: str, given: object, choices: Collection[str]) -> tuple[str, ...]:
    names = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return tuple(one_of(setting, name, choices) for name in names)


StrategyRegistry.register(
    EfficientStrategy.strategy_name,
    EfficientStrategy,
    description="One device, the fastest way that fits",
    override=True,
)
