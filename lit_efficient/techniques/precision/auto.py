"""``AutoPrecision``."""

from lightning.pytorch import LightningModule
from typing_extensions import override

from lit_efficient.core.attach import Attachments
from lit_efficient.techniques.precision.hardware import Hardware
from lit_efficient.techniques.precision.plugin import WatchfulPrecision


class AutoPrecision(WatchfulPrecision):
    """Trains in bf16 mixed where the hardware has bf16, in fp16 mixed on older GPUs, and otherwise in 32 bits.

    Example::

        Trainer(plugins=[AutoPrecision()])
    """

    def __init__(self) -> None:
        super().__init__("32-true")

    @override
    def _decide(self, hardware: Hardware, module: LightningModule, attachments: Attachments) -> list[tuple[str, str]]:
        self.precision = hardware.mode
        return [("precision", f"{hardware.mode}: {hardware.name} {hardware.reason}")]
