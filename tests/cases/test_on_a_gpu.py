"""On a GPU, and in 16 bits. Where the cost was time, these count what takes it: graphs, kernels, copies and calls."""

import re
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lit_efficient import Compile, EfficientStrategy, LoRA, SequencePacking
from lit_efficient.core import ambient
from tests.packing.families import batches_for, family
from tests.planner.planning import Clock, Slow, planned, setup_of
from tests.support.accelerator import ragged_lengths
from tests.support.models import class_loss, encoded, own_loss, table_batches, text_batch
from tests.support.stacks import Counting, decoder, image_batches, resnet
from tests.support.training import Evaluated, Notes, Task, assert_same_gradients, error, fit, loader_of, make_trainer

FP32, BF16 = ({"accelerator": "cuda", "precision": each} for each in ("32-true", "bf16-mixed"))
TOLERANCES = {"32-true": 1e-4, "bf16-mixed": 0.03}
FLASH = "aten::_flash_attention_forward"


def ragged(name, count=3):
    return [batches_for(name, 1, lengths=ragged_lengths(8, seed))[0] for seed in range(count)]


class Operators(Callback):
    """Those of the last batch. The profiler sees them without changing how they run, which a dispatch mode would."""

    def on_train_batch_start(self, *_):
        self._profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
        self._profiler.start()

    def on_train_batch_end(self, *_):
        self._profiler.stop()

    on_validation_batch_start, on_validation_batch_end = on_train_batch_start, on_train_batch_end

    def shapes(self, name):
        """Of the arguments of each call."""
        return [each.input_shapes for each in self._profiler.events() if each.name == name]

    def variable_length_calls(self):
        """Their queries, keys and values are (tokens, heads, size)."""
        return [each[:3] for each in self.shapes(FLASH) if len(each[0]) == 3]


def test_a_listed_compile_is_checked_in_backward_too():
    """Inductor's backward of this pooling is wrong in some releases."""
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.AvgPool2d(3, 2, ceil_mode=True)) for _ in range(2)]
    module = Task(nn.Sequential(nn.Sequential(*blocks), nn.Flatten(), nn.Linear(12, 4)), class_loss)
    assert_same_gradients(fit(module, image_batches(2), Compile()), fit(module, image_batches(2)))


class Cancels(nn.Linear):
    """In bf16 the sum loses most of the input's bits, unless a compiler keeps it in 32."""

    def forward(self, x):
        return super().forward((x + 32) - 32).tanh()


def test_compiled_code_may_be_far_from_eager_if_it_is_closer_to_32_bits():
    def in_32_bits(graph, inputs):
        return lambda *args: [each.bfloat16() for each in graph(*(each.float() for each in args))]

    blocks = nn.Sequential(*(Cancels(16, 16) for _ in range(2)))
    module, batches = Task(nn.Sequential(nn.Linear(6, 16), blocks, nn.Linear(16, 4)), class_loss), table_batches()[:1]
    (compiled,) = fit(module, batches, Compile(backend=in_32_bits, blocks="Cancels"), precision="bf16-true").gradients
    (eager,), (exact,) = (fit(module, batches, precision=each).gradients for each in ("bf16-true", "32-true"))
    assert error(compiled, exact) < 0.05 < error(compiled, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_lora_in_16_bits_is_packed_with_no_room_for_32(seed, caplog):
    module = family("llama", num_hidden_layers=16, hidden_size=128, intermediate_size=384, initializer_range=0.1)
    limit = int(0.9 * sum(each.nbytes for each in module.parameters())) + torch.cuda.memory_allocated()
    strategy = EfficientStrategy(memory_limit=limit, exclude="Offloading")
    batches = [encoded(ragged_lengths(4, seed, 24), seed)]
    fit(module, batches, LoRA(), strategy=strategy, accelerator="cuda", precision="bf16-true")
    assert re.search(r"SequencePacking: \d+% of the positions computed", caplog.text)
    assert "runs padded" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "place", "mode"),
    [("bert", BF16, None), ("bert", FP32, None), ("bert", BF16, "reduce-overhead"), ("llama", FP32, None)],
    ids=["dropout", "dropout in fp32", "dropout in CUDA graphs", "fp32"],
)
def test_a_block_is_one_graph_with_attention_dropout_or_in_32_bits(name, place, mode, caplog):
    """Packed rows draw other masks than padded ones, so with dropout the eager run is packed too."""
    drops = name == "bert"
    module, batches = family(name, **{"attention_probs_dropout_prob": 0.1} if drops else {}), ragged(name)
    record = fit(module, batches, SequencePacking(), Compile(mode=mode), **place)
    assert "Compile: 1 graph, 0 breaks" in caplog.text
    assert "without CUDA graphs" not in caplog.text
    eager = fit(module, batches, *[SequencePacking()] * drops, **place)
    assert_same_gradients(record, eager, TOLERANCES[place["precision"]])


