"""Takes the user's optimizer apart without knowing its class, and checks that this changes no update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.generators import generators_restored

_PROBE_SHAPE = (160, 96)  # large enough for 8-bit optimizers to quantize each part
_PROBE_CUT = 6000


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the optimizer's weights, in the order in which its ``state_dict`` numbers them."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def twin(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """An optimizer of the same kind for other weights, without the first one's state and hooks."""
    if type(optimizer) is torch.optim.Adagrad:  # the one that makes its state in the constructor
        return torch.optim.Adagrad(groups, **optimizer.defaults)
    new = object.__new__(type(optimizer))
    vars(new).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    Optimizer.__init__(new, groups, dict(optimizer.defaults))
    return new


def replace_step(attachments: Attachments, optimizer: Optimizer, update: Callable[[Callable[[], Any]], None]) -> None:
    """``update`` runs after the closure, and is given the optimizer's own step."""
    own_step = optimizer.step

    def step(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        update(partial(own_step, **kwargs))
        return loss

    attachments.set(optimizer, "step", update_wrapper(step, own_step))  # schedulers look for their mark on it


@contextmanager
def narrowed_to(optimizer: Optimizer, weights: set[Tensor]) -> Iterator[None]:
    """Inside, the optimizer knows only ``weights``."""
    groups = list(optimizer.param_groups)
    everything = [group["params"] for group in groups]
    for group in groups:
        group["params"] = [weight for weight in group["params"] if weight in weights]
    try:
        yield
    finally:
        for group, listed in zip(groups, everything, strict=True):
            group["params"] = listed


def refuse_inseparable(optimizer: Optimizer, device: torch.device, *, cuts_tensors: bool) -> None:
    """Each rank updates only its share, which is wrong for an optimizer that looks at more than that."""
    with generators_restored(device):
        reason = _why_inseparable(optimizer, device, cuts_tensors=cuts_tensors)
        has_a_way_out = reason and cuts_tensors and not _why_inseparable(optimizer, device, cuts_tensors=False)
    if reason is not None:
        fix = "`stage: 1` with `engine: torch`, which keeps tensors whole" if has_a_way_out else "`strategy: ddp`"
        raise SettingsError(
            f"ZeroStrategy cannot shard {type(optimizer).__name__}: {reason}. Use an optimizer that updates each "
            f"number by itself, such as AdamW or SGD, or {fix}."
        )


def _why_inseparable(optimizer: Optimizer, device: torch.device, *, cuts_tensors: bool) -> str | None:
    if isinstance(optimizer, torch.optim.LBFGS):
        return "it works on all weights at once"
    generator = torch.Generator().manual_seed(0)
    # Two weights, and their gradients in three steps, of unlike sizes so that any shared statistic shows.
    values = [torch.randn(4, *_PROBE_SHAPE, generator=generator).to(device) for _ in range(2)]
    values = [
        each * torch.linspace(0.1, top, _PROBE_SHAPE[0]).to(device)[:, None]
        for each, top in zip(values, (1, 5), strict=True)
    ]
    parts = [
        part for each in values for part in (each.flatten(1).tensor_split([_PROBE_CUT], 1) if cuts_tensors else [each])
    ]
    for group in optimizer.param_groups:
        settings = settings_of(group) | ({"lr": 0.01} if isinstance(group.get("lr"), Real) else {})  # past a warm-up
        try:
            together = _movement(optimizer, settings, values)
            apart = torch.cat([_movement(optimizer, settings, [part]) for part in parts])
        except Exception as error:
            return f"it fails on a part of the weights ({log.summary(error)})"
        if not together.any():
            return "it cannot be set up for a part of the weights"
        if not (together - apart).norm() <= 1e-4 * together.norm():
            return "its update of a part of the weights depends on the rest"
    return None


def _movement(optimizer: Optimizer, settings: dict[str, Any], values: Sequence[Tensor]) -> Tensor:
    weights = [torch.nn.Parameter(each[0].clone()) for each in values]
    probe = twin(optimizer, [{**settings, "params": weights}])
    for step in (1, 2, 3):
        for weight, each in zip(weights, values, strict=True):
            weight.grad = each[step].clone()
        probe.step()
    return torch.cat([(weight.detach() - each[0]).flatten() for weight, each in zip(weights, values, strict=True)])
