"""Whatever the mask and the shapes, the result is SDPA's; and masks are read rarely."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_efficient import ActivationCheckpointing, FlashAttention
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.attention import masks
from lit_efficient.core.attention.choice import Chooser
from lit_efficient.techniques.attention import direct, router
from lit_efficient.techniques.attention.journal import Journal
from tests.support.attention import compared, decoder, masked, padded_stack
from tests.support.models import encoded, text_batches
from tests.support.training import fit


@contextmanager
def routed():
    with Attachments() as attachments:
        router.active.append(router.Router(Chooser("auto", torch.device("cpu")), Journal(nn.Identity(), "auto", None)))
        attachments.callback(router.active.pop)
        direct.attach(nn.Identity(), attachments)
        yield


def assert_same_as_the_formula(tensors, mask, **options):
    def results():
        inputs = [each.detach().requires_grad_() for each in tensors]
        output = F.scaled_dot_product_attention(*inputs, mask, **options)
        return output, *torch.autograd.grad(output, inputs, torch.arange(output.numel()).view(output.shape).sin())

    with sdpa_kernel(SDPBackend.MATH):
        expected = results()
    plain = results()[0]
    with routed():
        found = results()
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=1e-7)
    if min(plain.shape) > 1:
        assert found[0].stride() == plain.stride()


@st.composite
def structured_masks(draw):
    """(rows, 1, queries, keys), and whether sequences and a window can surely describe it."""
    rows, keys = draw(st.integers(1, 3)), draw(st.integers(2, 12))
    queries = draw(st.sampled_from([keys, keys, keys, 1, 5]))
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - draw(st.sampled_from([0, keys - queries]))
    before, after = draw(st.sampled_from([99, 99, 0, 1, 3])), draw(st.sampled_from([99, 0, 0, 2]))
    mask = ((ahead >= -before) & (ahead <= after)).repeat(rows, 1, 1, 1)
    kind = draw(st.sampled_from(["none", "right", "left", "packed", "holes", "one flipped"]))
    for row in mask:
        cut = draw(st.integers(0, keys))
        if kind in ("right", "left"):
            row[..., slice(cut, None) if kind == "right" else slice(cut)] = False
        elif kind == "packed":
            row[:, :cut, cut:] = row[:, cut:, :cut] = False
        elif kind == "holes":
            row[..., cut % keys] = False
        elif kind == "one flipped":
            row[0, cut % queries, draw(st.integers(0, keys - 1))] ^= True
    return mask, queries == keys and kind not in ("holes", "one flipped") and bool(mask.any())


@pytest.mark.parametrize("version", ["fa2", "fa3", "fa4", "torch", "sdpa"])
def test_any_mask(card, everything_is_long, monkeypatch, version):
    gpu = card(version, capability=None if version == "sdpa" else (9, 0))
    monkeypatch.setitem(masks._ELEMENTS_AT_ONCE, "cpu", 50)

    @settings(max_examples=40)
    @given(structured_masks(), st.sampled_from([None, -torch.inf, -1e4]), st.sampled_from([1, 2]), st.booleans())
    def check(drawn, hidden_by, key_heads, heads_first):
        mask, is_plannable = drawn
        rows, _, queries, keys = mask.shape
        shapes = (queries, 2, 4), (keys, key_heads, 4), (keys, key_heads, 4)
        tensors = [torch.randn(rows, *shape, dtype=torch.float64).transpose(1, 2) for shape in shapes]
        if hidden_by is not None:
            is_plannable &= hidden_by == -torch.inf or bool(mask.any(-1).all())
            mask = torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, hidden_by)
        gpu.calls.clear()
        tensors = [each.contiguous() for each in tensors] if heads_first else tensors
        assert_same_as_the_formula(tensors, mask, scale=0.7, enable_gqa=True)
        if is_plannable and version.startswith("fa"):
            assert gpu.versions == {version}

    check()


@pytest.mark.parametrize("version", ["fa2", "sdpa"])
def test_any_shape(card, everything_is_long, version):
    card(version, capability=None if version == "sdpa" else (9, 0))

    @settings(max_examples=50)
    @given(st.data(), st.lists(st.integers(1, 3), max_size=3), st.sampled_from([3, 8]), st.sampled_from([3, 8]))
    def check(data, leading, size, value_size):
        def broadcasting(shape):
            return [data.draw(st.sampled_from([each, each, 1])) for each in shape]

        queries, keys, of_keys = data.draw(st.sampled_from([4, 6])), 6, broadcasting(leading)
        shapes = (*leading, queries, size), (*of_keys, keys, size), (*of_keys, keys, value_size)
        tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        if data.draw(st.booleans()):
            tensors = [each.mT.contiguous().mT for each in tensors]
        kind, mask = data.draw(st.sampled_from(["none", "causal", "boolean", "bias"])), None
        if kind in ("boolean", "bias"):
            shape = broadcasting([*leading, queries, keys][data.draw(st.integers(0, len(leading))) :])
            mask = torch.rand(shape) < 0.8 if kind == "boolean" else torch.randn(shape, dtype=torch.float64)
        assert_same_as_the_formula(tensors, mask, is_causal=kind == "causal")

    check()


def test_a_query_hidden_by_a_finite_number_keeps_its_gradient():
    mask = torch.zeros(2, 4, 4, dtype=torch.float64)
    mask[0, 1] = torch.finfo(torch.float64).min
    assert_same_as_the_formula(torch.randn(3, 2, 4, 8, dtype=torch.float64), mask)


def test_bad_arguments_get_torchs_own_error():
    with routed(), pytest.raises(RuntimeError, match="same dtype"):
        F.scaled_dot_product_attention(torch.ones(2, 4), torch.ones(2, 4).double(), torch.ones(2, 4))


@pytest.fixture
def reads(monkeypatch):
    """Every read of a mask, as if it made the host wait."""
    seen, read = [], masks._read
    monkeypatch.setattr(masks, "_read", lambda call: seen.append(None) or read(call))
    monkeypatch.setattr(masks, "is_synchronous", lambda device: False)
    return seen


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_one_read_a_step(card, reads, checkpointing):
    gpu, module = card("fa2"), decoder(num_hidden_layers=6)
    if checkpointing:
        module.net.gradient_checkpointing_enable(checkpointing)
    compared(module, [encoded(seed=0), encoded([4, 9, 2], seed=1)])
    assert len(reads) == 2
    assert len(gpu.calls) == (24 if checkpointing else 12)


def test_masks_that_each_layer_makes_are_read_for_one_step_only(card, reads):
    card("fa2")
    module = padded_stack(lambda query, key, value, mask: masked(query, key, value, mask.clone()), layers=6)
    assert "every layer makes its own mask" in compared(module, text_batches(3)).text
    assert len(reads) == 6


def test_a_mask_changed_in_place_is_read_again(card):
    def narrows(query, key, value, mask):
        mask[..., int(mask[1, 0, -1].sum()) - 1 :] = False
        return masked(query, key, value, mask)

    gpu = card("fa2")
    compared(padded_stack(narrows), text_batches(1))
    assert gpu.calls[0].tokens > gpu.calls[1].tokens


def test_short_rows_cost_no_read_without_flash_attn(reads):
    fit(padded_stack(), text_batches(1), FlashAttention())
    assert not reads


def test_a_recomputation_keeps_the_variable_length_kernel(card):
    gpu, batches = card("fa2"), [encoded(seed=0), encoded([4, 9, 2], seed=1)]
    compared(decoder(num_hidden_layers=6), batches, ActivationCheckpointing(policy="full"))
    assert len(gpu.calls) == 2 * 6 * len(batches)
