"""The one check of a block, on which packing, slices, tiles, compiling and the layout all rely.

Unlike the user's step, a block may be called again, as torch's checkpointing does. So before a technique first
changes how a block runs, the block is called alone on some of its real arguments: first to read its structure, and then
to compare the outputs and gradients of the changed way with those of the plain way. The step sees none of this.
"""

import gc
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log, tree
from lit_efficient.core.copier import GENERATORS
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.generators import states_outside_torch
from lit_efficient.core.gradients import Sketch, distances, is_coarser, length, sketch
from lit_efficient.core.interception import Arguments
from lit_efficient.core.isolation import UnsuitableError, isolated
from lit_efficient.core.randomness import NoRandomness
from lit_efficient.core.structure import OperatorWatch
from lit_efficient.core.tf32 import without_tf32

Way = Callable[[Arguments], list[Tensor]]
"""A function that runs the block on the given arguments, and returns the outputs that are to be compared."""
Structure = Callable[[Arguments, OperatorWatch], None]
"""A function that calls the block under the watch, and raises ``UnsuitableError`` if the technique cannot serve it."""

_TOLERANCE, _TOLERANCE_IN_64_BITS, _TOLERANCE_IN_16_BITS = 1e-4, 1e-5, 0.1
_TIMES_OWN_ROUNDING = 3
# A gradient that is only rounding noise, like a key's bias's, is measured against this share of all gradients' norm.
_NEGLIGIBLE = 1e-2
# With so small an incoming gradient, one that the block adds by itself, as a balancing loss does, stands out.
_INCOMING = 2.0**-16
_trusted: list[None] = []


@dataclass(frozen=True)
class Verdict:
    """The result of a check. ``error`` is the largest relative difference that it has measured."""

    obstacle: str | None
    """Why the technique cannot act on the block, or ``None`` if the check has passed."""
    error: float = 0.0


def trusting() -> Any:
    """A context manager inside which checks pass without running. It is for fake tensors, which have no values."""
    return ambient.pushed(_trusted, None)


def check_block(
    block: nn.Module,
    sample: Arguments,
    plain: Way,
    changed: Way,
    *,
    structure: Structure | None = None,
    may_write: bool = False,
    is_compiled: bool = False,
    may_widen: bool = True,
) -> Verdict:
    """Check that ``changed`` does what ``plain`` does. A failure gives an obstacle, but running out of memory raises.

    Args:
        block: The layer that both ways call.
        sample: Some of its real arguments. They are copied for each call.
        plain: The way that the step would take by itself.
        changed: The technique's way.
        structure: What the technique demands, whatever the values.
        may_write: Whether the block may write its small buffers, attributes and arguments, and draw from Python or
            NumPy. That is harmless if the technique calls it once, on all of its input.
        is_compiled: Whether ``changed`` is compiled. It then runs only as it will train, to need no further graph.
        may_widen: Whether there is room for the block's weights in more bits.
    """
    if _trusted:
        return Verdict(None)
    check = _Check(block, sample, may_write, is_compiled)
    try:
        with warnings.catch_warnings(action="ignore") if not is_compiled else nullcontext():
            check.read_structure(structure or partial(_call_once, plain), may_widen)
            return check.compare(plain, changed, may_widen)
    except Exception as error:
        if isinstance(error, SettingsError) or is_out_of_memory(error):
            raise
        is_ours = isinstance(error, UnsuitableError)
        return Verdict(str(error) if is_ours else f"it fails when called alone ({log.summary(error)})")


def _call_once(way: Way, arguments: Arguments, watch: OperatorWatch) -> None:
    way(arguments)


