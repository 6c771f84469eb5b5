"""Makes a step that optimizes by hand look to trials like one that returns its loss."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lit_efficient.core import ambient, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.trials import trial
from lit_efficient.trials.steps import Step


class ManualTrials:
    """No optimizer steps or clears, so the weights end with the gradients of all backward passes, added up."""

    def __init__(self, trainer: Trainer, step: Callable[..., Any]) -> None:
        self._trainer, self._module, self._step = trainer, trainer.lightning_module, step
        self.other_calls: list[tuple[Any, ...]] = []
        """The indices of batches on which the step does other work, as a GAN may. Each trial calls it for them too."""
        self.stepped: set[Optimizer] = set()
        """The optimizers that trials have seen the step use."""

    def step(self, *arguments: Any) -> Step:
        return partial(self._call, list(dict.fromkeys([arguments, *self.other_calls])))

    def _call(self, calls: list[tuple[Any, ...]], batch: Any) -> Any:
        losses: list[Tensor] = []
        gradients: dict[Tensor, Tensor] = {}
        with Attachments() as attachments:
            for pair in zip(self._trainer.optimizers, private.optimizer_wrappers(self._trainer), strict=True):
                for each in pair:
                    attachments.set(each, "step", partial(self._pretend_step, pair[0], gradients))
                    attachments.set(each, "zero_grad", lambda *args, **kwargs: None)
            attachments.set(self._trainer.strategy, "backward", partial(self._backward, losses))
            for arguments in calls:
                with around_backward(_first_is_final):
                    output = self._step(batch if arguments is calls[-1] else tree.fresh(batch), *arguments)
        for weight, gradient in gradients.items():  # the step may have cleared them in its own way
            weight.grad = gradient if weight.grad is None else weight.grad
        if not (losses or gradients):
            return None
        loss = sum(losses, torch.zeros((), device=self._module.device)).requires_grad_()
        loss.register_hook(self._scale_gradients)
        return {**(output if isinstance(output, Mapping) else {}), "loss": loss}

    def _pretend_step(
        self, optimizer: Optimizer, gradients: dict[Tensor, Tensor], closure: Any = None, **kwargs: Any
    ) -> Any:
        self.stepped.add(optimizer)
        ambient.can_be_undone[-1] = False
        result = None if closure is None else closure()
        gradients |= {weight: weight.grad for weight in self._module.parameters() if weight.grad is not None}
        return result

    def _backward(self, losses: list[Tensor], loss: Tensor, optimizer: object, *args: Any, **kwargs: Any) -> Tensor:
        if args or loss.ndim or not kwargs.keys() <= {"retain_graph", "create_graph"}:
            self._module.backward(loss, *args, **kwargs)
        else:
            trial.backward(loss, **kwargs)
        losses.append(loss.detach().sum().float())
        return loss

    def _scale_gradients(self, factor: Tensor) -> None:
        """As the backward of a real loss would have."""
        if float(factor) != 1:
            private.scale_all([each.grad for each in self._module.parameters() if each.grad is not None], factor)


def _first_is_final(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    backward(*args, **kwargs)
    ambient.can_be_undone[-1] = False


@contextmanager
def around_backward(wrapper: Callable[..., None]) -> Iterator[None]:
    """Send each backward pass that the step starts, in whatever way, to ``wrapper(backward, *args)``."""

    def outermost(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        return backward(*args, **kwargs) if private.in_backward() else wrapper(backward, *args, **kwargs)

    with Attachments() as attachments:
        attachments.wrap(torch.autograd, "backward", outermost)
        ambient.can_be_undone.append(True)
        attachments.callback(ambient.can_be_undone.pop)
        yield
