"""Every use of a private API of torch, Lightning and torchmetrics. ``tests/core/test_private.py`` watches them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource, _request_dataloader
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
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
    vars(loader).pop("_get_iterator", None)


def makes_usual_iterators(loader: DataLoader[Any]) -> bool:
    return type(loader)._get_iterator is DataLoader._get_iterator


def new_iterator(loader: DataLoader[Any]) -> Any:
    """What ``DataLoader.__iter__`` starts, past any subclass's own ``__iter__``."""
    return DataLoader._get_iterator(loader)


def replace_iterators(loader: DataLoader[Any], attachments: Attachments, make: Callable[[], Any]) -> None:
    """Have ``DataLoader.__iter__`` call ``make``. With persistent workers, later passes reset what it made."""
    attachments.callback(setattr, loader, "_iterator", None)
    attachments.set(loader, "_get_iterator", make)


class Restartable:
    """An iterator that a loader with persistent workers can keep."""

    def restart(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: DataLoader[Any]) -> None:
        self.restart()


def restart_iterator(iterator: Any, loader: DataLoader[Any]) -> None:
    iterator._reset(loader)


def take_indices(iterator: Any) -> Iterator[Any]:
    """The keys of the batches that a loader's iterator has not asked for yet. It will not ask for them."""
    indices, iterator._sampler_iter = iterator._sampler_iter, iter(())
    return indices


def fetcher(iterator: Any) -> Callable[[Any], Any]:
    """Turns the keys of a batch into the collated batch, for an iterator without workers."""
    return iterator._dataset_fetcher.fetch


def base_seed(iterator: Any) -> int:
    return iterator._base_seed


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def hide_worker() -> None:
    """Make ``get_worker_info`` answer in this worker as it does in the main process."""
    torch.utils.data._utils.worker._worker_info = None


def pinned(batch: Any) -> Any:
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


def around_fetching(trainer: Trainer, attachments: Attachments, wrapper: Callable[..., Any]) -> None:
    """Send the start of each epoch's iterator, and each fetch of a training batch, to ``wrapper(call, *args)``."""

    def start(on_run_start: Callable[[Any], None], data_fetcher: Any) -> None:
        wrapper(on_run_start, data_fetcher)
        if not isinstance(data_fetcher.iterator, _Wrapped):
            data_fetcher.iterator = _Wrapped(data_fetcher.iterator, wrapper)

    attachments.wrap(trainer.fit_loop.epoch_loop, "on_run_start", start)


class _Wrapped:
    def __init__(self, iterator: Iterator[Any], wrapper: Callable[..., Any]) -> None:
        self._iterator, self._wrapper = iterator, wrapper

    def __next__(self) -> Any:
        return self._wrapper(next, self._iterator)


def around_batches(trainer: Trainer, attachments: Attachments, wrapper: Callable[..., Any]) -> None:
    """Send the forward, backward and update of each training batch, as one call, to ``wrapper(call, *args)``."""
    loop = trainer.fit_loop.epoch_loop
    for optimization in (loop.automatic_optimization, loop.manual_optimization):
        attachments.wrap(optimization, "run", wrapper)


def has_users_precision_plugin(trainer: Trainer) -> bool:
    """Whether the precision came as a plugin, beside which Lightning refuses ``precision``."""
    return trainer._accelerator_connector._precision_plugin_flag is not None


def logger_step(trainer: Trainer) -> int:
    """The step under which Lightning logs the running batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class Bystander(TorchDispatchMode):
    """A dispatch mode under which compiled code still runs compiled. Of that code it sees only library calls."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def without_dispatch_modes() -> Any:
    """A context manager inside which no dispatch mode is active."""
    return _disable_current_modes()


def is_higher_order(operator: Any) -> bool:
    """Whether a dispatch mode was given control flow or a compiled kernel, which have no schema."""
    return isinstance(operator, torch._ops.HigherOrderOperator)


