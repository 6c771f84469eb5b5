"""Base classes that both of Lightning's packages take for their own."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch.plugins import MixedPrecision as MixedPrecision
else:
    import lightning.pytorch
    import pytorch_lightning

    class _Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass

    class _MixedPrecision(lightning.pytorch.plugins.MixedPrecision, pytorch_lightning.plugins.MixedPrecision):
        pass

    # The underscores keep them apart from Lightning's classes when a config gives a short name.
    Callback, MixedPrecision = _Callback, _MixedPrecision
