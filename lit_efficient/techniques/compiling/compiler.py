"""Calls ``torch.compile``, counts what it does, and goes on eagerly where it fails or keeps recompiling."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log
from lit_efficient.core.ambient import Shapes
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import NoEffectWarning
from lit_efficient.core.interception import Forward
from lit_efficient.techniques.compiling import cuda_graphs

_MOST_COMPILES = 8
_MOST_REASONS = 3
_serial_numbers = itertools.count()


class _OutOfMemory(BaseException):
    """Carries an out-of-memory error past Dynamo, which takes every ``Exception`` of a backend for a failed compile."""


@dataclass
class _Family:
    """Holds the compiled code that the layers of one kind share, with an entry for each value of ``dynamic``."""

    entries: dict[bool | None, Forward] = field(default_factory=dict)
    compiles: int = 0


class Compiler:
    """Runs layers' calls through ``torch.compile`` with one backend and mode. Layers of one kind share their graphs."""

    def __init__(self, backend: str | Forward, mode: str | None, dynamic: bool | None, *, shapes_vary: bool) -> None:
        self.name = backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)
        self._backend, self._mode, self.dynamic, self.shapes_vary = backend, mode, dynamic, shapes_vary
        self.captures = cuda_graphs.are_asked(backend, mode)
        self.why_not_captured: str | None = None
        self._families: dict[Hashable, _Family] = {}
        self._breaks: Counter[str] = Counter()
        self._seconds = 0.0
        self.graphs = 0
        self.failure: str | None = None

    @property
    def shapes(self) -> Shapes:
        """What a new shape costs: for CUDA graphs, Inductor only records it, but the other backend traces anew."""
        if self.dynamic is False or (self.captures and self._backend == cuda_graphs.BACKEND):
            return Shapes.COMPILED
        return Shapes.RECORDED if self.captures else Shapes.FREE

    def stop_capturing(self, reason: str) -> None:
        self.captures, self.why_not_captured, self._families = False, reason, {}
        self._mode = cuda_graphs.MODES.get(self._mode or "", self._mode)
        self.failure = self.why_not_captured if self._backend == cuda_graphs.BACKEND else self.failure
        log.info(f"Compile goes on without CUDA graphs ({self.why_not_captured}).")

    def set_up(self, attachments: Attachments) -> None:
        attachments.callback(private.try_newest_graph_first, True)
        if self.captures:
            attachments.callback(private.release_cuda_graphs)

    def summary(self) -> str:
        recompiles = sum(max(family.compiles - 1, 0) for family in self._families.values())
        counts = {"graph": self.graphs, "break": self._breaks.total(), "recompile": recompiles}
        listed = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
        return f"{listed}, {self._seconds:.1f} s of compiling"

    def break_reasons(self) -> list[str]:
        return [reason for reason, _ in self._breaks.most_common(_MOST_REASONS)]

    def run(self, name: str, kind: Hashable, dynamic: bool | None, forward: Forward, args: Any, kwargs: Any) -> Any:
        family = self._families.setdefault(kind, _Family())
        if dynamic not in family.entries:
            family.entries[dynamic] = self._new_entry(dynamic)
        (frames, breaks), graphs, started = private.compiler_counters(), self.graphs, time.perf_counter()
        breaks, is_spent = dict(breaks), family.compiles >= _MOST_COMPILES
        # Most floats never change, like a norm's epsilon. One that does is freed by the next graph, unless that is
        # a CUDA graph, which cannot read the host's memory.
        fixes_floats = self.captures or not family.compiles
        try:
            with (
                private.compiler_settings(fixes_floats=fixes_floats),
                torch.compiler.set_stance("eager_on_recompile") if is_spent else nullcontext(),
            ):
                output = family.entries[dynamic](forward, args, kwargs)
        except _OutOfMemory as carrier:
            raise carrier.args[0] from None
        if private.compiler_counters()[0] != frames:
            self._seconds += time.perf_counter() - started
            for reason, count in (Counter(private.compiler_counters()[1]) - Counter(breaks)).items():
                self._breaks[reason.strip().partition("\n")[0]] += count
            family.compiles += self.graphs > graphs
            if family.compiles == _MOST_COMPILES:
                self._warn_of_limit(name)
        return output

    def fuse(self, function: Forward, /, *args: Any) -> Any:
        return self.run("the chunks of the loss", function, True, function, args, {})

    def _new_entry(self, dynamic: bool | None) -> Forward:
        # torch keeps graphs, and which sizes have varied, by code object. So each entry gets its own.
        code = _enter.__code__.replace(co_name=f"enter_{next(_serial_numbers)}")
        try:
            return torch.compile(FunctionType(code, globals()), backend=self._compile_graph, dynamic=dynamic)
        except RuntimeError as error:  # as on a Python that torch cannot trace
            self._fail(error)
            return _enter

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self.failure is not None:
            return graph.forward
        # Compiled, backward would find other values in a tensor whose `.data` was replaced after its use.
        if any(node.target is torch.Tensor.set_ for node in graph.graph.nodes):
            log.warn("Compile leaves code that assigns to a tensor's `.data` eager, as its gradients could change.")
            return graph.forward
        try:
            with log.progress(f"compiling graph {self.graphs + 1}"):
                compiled = private.compiler_backend(self._backend, self._mode)(graph, inputs)
        except Exception as error:
            if private.is_compiler_signal(error):
                raise
            if is_out_of_memory(cause := _first_cause(error)) or is_out_of_memory(cause := error):
                raise _OutOfMemory(cause) from None
            self._fail(_first_cause(error))
            return graph.forward
        self.graphs += 1
        return compiled

    def _fail(self, error: BaseException) -> None:
        self.failure = log.summary(error)
        needs = " Inductor needs a C++ compiler, and on a GPU Triton too." * (self.name == "inductor")
        log.warn(
            f"Compile has no effect{' from here on' * bool(self.graphs)}: the compiler failed ({self.failure}). "
            f"Training goes on eagerly.{needs}",
            NoEffectWarning,
        )

    def _warn_of_limit(self, name: str) -> None:
        fix = "Set `dynamic: null`." if self.dynamic is False else "Run with TORCH_LOGS=recompiles to see what changes."
        log.warn(
            f"Compile has compiled {name} and the layers like it {_MOST_COMPILES} times, and stops there: "
            f"calls that fit none of those graphs run eagerly. {fix}"
        )


def _enter(forward: Forward, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _first_cause(error: BaseException) -> BaseException:
    inner = getattr(error, "inner_exception", None) or error.__cause__
    return error if inner is None else _first_cause(inner)
