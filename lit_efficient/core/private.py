"""Every use of a private API of torch, Lightning and torchmetrics. ``tests/core/test_private.py`` watches them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource, _request_dataloader
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lit_efficient.core.attach import Attachments

DispatchMode = TorchDispatchMode


def batch_index(trainer: Trainer) -> int:
    """The index of the running batch in its epoch; ``training_step`` need not take it."""
    return trainer.fit_loop.epoch_loop.batch_idx


def optimizer_steps_now(trainer: Trainer) -> bool:
    """Whether the running batch is the last of its accumulation window."""
    return not trainer.fit_loop._should_accumulate()


def training_source(trainer: Trainer) -> _DataLoaderSource:
    """Its ``dataloader()`` gives the training loader; its ``instance`` is the module, datamodule or loader."""
    return trainer.fit_loop._data_source


def validation_source(trainer: Trainer) -> _DataLoaderSource:
    return trainer.fit_loop.epoch_loop.val_loop._data_source


def request_loader(source: _DataLoaderSource) -> Any:
    """Ask as Lightning does, so that it can rebuild the loader with a distributed sampler."""
    return _request_dataloader(source)


def forget_training_loader(trainer: Trainer) -> None:
    """Make Lightning ask for the loader again, and count its batches anew."""
    trainer.fit_loop._combined_loader = trainer.fit_loop._data_fetcher = None


def keep_samplers(trainer: Trainer, attachments: Attachments) -> None:
    """Stop Lightning from rebuilding loaders with a distributed sampler, until the attachments close."""
    attachments.set(trainer._accelerator_connector, "use_distributed_sampler", False)


def forget_workers(loader: DataLoader[Any]) -> None:
    """Part a copied loader from the persistent workers of its original."""
    loader._iterator = None


def transferred(trainer: Trainer, batch: Any, loader_index: int = 0) -> Any:
    """A loader's batch as a step gets it: converted, and through the three transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)


def call_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator through the others that it is made of; ``NotImplemented`` if it has a kernel of its own."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_composite = operator.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    return operator._op_dk(key, *args, **kwargs) if is_composite else NotImplemented


def step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    """The tables of the hooks before and after an optimizer's step. A wrapper may never have made them."""
    return [vars(optimizer).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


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
