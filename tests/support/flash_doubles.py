"""Strict stand-ins for flash-attn 2, 3 and 4 and for torch's own flash kernel, none of which runs on a CPU.

Signatures, layouts, limits and the treatment of windows follow each version's source (flash-attn 2.8.4, and versions 3
and 4 of the same commit, 0251105). The arithmetic is the plain formula, and shares no code with the library.
"""

import sys
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import torch

from lit_efficient.compat import private
from lit_efficient.core.attention import kernels, torch_kernels

TURING, AMPERE, ADA, HOPPER, BLACKWELL = (7, 5), (8, 0), (8, 9), (9, 0), (10, 0)
PACKAGES = {"fa2": "flash_attn", "fa3": "flash_attn_interface", "fa4": "flash_attn.cute"}
_compiled_calls = []


@torch.library.custom_op("doubles::count", mutates_args=())
def _count(tensor: torch.Tensor, version: str) -> torch.Tensor:
    """Shows that a compiled graph really runs the double."""
    _compiled_calls.append(version)
    return tensor.clone()


_count.register_fake(lambda tensor, version: torch.empty_like(tensor))
_count.register_autograd(lambda ctx, gradient: (gradient, None))


@dataclass
class Seen:
    version: str
    tokens: int | None
    """Of the keys, in a variable-length call."""
    heads: tuple
    window: tuple
    dropout: float


@dataclass
class Card:
    """A GPU with some versions installed. With ``exact`` they take 32 and 64 bits too, for tight comparisons."""

    capability: tuple
    exact: bool = False
    calls: list = field(default_factory=list)
    """Without the library's own test calls."""
    compiled_calls = _compiled_calls

    def install(self, monkeypatch, *versions):
        _compiled_calls.clear()
        monkeypatch.setattr(kernels, "capability", lambda device: self.capability)
        monkeypatch.setattr(kernels, "_has_operators", lambda namespace: True)
        monkeypatch.setattr(kernels, "DTYPES", self.dtypes)
        monkeypatch.setattr(kernels.Kernel, "dtypes", self.dtypes)
        monkeypatch.setattr(private, "flash_attention", _torch_varlen(self))
        for kernel in (torch_kernels.TorchEfficient, torch_kernels.PaddedSdpa):  # tests marked `gpu` run these
            monkeypatch.setattr(kernel, "generations", ())
        for version, make in (("fa2", _version_2), ("fa3", _version_3), ("fa4", _version_4)):
            package = module_from_spec(ModuleSpec(PACKAGES[version], None))
            package.flash_attn_func, package.flash_attn_varlen_func = make(self)
            monkeypatch.setitem(sys.modules, PACKAGES[version], package if version in versions else None)
        return self

    @property
    def dtypes(self):
        return (torch.float16, torch.bfloat16, *([torch.float32, torch.float64] if self.exact else []))

    @property
    def versions(self):
        return {call.version for call in self.calls}

    def attend(self, version, q, k, v, scale, window, dropout=0.0, bounds=None):
        assert q.dtype in self.dtypes, "only fp16 and bf16"
        assert q.dtype == k.dtype == v.dtype
        assert q.ndim == k.ndim == v.ndim == (3 if bounds else 4)
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        assert k.shape == v.shape
        assert q.shape[-1] == k.shape[-1]
        assert q.shape[-2] % k.shape[-2] == 0, "the key heads must divide the query heads"
        assert 0 <= dropout < 1
        if torch.compiler.is_dynamo_compiling():
            q = _count(q, version)
        elif torch._C._is_torch_function_enabled():
            self.calls.append(Seen(version, len(k) if bounds else None, (q.shape[-2], k.shape[-2]), window, dropout))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        if not bounds:
            assert len(q) == len(k) > 0
            return _formula(q, k, v, scale, window, dropout)
        for edges, longest, tokens in ((bounds[0], bounds[2], q), (bounds[1], bounds[3], k)):
            assert edges.dtype == torch.int32
            assert edges.is_contiguous()
            assert edges.shape == bounds[0].shape
            assert type(longest) is int
            assert (edges[0], edges[-1]) == (0, len(tokens)), "tokens outside the bounds are left unwritten"
            assert 0 <= edges.diff().min() <= edges.diff().max() <= longest
        spans = zip(pairwise(bounds[0].tolist()), pairwise(bounds[1].tolist()), strict=True)
        return torch.cat([_formula(q[a:b], k[c:d], v[c:d], scale, window, dropout) for (a, b), (c, d) in spans])


