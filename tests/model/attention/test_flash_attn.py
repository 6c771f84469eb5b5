"""The calls of flash-attn, against its doubles."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_efficient import FlashAttention
from lit_efficient.core.attention import kernels
from lit_efficient.core.errors import SettingsError
from tests.support.attention import BF16, compared, decoder, fit_and_read, masked, padded_stack, stack
from tests.support.flash_doubles import ADA, AMPERE, BLACKWELL, HOPPER, PACKAGES, TURING
from tests.support.models import LENGTHS, encoded, text_batch, text_batches, transformer, transformer_batch
from tests.support.training import fit

VERSIONS = list(PACKAGES)


def with_dropout(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, dropout_p=0.5, is_causal=True)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("model", "tokens"), [(stack, None), (padded_stack, sum(LENGTHS))], ids=["dense", "variable-length"]
)
def test_each_version_under_bf16(card, version, model, tokens):
    gpu = card(*VERSIONS, exact=False)
    found = compared(model(), text_batches(), backend=version, precision="bf16-mixed", tolerance=BF16)
    assert [(call.version, call.tokens) for call in gpu.calls] == [(version, tokens)] * 4
    assert f"flash-attn {version[-1]}" in found.text
    assert "Block × 2" in found.text
    assert ("variable-length" in found.text) == bool(tokens)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("left", [False, True], ids=["right-padded", "left-padded"])
def test_a_sliding_window_with_padding(card, version, left):
    gpu = card(version)
    found = compared(decoder("Mistral", sliding_window=4), [encoded(left=left)])
    assert [(call.tokens, set(call.window)) for call in gpu.calls] == [(sum(LENGTHS), {3, 0})] * 2
    assert "variable-length, sliding window" in found.text


def test_grouped_heads_are_not_repeated(card):
    gpu = card("fa2")
    compared(decoder(), [encoded([9, 9])])
    assert [(call.heads, call.tokens) for call in gpu.calls] == [((4, 2), None)] * 2


@pytest.mark.parametrize("name", ["gpt2", "bert", "bert classifier", "vit"])
def test_transformers_models(card, name):
    gpu = card("fa3")
    compared(transformer(name), [transformer_batch(name)])
    assert len(gpu.calls) == 2


def test_packed_documents(card):
    gpu = card("fa2")
    batch = encoded([12, 12])
    del batch["attention_mask"]
    batch["position_ids"] = torch.tensor([[*range(5), *range(7)], [*range(9), *range(3)]])
    compared(decoder(), [batch])
    assert [(call.tokens, call.window) for call in gpu.calls] == [(24, (None, 0))] * 2


@pytest.mark.parametrize("version", [*VERSIONS, "torch"])
def test_padded_positions_keep_their_exact_output(card, everything_is_long, version):
    gpu = card(version)
    compared(padded_stack(step=lambda task, batch: task.net(batch[0]).square().mean()), text_batches())
    assert gpu.versions == {version}


def test_padding_gives_no_nan(card):
    gpu = card("fa2", exact=False)
    tokens, labels = (each.flip(1) for each in text_batch([7, 0, 3]))
    logits = []

    def step(task, batch):
        logits.extend([task.net(batch[0]).float(), task.net(batch[0][2:, 4:]).float()])
        return F.cross_entropy(logits[0].flatten(0, 1), batch[1].flatten())

    found = fit(padded_stack(step=step), [(tokens, labels)], FlashAttention(), precision="bf16-mixed")
    assert gpu.calls[0].tokens == 10
    assert logits[0].isfinite().all()
    assert found.gradients[0].isfinite().all()
    torch.testing.assert_close(logits[0][2:, 4:], logits[1], atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("capability", "model", "expected"),
    [
        (HOPPER, stack, "fa4"),
        (AMPERE, stack, "fa2"),
        (BLACKWELL, stack, "fa4"),
        (BLACKWELL, lambda: stack(width=160, heads=1), "fa2"),
        (HOPPER, lambda: stack(with_dropout), "fa2"),
        (HOPPER, lambda: stack(width=6), "fa4"),
        (HOPPER, lambda: stack(width=264, heads=1, layers=1), None),
        (ADA, lambda: stack(with_dropout, width=200, heads=1), None),
    ],
)
def test_auto_takes_the_best_that_can_run(card, capability, model, expected):
    gpu = card(*VERSIONS, capability=capability)
    found = fit_and_read(model(), [text_batch([5, 3])], FlashAttention())
    assert gpu.versions == {expected} - {None}
    assert "test call" not in found.text


def test_a_turing_card_uses_sdpa(card):
    gpu = card(*VERSIONS, capability=TURING, exact=False)
    found = compared(stack(), text_batches(1), precision="bf16-mixed")
    assert not gpu.calls
    assert "SDPA flash; flash-attn needs Ampere or later, not compute capability 7.5" in found.text


def test_fp32_is_not_lowered(card):
    gpu = card("fa2", "fa3", exact=False)
    found = compared(stack(), text_batches(1))
    assert not gpu.calls
    assert "SDPA flash; flash-attn needs 16 bits, which `precision: bf16-mixed` gives" in found.text


def test_a_missing_package_gives_the_command(card):
    card(capability=AMPERE)
    assert "flash-attn is not installed (`pip install flash-attn" in compared(stack(), text_batches(1)).text


def test_sdpa_leaves_flash_attn_alone(card):
    gpu = card(*VERSIONS)
    assert "flash-attn" not in compared(stack(), text_batches(1), backend="sdpa").text
    assert not gpu.calls


@pytest.mark.parametrize("backend", ["auto", "fa2"])
def test_a_custom_mask_falls_back_and_says_so(card, backend):
    gpu = card("fa2")
    pattern = (torch.rand(24, 24) < 0.5) | torch.eye(24, dtype=torch.bool)
    found = compared(stack(masked, lambda tokens: pattern), text_batches(), backend=backend)
    assert not gpu.calls
    assert "SDPA flash, with the mask; the mask is more than padding" in found.text
    assert any("cannot use `fa2`" in str(each.message) for each in found.warnings) == (backend == "fa2")


def test_a_later_fallback_is_logged_once(card):
    card("fa2")
    tokens, labels = text_batch([9, 9])
    with_a_hole = tokens.index_fill(1, torch.tensor(4), 0), labels
    found = compared(padded_stack(), [(tokens, labels), with_a_hole, with_a_hole])
    assert found.text.count("Block × 2 now also runs on SDPA flash, with the mask") == 1


@pytest.mark.parametrize(
    ("installed", "capability", "model", "precision", "cause"),
    [
        ([], HOPPER, stack, "bf16-mixed", "flash-attn 3 is not installed .*hopper"),
        (["fa3"], AMPERE, stack, "bf16-mixed", "needs Hopper, not compute capability 8.0"),
        (["fa3"], None, stack, "bf16-mixed", "needs a CUDA GPU"),
        (["fa3"], HOPPER, stack, "32-true", "precision: bf16-mixed"),
        (["fa3"], HOPPER, lambda: stack(with_dropout), "bf16-mixed", "has no attention dropout"),
        (["fa3"], HOPPER, lambda: stack(width=264, heads=1), "bf16-mixed", "up to 256 wide, not 264"),
    ],
)
def test_a_named_backend_that_cannot_run_is_an_error(card, installed, capability, model, precision, cause):
    card(*installed, capability=capability, exact=False)
    with pytest.raises(SettingsError, match=f"`backend: fa3` cannot run: .*{cause}.*`backend: auto`"):
        fit(model(), [text_batch([3])], FlashAttention(backend="fa3"), precision=precision)
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


def test_an_unknown_backend():
    with pytest.raises(SettingsError, match=r"must be one of .* Did you mean 'sdpa'"):
        FlashAttention(backend="spda")


def test_a_build_that_does_not_load(card, monkeypatch, tmp_path):
    card(capability=AMPERE)
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn")
    assert "flash-attn 2 fails to load (ImportError: undefined symbol" in compared(stack(), text_batches(1)).text


def ignores_causality(working, *args, **kwargs):
    return working(*args, **{**kwargs, "causal": False})


def has_no_backward(working, *args, **kwargs):
    return working(*args, **kwargs).detach()


@pytest.mark.parametrize(("fault", "told"), [(ignores_causality, "was wrong by"), (has_no_backward, "failed in a")])
def test_a_faulty_kernel_never_gets_real_data(card, fault, told):
    gpu = card("fa3")
    package = sys.modules[PACKAGES["fa3"]]
    working = package.flash_attn_func
    package.flash_attn_func = lambda *args, **kwargs: fault(working, *args, **kwargs)
    assert f"SDPA flash; flash-attn 3 {told}" in compared(stack(), text_batches()).text
    assert not gpu.calls
    with pytest.raises(SettingsError, match=told):
        fit(stack(), text_batches(), FlashAttention(backend="fa3"))


def test_running_out_of_memory_is_not_held_against_a_kernel(card):
    gpu = card("fa2")
    package = sys.modules["flash_attn"]
    working = package.flash_attn_func

    def fails_once(*args, **kwargs):
        if not errors:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return working(*args, **kwargs)

    def retries(task, batch):
        try:
            task.net(batch[0])
        except torch.OutOfMemoryError as error:
            errors.append(error)
        return task.net(batch[0]).mean()

    errors, package.flash_attn_func = [], fails_once
    fit(stack(step=retries), text_batches(1), FlashAttention())
    assert (len(errors), len(gpu.calls)) == (1, 2)


def test_a_deterministic_run_asks_for_deterministic_kernels(card, monkeypatch):
    gpu = card("fa2", "fa3")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    fit(stack(width=256, heads=1, layers=1), [text_batch([3])], FlashAttention())
    assert gpu.versions == {"fa2"}


def test_the_models_own_choice_of_kernel_stands(card):
    def with_math(query, key, value, mask):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value)

    gpu = card("fa2")
    assert "the model has switched fused kernels off" in compared(stack(with_math), text_batches(1)).text
    assert not gpu.calls


def test_a_second_derivative_is_refused_not_dropped(card):
    def penalty(task, batch):
        [gradient] = torch.autograd.grad(task.net(batch[0]).mean(), task.net.embedding.weight, create_graph=True)
        return gradient.square().sum()

    card("fa2")
    with pytest.raises(RuntimeError, match=r"create_graph=True.*SDPBackend.MATH"):
        fit(stack(step=penalty), text_batches(1), FlashAttention())


def test_only_releases_that_register_operators_are_traced():
    torch.library.define("some_flash_attn::_flash_attn_forward", "(Tensor q) -> Tensor")
    assert kernels._has_operators("some_flash_attn")
    assert not kernels._has_operators("another_flash_attn")