def peak_flops_of(device: torch.device, dtype: torch.dtype) -> int | None:
    """The figure in Lightning's table of data sheets, if the device is in it."""
    with warnings.catch_warnings(action="ignore"):
        return get_available_flops(device, dtype)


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


def become(optimizer: Optimizer, other: Optimizer) -> None:
    """Give ``optimizer`` the class and attributes of ``other``. Its hooks stay, and schedulers still see its steps."""
    hooks = {name: value for name, value in vars(optimizer).items() if name.endswith("_hooks")}
    has_scheduler = hasattr(optimizer.step, "_wrapped_by_lr_sched")
    optimizer.__class__ = type(other)
    vars(optimizer).pop("step", None)
    vars(optimizer).pop("_step_supports_amp_scaling", None)
    vars(optimizer).update(vars(other), **hooks)
    if has_scheduler:  # making one is the only way to have `step` wrapped as schedulers expect
        with Attachments() as attachments:
            attachments.set(optimizer, "param_groups", [])
            torch.optim.lr_scheduler.LambdaLR(optimizer, [])


def leave_unscaling_to_the_scaler(optimizer: Optimizer, attachments: Attachments) -> None:
    """An optimizer that was built fused would unscale inside its kernel, which is too late for clipping."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        attachments.set(optimizer, "_step_supports_amp_scaling", False)


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those of a ``SequentialLR`` or ``ChainedScheduler``."""
    return getattr(scheduler, "_schedulers", [])


def scale_last_rates(scheduler: Any, factor: float) -> None:
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [rate * factor for rate in scheduler._last_lr]


def hold_step_schedules(trainer: Trainer, attachments: Attachments, should_hold: Callable[[], bool]) -> None:
    """Schedulers with ``interval: step`` stand still after a batch for which ``should_hold()``."""

    def update(update_schedulers: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step" or not should_hold():
            update_schedulers(interval, *args, **kwargs)

    attachments.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", update)


def stochastic_adamw() -> type[Optimizer]:
    """torchao's AdamW with plain state. Its documentation uses this name."""
    from torchao.optim import _AdamW

    return _AdamW


def float8_matmul(*, emulate: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """torchao's differentiable ``input @ weight`` in float8, without the layer class that would replace the user's."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    config = Float8LinearConfig(emulate=emulate)
    products = Float8Linear(1, 1, config=config, device="meta").linear_mm_config
    return lambda input, weight: matmul_with_hp_or_float8_args.apply(input, weight, products, config)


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


def saved(node: Node, name: str) -> Any:
    """What an autograd node keeps under ``name`` for its backward, or ``None``."""
    return getattr(node, f"_saved_{name}", None)


def own_buffers(layer: nn.Module) -> list[tuple[str, Tensor]]:
    """``named_buffers(recurse=False)`` at a tenth of its cost."""
    return [(name, buffer) for name, buffer in layer._buffers.items() if buffer is not None]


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

    def on_run_end(end: Callable[[], None]) -> None:
        action()
        end()

    attachments.wrap(trainer.fit_loop, "on_run_end", on_run_end)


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
        attachments.wrap(import_module("deepspeed.comm.torch"), "build_shm_op", lambda _: None)
        yield


@contextmanager
def deepspeed_with_a_hook_for_each_weight() -> Iterator[None]:
    """It would reduce a block's gradients in a hook that fires before they exist if no input of the block needs one."""
    with Attachments() as attachments:
        stage_3 = import_module("deepspeed.runtime.zero.stage3")
        attachments.wrap(stage_3, "z3_leaf_parameter", lambda *_: False)
        yield


def deepspeed_release_linear_weights(attachments: Attachments) -> None:
    """``F.linear`` saves a view of a gathered weight, which keeps it whole. DeepSpeed's own saves the parameter."""
    saving_the_parameter = import_module("deepspeed.runtime.zero.linear").zero3_linear_wrap
    plain = torch.nn.functional.linear

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return (plain if getattr(weight, "ds_persist", True) else saving_the_parameter)(input, weight, bias)

    attachments.set(torch.nn.functional, "linear", linear)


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
