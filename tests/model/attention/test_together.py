"""With the other techniques, under checkpointing and the compiler, and what is left afterwards."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lit_efficient import ChunkedLoss, FlashAttention, MicroBatching
from lit_efficient.core.errors import SettingsError
from tests.support.attention import (
    BF16,
    compared,
    decoder,
    fit_and_read,
    masked,
    padded_stack,
    runs_fused,
    stack,
    three_axes,
)
from tests.support.models import encoded, gpt, text_batch, text_batches
from tests.support.training import EXACT, assert_same_gradients, error, fit


def with_dropout(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, 0.3)


@pytest.mark.parametrize("versions", [[], ["fa2"]], ids=["sdpa", "fa2"])
@pytest.mark.parametrize(
    ("others", "options"),
    [
        (lambda: [], {}),
        (lambda: [MicroBatching(size=3)], {}),
        (lambda: [ChunkedLoss()], {}),
        (lambda: [ChunkedLoss(), MicroBatching(size=3)], {}),
        (lambda: [], {"strategy": "efficient"}),
    ],
    ids=["alone", "pieces", "loss", "both", "strategy"],
)
def test_same_gradients(card, everything_is_long, versions, others, options):
    gpu = card(*versions, capability=(9, 0) if versions else None)
    found = compared(decoder(), [encoded(seed=0), encoded(seed=1, left=True)], *others(), **options)
    assert gpu.versions == set(versions)
    assert ("flash-attn 2" if versions else "SDPA flash") in found.text
    assert versions or "sequence by sequence with no full mask" in found.text or "one packed row" in found.text
    assert not found.no_effect


def test_any_order_in_the_list(card):
    gpu, module = card("fa2"), padded_stack()
    found = fit(module, text_batches(), MicroBatching(size=3), ChunkedLoss(), FlashAttention())
    assert_same_gradients(found, fit(module, text_batches()))
    assert gpu.calls


def test_trials_neither_raise_nor_mislead(card):
    card("fa2", exact=False)
    options = {"backend": "fa2", "precision": "bf16-mixed", "tolerance": BF16}
    found = compared(stack(), text_batches(), MicroBatching(size=3), **options)
    assert len(found.micro_batches[0]) > 1
    assert "flash-attn 2" in found.text
    assert "SDPA" not in found.text


def test_trials_switch_the_kernels_dropout_off(card):
    gpu = card("fa2")
    found = fit(padded_stack(with_dropout), text_batches(), FlashAttention(), MicroBatching(size=3))
    assert len(found.micro_batches[0]) > 1
    assert not found.messages
    assert (gpu.calls[0].dropout, gpu.calls[-1].dropout) == (0, 0.3)


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_resuming_and_strict_loading(card, tmp_path, first, second):
    gpu, module, path = card("fa2"), gpt(), tmp_path / "last.ckpt"
    fit(module, text_batches(), *[FlashAttention()] * first).trainer.save_checkpoint(path)
    copy.deepcopy(module).load_state_dict(torch.load(path)["state_dict"], strict=True)
    assert b"lit_efficient" not in path.read_bytes()
    resumed = fit(module, text_batches(), *[FlashAttention()] * second, ckpt_path=path, max_epochs=2)
    assert error(resumed.weights, fit(module, text_batches(), max_epochs=2).weights) < EXACT
    assert len(gpu.calls) == 2 * (first + second)


def test_copies_made_during_the_run_use_their_own_weights():
    class Copies(Callback):
        def on_train_start(self, trainer, module):
            self.expected = module.net(tokens).detach()
            self.pickled = pickle.dumps(module.net)
            self.copy = copy.deepcopy(module.net)

    tokens, copies = text_batch()[0], Copies()
    found = fit(gpt(), text_batches(), FlashAttention(), copies)
    assert b"lit_efficient" not in copies.pickled
    for net in (copies.copy, pickle.loads(copies.pickled)):
        torch.testing.assert_close(net(tokens), copies.expected)
    assert not torch.allclose(found.module.net(tokens), copies.expected)
    assert not any("forward" in vars(layer) for layer in found.module.modules())
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


class MultiheadBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)

    def forward(self, hidden, mask=None):
        return self.layer(hidden)


class CallsSdpa(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.parametrize(
    ("export", "layer"),
    [
        (lambda net, x: torch.jit.script(net), torch.nn.Identity),
        (lambda net, x: torch.jit.trace(net, x, check_trace=False), MultiheadBlock),
        (lambda net, x: torch.export.export(net, (x,)).module(), MultiheadBlock),
    ],
    ids=["script", "trace", "export"],
)
def test_a_model_can_be_exported_during_the_run(card, export, layer):
    class Exports(Callback):
        def on_train_end(self, trainer, module):
            self.exported = export(module.extra, x)

    gpu, module, x, exports = card("fa2"), stack(), torch.randn(3, 2, 16), Exports()
    module.extra = torch.nn.Sequential(layer(), CallsSdpa())
    fit(module, text_batches(1), FlashAttention(), exports)
    torch.testing.assert_close(exports.exported(x), module.extra(x))
    assert len(gpu.calls) == 2


def keeps_products(context, operator, *args, **kwargs):
    is_dear = "mm" in operator.__name__ or "attention" in operator.__name__
    return CheckpointPolicy.MUST_SAVE if is_dear else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "plain": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "selective": partial(
        checkpoint, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, keeps_products)
    ),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("versions", [[], ["fa2"]], ids=["sdpa", "fa2"])
def test_a_recomputed_block_takes_the_same_way(card, everything_is_long, kind, versions):
    gpu = card(*versions, capability=(9, 0) if versions else None)
    # The double's dropout differs from SDPA's, so another way in backward would show in the gradients.
    module = padded_stack(with_dropout if versions else masked)
    expected = fit(module, text_batches(), FlashAttention())
    module.net.call_block = CHECKPOINTS[kind]
    with ThreadPoolExecutor(1) as thread:
        module.backward = lambda loss: thread.submit(loss.backward).result()
        found = fit_and_read(module, text_batches(), FlashAttention())
    assert_same_gradients(found, expected)
    assert len(gpu.calls) == 12 * len(versions)
    assert "variable-length" in found.text or "sequence by sequence" in found.text


class CompilesBlocks(Callback):
    def __init__(self, backend="eager", **options):
        torch.compiler.reset()
        self.counter, self.options = CompileCounterWithBackend(backend), options

    def on_fit_start(self, trainer, module):
        for block in module.net.blocks:
            block.compile(backend=self.counter, fullgraph=True, **self.options)


def twenty_shapes():
    return [text_batch([length, 3, 2][: 2 + length % 2], seed=length) for length in range(5, 25)]


def multihead_stack():
    module = stack()
    module.net.blocks = torch.nn.ModuleList([MultiheadBlock(), MultiheadBlock()])
    return module


@pytest.mark.parametrize(
    ("model", "dynamic", "kernel"),
    [
        (stack, None, "flash-attn 3"),
        (stack, True, "flash-attn 3"),
        (multihead_stack, True, "flash-attn 3"),
        (padded_stack, True, "SDPA flash, with the mask; masks are not read in compiled code"),
    ],
)
def test_compiled_blocks(card, model, dynamic, kernel):
    gpu, compiles = card("fa3", "fa4"), CompilesBlocks(dynamic=dynamic)
    found = compared(model(), twenty_shapes(), compiles)
    assert 1 <= compiles.counter.frame_count <= 4
    assert kernel in found.text
    assert gpu.compiled_calls == ["fa3"] * (40 if kernel == "flash-attn 3" else 0)


def test_a_compiled_call_is_repaired_too():
    compiles = CompilesBlocks(dynamic=True)
    assert "SDPA flash" in compared(stack(three_axes), twenty_shapes(), compiles).text
    assert 1 <= compiles.counter.frame_count <= 4
    assert runs_fused(lambda: fit(stack(three_axes), text_batches(1), FlashAttention(), compiles))


def test_checkpointing_inside_compiled_code(card):
    class Checkpointed(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, hidden, mask):
            return checkpoint(self.block, hidden, mask, use_reentrant=False)

    gpu, module, compiles = card("fa2"), stack(), CompilesBlocks("aot_eager")
    module.net.blocks = torch.nn.ModuleList(map(Checkpointed, module.net.blocks))
    compared(module, text_batches(), compiles)
    assert compiles.counter.frame_count == 1
    assert len(gpu.compiled_calls) == 8


def test_a_second_run_reuses_the_graphs_and_still_reports():
    module, compiles = stack(), CompilesBlocks()
    for _ in range(2):
        found = fit_and_read(module, text_batches(), FlashAttention(), compiles)
        assert "SDPA flash" in found.text
        assert not found.no_effect
    assert compiles.counter.frame_count == 1


def test_version_4_is_refused_in_compiled_code(card):
    card("fa4")
    with pytest.raises(SettingsError, match="flash-attn 4 cannot run in compiled code"):
        fit(stack(), text_batches(), FlashAttention(backend="fa4"), CompilesBlocks())
