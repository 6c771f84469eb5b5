"""Defines ``ChannelsLast``, the callback that runs convolutions in torch's channels-last memory format.

The layout acts inside the outermost layer that the block check clears, and ends there. So the step itself gets every
tensor as it would have lain in memory anyway.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.core import ambient, steps, tree
from lit_efficient.core.blocks import Layers, describe, layers_within
from lit_efficient.core.check import check_block
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.fingerprint import Findings
from lit_efficient.core.generators import states_outside_torch
from lit_efficient.core.interception import Arguments, Forward, intercept, own_forward
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, Checked
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.structure import OperatorWatch
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.deferred.recipe import memory_order, refusal
from lit_efficient.techniques.recomputation.cuts import form_of, row_cuts

Orders = dict[tree.Path, list[int]]
"""For each image among a layer's outputs: its axes in the order of memory, under the usual layout."""

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d
_CHECKED_ROWS = 4
_inside: list[None] = []
"""Has an entry while a layer runs whose convolutions should use channels-last."""


def convolutions_in(module: nn.Module) -> Layers:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _CONVOLUTIONS)}


class ChannelsLast(Technique):
    """Runs convolutions, and so the layers after them, on images whose channels lie side by side in memory.

    Only activations change their layout, so weights, gradients, optimizer state and checkpoints keep theirs. It applies
    to training steps. A layer that cannot take the layout, as with some calls of ``view``, keeps the usual one.

    Example::

        Trainer(callbacks=[ChannelsLast()])
    """

    _stage = Stage.LAYOUT

    @override
    def _apply(self, run: Run) -> Report:
        layout = run.services[self] = Layout(run, is_asked=self._origin != "strategy")
        return partial(self._report, layout, run.module)

    def _report(self, layout: "Layout", module: nn.Module) -> list[tuple[str, str]]:
        if not layout.changed:
            obstacle = next(iter(layout.obstacles), "no 2-D or 3-D convolution ran")
            self._warn_no_effect(obstacle)
            return [("layout", f"unchanged: {obstacle}")]
        inside = {
            f"{name}.{own}": each
            for name, layer in layout.changed.items()
            for own, each in convolutions_in(layer).items()
        }
        checked = Checked("layout", f"gradient error {layout.error:.1e} against the usual one")
        return [Applied(describe(inside), "channels-last"), checked, *(("layout", each) for each in layout.obstacles)]


class Layout:
    """Intercepts the layers with convolutions, and runs the outermost that pass the block check in channels-last."""

    def __init__(self, run: Run, *, is_asked: bool) -> None:
        self._attachments, self._is_asked = run.attachments, is_asked
        self._is_sharded = lockstep_of(run.trainer) is not None
        self._findings: dict[str, Findings[Orders] | None] = {}
        self.is_on, self.error = True, 0.0
        self.changed: Layers = {}
        self.obstacles: dict[str, None] = {}
        for layer in convolutions_in(run.module).values():
            intercept(run.attachments, layer, Stage.CONVOLUTION, _convolve, always=True)
        self._bind({name.lstrip("."): layer for name, layer in layers_within("", run.module).items()})

    def switch(self, is_on: bool) -> None:
        self.is_on = is_on

    def _bind(self, layers: Layers) -> None:
        for name, layer in layers.items():
            # Around a single convolution, the copies into the layout and back take what it gains.
            if name not in self._findings and len(convolutions_in(layer)) > (not self._is_asked):
                self._findings[name] = None
                intercept(self._attachments, layer, Stage.LAYOUT, partial(self._call, name, layer))

    def _call(self, name: str, layer: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
        is_training = private.in_backward() or steps.running[-1].hook == steps.TRAINING
        if _inside or not (self.is_on and is_training) or private.is_transformed():
            return forward(*args, **kwargs)
        findings = self._findings[name] = self._findings[name] or Findings(layer)
        found = findings.get(form_of((args, kwargs)), partial(self._check, layer, findings, (args, kwargs)))
        if isinstance(found, str):
            self.obstacles[f"{name} keeps the usual layout, as {found}"] = None
            self._bind(layers_within(name, layer))
            return forward(*args, **kwargs)
        self.changed[name] = layer
        try:
            return _in_layout(forward, (args, kwargs), found)
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            raise refusal(f"{name} has begun to take a `view` that needs the usual layout", "ChannelsLast") from error

    def _check(self, layer: nn.Module, findings: Findings[Orders], arguments: Arguments) -> Orders | str:
        if findings.fingerprint.has_users_hooks:
            return "a hook watches a layer inside it"
        if any(map(nn.parameter.is_lazy, findings.fingerprint.weights)):
            return "its weights do not exist yet"
        if self._is_sharded and not isinstance(layer, _CONVOLUTIONS):
            return "its weights are sharded"
        forward, cuts, orders = own_forward(layer), row_cuts(arguments), {}
        sample = cuts[0].sample(arguments, range(min(_CHECKED_ROWS, cuts[0].count(arguments)))) if cuts else arguments

        def structure(given: Arguments, watch: OperatorWatch) -> None:
            generators, leaves = states_outside_torch(), tree.leaves(forward(*given[0], **given[1])).items()
            orders.update({path: memory_order(each) for path, each in leaves if _is_images(each)})
            if any(_is_images(each) for own in findings.fingerprint.layers for each in vars(own).values()):
                raise UnsuitableError("it keeps images in its attributes")
            if not self._is_asked and (watch.draws_images or watch.read_at or states_outside_torch() != generators):
                raise UnsuitableError("its draws or its branches could differ in another layout")

        def plain(given: Arguments) -> list[Tensor]:
            return tree.tensors(forward(*given[0], **given[1]))

        def changed(given: Arguments) -> list[Tensor]:
            return tree.tensors(_in_layout(forward, given, orders))

        try:
            verdict = check_block(layer, sample, plain, changed, structure=structure, may_write=True)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return "there is no room to check it"
        self.error = max(self.error, 0 if verdict.obstacle else verdict.error)
        return verdict.obstacle or orders


def _in_layout(forward: Forward, arguments: Arguments, orders: Orders) -> Any:
    with ambient.entered(partial(ambient.pushed, _inside, None)):
        output = forward(*arguments[0], **arguments[1])
    images = {path: each for path, each in tree.leaves(output).items() if _is_images(each)}
    return tree.replace(output, {path: _in_order(each, orders.get(path)) for path, each in images.items()})


def _in_order(images: Tensor, order: list[int] | None) -> Tensor:
    if order is None or len(order) != images.ndim:
        return images.contiguous()
    if (seen := images.permute(order)).is_contiguous():
        return images
    return seen.contiguous().permute([order.index(axis) for axis in range(images.ndim)])


def _convolve(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a convolution in channels-last. The output is converted too, as a one-channel input has no telling layout."""
    if not _inside:
        return forward(*args, **kwargs)
    return _channels_last(forward(*map(_channels_last, args), **kwargs))


def _is_images(value: Any) -> bool:
    return type(value) is Tensor and value.ndim in _FORMATS and value.layout == torch.strided


def _channels_last(value: Any) -> Any:
    is_changed = _is_images(value) and not private.inside_function_transform()
    return value.contiguous(memory_format=_FORMATS[value.ndim]) if is_changed else value
