"""Follows the step's own code, outside the module's layers, for what micro-batches could not reproduce."""

import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lit_efficient.core import private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import outer_layers
from lit_efficient.core.interception import Forward, intercept
from lit_efficient.core.order import Stage
from lit_efficient.core.settings import magnitude
from lit_efficient.core.sites import Site, caller
from lit_efficient.trials.writes import WriteWatch, may_write

_ROWS, _REDUCED = "rows", "reduced"
"""What a tensor is: one value a row, or a sum over rows. A ``Site`` is where such a sum went through a curve."""

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "true_divide", "divide", "multiply", "subtract", "neg", "pow"}
_LINEAR = _ARITHMETIC - {"pow"} | {"sum", "mean", "stack", "cat", "where", "nan_to_num", "getitem", "get", "reciprocal"}
_LINEAR |= {"to", "float", "double", "half", "bfloat16", "long", "int", "type", "type_as", "cpu", "cuda", "detach"}
_LINEAR |= {"clone", "contiguous", "view", "reshape", "squeeze", "unsqueeze", "flatten", "unbind", "as_tensor"}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne", "greater", "less"}
_CLAMPS = {"clamp", "clamp_min", "clip"}
_KINKS = _COMPARISONS | _CLAMPS | {"clamp_max", "relu", "abs", "maximum", "minimum", "max", "min", "floor", "round"}
_REDUCTIONS = {"sum", "mean", "nansum", "nanmean"}
_DRAWS = (
    "rand",
    "bernoulli",
    "normal",
    "uniform",
    "multinomial",
    "poisson",
    "exponential",
    "sample_",
    "standard_gamma",
)
_FROM_NUMBERS = {"tensor", "as_tensor", "new_tensor", "full"}
_WITH_CONSTANTS = _ARITHMETIC | _COMPARISONS | _FROM_NUMBERS | {"lerp"}

OnResult = Callable[[Site, Tensor], None]


