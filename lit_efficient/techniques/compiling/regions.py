"""Intercepts the layers whose calls are compiled, and keeps caches, checkpointing and logging outside their graphs."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lit_efficient.compat import packages, private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log, tree
from lit_efficient.core.ambient import Shapes
from lit_efficient.core.blocks import Layers, has_forward, kind_of
from lit_efficient.core.check import Verdict, check_block
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import DeferredError, MemoryLimitError
from lit_efficient.core.interception import (
    OWN_CHECKPOINT,
    Arguments,
    Forward,
    caches_in,
    checkpoints_in_forward,
    intercept,
    no_checkpoint,
)
from lit_efficient.core.order import Stage
from lit_efficient.core.steps import TRAINING, Step
from lit_efficient.core.technique import Run
from lit_efficient.deferred.recipe import refusal
from lit_efficient.deferred.tensor import Deferred, plain
from lit_efficient.techniques.attention import router
from lit_efficient.techniques.compiling import caches, cuda_graphs
from lit_efficient.techniques.compiling.compiler import Compiler
from lit_efficient.techniques.compiling.inputs import standing_alone, tensors_in, with_tensors


def largest_parts(module: nn.Module, intercepted: set[nn.Module]) -> Layers:
    """Find every layer that can be compiled whole, outer ones first. The step shows which of them it calls.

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
    """Runs one layer's calls compiled once the block check has passed, and otherwise eagerly, noting ``why_eager``."""

    def __init__(self, name: str, layer: nn.Module, regions: "Regions") -> None:
        self.name, self.layer, self._regions, self._compiler = name, layer, regions, regions.compiler
        self._kind, self._settings = kind_of(layer), repr(layer)
        self._cache_indices = caches.indices_in(layer)
        self._has_images = any(isinstance(each, nn.Conv2d | nn.Conv3d) for each in layer.modules())
        self._first_shapes: list[torch.Size] = []
        self._binding: Attachments | None = None
        self._is_lazy = True
        self.inner: list[Region] = []
        self.has_run = False
        self.why_eager: str | None = "it did not run in the first batch"

    def bind(self, is_on: bool) -> None:
        if is_on and self._binding is None:
            intercept(binding := Attachments(), self.layer, Stage.COMPILE, self.call, always=True)
            self._binding = binding
        elif not is_on and self._binding is not None:
            self._binding.close()
            self._binding = None

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            self.why_eager = "your own `torch.compile` covers it"
            return forward(*args, **kwargs)
        is_off = not self._regions.is_active or ambient.checks or private.compiler_is_off()
        if is_off or private.inside_function_transform():
            return forward(*args, **kwargs)
        # Packing and slices are outside a graph, so then the regions inside take over.
        is_divided = bool(self.inner) and not (ambient.slices or router.packed) and self._regions.is_divided()
        for region in self.inner if is_divided or not self.has_run else ():
            region.bind(is_divided or region.has_run)
        if is_divided:
            return forward(*args, **kwargs)
        self.has_run = True
        if checkpoints_in_forward(self.layer) and self.layer.training and torch.is_grad_enabled():
            # Around the graph: inside it, the layer's side effects would leave nothing to compile.
            return vars(self.layer)[OWN_CHECKPOINT](partial(self._without_own_checkpoint, forward, kwargs), *args)
        return self._checked(forward, args, kwargs)

    def _without_own_checkpoint(self, forward: Forward, kwargs: dict[str, Any], *args: Any) -> Any:
        with Attachments() as attachments:
            attachments.set(self.layer, OWN_CHECKPOINT, no_checkpoint)
            return self._checked(forward, args, kwargs)

    def _checked(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._is_lazy = self._is_lazy and any(map(nn.parameter.is_lazy, private.weights_of(self.layer)))
        if self._is_lazy:
            return forward(*args, **kwargs)
        if deferred := tree.found_in((args, kwargs), Deferred):
            if not all(each.contents.is_computed for each in deferred):
                self.why_eager = "it works on the real tokens alone"
                return forward(*args, **kwargs)
            args, kwargs = plain((args, kwargs), "")
        verdicts, key = self._regions.verdicts, (self._kind, self._settings, torch.is_grad_enabled())
        if key not in verdicts:
            verdicts[key] = self._check(forward, (args, kwargs))
        if (obstacle := verdicts[key].obstacle) is not None:
            self.why_eager = obstacle
            return forward(*args, **kwargs)
        return self._run(forward, args, kwargs)

    def _check(self, forward: Forward, arguments: Arguments) -> Verdict:
        """Compare the compiled layer with the eager one on the whole call, as a few rows would need their own graph."""

        def outputs(run: Callable[..., Any], given: Arguments) -> list[Tensor]:
            return [each for each in tree.tensors(run(*given)) if each.is_floating_point()]

        eager, compiled = (
            partial(outputs, lambda args, kwargs: forward(*args, **kwargs)),
            partial(outputs, partial(self._run, forward)),
        )
        try:
            with private.without_dispatch_modes():  # a checkpoint around it counts its operations
                return check_block(self.layer, arguments, eager, compiled, may_write=True, is_compiled=True)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        return Verdict("there is no room to check it")

    def _run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stand_ins = {at: caches.deferred(each, self._cache_indices) for at, each in caches_in(args, kwargs).items()}
        if None in stand_ins.values():
            self._note_cache()
            return forward(*args, **kwargs)
        self.why_eager, tensors = None, tensors_in(args, kwargs)
        dynamic = self._dynamic(tensors)
        try:
            with standing_alone(tensors) as alone:
                given = with_tensors(args, kwargs, alone)
                given = tree.replace(given, stand_ins) if stand_ins else given
                output = self._compiler.run(self.name or "the model", self._kind, dynamic, forward, *given)
        except RuntimeError as error:
            if not self._compiler.captures or is_out_of_memory(error) or private.in_backward():
                raise
            self._compiler.stop_capturing(log.summary(error))  # a fault of the block's own comes again without them
            return self._run(forward, args, kwargs)
        for stand_in in stand_ins.values():
            caches.finish(stand_in)
        return cuda_graphs.copied_out(output, [*tensors, *alone]) if self._compiler.captures else output

    def _dynamic(self, tensors: list[Tensor]) -> bool | None:
        """Choose ``dynamic`` for a call. Only shapes decide, so a recomputation gets the graph that its forward got."""
        if self._compiler.dynamic is not None:
            return self._compiler.dynamic
        if self._compiler.captures:  # a CUDA graph serves one shape, and only packed rows come in several
            return self._compiler.shapes is Shapes.RECORDED and router.packed_row() is not None
        # `None` starts with fixed sizes and frees those that vary, one recompile each.
        if self._has_images:
            return None  # convolutions are slow with a free height and width
        if self._compiler.shapes_vary:
            return True
        shapes = [each.shape for each in tensors if not each.is_nested]
        self._first_shapes = self._first_shapes or shapes
        return True if shapes != self._first_shapes else None

    def _note_cache(self) -> None:
        if self.why_eager is not None and torch.is_grad_enabled() and not ambient.checks:
            self.why_eager = (
                "its kind of cache would need a graph for each layer; call the model with `use_cache=False`"
            )
            log.warn(f"Compile leaves {type(self.layer).__name__} eager: {self.why_eager}.")


class Regions:
    """Holds each ``Region`` of a run. They act in training steps, and in backward, where checkpointing calls blocks."""

    def __init__(
        self, run: Run, parts: Layers, compiler: Compiler, is_divided: Callable[[], bool], was_planned: bool
    ) -> None:
        self._run, self.compiler, self.is_divided, self._was_planned = run, compiler, is_divided, was_planned
        self._regions = [Region(name, layer, self) for name, layer in parts.items()]
        by_layer = {region.layer: region for region in self._regions}
        for region in self._regions:
            region.inner = [by_layer[each] for each in region.layer.modules() if each in by_layer][1:]
        self._weights = [each for region in self._regions for each in private.weights_of(region.layer)]
        self._has_graphs, self._is_on, self.is_active = compiler.captures, False, False
        self.verdicts: dict[Hashable, Verdict] = {}
        # On a CPU the matrix products take nearly all of the loss's time, and fusing the rest would not pay.
        fuses = compiler.name == "inductor" and run.trainer.strategy.root_device.type == "cuda"
        self._fuse = Compiler("inductor", None, True, shapes_vary=True).fuse if fuses else None

    @property
    def error(self) -> float:
        return max((each.error for each in self.verdicts.values() if each.obstacle is None), default=0.0)

    def attach(self) -> None:
        run = self._run
        run.steps.add(run.attachments, Stage.COMPILE, self._step)
        run.lasting.wrap(run.trainer.precision_plugin, "backward", self._backward)
        for name in ("log", "log_dict"):
            run.lasting.wrap(run.module, name, _outside_the_graph)
        run.attachments.callback(self.switch, False)
        self.switch(True)

    def switch(self, is_on: bool) -> None:
        """Turn compiling on or off. Call this only between two steps."""
        self._is_on = is_on
        for region in self._regions:
            region.bind(is_on)

    def _step(self, step: Step, call: Callable[[], Any]) -> Any:
        if step.hook != TRAINING or not self._is_on:
            return call()
        if self.compiler.failure is not None:  # only now, as a step's backward must find what its forward did
            self.switch(False)
            return call()
        # Else a recomputation could run a newer graph than its forward did, which saves other tensors.
        private.try_newest_graph_first(False)
        if self.compiler.captures and ambient.offloaded:
            self.compiler.stop_capturing("the copies of offloaded weights lie at new addresses in each call")
        if self.compiler.captures:
            torch.compiler.cudagraph_mark_step_begin()
        elif self._has_graphs:  # only now, when the failed step's tensors are gone
            self._has_graphs = False
            private.release_cuda_graphs()
        return self._active(call)

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return backward(*args, **kwargs)
        with cuda_graphs.gradients_copied_out(dict.fromkeys(self._weights) if self._has_graphs else ()):
            return self._active(partial(backward, *args, **kwargs))

    def _active(self, work: Callable[[], Any]) -> Any:
        graphs = ambient.Graphs(self.compiler.shapes, self.compiler.captures, self._fuse)
        with Attachments() as attachments, ambient.pushed(ambient.graphs, graphs), private.second_backward_allowed():
            attachments.set(self, "is_active", True)
            try:
                return work()
            except (DeferredError, MemoryLimitError):
                raise
            except RuntimeError as error:
                if self._was_planned and "double backward" in str(error):
                    raise refusal("it has begun to take a second derivative", "Compile") from error
                raise

    def outcomes(self) -> tuple[Layers, dict[str, Layers]]:
        """Return the compiled layers, and the others grouped by the reason why they run eagerly."""
        by_reason: dict[str | None, Layers] = {}
        for region in self._regions:
            if region.has_run or not any(each.has_run for each in region.inner):
                by_reason.setdefault(region.why_eager, {})[region.name] = region.layer
        return by_reason.get(None, {}), {reason: group for reason, group in by_reason.items() if reason}


@private.never_compiled
def _outside_the_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
