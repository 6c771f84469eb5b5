"""Every use of a private API of torch, Lightning and torchmetrics. ``tests/core/test_private.py`` watches them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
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


def sparse_bytes(tensor: Tensor) -> int:
    """What a sparse tensor holds as it is, without merging repeated rows; 0 for a dense one."""
    return tensor._values().nbytes + tensor._indices().nbytes if tensor.is_sparse else 0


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


def inside_function_transform() -> bool:
    """Whether the running code is under ``vmap``, ``grad`` or another transform of ``torch.func``."""
    return torch._C._are_functorch_transforms_active()


def is_exporting() -> bool:
    """``torch.compiler.is_exporting``, which torch 2.11 answers with yes in all compiled code."""
    return torch.compiler._is_exporting_flag


def parametrizations_are_cached() -> bool:
    """Whether the running code is inside ``parametrize.cached()``."""
    return bool(nn.utils.parametrize._cache_enabled)


def has_forward_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks)


def attention_implementation(model: nn.Module) -> str | None:
    """What a transformers model has set as ``attn_implementation``."""
    return getattr(model.config, "_attn_implementation", None)


def works_without_attention_weights(model: nn.Module) -> bool:
    """Whether a transformers model can do with SDPA, and collects attention weights only through forward hooks."""
    return bool(getattr(model, "_supports_sdpa", False) and getattr(model, "can_record_outputs", None))


def version(tensor: Tensor) -> int:
    """Goes up with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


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


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compiler.disable`` that imports the compiler only at the first call."""
    return torch._disable_dynamo(function)


def compiler_is_off() -> bool:
    """Whether compiled code would run eagerly now: in a trial step, or under a dispatch mode such as a FLOP counter."""
    from torch._dynamo import eval_frame
    from torch.utils._python_dispatch import is_in_any_mode_without_ignore_compile_internals

    return eval_frame._stance.stance == "force_eager" or is_in_any_mode_without_ignore_compile_internals()


def compiler_settings() -> list[Any]:
    """Context managers that set the compiler up for training blocks."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    return [
        dynamo.patch(
            suppress_errors=True,  # what cannot be traced runs eagerly, and so raises its own errors
            skip_nnmodule_hook_guards=False,  # else a block with a hook would run the graph of one without
            optimize_ddp=False,  # its graphs would differ between forward and recomputation
            recompile_limit=64,  # torch counts the graphs of earlier runs too; the caller has its own limit
        ),
        autograd.patch(backward_pass_autocast="off"),  # as Lightning runs backward
        # A failure to compile could not be mended in the middle of backward.
        autograd.patch({name: True for name in ["force_non_lazy_backward_lowering"] if hasattr(autograd, name)}),
        # Rows and length that happen to be equal are still two sizes.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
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
        options = {"config_patches": {**list_mode_options(mode or "default"), "fallback_random": True}}
    return partial(lookup_backend(backend), **options)


def is_compiler_signal(error: BaseException) -> bool:
    """Whether ``error`` is how a backend asks the tracer to start again or to skip one frame, and so no failure."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame, exceptions_allowed_to_be_fallback

    return isinstance(error, (RestartAnalysis, SkipFrame, *exceptions_allowed_to_be_fallback))


_CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)


def children_under_every_name(layer: nn.Module) -> list[tuple[str, nn.Module]]:
    """``named_children`` names a child that is held twice only once."""
    return [(name, child) for name, child in layer._modules.items() if child is not None]


def swap_call_hooks(first: nn.Module, second: nn.Module) -> None:
    """Exchange the forward and backward hooks of two layers. Their handles still remove them."""
    for name in (*_CALL_HOOKS, "_is_full_backward_hook"):
        vars(first)[name], vars(second)[name] = vars(second)[name], vars(first)[name]


def before_train_end(trainer: Trainer, attachments: Attachments, action: Callable[[], None]) -> None:
    """Call ``action`` ahead of every ``on_train_end`` hook, until the attachments close."""
    attachments.wrap(trainer.fit_loop, "on_run_end", lambda end: (action(), end())[1])


TORCHS_OWN_WEIGHT_LISTS = ("_parameters", "_flat_weights")
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_ADDED_IN_FORWARD = ("applied_pre_backward_ref_cnt", "ds_grads_remaining", "_original_parameters", "_external_params")


def weight_slots(layer: nn.Module) -> dict[str, nn.Parameter | None]:
    return dict(layer._parameters.items())


def set_weight_slots(layer: nn.Module, slots: dict[str, nn.Parameter | None], attachments: Attachments) -> None:
    """Replaces the table itself, which DeepSpeed has swapped for one that gathers when it is read."""
    attachments.set(layer, "_parameters", slots)


def hide_engine(layer: nn.Module, attributes: set[str], attachments: Attachments) -> None:
    """Take the hooks of FSDP and DeepSpeed, and their ``attributes``, off a layer until the attachments close."""
    for name in attributes.union(_ADDED_IN_FORWARD) & vars(layer).keys():
        attachments.callback(vars(layer).__setitem__, name, vars(layer).pop(name))
    for table in (vars(layer)[name] for name in (*_CALL_HOOKS, *_STATE_HOOKS)):
        entries = list(table.items())
        if foreign := [key for key, hook in entries if _is_engines(hook)]:
            attachments.callback(lambda table=table, entries=entries: (table.clear(), table.update(entries)))  # type: ignore[misc]
            for key in foreign:
                del table[key]


def _is_engines(hook: Any) -> bool:
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return origin.startswith(("torch.distributed.", "deepspeed."))


def forget_fsdp_state(layer: nn.Module) -> None:
    """Let ``fully_shard`` take the layer again."""
    from torch.distributed._composable_state import _module_state_mapping

    del _module_state_mapping[layer]


@contextmanager
def deepspeed_without_inference_kernels() -> Iterator[None]:
    """On a CPU DeepSpeed would start by compiling, for a minute, collectives that only its inference uses."""
    with Attachments() as attachments:
        attachments.set(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
        yield


def deepspeed_keep_until_update(weight: Tensor) -> None:
    """Once gathered at stage 3, ``weight`` stays so until the optimizer steps."""
    weight.ds_persist = True  # type: ignore[attr-defined]


def deepspeed_gradient_norm(engine: Any) -> Tensor:
    """During the engine's step, which publishes it only afterwards."""
    return torch.as_tensor(engine.optimizer._global_grad_norm).reshape(()).float()


def deepspeed_flat_weights(engine: Any) -> list[list[Tensor]]:
    """For each group of the optimizer, the flat tensors that this rank updates."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() < 3:
        return [[flat] for flat in zero.single_partition_of_fp32_groups]
    flats = list(enumerate(zero.fp32_partitioned_groups_flat))
    groups = range(len(zero.optimizer.param_groups))
    return [[flat for index, flat in flats if zero.sub_group_to_group_id[index] == group] for group in groups]


def deepspeed_link_state(engine: Any) -> None:
    """Let the ``safe_*`` functions find all state. By itself DeepSpeed links only the first group's, after a step."""
    if engine.zero_optimization_stage() < 3:
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
