"""LoRA beside Lightning's ``WeightAveraging``: what is trained is averaged, and the frozen weights stay to the bit."""

from collections.abc import Callable
from functools import partial
from itertools import compress

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn

from lit_efficient.compat import packages, private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.technique import Run, callbacks_of


def refuse_swa(trainer: Trainer) -> None:
    if any(packages.is_a(each, StochasticWeightAveraging) for each in callbacks_of(trainer)):
        raise SettingsError(
            "LoRA cannot work with StochasticWeightAveraging, whose saved average has no adapters to go on from. "
            "Use WeightAveraging or EMAWeightAveraging."
        )


def start_again(run: Run) -> None:
    """Each average began as a copy of the module without adapters."""
    for averaging in _averagings(run.trainer):
        averaging.setup(run.trainer, run.module, "fit")
        average = private.averaged_model(averaging)
        assert average is not None
        run.attachments.wrap(average, "update_parameters", partial(_update_trained, average.module))


def averaged_module(trainer: Trainer) -> nn.Module | None:
    """The copy whose weights a checkpoint gets as its ``state_dict``, if there is one."""
    averages = [private.averaged_model(each) for each in _averagings(trainer)]
    return next((average.module for average in reversed(averages) if average is not None), None)


def _averagings(trainer: Trainer) -> list[WeightAveraging]:
    return [each for each in callbacks_of(trainer) if packages.is_a(each, WeightAveraging)]


def _update_trained(copy: nn.Module, update: Callable[[nn.Module], None], module: nn.Module) -> None:
    """The mean of equal numbers is rounded too, and that of quantized codes means nothing."""
    is_trained = [weight.requires_grad for weight in module.parameters()]
    with Attachments() as attachments:
        for each in (copy, module):
            attachments.set(each, "parameters", partial(iter, list(compress(each.parameters(), is_trained))))
        update(module)
