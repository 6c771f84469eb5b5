"""Tensors, autograd, modes and the choice of kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend

from lit_efficient.compat.private.names import find

DispatchMode: Any = find("torch.utils._python_dispatch", "TorchDispatchMode", object)


class PassiveMode(DispatchMode):
    """A dispatch mode under which compiled code still runs compiled. Of that code it sees only library calls."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> Any:
    """A context manager inside which no dispatch mode is active."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_higher_order(operator: Any) -> bool:
    """Whether a dispatch mode was given control flow or a compiled kernel, which have no schema."""
    return isinstance(operator, torch._ops.HigherOrderOperator)


def call_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator through the others that it is made of; ``NotImplemented`` if it has a kernel of its own."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_composite = operator.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    return operator._op_dk(key, *args, **kwargs) if is_composite else NotImplemented


def kept_for_backward(node: Node) -> Iterator[Tensor]:
    """The tensors that a node holds as they are. Nothing is recomputed or fetched."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            kept = getattr(node, name)
            for each in kept if isinstance(kept, tuple | list) else [kept]:
                if each is not None and each.unpack_hook is None and isinstance(each.data, Tensor):
                    yield each.data


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    """Whether the running backward has ``retain_graph=True``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def moment_in_graph() -> int:
    """The number that autograd's next node will get. Backward runs the nodes that are ready from the highest down."""
    return torch.autograd._get_sequence_nr()


def postpone(node: Any, moment: int) -> None:
    """Have backward run ``node`` as if it had been made at that earlier moment."""
    node._set_sequence_nr(moment)


def saved(node: Node, name: str) -> Any:
    """What an autograd node keeps under ``name`` for its backward, or ``None``."""
    return getattr(node, f"_saved_{name}", None)


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def gradient_hooks(weight: Tensor) -> list[Callable[..., Any]]:
    return [*(weight._backward_hooks or {}).values(), *hooks_after_accumulation(weight).values()]


def hooks_after_accumulation(weight: Tensor) -> dict[int, Callable[..., Any]]:
    """The table itself, if there is one."""
    return weight._post_accumulate_grad_hooks or {}


def saved_tensors_are_hooked() -> bool:
    """Whether the running code is inside ``saved_tensors_hooks``, as under non-reentrant checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]:
    """The innermost pack and unpack hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def top_pack_hook() -> Any:
    """The innermost pack hook of ``saved_tensors_hooks``, or ``None``."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Hide the work inside from checkpointing, which counts the saved tensors and expects them again."""
    autograd, hidden = torch._C._autograd, []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        hidden.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(hidden):
            autograd._push_saved_tensors_default_hooks(*hooks)


def is_transformed() -> bool:
    """Whether the running code is inside ``torch.func``, forward-mode autograd, a trace or an autograd function."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        or not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        or torch._C._is_tracing()
    )


def excluded_dispatch_keys() -> Any:
    """They say whether autograd and autocast are on."""
    return torch._C._dispatch_tls_local_exclude_set()


@contextmanager
def as_ordinary_code(excluded_keys: Any) -> Iterator[None]:
    """Leave the transforms of ``torch.func``, an autograd function or the inside of an operator for a while."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with (
        temporarily_clear_interpreter_stack(),
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded_keys),
        torch.autograd.forward_ad._set_fwd_grad_enabled(not torch.is_inference_mode_enabled()),
    ):
        yield


def keeping_version(tensor: Tensor) -> Any:
    """A context manager inside which writes to ``tensor`` do not count as changes to what autograd has saved."""
    return nullcontext() if tensor.is_inference() else torch.autograd._unsafe_preserve_version_counter(tensor)


def after_backward(action: Callable[[], None]) -> None:
    """At the end of the running backward; outside one, now."""
    if in_backward():
        torch.autograd.Variable._execution_engine.queue_callback(action)
    else:
        action()


def scale_all(tensors: list[Tensor], factor: float | Tensor) -> None:
    """Multiply tensors in place with few kernel launches."""
    for device in {tensor.device for tensor in tensors}:
        own = factor.to(device) if isinstance(factor, Tensor) and factor.is_cuda else factor
        here = [tensor for tensor in tensors if tensor.device == device]
        if dense := [tensor for tensor in here if not tensor.is_sparse]:
            torch._foreach_mul_(dense, own)
        for tensor in (each for each in here if each.is_sparse):
            tensor.mul_(own)


def copies_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    """With few kernel launches."""
    return torch._foreach_mul(tensors, 1) if tensors else []


def absolute_sums(tensors: list[Tensor]) -> Tensor:
    """Of each, in 64 bits and with few kernel launches."""
    return torch.stack(torch._foreach_norm(tensors, 1, torch.float64))


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch._utils._flatten_dense_tensors(tensors)


def unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))


