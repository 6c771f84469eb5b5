"""Gives ``export`` the merged weights of a checkpoint that holds only adapters, by building its base from a config."""

from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lit_efficient.cli.one_batch import OneBatchCommand
from lit_efficient.compat.attach import Attachments
from lit_efficient.techniques.experts import converting
from lit_efficient.techniques.lora import record
from lit_efficient.techniques.lora.callback import adapt
from lit_efficient.techniques.lora.settings import Settings


class _Built(BaseException):
    """Ends ``fit`` once the module has its layers. It is not an ``Exception``, which the user's code might catch."""


class _BuildingCommand(OneBatchCommand):
    def adjust(self, settings: Namespace) -> None:
        settings.update(Namespace(callbacks=[], strategy="auto", accelerator="cpu", devices=1))


def merged_weights(checkpoint: dict[str, Any], configs: list[str]) -> dict[str, Any]:
    """The module is built by ``fit``, since its ``setup`` or ``configure_model`` may be what loads the base."""
    command = _BuildingCommand.build("lightning", [*(f"--config={each}" for each in configs), "--ckpt_path=null"])
    with Attachments() as attachments:
        attachments.set(command.trainer.strategy, "setup", _stop)
        command.run_until(_Built)
    module, mixture = command.model, converting.mixture_of(checkpoint["state_dict"])
    if mixture is not None and not converting.routers_in(module):
        converting.convert(module, mixture)
    settings = Settings(**checkpoint[record.KEY]["settings"])
    adapt(module, settings, command.trainer.strategy.root_device, checkpoint, saves_adapters=False)
    record.restore(module, checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
    return module.state_dict()


def _stop(trainer: Trainer) -> NoReturn:
    raise _Built
