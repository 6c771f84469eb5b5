"""Gets a call onto one of SDPA's fused kernels, and says what keeps it off them."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from lit_efficient.compat import private
from lit_efficient.core.attention.call import CAUSAL, EVERYTHING, Call, Mask, Window, merged, ungrouped
from lit_efficient.core.attention.kernels import DTYPES, padded_size
from lit_efficient.core.attention.plan import Plan
from lit_efficient.core.attention.varlen import gathered, narrowed, scattered, widened

FLASH, MEMORY_EFFICIENT = "SDPA flash", "SDPA memory-efficient"
_NAMES = {
    SDPBackend.FLASH_ATTENTION: FLASH,
    SDPBackend.EFFICIENT_ATTENTION: MEMORY_EFFICIENT,
    SDPBackend.CUDNN_ATTENTION: "SDPA cuDNN",
}
_TILE_QUERIES = {"cpu": 256, "cuda": 1024}


def fused_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, grouped: bool
) -> str | None:
    """The name of the kernel that SDPA runs for these arguments. ``None`` for the quadratic one."""
    try:
        return _NAMES.get(private.sdpa_backend(query, key, value, mask, dropout, causal, enable_gqa=grouped))
    except RuntimeError:  # the model has switched off every kernel that could run them
        return None


def kernel_for(call: Call) -> str | None:
    # One of two masks can stand for both, which saves merging them.
    mask = max((mask.tensor for mask in call.masks), key=lambda tensor: tensor.requires_grad, default=None)
    return fused_kernel(call.query, call.key, call.value, mask, call.dropout, call.causal, call.is_grouped)


def run(call: Call) -> Tensor:
    mask = merged(call.masks) if call.masks else None
    grouped = True if call.is_grouped else False  # noqa: SIM210  # under the compiler, bool() would stay symbolic
    return torch_sdpa(
        call.query, call.key, call.value, mask, call.dropout, call.causal, scale=call.scale, enable_gqa=grouped
    )


def repaired(call: Call) -> Call:
    """The same attention in a form that fused kernels take. Its output may be wider: see ``narrowed``."""
    query, key, value = call.query, call.key, call.value
    size = max(query.shape[-1], value.shape[-1])
    masks = call.masks
    if query.is_cuda:
        size = padded_size(size)
        masks = tuple(Mask(widened(tensor, tensor.shape[-1]), true_hides) for tensor, true_hides in masks)
        # The memory-efficient kernel, the one that takes masks and fp32, has no grouped heads.
        query, key, value = ungrouped(query, key, value)
    scale = query.shape[-1] ** -0.5 if call.scale is None else call.scale
    return Call(widened(query, size), widened(key, size), widened(value, size), masks, call.dropout, call.causal, scale)


def why_quadratic(call: Call) -> str:
    if not torch.backends.cuda.flash_sdp_enabled():
        return "the model has switched fused kernels off"
    if not call.query.is_cuda:
        if call.dropout > 0:
            return "the CPU has no fused kernel with attention dropout"
        if call.has_learned_mask:
            return "the CPU has no fused kernel for a learned bias"
    dtype = str(call.query.dtype).removeprefix("torch.")
    if call.query.is_cuda and call.query.dtype not in (*DTYPES, torch.float32):
        return f"no fused kernel takes {dtype}"
    return f"no fused kernel takes {dtype} heads of size {call.query.shape[-1]} on this device"


def run_plan(call: Call, plan: Plan) -> Tensor:
    """Runs a call that has no masks, a sequence at a time, so that nothing of the size of a mask is kept."""
    if plan.is_whole_rows:
        return _through_window(call, plan.window, call.key.shape[2] - call.query.shape[2])
    pieces = [
        gathered(tensor.transpose(1, 2), side.on(tensor.device)).transpose(0, 1)[None].split(side.lengths.tolist(), 2)
        for tensor, side in ((call.query, plan.queries), (call.key, plan.keys), (call.value, plan.keys))
    ]
    outputs, options = [], {"dropout_p": call.dropout, "scale": call.scale, "enable_gqa": call.is_grouped}
    for query, key, value in zip(*pieces, strict=True):
        first_place = 0 if plan.aligns_starts else key.shape[2] - query.shape[2]
        if plan.window == EVERYTHING or (plan.window == CAUSAL and first_place == 0):
            output = torch_sdpa(query, key, value, is_causal=plan.window == CAUSAL, **options)  # type: ignore[arg-type]
        else:
            piece = Call(query, key, value, dropout=call.dropout, scale=call.scale)
            output = _through_window(piece, plan.window, first_place)
        outputs.append(output.transpose(1, 2))
    queries = plan.queries.on(call.query.device)
    return scattered(torch.cat(outputs, 1).squeeze(0), queries, call.query.transpose(1, 2)).transpose(1, 2)


def run_repaired(call: Call, plan: Plan | None) -> Tensor:
    output = run(repaired(call)) if plan is None else run_plan(repaired(call._replace(masks=())), plan)
    return narrowed(output, call.value.shape[-1])


def _through_window(call: Call, window: Window, first_place: int) -> Tensor:
    if window == EVERYTHING or (window == CAUSAL and first_place == 0):
        return run(call._replace(causal=window == CAUSAL))
    device, outputs, place = call.query.device, [], first_place
    for query in call.query.split(_TILE_QUERIES[device.type], dim=2):
        end = place + query.shape[2]
        start = 0 if window.before is None else max(0, place - window.before)
        stop = call.key.shape[2] if window.after is None else min(call.key.shape[2], end + window.after)
        sees = window.mask(torch.arange(place, end, device=device), torch.arange(start, stop, device=device))
        key, value = call.key[:, :, start:stop], call.value[:, :, start:stop]
        outputs.append(run(call._replace(query=query, key=key, value=value, masks=(Mask(sees),))))
        place = end
    return torch.cat(outputs, dim=2)
