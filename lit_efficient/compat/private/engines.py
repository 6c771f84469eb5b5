"""This module reaches into the engines that run backward: autograd's own, DDP, FSDP2 and DeepSpeed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lit_efficient.compat.attach import Attachments
from lit_efficient.compat.private.modules import CALL_HOOKS

_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


_ADDED_IN_FORWARD = ("applied_pre_backward_ref_cnt", "ds_grads_remaining", "_original_parameters", "_external_params")


def hide_engine(layer: nn.Module, attributes: set[str], attachments: Attachments) -> None:
    """Take the hooks of FSDP and DeepSpeed, and their ``attributes``, off a layer until the attachments close."""
    for name in attributes.union(_ADDED_IN_FORWARD) & vars(layer).keys():
        attachments.callback(vars(layer).__setitem__, name, vars(layer).pop(name))
    for table in (vars(layer)[name] for name in (*CALL_HOOKS, *_STATE_HOOKS)):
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


def result_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    """Of a tensor that ``node`` made in forward. Unlike a saved tensor, reading it starts no recomputation."""
    metadata = node._input_metadata[output]
    return () if metadata.is_nested_tensor else tuple(metadata.shape)


def function_of(node: Node) -> type | None:
    """The ``autograd.Function`` that made ``node``, unless it is one of torch's operators."""
    return getattr(node, "_forward_cls", None)
