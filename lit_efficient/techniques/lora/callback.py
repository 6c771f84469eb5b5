"""The callback ``LoRA``, which adapts the module before a run, and adds its record to checkpoints."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from typing_extensions import override

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import sharding
from lit_efficient.core.errors import SettingsError, one_of
from lit_efficient.core.lineage import lineage_of
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Report, Run, Technique, callbacks_of
from lit_efficient.techniques.lora import averaging, frozen, record, summary, surgery, widening
from lit_efficient.techniques.lora.settings import Settings, checked
from lit_efficient.techniques.lora.watch import GradientWatch


class LoRA(Technique):
    """Freezes the model and trains low-rank adapters: a weight ``W`` acts as ``W + alpha / rank * B @ A``.

    This changes what the model can learn. The adapters stay attached after the run. The module's ``state_dict`` has
    the plain keys with merged weights, so by default checkpoints load into the plain module.

    Example::

        Trainer(callbacks=[LoRA(rank=16, alpha=32, quantize="nf4")])

    Args:
        rank: The rank of each adapter.
        alpha: Scales the adapters, by ``alpha / rank``.
        dropout: The dropout on the adapters' inputs.
        targets: Class names or name patterns of the layers to adapt. ``None`` is every linear layer in the blocks.
        also_train: Class names or name patterns of layers or parameters to train in full, such as a new head.
        quantize: ``"nf4"`` or ``"int8"`` stores the frozen linear layers in 4 or 8 bits.
        save: ``"merged"`` checkpoints hold the whole model. With ``"adapters"`` they hold only what is trained, and
            load only through this callback, onto the same frozen weights.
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
        save: str = "merged",
    ) -> None:
        self._settings = checked(rank, alpha, dropout, targets, also_train, quantize)
        self.rank, self.alpha, self.dropout, self.targets, self.also_train = rank, alpha, dropout, targets, also_train
        self.quantize = self._settings.quantize
        self.save = one_of("LoRA's `save`", save, ("merged", "adapters"))

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        super()._refuse_unsupported(run)
        surgery.require_packages(self._settings)
        if run.fitting:
            averaging.refuse_swa(run.trainer)

    @override
    def _reshape(self, run: Run) -> None:
        module, checkpoint, device = run.module, self._with_adapters(run), run.trainer.strategy.root_device
        passed_over = adapt(module, self._settings, device, checkpoint, saves_adapters=self.save == "adapters")
        if run.fitting:
            _prepare_for_training(run)
        if checkpoint is not None:
            record.restore(module, checkpoint)
        if run.fitting:
            averaging.start_again(run)
            if checkpoint is not None and averaging.averaged_module(run.trainer) is not None:
                record.restore_unaveraged(module, checkpoint)
        run.attachments.set(self, "_rows", tuple(summary.rows(run.module, self._settings, passed_over)))

    def _with_adapters(self, run: Run) -> dict[str, Any] | None:
        """Return the checkpoint that the run starts from, if it has adapters. Those have to fit the settings."""
        checkpoint = run.checkpoint or {}
        if (stored := record.read(checkpoint)) is not None:
            record.refuse_other_settings(stored, self._settings, fitting=run.fitting)
            return checkpoint
        if run.fitting and checkpoint.get("optimizer_states"):
            raise SettingsError(
                "The checkpoint was trained without LoRA, so its optimizer cannot go on with adapters. Load its "
                "weights into the module (`load_from_checkpoint`), and start a new run without `ckpt_path`."
            )
        return None

    @override
    def _apply(self, run: Run) -> Report:
        strategy = run.trainer.strategy
        if getattr(strategy.save_checkpoint, "func", None) is not _save:
            # A `trainer.save_checkpoint` after the run has to leave the frozen weights out too, so that wrapper stays.
            attachments = Attachments() if self.save == "adapters" else run.attachments
            attachments.wrap(strategy, "save_checkpoint", partial(_save, run.trainer))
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
        _add_record(trainer, checkpoint, averaging.averaged_module(trainer))

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_watch": None}


def adapt(
    module: nn.Module,
    settings: Settings,
    device: torch.device,
    checkpoint: dict[str, Any] | None,
    *,
    saves_adapters: bool,
) -> dict[str, str]:
    """Give the module adapters unless it has them, and the checkpoint any frozen weights that it lacks.

    Returns the layers that were passed over, with the reasons.
    """
    stored, earlier = record.read(checkpoint or {}), surgery.settings_in(module)
    if earlier is not None and (differences := settings.differences(asdict(earlier))):
        raise SettingsError(
            f"The module has adapters from an earlier run, with {differences}. Use the same settings, or load its "
            "`state_dict()`, which is merged, into a new module."
        )
    lacks_base = record.lacks_base(checkpoint or {})
    noting = frozen.noting_start(module, quantizes=settings.quantize is not None)
    with noting if saves_adapters or lacks_base else nullcontext():
        passed_over = {} if earlier else surgery.add_adapters(module, settings, device, record.changed_layers(stored))
    if checkpoint is not None and lacks_base:
        frozen.put_back(module, checkpoint)
    return passed_over


def _save(trainer: Trainer, save: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """This comes after all hooks, and so sees the weights that averaging has put in the checkpoint."""
    _add_record(trainer, checkpoint)  # with `save_weights_only`, callbacks are not asked
    wishes = [each.save for each in callbacks_of(trainer) if isinstance(each, LoRA)]
    if wishes[-1:] == ["adapters"] and record.KEY in checkpoint and trainer.is_global_zero:
        frozen.leave_out(trainer.lightning_module, checkpoint)
    save(checkpoint, *args, **kwargs)


def _add_record(trainer: Trainer, checkpoint: dict[str, Any], average: nn.Module | None = None) -> None:
    module = trainer.lightning_module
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