class _Check:
    """One run of ``check_block``: it reads the block's structure, and then compares the two ways by value."""

    def __init__(self, block: nn.Module, sample: Arguments, may_write: bool, is_compiled: bool) -> None:
        self._block, self._sample, self._may_write, self._is_compiled = block, sample, may_write, is_compiled
        tensors = [*tree.tensors(sample), *private.weights_of(block)]
        self._device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
        self._has_16_bits = torch.is_autocast_enabled(self._device.type) or any(map(is_coarser, tensors))

    def read_structure(self, structure: Structure, may_widen: bool) -> None:
        """Run ``structure`` on the isolated block. This comes first, as its watch stops writes to the real weights."""
        held = (value for layer in private.layers_of(self._block) for value in vars(layer).values())
        if not self._may_write and any(isinstance(each, GENERATORS) for each in held):
            raise UnsuitableError("it holds a random generator of Python or NumPy")
        dtype = torch.float32 if may_widen else None
        with (
            isolated(self._block, self._device, dtype, wakes_zeros=not self._is_compiled) as isolation,
            torch.no_grad(),
        ):
            arguments = isolation.take(self._sample)
            watch, generators = OperatorWatch(isolation.writable), states_outside_torch()
            try:
                with watch, self._in_precision(dtype), torch.compiler.set_stance("force_eager"):
                    structure(arguments, watch)
                obstacle = None
            except UnsuitableError as error:
                obstacle = str(error)
            if not self._may_write and (written := isolation.written()) is not None:
                obstacle = f"it changes {written}"
            elif not self._may_write and states_outside_torch() != generators:
                obstacle = "it draws from a generator of Python or NumPy"
        del isolation, arguments
        torch.clear_autocast_cache()
        if _take_back_escaped(watch) and (obstacle is None or self._may_write):
            obstacle = "it keeps a tensor outside itself"
        if obstacle is not None:
            raise UnsuitableError(obstacle)

    def compare(self, plain: Way, changed: Way, may_widen: bool) -> Verdict:
        """Compare outputs and gradients in 32 bits, and then in the precision of training if that is lower."""
        if self._has_16_bits and not may_widen:
            return _verdict(_error(self._run(changed, None), self._run(plain, None)), _TOLERANCE_IN_16_BITS)
        exact, is_rounded = self._run(plain, torch.float32), self._has_16_bits or self._device.type != "cpu"
        verdict = Verdict(None)
        if not (self._is_compiled and is_rounded):
            verdict = _verdict(_error(self._run(changed, torch.float32), exact), _TOLERANCE)
            if verdict.obstacle is not None and verdict.error < 0.1 and may_widen:  # rounding can tip a ReLU
                error = _error(self._run(changed, torch.float64), self._run(plain, torch.float64))
                verdict = _verdict(error, _TOLERANCE_IN_64_BITS)
        if verdict.obstacle is None and (self._has_16_bits or (self._is_compiled and is_rounded)):
            # The kernels that will train may be as far from the exact result as the plain ones are.
            allowed = _TIMES_OWN_ROUNDING * _error(self._run(plain, None), exact) + 100 * _TOLERANCE
            as_trained = _verdict(_error(self._run(changed, None), exact), allowed)
            verdict = as_trained if as_trained.obstacle or self._is_compiled else verdict
        return verdict

    def _run(self, way: Way, dtype: torch.dtype | None) -> tuple[Sketch, Sketch]:
        """Run ``way`` in at least ``dtype`` (``None``: as the step would), and sketch its outputs and gradients."""
        with isolated(self._block, self._device, dtype, wakes_zeros=not self._is_compiled) as isolation:
            with self._in_precision(dtype), nullcontext() if self._is_compiled else NoRandomness():
                outputs = way(isolation.take(self._sample))
                scale = 1.0 if dtype is None else _INCOMING
                gradients = self._gradients([each for each in outputs if each.requires_grad], isolation.leaves, scale)
            values = {str(at): each.detach().nan_to_num(0, 0, 0) for at, each in enumerate(outputs)}
            # A mask's huge values would drown the others.
            return sketch({at: each * (each.abs() < 1e4) for at, each in values.items()}), gradients

    def _gradients(self, outputs: list[Tensor], leaves: list[Tensor], scale: float) -> Sketch:
        found: Sketch = {}

        def take(name: str, leaf: Tensor) -> None:  # one at a time, so that a large layer's are never all there
            found.update({key: each.nan_to_num(0, 0, 0) / scale for key, each in sketch({name: leaf.grad}).items()})
            leaf.grad = None

        if outputs and leaves:
            with Attachments() as attachments, torch.autocast(self._device.type, enabled=False):
                for at, leaf in enumerate(leaves):
                    attachments.enter_context(leaf.register_post_accumulate_grad_hook(partial(take, str(at))))
                # Tensors would send this call itself to the function modes, which are off until it returns.
                edges = [list(map(get_gradient_edge, each)) for each in (outputs, leaves)]
                torch.autograd.backward(edges[0], [_pattern(each, scale) for each in outputs], inputs=edges[1])
        return found

    @contextmanager
    def _in_precision(self, dtype: torch.dtype | None) -> Iterator[None]:
        with Attachments() as attachments:
            if not self._is_compiled:
                attachments.enter_context(torch.compiler.set_stance("force_eager"))
            if dtype is not None and (self._has_16_bits or self._device.type != "cpu" or not self._is_compiled):
                attachments.enter_context(torch.autocast(self._device.type, enabled=False))
                attachments.enter_context(without_tf32())
            yield


def _pattern(like: Tensor, scale: float) -> Tensor:
    """An incoming gradient without symmetries, which could hide a difference."""
    values = torch.arange(like.numel(), device=like.device, dtype=torch.float32).mul_(2.4).cos_().mul_(scale)
    return values.view(like.shape).to(like.dtype)


def _error(found: tuple[Sketch, Sketch], expected: tuple[Sketch, Sketch]) -> float:
    """The largest relative distance of an output or a gradient."""
    errors = [0.0]
    for own, known in zip(found, expected, strict=True):
        floor = max(_NEGLIGIBLE * length(known), 1e-30)
        sizes = {name: float(values.double().norm()) for name, values in known.items()}
        errors += [gap / max(sizes.get(name, 0), floor) for name, gap in distances(own, known).items()]
    return max(errors)


def _verdict(error: float, allowed: float) -> Verdict:
    size = f" by {error:.1e}" * math.isfinite(error)
    return Verdict(None if error <= allowed else f"that would change its results{size}", error)


def _take_back_escaped(watch: OperatorWatch) -> bool:
    """Whether a tensor of the check is still alive. Those in a list, such as a global one of losses, are removed."""
    if any(each() is not None for each in watch.made):
        gc.collect()
    escaped = {id(tensor): tensor for each in watch.made if (tensor := each()) is not None}
    for holder in gc.get_referrers(*escaped.values()) if escaped else ():
        if type(holder) is list:
            holder[:] = [each for each in holder if id(each) not in escaped]
    return bool(escaped)