def tensor_without_storage(cls: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that has the shape, strides and type of ``like``, and no data."""
    return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)


def meta_tensor(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    """One that no mode sees being made. Without ``strides`` it is contiguous."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if strides is None:
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def call_as_plain_tensor(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a torch function without going through a subclass's ``__torch_function__`` again."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@contextmanager
def unseen_by_modes() -> Iterator[None]:
    """Hide the operations inside from torch function modes and dispatch modes, on this thread."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def sdpa_backend(*args: Any, **kwargs: Any) -> SDPBackend:
    """The kernel that ``F.scaled_dot_product_attention`` would run for these arguments."""
    with unseen_by_modes():
        return SDPBackend(torch._fused_sdp_choice(*args, **kwargs))


def inside_function_transform() -> bool:
    """Whether the running code is under ``vmap``, ``grad`` or another transform of ``torch.func``."""
    return torch._C._are_functorch_transforms_active()


def version(tensor: Tensor) -> int:
    """Goes up with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    """``version`` of each, without a call for each."""
    with torch._C.DisableTorchFunctionSubclass():  # lazy weights refuse nearly everything
        return [0 if each.is_inference() else each._version for each in tensors]


def gradient_marks(weights: list[nn.Parameter]) -> list[tuple[int, int] | None]:
    """For each weight, what changes when its gradient does. They keep no gradient alive."""
    return [None if (each := weight.grad) is None else (id(each), each._version) for weight in weights]


def joined_copy(tensors: list[Tensor]) -> Tensor:
    """The values of tensors of one type, one after another, in one kernel launch."""
    with torch.no_grad():
        return flattened(tensors).clone() if len(tensors) == 1 else flattened(tensors)


def joined_on_device(on_device: list[Tensor], on_host: list[Tensor]) -> Tensor:
    """Vectors of any types as one, unseen by modes and by autocast. It is on the host only if all of them are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        if not (on_device and on_host):
            return torch.cat(on_device or on_host)
        return torch.cat([*on_device, torch.cat(on_host).to(on_device[0].device, non_blocking=True)])


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def inside_torch_checkpoint() -> bool:
    """Whether the running code is inside a non-reentrant ``torch.utils.checkpoint``."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: list[Any]) -> None:
    """Make ``modes`` the active torch function modes, without running their ``__enter__`` or ``__exit__``."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def attention_priority() -> list[int]:
    """The order in which SDPA tries its kernels."""
    return torch._C._get_sdp_priority_order()


def set_attention_priority(order: list[int]) -> None:
    torch._C._set_sdp_priority_order(order)


def writes_to_arguments(operator: Any) -> bool:
    return operator._schema.is_mutable


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` by oneDNN, without a gradient. The operator is the one that Inductor calls."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None if bias is None else bias.contiguous(), "none", [], "")


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, by their names in the operator's schema."""
    return dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs


def cpu_attention(*args: Any, **kwargs: Any) -> Any:
    """SDPA's fused CPU kernel, which also gives the log-sum-exp that its backward takes."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(*args, **kwargs)


def cpu_attention_backward(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(*args, **kwargs)


def flash_attention(*args: Any) -> Tensor:
    """SDPA's flash kernel on (tokens, heads, size). The last two arguments are the scale and the window."""
    *given, scale, (before, after) = args
    options = {"scale": scale, "window_size_left": before, "window_size_right": after}
    return torch.ops.aten._flash_attention_forward.default(*given, False, **options)[0]


def efficient_attention(*args: Any) -> tuple[Tensor, Tensor]:
    """SDPA's memory-efficient kernel on (1, tokens, heads, size). After the bounds come causality and the scale."""
    query, key, value, *bounds, is_causal, scale = args
    operator = torch.ops.aten._efficient_attention_forward.default
    return operator(query, key, value, None, *bounds, 0.0, int(is_causal), True, scale=scale)[:2]


def efficient_attention_backward(tensors: list[Tensor], longest: list[int], is_causal: bool, scale: float) -> Any:
    """``tensors`` are the gradient, the three inputs, the output, the two bounds, and the log-sum-exp."""
    seed, operator = (
        torch.zeros((), dtype=torch.long, device="cpu"),
        torch.ops.aten._efficient_attention_backward.default,
    )
    given = *tensors[:4], None, *tensors[4:7], *longest, tensors[7], 0.0, seed, seed, int(is_causal), False
    return operator(*given, scale=scale)[:3]


def only_changes_form(operator: Any) -> bool:
    """Whether it makes a view, or changes a tensor's shape in place."""
    return operator.is_view or torch.Tag.inplace_view in operator.tags


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    given = named_arguments(operator, args, kwargs)
    return [given.get(each.name) for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


def returns_of(operator: Any) -> list[Any]:
    return operator._schema.returns


NEEDS_VALUES = tuple(
    find("torch._subclasses.fake_tensor", f"{kind}Exception", NotImplementedError)
    for kind in ("DataDependentOutput", "DynamicOutputShape", "UnsupportedOperator")
)


@cache
def fake_tensor_mode() -> Any:
    """Inside, operators give shapes only, or raise one of ``NEEDS_VALUES``."""
    return torch._subclasses.FakeTensorMode()
