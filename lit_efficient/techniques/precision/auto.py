"""The plugin ``AutoPrecision``, which chooses the mode by the hardware."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lightning.pytorch import LightningModule
from typing_extensions import override

from lit_efficient.compat.attach import Attachments
from lit_efficient.core.report import Applied
from lit_efficient.techniques.precision.hardware import Hardware
from lit_efficient.techniques.precision.plugin import WatchfulPrecision
from lit_efficient.techniques.precision.shared_copies import SharedCopies


class AutoPrecision(WatchfulPrecision):
    """Trains in bf16 mixed where the hardware has bf16, in fp16 mixed on older GPUs, and otherwise in 32 bits.

    Example::

        Trainer(plugins=[AutoPrecision()])
    """

    _copies: SharedCopies | None = None

    def __init__(self) -> None:
        super().__init__("32-true")

    @override
    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        copies = None if self.precision == "32-true" else self._copies
        with super().train_step_context(), nullcontext() if copies is None else copies.during_step():
            yield

    @override
    def _decide(self, hardware: Hardware, module: LightningModule, attachments: Attachments) -> list[tuple[str, str]]:
        self.precision = hardware.mode
        attachments.set(self, "_copies", SharedCopies(module))
        return [Applied("precision", f"{hardware.mode}: {hardware.name} {hardware.reason}")]
