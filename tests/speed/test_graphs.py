"""Packed blocks compile to one graph with no break, at few shapes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_efficient import (
    ActivationCheckpointing,
    ChunkedLoss,
    Compile,
    FlashAttention,
    LoRA,
    MicroBatching,
    MixtureOfExperts,
    SequencePacking,
)
from lit_efficient.core.ambient import Shapes
from lit_efficient.techniques.packing.for_graphs import Sizes
from tests.packing.families import batches_for, family
from tests.support.accelerator import ragged_lengths
from tests.support.models import gpt, text_batch
from tests.support.stacks import Counting, decoder
from tests.support.training import assert_same_gradients, fit

THE_CHECK = 1
"""The run of a graph in which its kind of block is compared with the eager one."""


def ragged(name, count):
    lengths = [ragged_lengths(8, seed, 24 + 9 * (seed * 7 % 5)) for seed in range(count)]
    return [batches_for(name, 1, lengths=each)[0] if name else text_batch(each) for each in lengths]


def test_sixty_ragged_batches_take_at_most_four_graphs_and_one_call_a_block():
    module, batches, backend = family("llama with a cache"), ragged("llama", 60), Counting()
    record = fit(module, batches, SequencePacking(), Compile(backend=backend, dynamic=False))
    assert_same_gradients(record, fit(module, batches))
    assert len({int(batch["attention_mask"].sum()) for batch in batches}) > 40
    assert len(backend.graphs) <= 4
    assert backend.runs == THE_CHECK + 2 * 60


@pytest.mark.parametrize("name", ["mistral", "bert", "torch's layers", "hand-written"])
def test_other_blocks_take_one_graph_of_free_sizes(name):
    build = {"torch's layers": gpt, "hand-written": decoder}.get(name)
    module, batches, backend = build() if build else family(name), ragged(None if build else name, 4), Counting()
    assert_same_gradients(fit(module, batches, SequencePacking(), Compile(backend=backend)), fit(module, batches))
    assert (len(backend.graphs), backend.runs) == (1, THE_CHECK + 4 * (1 if build is gpt else 2))


@pytest.mark.parametrize("changes_the_model", [LoRA, MixtureOfExperts])
def test_no_other_technique_breaks_the_graph_or_is_switched_off(changes_the_model, caplog):
    module, batches = family("llama"), ragged("llama", 1) * 2
    exact = [SequencePacking(), ChunkedLoss(), FlashAttention(), ActivationCheckpointing()]
    record = fit(module, batches, changes_the_model(), *exact, Compile(backend="aot_eager", dynamic=False))
    plain = fit(module, batches, changes_the_model())
    assert_same_gradients(record, plain)
    assert record.logged == [pytest.approx(row, rel=1e-4) for row in plain.logged]
    # Under LoRA the first block's input needs no gradient, which is another graph.
    assert f"aot_eager: {'2 graphs' if changes_the_model is LoRA else '1 graph'}, 0 breaks" in caplog.text
    assert not record.no_effect


def test_inductor(accelerator, caplog):
    module, batches = decoder(), ragged(None, 1) * 3
    options = {"accelerator": accelerator, "precision": "32-true" if accelerator == "cpu" else "bf16-mixed"}
    record = fit(module, batches, SequencePacking(), Compile(dynamic=False), **options)
    assert_same_gradients(record, fit(module, batches, **options), 1e-5 if accelerator == "cpu" else 0.03)
    assert "inductor: 1 graph, 0 breaks" in caplog.text


def test_a_block_that_starts_to_drop_attention_goes_on_with_breaks(caplog):
    def step(task, batch):
        task.net.model.layers[1].self_attn.attention_dropout = 1e-9 * task.global_step
        return task.net(**batch).loss

    module, batches = family("llama", step), ragged("llama", 1) * 3
    record = fit(module, batches, SequencePacking(), Compile(backend="eager", dynamic=False))
    assert_same_gradients(record, fit(module, batches))
    assert "runs padded" not in caplog.text


@settings(max_examples=200)
@given(st.integers(20, 5000), st.lists(st.floats(1, 3), min_size=1, max_size=60), st.booleans())
def test_sizes_hold_their_tokens_and_are_few_or_under_a_limit_tight(least, factors, has_limit):
    sizes, counts = Sizes(has_limit=has_limit), [int(least * each) for each in factors]
    chosen = [sizes.rounded(count, Shapes.COMPILED) for count in counts]
    assert all(count <= size for count, size in zip(counts, chosen, strict=True))
    if has_limit:
        assert all(size <= 1.25 * count + 8 for count, size in zip(counts, chosen, strict=True))
    else:
        assert len(set(chosen)) <= 4


OTHERS = {
    "alone": ([], 1),
    "accumulation": ([], 2),
    "micro-batches": ([MicroBatching(size=4)], 1),
    "checkpointing": ([SequencePacking(), ActivationCheckpointing()], 1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("others", OTHERS)
@pytest.mark.parametrize("way", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}], ids=str)
def test_cuda_graphs_are_replayed(way, others, monkeypatch, caplog):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph)))
    callbacks, accumulate = OTHERS[others]
    module, batches = decoder(), ragged(None, 2) * 6
    options = {"accelerator": "cuda", "precision": "bf16-mixed", "accumulate_grad_batches": accumulate}
    assert_same_gradients(
        fit(module, batches, Compile(**way), *callbacks, **options), fit(module, batches, **options), 0.03
    )
    assert len(replays) >= 12
    assert "without CUDA graphs" not in caplog.text


class Replays(Counting):
    """Like CUDA graphs, it writes each result and gradient over the last one's. It may fail, as a capture can."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.fails_at, self.memory = fails_at, {}

    def __call__(self, graph, inputs):
        run = super().__call__(graph, inputs)

        def in_old_memory(key, tensor):
            return self.memory.setdefault(key, torch.empty_like(tensor)).data.copy_(tensor)

        class Replayed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, key, tensor):
                ctx.key = key
                return in_old_memory(key, tensor)

            @staticmethod
            def backward(ctx, gradient):
                return None, in_old_memory((ctx.key, "gradient"), gradient)

        def replay(*args):
            if self.runs == self.fails_at:
                self.runs += 1
                raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
            block = next(id(each) for each in args if isinstance(each, torch.nn.Parameter))
            outputs = run(*(Replayed.apply((block, at), each) for at, each in enumerate(args)))
            return [Replayed.apply((block, "output", at), each) for at, each in enumerate(outputs)]

        return replay


@pytest.mark.parametrize("fails_at", [None, 5])
def test_nothing_that_outlives_a_step_lies_in_a_graphs_memory(fails_at, monkeypatch, caplog):
    def step(task, batch):
        hidden = task.net[:2](batch[0])
        task.kept.append(hidden.detach())
        return task.net[2](hidden).square().mean()

    monkeypatch.setattr(
        "lit_efficient.compat.private.compiler_backend",
        lambda backend, mode: replays if mode == "reduce-overhead" else Counting(),
    )
    module, batches, replays = (
        decoder(step=step, kept=[]),
        [text_batch([9] * 4, seed) for seed in range(4)],
        Replays(fails_at),
    )
    record = fit(module, batches, Compile(mode="reduce-overhead"), accumulate_grad_batches=2)
    plain = fit(module, batches, accumulate_grad_batches=2)
    assert_same_gradients(record, plain)
    torch.testing.assert_close(record.module.kept, plain.module.kept)
    assert replays.runs == (THE_CHECK + 8 if fails_at is None else 6)
    assert ("goes on without CUDA graphs" in caplog.text) == (fails_at is not None)