class StepTrace(TorchFunctionMode):
    """One call of a step on ``rows`` rows. ``before_write`` gets each weight or buffer that it is about to change."""

    def __init__(
        self, module: nn.Module, batch: Any, rows: int, before_write: Callable[[Tensor], None] = lambda tensor: None
    ) -> None:
        super().__init__()
        self._module, self._rows = module, rows
        self._writes = WriteWatch(lambda: chain(private.weights_of(module), module.buffers()), before_write)
        self.path: set[tuple[Site, str]] = set()
        self.constants: set[tuple[Site, Hashable]] = set()
        self.factors: set[tuple[Site, float]] = set()
        """The floats that acted on rows. One that changes with the rows was read from them."""
        self.doubt: str | None = None
        self.on_result: OnResult | None = None
        self._kinds = WeakIdKeyDictionary()
        self._numbers: set[float] = {rows}
        """Sizes and values that were read from tensors, and so are no constants."""
        self._note(tree.tensors(batch), _ROWS)

    @property
    def course(self) -> set[Hashable]:
        """The operations, and which of their constants are zero."""
        return {*self.path, *((site, size == magnitude(0.0)) for site, size in self.constants)}

    @contextmanager
    def following(self) -> Iterator["StepTrace"]:
        with Attachments() as attachments:
            outer = set(outer_layers(self._module).values())
            # A compiled layer cannot switch the watch on for itself, so the layers around it leave it on.
            watch_themselves = () if self._writes.breaks_graphs else outer
            for layer in outer:
                is_watched = any(map(may_write, private.layers_of(layer, apart_from=watch_themselves)))
                intercept(attachments, layer, Stage.TRACING, partial(self.call_layer, is_watched))
                if "generate" in dir(type(layer)):
                    attachments.wrap(layer, "generate", partial(_as_a_layer, self))
            if self._writes.breaks_graphs:
                attachments.enter_context(self._writes.seeing_new_data())
            with self:
                yield self
        if self._writes.saw_uncopied:
            self._note_doubt("a layer writes to a weight or a large buffer")

    def watch_compiled_writes(self) -> None:
        """For a split step alone: where the user's compiler refuses the graph break, the batch can still run whole."""
        self._writes.breaks_graphs = any(map(may_write, private.layers_of(self._module)))

    def curve_before(self, loss: Tensor) -> Site | None:
        kind = self._kinds.get(loss)
        return kind if isinstance(kind, Site) else None

    def call_layer(self, is_watched: bool, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside a layer only writes are watched, and only if it ``is_watched``."""
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        modes = private.function_modes()
        inside = [mode for mode in modes if mode is not self and mode is not self._writes] + [self._writes] * is_watched
        if self not in modes:
            with private.with_function_modes(inside):
                return forward(*args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("lit_efficient."):
            frame = frame.f_back
        with private.with_function_modes(inside):
            output = forward(*args, **kwargs)
            for tensor in tree.tensors(output):
                self._note([tensor], _ROWS if tensor.ndim else _REDUCED)
                if self.on_result is not None and (found := caller(frame)) is not None:
                    self.on_result(Site.of(found), tensor)
            return output

    @private.only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            self._writes.see_in_graph(func, args, kwargs)
            return func(*args, **kwargs)
        if private.in_backward() or (frame := caller(sys._getframe(1))) is None:
            return func(*args, **kwargs)
        site, name = Site.of(frame), _plain_name(func)
        if self._writes.see(func, args, kwargs):
            self._note_doubt(f"it writes to a weight or a buffer, at {site}")
        if getattr(func, "__self__", None) is Tensor.grad and isinstance(args[0], nn.Parameter):
            self._note_doubt(f"it reads or clears the gradients of weights, at {site}")
        result = func(*args, **kwargs)
        outputs = tree.tensors(result)
        if not outputs:
            if type(result) in (int, float):
                self._numbers.add(result)
            return result
        self.path.add((site, name))
        operands = [*args, *kwargs.values()]
        for number in (
            each for each in operands if type(each) is float or (type(each) is int and name in _WITH_CONSTANTS)
        ):
            self.constants.add((site, None if self._is_read(number) else magnitude(number)))
        self._note(outputs, kind := self._kind_of(name, site, args, kwargs, outputs[0]))
        # A tensor with a number for each row is data.
        if kind == _ROWS or (name in _FROM_NUMBERS and outputs[0].shape[:1] != (self._rows,)):
            floats = (each for each in tree.leaves(operands).values() if type(each) is float)
            self.factors.update((site, each) for each in floats if not self._is_of_a_size(each))
        if name.startswith(_DRAWS) and (
            name == "randperm" or not any(size % self._rows == 0 for size in outputs[0].shape)
        ):
            self._note_doubt(f"it makes one random draw for the whole batch, at {site}")
        if self.on_result is not None:
            self.on_result(site, outputs[0])
        return result

    def _kind_of(self, name: str, site: Site, args: Any, kwargs: dict[str, Any], output: Tensor) -> object:
        inputs = tree.tensors((args, kwargs))
        kinds = [kind for each in inputs if (kind := self._kinds.get(each)) is not None]
        curve = next((kind for kind in kinds if isinstance(kind, Site)), None)
        if not kinds or name.startswith("new_") or name.endswith("_like"):
            return None
        if _ROWS in kinds:
            dims = kwargs.get("dim", args[1] if len(args) > 1 else None)
            is_over_rows = name in _REDUCTIONS and type(dims) is int and dims == 0 and len(inputs[0]) == self._rows
            return _REDUCED if is_over_rows or not output.ndim else _ROWS
        numbers = [each for each in (*args, *kwargs.values()) if type(each) in (int, float)]
        # A test for an empty count, and a floor that keeps it from dividing by zero, treat all parts like the whole.
        is_guard = numbers == [0] if name in _COMPARISONS else name in _CLAMPS and not inputs[0].requires_grad
        is_guard &= len(numbers) == 1 and (numbers[0] == 1 or numbers[0] <= 1e-3) and "max" not in kwargs
        if name in _KINKS and not is_guard:
            self._note_doubt(f"it compares a value of the whole batch with a threshold, at {site}")
        return curve or (_REDUCED if name in _LINEAR or is_guard or output.dtype == torch.bool else site)

    def _note(self, tensors: Iterable[Tensor], kind: object) -> None:
        for tensor in tensors:
            self._kinds[tensor] = kind
            with suppress(RuntimeError):  # a nested tensor has no sizes
                self._numbers.update((*tensor.shape, tensor.numel()))

    def _is_read(self, number: float) -> bool:
        return number not in (0, 1) and (number in self._numbers or self._is_of_a_size(number))

    def _is_of_a_size(self, number: float) -> bool:
        size = 1 / number if 0 < number < 1 else number
        return math.isfinite(size) and abs(size - round(size)) < 1e-9 and round(size) in self._numbers

    def _note_doubt(self, doubt: str) -> None:
        self.doubt = self.doubt or doubt


def _as_a_layer(trace: StepTrace, method: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return trace.call_layer(False, method, args, kwargs)


def _plain_name(func: Any) -> str:
    """``add`` for ``add_``, ``__radd__`` and ``__iadd__`` too."""
    name = getattr(func, "__name__", "")
    bare = name.strip("_")
    return bare[1:] if name[:3] in ("__r", "__i") and bare[1:] in _ARITHMETIC | {"truediv"} else bare