@pytest.mark.gpu
@pytest.mark.parametrize("others", [[], [Compile(backend="aot_eager")]], ids=["eager", "compiled"])
def test_grouped_heads_are_not_repeated_in_memory(others):
    module, batches = family("llama"), ragged("llama")
    record = fit(module, batches, SequencePacking(), *others, seen := Operators(), **BF16)
    assert [[shape[1] for shape in call] for call in seen.variable_length_calls()] == [[4, 2, 2]] * 2
    # Either way of repeating them copies a tensor that has an axis for the group.
    assert not [shape for shape, *_ in seen.shapes("aten::clone") if len(shape) == 5]
    assert not seen.shapes("aten::repeat_interleave")
    assert_same_gradients(record, fit(module, batches, **BF16), 0.03)


def test_fillers_for_cuda_graphs_are_under_seven_percent_of_the_work(monkeypatch):
    def backend(graph, inputs):
        def run(*args):
            computed.append(next(each.shape[1] for each in args if getattr(each, "ndim", 0) == 3))
            return graph(*args)

        return run

    monkeypatch.setattr("lit_efficient.compat.private.compiler_backend", lambda name, mode: backend)
    rows, computed = [ragged_lengths(16, seed, 80) for seed in range(40)], Notes()
    fit(decoder(), list(map(text_batch, rows)), SequencePacking(), Compile(mode="reduce-overhead"))
    sizes = computed[-2 * len(rows) :: 2]  # without the check, and of one of the two blocks
    assert len(sizes) == len(rows)
    assert len(set(sizes)) <= 8
    assert 0 < 1 - sum(map(sum, rows)) / sum(sizes) < 0.07


@pytest.mark.gpu
@pytest.mark.parametrize("graphs_gain", [True, False])
def test_a_long_run_tries_compiling_and_cuda_graphs_by_itself(graphs_gain, monkeypatch):
    def seconds(task, batch):
        orders.append(order[-1])
        return 4 if not ambient.graphs else 2 if not ambient.graphs[-1].are_captured else 1 if graphs_gain else 3

    order, orders = Notes(["newest"]), Notes()
    for name in ("plan", "speed_up"):
        monkeypatch.setattr(f"lit_efficient.planner.{name}.time", Clock)
    monkeypatch.setattr("lit_efficient.compat.private.compiler_backend", lambda name, mode: Counting())
    monkeypatch.setattr(
        "lit_efficient.compat.private.try_newest_graph_first",
        lambda is_on: order.append("newest" if is_on else "oldest"),
    )
    module, batches = family("llama", Slow(seconds, own_loss)), ragged("llama", 1) * 70
    module.make_optimizer = partial(torch.optim.SGD, lr=0.0)  # so that rounding does not add up over the steps
    record = planned(module, batches, steps=20_000, **BF16)
    assert (setup_of(record).compiled, setup_of(record).graphs) == (True, graphs_gain)
    # Closing the loser gives torch its own order of graphs back, and the winner's recomputations need the other.
    assert (orders[-1], order[-1]) == ("oldest", "newest")
    (expected,) = fit(module, batches[:1], **BF16).gradients
    assert max(error(each, expected) for each in record.gradients) < 0.03


def test_a_resnets_buffers_are_not_cloned_in_each_step(accelerator):
    def small_clones(**options):
        fit(resnet(), image_batches(4), seen := Operators(), accelerator=accelerator, **options)
        return sum(len(shape) <= 1 for shape, *_ in seen.shapes("aten::clone"))

    assert small_clones(strategy="efficient") <= small_clones() + 2 < len(list(resnet().buffers()))


@pytest.mark.gpu
def test_ragged_validation_leaves_sdpa_no_chance_to_choose_cudnn():
    """cuDNN would make a plan for each new shape."""
    module = Evaluated(
        family("bert").net, own_loss, evaluate=lambda task, batch: task.log("loss", own_loss(task, batch))
    )
    seen = Operators()
    found, expected = (
        make_trainer(*callbacks, strategy=strategy, **BF16).validate(module, loader_of(ragged("bert")), verbose=False)
        for strategy, callbacks in (("efficient", [seen]), ("auto", []))
    )
    assert len(seen.variable_length_calls()) == 2
    assert not seen.shapes("aten::scaled_dot_product_attention")
    assert found == [pytest.approx(each, rel=0.01) for each in expected]


@pytest.mark.gpu
@pytest.mark.parametrize("place", [FP32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("name", "fused"), [("llama", 5), ("gemma2", 0)])
def test_rms_norms_are_fused_where_they_are_torchs(name, fused, place):
    """Gemma's norms multiply by one more than their weight."""
    module, batches = family(name), ragged(name)
    for weight in (each for each in module.parameters() if each.ndim == 1):
        nn.init.uniform_(weight, 0.5, 1.5)
    record = fit(module, batches, seen := Operators(), strategy="efficient", **place)
    assert len(seen.shapes("aten::rms_norm")) == fused
    assert_same_gradients(record, fit(module, batches, **place), TOLERANCES[place["precision"]])