def _formula(q, k, v, scale, window, dropout):
    """The last query has the place of the last key, and a query without keys gives zeros."""
    queries, keys, (left, right) = q.shape[-3], k.shape[-3], window
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    hidden = torch.zeros_like(ahead, dtype=torch.bool)
    hidden = hidden if left is None else hidden | (ahead < -left)
    hidden = hidden if right is None else hidden | (ahead > right)
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (each.repeat_interleave(q.shape[-2] // k.shape[-2], -2).to(wide) for each in (k, v))
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("...qhd,...khd->...hqk", q.to(wide), k) * scale
        # Not `softmax`, which the library would report as hand-written attention.
        weights = scores.masked_fill(hidden, -1e30).log_softmax(-1).exp() * ~hidden
        if dropout:  # as in the real kernel, no torch function mode can switch this off
            weights = weights * torch.empty_like(weights).geometric_(1 - dropout).eq(1) / (1 - dropout)
        return torch.einsum("...hqk,...khd->...qhd", weights, v).to(q.dtype)


def _window_2(window_size, causal, longest_key):
    left, right = (-1 if size >= longest_key else size for size in window_size)
    right = 0 if causal else right
    if left < 0 and right <= 0:
        return None, None if right < 0 else 0
    return longest_key if left < 0 else left, longest_key if right < 0 else right


# fmt: off
def _version_2(card):
    def attend(q, k, v, dropout_p, scale, causal, window_size, bounds=None):
        assert card.capability >= AMPERE, "FlashAttention only supports Ampere GPUs or newer."
        assert q.shape[-1] <= (192 if dropout_p and card.capability not in (AMPERE, HOPPER) else 256)
        window = _window_2(window_size, causal, bounds[3] if bounds else k.shape[1])
        return card.attend("fa2", q, k, v, scale, window, dropout_p, bounds)

    def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
              alibi_slopes=None, deterministic=False, return_attn_probs=False):
        assert not any((softcap, alibi_slopes, return_attn_probs))
        return attend(q, k, v, dropout_p, softmax_scale, causal, window_size)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
               causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
               return_attn_probs=False, block_table=None):
        assert not any((softcap, alibi_slopes, return_attn_probs, block_table))
        bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return attend(q, k, v, dropout_p, softmax_scale, causal, window_size, bounds)

    return dense, varlen


def _version_3(card):
    def attend(q, k, v, scale, causal, window_size, deterministic, bounds=None):
        assert card.capability == HOPPER
        assert q.shape[-1] % 8 == 0
        assert q.shape[-1] <= (192 if deterministic else 256)
        left, right = (None if size < 0 else size for size in window_size)
        return card.attend("fa3", q, k, v, scale, (left, 0 if causal else right), bounds=bounds)

    def dense(q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
              window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
              sm_margin=0, return_attn_probs=False):
        assert qv is None
        return attend(q, k, v, softmax_scale, causal, window_size, deterministic)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
               softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
               window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
               sm_margin=0, return_attn_probs=False):
        assert qv is seqused_q is seqused_k is None
        bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return attend(q, k, v, softmax_scale, causal, window_size, deterministic, bounds)

    return dense, varlen


def _version_4(card):
    def attend(q, k, v, scale, causal, window_size, bounds=None):
        assert not torch.compiler.is_dynamo_compiling(), "it registers no operators"
        assert card.capability >= HOPPER
        assert q.shape[-1] % 8 == 0
        assert q.shape[-1] <= (256 if card.capability == HOPPER else 128)
        left, right = window_size[0], 0 if causal else window_size[1]
        if left is not None and right is not None and left + right < 0:  # otherwise -1 is a size like any other
            left = right = None
        return card.attend("fa4", q, k, v, scale, (left, right), bounds=bounds), None

    def dense(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=(None, None),
              learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, return_lse=False):
        assert qv is gather_kv_indices is None
        return attend(q, k, v, softmax_scale, causal, window_size)

    def varlen(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
               min_seqlen_k=None, seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None,
               softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
               num_splits=1, pack_gqa=None, deterministic=False, return_lse=False):
        assert qv is min_seqlen_k is seqused_q is None
        bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return attend(q, k, v, softmax_scale, causal, window_size, bounds)

    return dense, varlen
# fmt: on


def _torch_varlen(card):
    def flash_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, dropout, causal, scale, window_size):
        assert card.capability >= AMPERE
        assert query.shape[-1] % 8 == 0
        window, bounds = _window_2(window_size, causal, max_k), (cu_seq_q, cu_seq_k, max_q, max_k)
        return card.attend("torch", query, key, value, scale, window, dropout, bounds)

    return flash_attention
