"""The private names that each technique needs, so that a release without one of them costs only that technique."""

from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

_FITTING = "ActivationCheckpointing GradientCaching Offloading MicroBatching BatchScaling Fitting Retry Planner"
_IN_LAYERS = f"{_FITTING} SequencePacking ChunkedLoss FlashAttention ChannelsLast Compile EfficiencyMonitor"
# By techniques, and then by where the names are: in a module, in one of its objects, or in the run's trainer.
_NEEDS = {
    f"{_IN_LAYERS} AveragedAccumulation": {
        "torch": "_disable_dynamo _foreach_norm _foreach_mul_ _ops.HigherOrderOperator _utils._flatten_dense_tensors",
        "torch._C": "_current_graph_task_id _DisableTorchDispatch _are_functorch_transforms_active _is_tracing "
        "_is_fwd_grad_enabled _len_torch_dispatch_stack _dispatch_has_kernel_for_dispatch_key",
        "torch._C:_autograd": "_top_saved_tensors_default_hooks _pop_saved_tensors_default_hooks "
        "_push_saved_tensors_default_hooks _saved_tensors_hooks_is_enabled",
        "torch.autograd": "forward_ad._current_level",
        "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    },
    "SequencePacking ChunkedLoss": {
        "torch": "Tensor._make_wrapper_subclass _functorch.pyfunctorch.temporarily_clear_interpreter_stack",
        "torch._C": "_ForceDispatchKeyGuard _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set",
        "torch.autograd": "_unsafe_preserve_version_counter forward_ad._set_fwd_grad_enabled",
    },
    "SequencePacking FlashAttention": {"torch": "_fused_sdp_choice compiler._is_exporting_flag"},
    _FITTING: {
        "torch": "overrides._get_current_function_mode_stack autograd.Variable._execution_engine",
        "torch._C": "_len_torch_function_stack _pop_torch_function_stack _push_on_torch_function_stack "
        "_get_sdp_priority_order _set_sdp_priority_order _autograd._get_current_graph_task_keep_graph",
        "torch.nn.utils": "parametrize._cache_enabled",
    },
    f"{_FITTING} Compile": {
        "torch._dynamo": "eval_frame._stance",
        "torch.utils._python_dispatch": "is_in_any_mode_without_ignore_compile_internals",
    },
    "Compile": {
        "torch": "_foreach_mul _C._dynamo.eval_frame._set_lru_cache _dynamo.config._make_closure_patcher",
        "torch._dynamo": "lookup_backend exc.RestartAnalysis exc.SkipFrame exc.exceptions_allowed_to_be_fallback",
        "torch._inductor": "list_mode_options",
    },
    "Compile Planner EfficiencyMonitor": {"torch._dynamo": "utils.counters"},
    "LeanOptimizer": {"torch": "_utils._flatten_dense_tensors _utils._unflatten_dense_tensors _foreach_copy_"},
    "DataPreloading": {"torch.utils.data": "_utils.fetch._MapDatasetFetcher DataLoader._get_iterator"},
    "MicroBatching BatchScaling AveragedAccumulation Retry Planner EfficiencyMonitor": {
        "lightning.pytorch": "trainer.call._call_strategy_hook loops.optimization.automatic.ClosureResult",
        "trainer": "_results fit_loop._should_accumulate fit_loop.epoch_loop.automatic_optimization._make_closure",
    },
    "BatchScaling": {
        "lightning.pytorch": "trainer.connectors.data_connector._request_dataloader",
        "trainer": "fit_loop._data_source fit_loop._combined_loader fit_loop._data_fetcher",
    },
    "Planner": {"trainer": "_accelerator_connector._precision_plugin_flag"},
    "EfficiencyMonitor": {"trainer": "fit_loop.epoch_loop._batches_that_stepped"},
}


def find(place: Any, name: str, default: Any = None) -> Any:
    """``name`` in an object, or in the module that ``place`` names. What runs at import reaches private names so."""
    try:
        return attrgetter(name)(resolve_name(place) if isinstance(place, str) else place)
    except (ImportError, AttributeError):
        return default


def missing_names(trainer: object) -> dict[str, str]:
    """For each technique that cannot work with the installed torch and Lightning, a name that it lacks."""
    return {
        technique: f"{place.replace(':', '.')}.{name}"
        for techniques, places in _NEEDS.items()
        for place, names in places.items()
        for name in names.split()
        if find(trainer if place == "trainer" else place, name, NotImplemented) is NotImplemented
        for technique in techniques.split()
    }
