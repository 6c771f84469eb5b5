"""The layers whose calls are compiled, and what has to stay outside their graphs."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lit_efficient.core import ambient, log, packages, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import Layers, has_forward, kind_of
from lit_efficient.core.errors import MemoryLimitError, RedoError
from lit_efficient.core.interception import (
    OWN_CHECKPOINT,
    Forward,
    checkpoints_in_forward,
    handlers_of,
    intercept,
    is_cache,
    no_checkpoint,
    step_aside,
)
from lit_efficient.core.order import Stage
from lit_efficient.techniques.compiling import caches, cuda_graphs
from lit_efficient.techniques.compiling.compiler import Compiler
from lit_efficient.techniques.compiling.inputs import standing_alone
from lit_efficient.techniques.batching.writes import WriteRelay, WriteWatch, may_write


def largest_parts(module: nn.Module, intercepted: set[nn.Module]) -> Layers:
    """Every layer that can be compiled whole, outer ones first. The step shows which of them it calls.

    A layer that another technique intercepts can be a part, but cannot lie inside one. Metrics are in no part.
    """

    def is_whole(layer: nn.Module) -> bool:
        inner = [each for each in layer.modules() if each is not layer]
        is_single = not inner and type(layer).forward.__module__.startswith("torch.")
        has_metric = any(isinstance(each, Metric | MetricCollection) for each in layer.modules())
        return not (is_single or has_metric or intercepted.intersection(inner))

    return {
        name: layer
        for name, layer in module.named_modules()
        if has_forward(layer) and is_whole(layer)
        if type(layer).forward is not packages.twin(LightningModule, layer).forward
    }


class Region:
    def __init__(self, name: str, layer: nn.Module, compiler: Compiler) -> None:
        self.name, self.layer, self._compiler = name, layer, compiler
        self._kind = kind_of(layer)
        self._cache_indices = caches.indices_in(layer)
        self._has_images = any(isinstance(each, nn.Conv2d | nn.Conv3d) for each in layer.modules())
        self._may_write = any(map(may_write, layer.modules()))
        self._first_shapes: Hashable = None
        self.inner: list[Region] = []
        self.has_run = False
        self.why_eager: str | None = "it did not run in the first batch"

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            self.why_eager = "your own `torch.compile` covers it"
            return forward(*args, **kwargs)
        if private.compiler_is_off():
            return forward(*args, **kwargs)
        if any({Stage.PACKING, Stage.SLICING} & handlers_of(region.layer).keys() for region in self.inner):
            return forward(*args, **kwargs)  # packing and slices are outside a graph, so the regions inside take over
        self.has_run = True
        with Attachments() as attachments:
            for region in self.inner:
                step_aside(attachments, region.layer, Stage.COMPILE)
            if checkpoints_in_forward(self.layer) and self.layer.training and torch.is_grad_enabled():
                # Around the graph: inside it, the layer's side effects would leave nothing to compile.
                return vars(self.layer)[OWN_CHECKPOINT](partial(self._without_own_checkpoint, forward, kwargs), *args)
            return self._run(forward, args, kwargs)

    def _without_own_checkpoint(self, forward: Forward, kwargs: dict[str, Any], *args: Any) -> Any:
        with Attachments() as attachments:
            attachments.set(self.layer, OWN_CHECKPOINT, no_checkpoint)
            return self._run(forward, args, kwargs)

    def _run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(map(nn.parameter.is_lazy, private.weights_of(self.layer))):
            return forward(*args, **kwargs)
        # Only tuples can be rebuilt: the block may add to a list or a dictionary that its caller reads afterwards.
        leaves = tree.leaves((args, kwargs), lambda node: node is not kwargs and type(node) is not tuple)
        stand_ins = {
            path: caches.deferred(leaf, self._cache_indices) for path, leaf in leaves.items() if is_cache(leaf)
        }
        if any(each is None for each in stand_ins.values()):
            self._note_cache()
            return forward(*args, **kwargs)
        self.why_eager = None
        dynamic = self._dynamic(
            tuple(leaf.shape for leaf in leaves.values() if isinstance(leaf, Tensor) and not leaf.is_nested)
        )
        modes = [mode for mode in private.function_modes() if not isinstance(mode, WriteWatch)]
        if self._may_write:  # also without a watch, so that a recomputation gets the graph that its forward got
            modes.append(WriteRelay([mode for mode in private.function_modes() if isinstance(mode, WriteWatch)]))
        with standing_alone(leaves) as tensors, private.with_function_modes(modes):
            args, kwargs = tree.replace((args, kwargs), stand_ins | tensors)
            output = self._compiler.run(self.name or "the model", self._kind, dynamic, forward, args, kwargs)
        for stand_in in stand_ins.values():
            caches.finish(stand_in)
        return (
            cuda_graphs.copied_out(output, [*leaves.values(), *tensors.values()]) if self._compiler.captures else output
        )

    def _dynamic(self, shapes: Hashable) -> bool | None:
        """Depends only on the shapes, so that a recomputation gets the graph that its forward got."""
        if self._compiler.dynamic is not None:
            return self._compiler.dynamic
        # `None` starts with fixed sizes and frees those that vary, one recompile each.
        if self._has_images:
            return None  # convolutions are slow with a free height and width
        if self._first_shapes is None:
            self._first_shapes = shapes
        return True if self._compiler.shapes_vary or shapes != self._first_shapes else None

    def _note_cache(self) -> None:
        if self.why_eager is not None and torch.is_grad_enabled():
            self.why_eager = (
                "its kind of cache would need a graph for each layer; call the model with `use_cache=False`"
            )
            log.warn(f"Compile leaves {type(self.layer).__name__} eager: {self.why_eager}.")


class Regions:
    """Attaches for the length of a step, so that between steps the module is just as its author wrote it."""

    def __init__(self, module: LightningModule, parts: Layers, compiler: Compiler, *, was_planned: bool) -> None:
        self._module, self._compiler, self._has_graphs = module, compiler, compiler.captures
        self._regions = [Region(name, layer, compiler) for name, layer in parts.items()]
        self._was_planned, self._is_attached = was_planned, False
        self._is_on = True
        self._link()

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_on = self._compiler.failure is None  # only now, as a step's backward must find what its forward did
        if self._compiler.captures:
            torch.compiler.cudagraph_mark_step_begin()
        elif self._has_graphs:  # only now, when the failed step's tensors are gone
            self._has_graphs = False
            private.release_cuda_graphs()
        with Attachments() as attachments:
            for name in ("log", "log_dict"):
                attachments.wrap(self._module, name, _outside_the_graph)
            output = self.attached(step, *args, **kwargs)
        covered = {each for region in self._regions if region.has_run for each in region.inner if not each.has_run}
        if covered:
            self._regions = [region for region in self._regions if region not in covered]
            self._link()
        return output

    def backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The model's own checkpointing calls its blocks again here."""
        weights = (
            each for region in self._regions if self._compiler.captures for each in private.weights_of(region.layer)
        )
        with cuda_graphs.gradients_copied_out(weights):
            return self.attached(backward, *args, **kwargs)

    def attached(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with Attachments() as attachments:
            if self._is_on and not self._is_attached:
                attachments.set(self, "_is_attached", True)
                ambient.graphs.append(ambient.Graphs(self._compiler.dynamic is False, self._compiler.captures))
                attachments.callback(ambient.graphs.pop)
                attachments.enter_context(private.second_backward_allowed())
                for region in self._regions:
                    intercept(attachments, region.layer, Stage.COMPILE, region.call)
            try:
                return work(*args, **kwargs)
            except (RedoError, MemoryLimitError):
                raise
            except RuntimeError as error:
                if self._compiler.captures and not private.compiler_is_off():
                    # If the fault is the step's own, it comes again without them.
                    self._compiler.stop_capturing(error)
                    raise RedoError(f"CUDA graphs have failed: {log.summary(error)}") from error
                if not self._was_planned or "double backward" not in str(error):
                    raise
                self._compiler.failure = "the step has begun to take a second derivative"
                raise RedoError(self._compiler.failure) from error

    def outcomes(self) -> tuple[Layers, dict[str, Layers]]:
        """The compiled layers, and the others by the reason why they are not."""
        by_reason: dict[str | None, Layers] = {}
        for region in self._regions:
            if region.has_run or not any(each.has_run for each in region.inner):
                by_reason.setdefault(region.why_eager, {})[region.name] = region.layer
        return by_reason.get(None, {}), {reason: group for reason, group in by_reason.items() if reason}

    def _link(self) -> None:
        by_layer = {region.layer: region for region in self._regions}
        for region in self._regions:
            region.inner = [by_layer[each] for each in region.layer.modules() if each in by_layer][1:]


@private.never_compiled
def _outside_the_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
