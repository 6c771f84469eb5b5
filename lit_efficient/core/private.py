"""Every use of a private API of torch, Lightning and torchmetrics. ``tests/core/test_private.py`` watches them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend
from torchmetrics import Metric


def batch_index(trainer: Trainer) -> int:
    """The index of the running batch in its epoch; ``training_step`` need not take it."""
    return trainer.fit_loop.epoch_loop.batch_idx


def optimizer_steps_now(trainer: Trainer) -> bool:
    """Whether the running batch is the last of its accumulation window."""
    return not trainer.fit_loop._should_accumulate()


def saved(node: Node, name: str) -> Any:
    """What an autograd node keeps under ``name`` for its backward, or ``None``."""
    return getattr(node, f"_saved_{name}", None)


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Whether a buffer of ``module`` itself is part of its ``state_dict``."""
    return buffer_name not in module._non_persistent_buffers_set


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def saved_tensors_are_hooked() -> bool:
    """Whether the running code is inside ``saved_tensors_hooks``, as under non-reentrant checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def inside_custom_function() -> bool:
    """Whether this is the ``forward`` of an autograd function, which unlike ``no_grad`` turns forward mode off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def set_step_value(metric: Metric, value: Any) -> None:
    """Set what Lightning reports for ``metric`` when it is logged on step."""
    metric._forward_cache = value


def compute(metric: Metric, *, across_ranks: bool) -> Any:
    """``metric.compute()``, which by itself would always wait for the other ranks. ``metric`` keeps the choice."""
    for part in metric.modules():
        if isinstance(part, Metric):
            part._to_sync = across_ranks
    return metric.compute()


def scale_all(tensors: list[Tensor], factor: float | Tensor) -> None:
    """Multiply tensors in place with few kernel launches."""
    dense = [tensor for tensor in tensors if not tensor.is_sparse]
    if dense:
        torch._foreach_mul_(dense, factor)
    for tensor in tensors:
        if tensor.is_sparse:
            tensor.mul_(factor)


def tensor_without_storage(cls: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has a shape and no data."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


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


def write_count(tensor: Tensor) -> int:
    """Goes up whenever ``tensor`` or a view of it is changed in place. Inference tensors have none."""
    return tensor._version


def inside_function_transform() -> bool:
    """Whether the running code is under ``vmap``, ``grad`` or another transform of ``torch.func``."""
    return torch._C._are_functorch_transforms_active()


def has_forward_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks)


def attention_implementation(model: nn.Module) -> str | None:
    """What a transformers model has set as ``attn_implementation``."""
    return getattr(model.config, "_attn_implementation", None)


def works_without_attention_weights(model: nn.Module) -> bool:
    """Whether a transformers model can do with SDPA, and collects attention weights only through forward hooks."""
    return bool(getattr(model, "_supports_sdpa", False) and getattr(model, "can_record_outputs", None))
