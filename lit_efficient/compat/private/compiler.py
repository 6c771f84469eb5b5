"""``torch.compile``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

import torch

from lit_efficient.compat.private.names import find
from lit_efficient.compat.private.tensors import function_modes, set_function_modes

Function = TypeVar("Function", bound=Callable[..., Any])


def is_exporting() -> bool:
    """``torch.compiler.is_exporting``, which torch 2.11 answers with yes in all compiled code."""
    return torch.compiler._is_exporting_flag


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compiler.disable`` that imports the compiler only at the first call."""
    return find(torch, "_disable_dynamo", torch.compiler.disable)(function)


def never_traced(hook: Function) -> Function:
    """For a function that only torch's C++ calls: the compiler leaves it alone, at no cost for each call."""
    with suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
        return hook
    return never_compiled(hook)  # type: ignore[return-value]


def compiler_is_off() -> bool:
    """Whether compiled code would run eagerly now: in a trial step, or under a dispatch mode such as a FLOP counter."""
    from torch._dynamo import eval_frame
    from torch.utils._python_dispatch import is_in_any_mode_without_ignore_compile_internals

    return eval_frame._stance.stance == "force_eager" or is_in_any_mode_without_ignore_compile_internals()


@contextmanager
def compiler_settings(*, fixes_floats: bool) -> Iterator[None]:
    """Sets the compiler up for training blocks. It is entered for each call, for which ``config.patch`` is too slow.

    Unless it ``fixes_floats``, a graph with free sizes takes Python's floats as tensors on the host.
    """
    undo = [change() for change in _changes_of_settings(fixes_floats)]
    if modes := function_modes():  # some of torch's functions cannot be traced under a mode
        undo.append(partial(set_function_modes, modes))
        set_function_modes([each for each in modes if not hasattr(each, "is_for_eager_code")])
    try:
        yield
    finally:
        for each in undo:
            each()


@cache
def _changes_of_settings(fixes_floats: bool) -> list[Callable[[], Callable[[], None]]]:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    return [
        dynamo._make_closure_patcher(
            suppress_errors=True,  # what cannot be traced runs eagerly, and so raises its own errors
            skip_nnmodule_hook_guards=False,  # else a block with a hook would run the graph of one without
            optimize_ddp=False,  # its graphs would differ between forward and recomputation
            recompile_limit=64,  # torch counts the graphs of earlier runs too; the caller has its own limit
            specialize_float=fixes_floats,
            # Guards in C++ are quicker than those in Python.
            **{name: False for name in ["use_lamba_guard_for_object_aliasing"] if hasattr(dynamo, name)},
        ),
        autograd._make_closure_patcher(  # type: ignore[attr-defined]
            backward_pass_autocast="off",  # as Lightning runs backward
            # A failure to compile could not be mended in the middle of backward.
            **{name: True for name in ["force_non_lazy_backward_lowering"] if hasattr(autograd, name)},
        ),
        # Rows and length that happen to be equal are still two sizes.
        shapes._make_closure_patcher(use_duck_shape=False),  # type: ignore[attr-defined]
    ]


def second_backward_allowed() -> Any:
    """A context manager for both compiling and backward, inside which compiled code works with ``retain_graph``."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def try_newest_graph_first(newest: bool) -> None:
    """Set which of the graphs that fit a call is run. torch starts with the newest, and cannot be asked."""
    torch._C._dynamo.eval_frame._set_lru_cache(newest)  # type: ignore[attr-defined]


def compiler_counters() -> tuple[int, dict[str, int]]:
    """How many frames the compiler has traced in this process, and its graph breaks by reason."""
    from torch._dynamo.utils import counters

    return counters["frames"]["total"], counters["graph_break"]


def compiler_backend(backend: str | Callable[..., Any], mode: str | None) -> Callable[..., Any]:
    """The function that turns a graph and its example inputs into compiled code."""
    from torch._dynamo import lookup_backend
    from torch._inductor import list_mode_options

    options: dict[str, Any] = {} if mode in (None, "default") else {"mode": mode}
    if backend == "inductor":
        # With torch's own random numbers, a seed gives the dropout masks of the eager run.
        own = {"fallback_random": True, "triton.cudagraph_dynamic_shape_warn_limit": None}
        options = {"config_patches": {**list_mode_options(mode or "default"), **own}}
    return partial(lookup_backend(backend), **options)


def is_compiler_signal(error: BaseException) -> bool:
    """Whether ``error`` is how a backend asks the tracer to start again or to skip one frame, and so no failure."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame, exceptions_allowed_to_be_fallback

    return isinstance(error, (RestartAnalysis, SkipFrame, *exceptions_allowed_to_be_fallback))


def skipped_cuda_graphs() -> int:
    """How many graphs the compiler has found unfit for capture in this process."""
    from torch._dynamo.utils import counters

    return counters["inductor"]["cudagraph_skips"]


def release_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()
