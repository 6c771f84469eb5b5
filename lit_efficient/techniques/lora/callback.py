"""``LoRA``."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from typing_extensions import override

from lit_efficient.core import sharding
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.lineage import lineage_of
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.lora import averaging, record, summary, surgery, widening
from lit_efficient.techniques.lora.settings import checked
from lit_efficient.techniques.lora.watch import GradientWatch


class LoRA(Technique):
    """Freezes the model and trains low-rank adapters: a weight ``W`` acts as ``W + alpha / rank * B @ A``.

    This changes what the model can learn. The adapters stay attached after the run. The module's ``state_dict`` has
    the plain keys with merged weights, so checkpoints load into the plain module.

    Example::

        Trainer(callbacks=[LoRA(rank=16, alpha=32, quantize="nf4")])

    Args:
        rank: The rank of each adapter.
        alpha: Scales the adapters, by ``alpha / rank``.
        dropout: The dropout on the adapters' inputs.
        targets: Class names or name patterns of the layers to adapt. ``None`` is every linear layer in the blocks.
        also_train: Class names or name patterns of layers or parameters to train in full, such as a new head.
        quantize: ``"nf4"`` or ``"int8"`` stores the frozen linear layers in 4 or 8 bits.
    """

    _stage = Stage.ADAPTERS
    _in_evaluation = True
    _watch: GradientWatch | None = None
    _rows: tuple[tuple[str, str], ...] = ()

    def __init__(
        self,
        *,
        rank: int = 8,
        alpha: float = 16,
        dropout: float = 0.0,
        targets: str | list[str] | None = None,
        also_train: str | list[str] | None = None,
        quantize: str | None = None,
    ) -> None:
        self._settings = checked(rank, alpha, dropout, targets, also_train, quantize)
        self.rank, self.alpha, self.dropout, self.targets, self.also_train = rank, alpha, dropout, targets, also_train
        self.quantize = self._settings.quantize

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        super()._refuse_unsupported(run)
        surgery.require_packages(self._settings)
        if run.fitting:
            averaging.refuse_swa(run.trainer)

    @override
    def _reshape(self, run: Run) -> None:
        stored = None if run.checkpoint is None else self._stored_adapters(run.checkpoint, fitting=run.fitting)
        passed_over = self._attach(run, record.changed_layers(stored))
        if run.fitting:
            _prepare_for_training(run)
        if run.checkpoint is not None and stored is not None:
            record.restore(run.module, run.checkpoint)
        if run.fitting:
            averaging.start_again(run)
            if run.checkpoint is not None and stored is not None and averaging.averaged_module(run.trainer) is not None:
                record.restore_unaveraged(run.module, run.checkpoint)
        run.attachments.set(self, "_rows", tuple(summary.rows(run.module, self._settings, passed_over)))

    def _stored_adapters(self, checkpoint: dict[str, Any], *, fitting: bool) -> dict[str, Any] | None:
        stored = record.read(checkpoint)
        if stored is not None:
            record.refuse_other_settings(stored, self._settings, fitting=fitting)
        elif fitting and checkpoint.get("optimizer_states"):
            raise SettingsError(
                "The checkpoint was trained without LoRA, so its optimizer cannot go on with adapters. Load its "
                "weights into the module (`load_from_checkpoint`), and start a new run without `ckpt_path`."
            )
        return stored

    def _attach(self, run: Run, changed_before: list[str]) -> dict[str, str]:
        """Returns the layers that were passed over, with the reasons."""
        earlier = surgery.settings_in(run.module)
        if earlier is None:
            return surgery.add_adapters(run.module, self._settings, run.trainer.strategy.root_device, changed_before)
        if differences := self._settings.differences(asdict(earlier)):
            raise SettingsError(
                f"The module has adapters from an earlier run, with {differences}. Use the same settings, or load its "
                "`state_dict()`, which is merged, into a new module."
            )
        return {}

    @override
    def _apply(self, run: Run) -> Report:
        run.attachments.wrap(run.trainer.strategy, "save_checkpoint", partial(_save, run.trainer, run.module))
        if run.fitting:
            adapters = {name: matrices[-1] for name, matrices in surgery.adapters_of(run.module).items()}
            run.attachments.set(self, "_watch", GradientWatch(run, adapters))
        return lambda: self._rows

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._watch is not None:
            self._watch.before_optimizer_step()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None:
            self._watch.refuse_unreached()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        _add_record(trainer, pl_module, checkpoint, averaging.averaged_module(trainer))

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_watch": None}


def _save(
    trainer: Trainer, module: nn.Module, save: Callable[..., None], checkpoint: Any, *args: Any, **kw: Any
) -> None:
    _add_record(trainer, module, checkpoint)  # with `save_weights_only`, callbacks are not asked
    save(checkpoint, *args, **kw)


def _add_record(
    trainer: Trainer, module: nn.Module, checkpoint: dict[str, Any], average: nn.Module | None = None
) -> None:
    settings = surgery.settings_in(module)
    if settings is not None and record.KEY not in checkpoint:
        with sharding.whole_weights(trainer):
            checkpoint[record.KEY] = record.make(module if average is None else average, settings)
        if average is not None:
            record.add_unaveraged(module, checkpoint)


def _prepare_for_training(run: Run) -> None:
    trained = {name: weight for name, weight in run.module.named_parameters() if weight.requires_grad}
    lineage_of(run.module).to_train |= trained.keys()
    if run.trainer.precision.endswith("-mixed"):
        widening.widen(run.module)
    for name in surgery.adapters_of(run.module):  # pretrained models come in eval mode
        run.module.get_submodule(f"{name}.lora_dropout").train()
