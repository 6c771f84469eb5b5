"""What the library's precision plugins share: they decide when a run starts, watch its losses, and leave nothing.

They do not switch TF32 on. Under autocast the only 32-bit products are those for which the author has turned autocast
off, such as rotary angles, and TF32 would round positions above 2,048.
"""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.compat import packages
from lit_efficient.compat.attach import Attachments
from lit_efficient.compat.bases import MixedPrecision
from lit_efficient.core import report
from lit_efficient.core.report import Applied
from lit_efficient.core.technique import Technique, callbacks_of
from lit_efficient.techniques.optim import guards
from lit_efficient.techniques.precision.copies import cost_of_copies
from lit_efficient.techniques.precision.hardware import Hardware, Mode, inspect_hardware
from lit_efficient.techniques.precision.loss_watch import LossWatch


class WatchfulPrecision(MixedPrecision):
    """Lightning makes plugins before it chooses the device, so the mode is set in ``convert_module``."""

    precision: Mode

    def __init__(self, mode: Mode) -> None:
        super().__init__("bf16-mixed", "cpu")
        self.precision = mode
        self._use: _Use | None = None

    def _decide(self, hardware: Hardware, module: LightningModule, attachments: Attachments) -> list[tuple[str, str]]:
        """Set ``precision``, attach what it needs, and return the (subject, outcome) rows of the report."""
        raise NotImplementedError

    def _table_rows(self) -> list[tuple[str, str]]:
        return [] if self._use is None else self._use.rows

    def _stand_down(self, attachments: Attachments) -> None:
        """Be plain 32-bit precision until the attachments close."""
        attachments.set(self, "precision", "32-true")
        attachments.set(self, "scaler", None)
        attachments.set(self._use, "rows", [])

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        self.teardown()
        owner = next(each for each in module.modules() if packages.is_a(each, LightningModule))
        device = owner.trainer.strategy.root_device
        self._use = use = _Use(owner)
        use.rows += self._decide(inspect_hardware(device), owner, use.attachments)
        self.device = device.type
        if self.precision != "16-mixed":
            self.scaler = None
        elif self.scaler is None:
            self.scaler = torch.amp.GradScaler(device.type)
        use.watch = LossWatch(in_fp16=self.precision == "16-mixed")
        return module

    @override
    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if self._use is not None and self._use.trainer.state.fn == TrainerFn.FITTING:
            guards.guard_scaling(self._use.trainer, self._use.attachments, hold_schedules=True)
            if not guards.is_checked_by_a_callback(self._use.trainer):
                guards.check_half_weights(self._use.trainer, self._use.module)
        elif self._use is not None:
            self._log_table_unless_a_technique_will(self._use.trainer)
        return model, optimizers, lr_schedulers

    @override
    def autocast_context_manager(self) -> torch.autocast:
        if self.precision == "32-true":
            return torch.autocast(self.device, enabled=False)
        return super().autocast_context_manager()

    @override
    def convert_input(self, data: Any) -> Any:
        if self._use is not None and self._use.trainer.training:
            self._use.batch = data  # still on the host, so keeping it costs the device nothing
        return super().convert_input(data)

    @override
    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        use = self._use
        if use is not None and not use.has_seen_graph:
            use.has_seen_graph = True
            if (cost := cost_of_copies(tensor, module)) is not None:
                use.rows.append(Applied("memory", cost))
            self._log_table_unless_a_technique_will(use.trainer)
        return super().pre_backward(tensor, module)

    @override
    def post_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        if self._use is not None:
            batch, self._use.batch = self._use.batch, None
            self._use.watch.see(tensor, batch, module.global_step)
        return super().post_backward(tensor, module)

    @override
    def teardown(self) -> None:
        use, self._use = self._use, None
        if use is not None:
            with use.attachments:
                use.watch.look(wait=True)

    def _log_table_unless_a_technique_will(self, trainer: Trainer) -> None:
        has_techniques = any(isinstance(each, Technique) for each in callbacks_of(trainer))
        if not (has_techniques and trainer.state.fn == TrainerFn.FITTING):
            report.tell(report.of(self, self._table_rows()), trainer)

    def __repr__(self) -> str:
        return type(self).__name__  # Lightning's errors show it

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_copies"} | {"_use": None}


class _Use:
    """What the plugin keeps during one ``fit``, ``validate``, ``test`` or ``predict``."""

    def __init__(self, module: LightningModule) -> None:
        self.module, self.trainer = module, module.trainer
        self.attachments = Attachments()
        self.rows: list[tuple[str, str]] = []
        self.watch = LossWatch(in_fp16=False)
        self.batch: Any = None
        self.has_seen_graph = False
