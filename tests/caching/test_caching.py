"""Layers in slices of rows give the plain run for any step, in less memory."""

import copy
import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from lit_efficient import (
    ActivationCheckpointing,
    ChunkedLoss,
    Compile,
    EfficientStrategy,
    FlashAttention,
    GradientCaching,
    LoRA,
    MicroBatching,
    MixtureOfExperts,
    SequencePacking,
)
from lit_efficient.core.errors import DeferredError, SettingsError
from tests.fitting.test_unusual_steps import negatives
from tests.packing.families import FAMILIES, batches_for, family
from tests.support.memory import MIB, peak_of_fit
from tests.support.meters import matmul_flops
from tests.support.models import (
    class_loss,
    encoded,
    gpt,
    own_loss,
    text_batches,
    token_loss,
    transformer,
    transformer_batch,
)
from tests.support.positions import Positions
from tests.support.same_run import Wide, assert_fits_exactly, same_run, same_split_run, tables, wide
from tests.support.training import Task, assert_same_gradients, fit


def cached(module, batches, *callbacks, size=3, targets=None, tolerance=1e-5, **options):
    found = fit(module, batches, GradientCaching(size=size, targets=targets), *callbacks, **options)
    plain = fit(module, batches, *(each for each in callbacks if isinstance(each, LoRA)), **options)
    assert_same_gradients(found, plain, tolerance)
    torch.testing.assert_close(
        found.module.state_dict(), plain.module.state_dict(), rtol=10 * tolerance, atol=tolerance
    )
    assert found.logged == [pytest.approx(row, rel=10 * tolerance) for row in plain.logged]
    assert not any("forward" in vars(layer) for layer in found.module.modules())
    return found


def sliced_layers(caplog):
    return re.findall(r"  (\S*[^\s:]) +\d+ rows in slices", caplog.text)


def bert(layers=2, dropout=0.0):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": layers, "num_attention_heads": 2}
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return hf.BertModel(hf.BertConfig(vocab_size=300, max_position_embeddings=128, **sizes, **drops), False)


def pairs(task, batch):
    query, passage = (task.net(**side).last_hidden_state[:, 0] for side in batch)
    return F.cross_entropy(query @ passage.T / 8, torch.arange(len(query), device=query.device))


def padded_pairs(count=2):
    sides = ([4, 2, 9, 7, 3, 3, 11, 5], [5, 23, 9, 3, 17, 12, 24, 6])
    return [
        [{k: v for k, v in encoded(each, seed).items() if k != "labels"} for each in sides] for seed in range(count)
    ]


def test_in_batch_negatives_on_256_pairs_fit_45_mib_from_the_one_line():
    generator = torch.Generator().manual_seed(0)
    batch = [{"input_ids": torch.randint(1, 300, (256, width), generator=generator)} for width in (16, 128)]
    module = Task(bert(4), pairs, partial(torch.optim.AdamW, lr=1e-7))
    assert_fits_exactly(module, [batch] * 2, 45 * MIB)


def test_one_encoder_called_twice_with_packed_blocks(accelerator):
    positions = Positions()
    cached(Task(bert(), pairs), padded_pairs(), SequencePacking(), positions, accelerator=accelerator)
    assert (positions.calls, positions.most()) == (1, 44 + 99)


def test_it_takes_an_eighth_of_the_rows_unless_told_and_saves_memory(caplog):
    assert peak_of_fit(wide(), tables(), GradientCaching()) < 0.3 * peak_of_fit(wide(), tables())
    assert "256 rows in slices of 32, recomputed" in caplog.text


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("roberta", "electra", "phi3", "qwen3")])
def test_it_goes_inward_past_a_models_own_loss(name, caplog):
    cached(family(name), batches_for(name, 1))
    assert "rows in slices" in caplog.text
    assert re.search("net +whole, as it returns a value of the whole batch", caplog.text)


def test_a_router_loss_stays_the_whole_batchs(caplog):
    cached(family("mixtral", output_router_logits=True, router_aux_loss_coef=1.0), batches_for("mixtral"))
    assert sliced_layers(caplog) == ["net.model"]


def test_our_experts_keep_the_whole_batchs_balancing_loss(caplog):
    module, experts, batches = gpt(), MixtureOfExperts(experts=3, aux_weight=1.0), text_batches()
    plain = fit(module, batches, experts)
    assert_same_gradients(fit(module, batches, experts, GradientCaching(size=3)), plain)
    failures = [torch.OutOfMemoryError()]

    def fails_once(task, batch):
        if task.global_step and failures:
            raise failures.pop()
        return token_loss(task, batch)

    module.step = fails_once
    assert_same_gradients(fit(module, batches, experts, MicroBatching(trim_padding=False)), plain)
    assert "cannot be split exactly: the balancing loss" in caplog.text


@pytest.mark.parametrize(
    "others",
    [
        lambda: [ActivationCheckpointing(policy="full")],
        lambda: [ActivationCheckpointing(), ChunkedLoss(), FlashAttention(), SequencePacking()],
        lambda: [Compile(backend="aot_eager")],
        lambda: [LoRA()],
    ],
    ids=["checkpointing", "all exact ones", "compiled", "LoRA"],
)
def test_with_other_techniques(others, caplog):
    record = cached(family("llama with a cache"), batches_for("llama"), *others())
    assert sliced_layers(caplog) == ["net.model"]
    assert not record.no_effect


def test_a_model_that_checkpoints_itself_with_packed_blocks():
    module = Task(bert(), pairs)
    module.net.gradient_checkpointing_enable({"use_reentrant": False})
    assert not cached(module, padded_pairs(), SequencePacking()).no_effect


def test_two_towers_and_a_frozen_teacher(caplog):
    def step(task, batch):
        scores = task.net(batch[0]) @ task.other(batch[0]).T
        return F.cross_entropy(scores, (task.teacher(batch[0]) @ batch[0][:, :4].T).softmax(1))

    cached(wide(step, other=wide().net, teacher=wide().net.requires_grad_(False)), tables(2, 12))
    assert re.search(r"2 × Sequential +12 rows in slices of 3, recomputed", caplog.text)
    assert re.search(r"teacher +12 rows in slices of 3 *\n", caplog.text)


def test_recomputation_draws_the_masks_of_its_forward():
    def by_hand(task, batch):
        return F.cross_entropy(torch.cat([task.net(rows) for rows in batch[0].split(4)]), batch[1])

    module = wide(middle=nn.Dropout)
    found = fit(module, tables(2, 12), GradientCaching(size=4))
    module.step = by_hand
    assert_same_gradients(found, fit(module, tables(2, 12)))
    assert not found.no_effect


def test_under_autocast(accelerator):
    options = {"precision": "bf16-mixed", "accelerator": accelerator, "tolerance": 0.03}
    assert not cached(Task(bert(), pairs), padded_pairs(), **options).no_effect


def test_it_goes_inward_past_batch_norm_only_while_that_trains(caplog):
    module = wide(negatives)
    module.net.insert(2, nn.BatchNorm1d(16))
    assert cached(module, tables(3, 12), tolerance=1e-4).module.net[2].num_batches_tracked == 2 * 3
    assert re.search(r"net +whole, as BatchNorm", caplog.text)
    assert re.search(r"2 × Wide in net +12 rows in slices", caplog.text)
    caplog.clear()
    module.net[2].eval()
    cached(module, tables(3, 12))
    assert sliced_layers(caplog) == ["net"]


class Injects(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, penalty):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.tensor(1e-3)


class Odd(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.calls, self.kept = run, 0, []

    def forward(self, x):
        return self.run(self, x)


def counts(layer, x):
    layer.calls += 1
    return x * layer.calls


MIXERS = {
    "a mean over rows": lambda layer, x: x - 0.1 * x.mean(0),
    "a mean in backward only": lambda layer, x: x - x.mean(0) + x.mean(0).detach(),
    "the number of rows": lambda layer, x: x / len(x),
    "a row's place": lambda layer, x: x + torch.arange(len(x))[:, None],
    "a gradient of its own": lambda layer, x: Injects.apply(x, x.square().mean()),
    "a maximum that no checked row has": lambda layer, x: x / x.abs().max().clamp(min=50),
    "a counter": counts,
    "a list": lambda layer, x: layer.kept.append(1) or x,
    "a shuffle": lambda layer, x: x + 0 * x[torch.randperm(len(x))],
    "a branch on a row that no check has": lambda layer, x: x / 2 if x.abs().max() > 50 else x,
    "a failure on some rows": lambda layer, x: x[: len(x) * (len(x) > 3 or float(x.detach().abs().max()) < 50)],
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_layer_that_mixes_rows_or_keeps_state_is_passed_over(name, caplog):
    module, batches = wide(), tables(2, 12)
    module.net.insert(2, Odd(MIXERS[name]))
    for batch in batches:
        batch[0][3] *= 500
    found, plain = cached(module, batches, tolerance=1e-4), fit(module, batches)
    assert (found.module.net[2].calls, found.module.net[2].kept) == (
        plain.module.net[2].calls,
        plain.module.net[2].kept,
    )
    assert re.search(r"2 × Wide in net +12 rows in slices", caplog.text)


def test_a_hook_inside_sees_the_whole_batch_once():
    module, seen = wide(), []
    module.net[1].up.register_forward_hook(lambda layer, args, output: seen.append(len(output)))
    assert not fit(module, tables(2, 12), GradientCaching(size=3)).no_effect
    assert seen == [12, 12]


def test_rows_that_come_second_and_sizes_that_equal_their_number(caplog):
    def step(task, batch):
        mask = nn.Transformer.generate_square_subsequent_mask(len(batch))
        return task.net(batch, mask, is_causal=True).sin().mean(1).square().mean()

    for is_batch_first in (True, False):
        layer = nn.TransformerEncoderLayer(8, 2, 64, 0.0, batch_first=is_batch_first)
        cached(Task(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), step), [torch.randn(6, 6, 8)] * 2)
    assert sliced_layers(caplog) == ["net", "net"]


@pytest.mark.parametrize("asked", [{"use_cache": True}, {}], ids=["asked for", "not asked for"])
def test_a_step_that_reads_its_cache_gets_it_or_learns_how(asked):
    def step(task, batch):
        prefix = task.net.model(input_ids=batch["input_ids"][:, :3], **asked)
        rest = task.net(input_ids=batch["input_ids"][:, 3:], past_key_values=prefix.past_key_values)
        return rest.logits.square().mean()

    with nullcontext() if asked else pytest.raises(DeferredError, match="`use_cache=True`"):
        cached(family("llama with a cache", step), batches_for("llama"))


def test_slices_that_fit_are_kept():
    flops = []
    for limit in (1.2, 2.0, 2.9):
        strategy = partial(EfficientStrategy, memory_limit=f"{limit}MiB", exclude="ActivationCheckpointing")
        assert peak_of_fit(wide(), tables(), GradientCaching(), strategy=strategy()) <= limit * MIB
        flops.append(matmul_flops(partial(fit, wide(), tables(), GradientCaching(), strategy=strategy())))
    assert flops[0] > flops[1] > flops[2]


def test_under_manual_optimization():
    class ByHand(Task):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(negatives(self, batch))
            self.optimizers().step()

    assert not cached(ByHand(wide().net, None, automatic_optimization=False), tables(2, 12)).no_effect


def test_targets_by_name(caplog):
    cached(wide(), tables(2, 12), targets=Wide.__name__)
    assert re.search(r"2 × Wide in net +12 rows in slices", caplog.text)


def test_a_model_with_nothing_to_recompute_says_so():
    assert "no layer" in fit(Task(nn.Linear(6, 4), class_loss), tables(), GradientCaching()).no_effect[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"size": 0}, "at least 1"), ({"size": "big"}, "'auto'"), ({"targets": "Wid"}, "Did you mean 'Wide'")],
)
def test_bad_settings_name_the_fix(options, message):
    with pytest.raises(SettingsError, match=message):
        fit(wide(), tables(), GradientCaching(**options))


def llava():
    vision = hf.CLIPVisionConfig(
        hidden_size=16, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    text = hf.LlamaConfig(
        vocab_size=100,
        hidden_size=16,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
    )
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=99, image_seq_length=4)
    return Task(hf.LlavaForConditionalGeneration(config), own_loss)


def with_images(counts, seed):
    batch = encoded([24] * len(counts), seed)
    for row, count in enumerate(counts):
        batch["input_ids"][row, 1 : 1 + 4 * count], batch["labels"][row, 1 : 1 + 4 * count] = 99, -100
    return batch | {"pixel_values": torch.randn(sum(counts), 3, 8, 8, generator=torch.Generator().manual_seed(seed))}


@pytest.mark.parametrize(
    "counts",
    [[[1] * 12, [2, *[1] * 10, 0]], [[1] * 12, [*[1] * 11, 0]], [[1, 2] * 6, [2, 2, 1] * 4]],
    ids=["two and none", "a row without", "one or two"],
)
def test_images_stay_with_their_rows_under_a_limit(counts):
    module, batches = llava(), [with_images(each, seed) for seed, each in enumerate(counts)]
    assert_fits_exactly(module, batches, int(0.6 * peak_of_fit(module, batches)))


def at_half_its_peak(module, batches, caplog, **options):
    limit = peak_of_fit(module, batches, **options) // 2
    record = same_run(module, batches, limit=limit, **options)
    assert peak_of_fit(module, batches, strategy=EfficientStrategy(memory_limit=limit), **options) <= limit
    return record


def test_question_answering(caplog):
    module = Task(hf.BertForQuestionAnswering(bert().config), own_loss)
    batch = encoded([120, 100, 128, 90] * 2)
    del batch["labels"]
    batch |= {"start_positions": torch.arange(8) * 11, "end_positions": torch.arange(8) * 11 + 3}
    assert at_half_its_peak(module, [batch] * 2, caplog).calls == 2


def test_a_small_router_loss_cannot_hide_behind_the_other_gradients(caplog):
    module = family("mixtral", output_router_logits=True, router_aux_loss_coef=1e-4, intermediate_size=128)
    batches = batches_for("mixtral", lengths=[100] * 16)
    found = at_half_its_peak(module, batches, caplog)
    assert [len(each) for each in found.micro_batches] == [1, 1]


def test_preference_pairs_that_the_step_pads_to_one_length(caplog):
    def step(task, batch):
        width = max(side.shape[1] for side in batch)
        tokens = torch.cat([F.pad(side, (0, width - side.shape[1])) for side in batch])
        scores = task.net(tokens).logits.log_softmax(-1).gather(2, tokens[..., None]).squeeze(2)
        chosen, rejected = (scores * tokens.ne(0)).mean(1).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    widths = [(20, 24), (90, 12), (16, 100), (60, 60)]
    batches = [[encoded([width] * 8, seed)["input_ids"] for seed, width in enumerate(each)] for each in widths]
    at_half_its_peak(family("llama", step), batches, caplog)


def test_rotary_positions_that_change_past_a_length(caplog):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    module = family("phi3", rope_parameters=rope, original_max_position_embeddings=32, max_position_embeddings=128)
    batches = [encoded([5, 23, 9, 3, 17, 12, 24, 6] * 2), encoded([5, 23, 9, 3, 17, 12, 64, 6] * 2)]
    same_run(module, batches, limit=None)
    at_half_its_peak(module, batches, caplog)


def test_generation_in_validation_fits_in_micro_batches():
    def evaluate(task, batch):
        task.log("loss", own_loss(task, batch), batch_size=len(batch["labels"]))
        tokens = task.net.generate(
            batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=3, min_new_tokens=3
        )
        task.texts.extend(map(str, tokens.tolist()))

    module = copy.deepcopy(wide(own_loss, evaluate=evaluate, texts=[]))
    module.net, batch = transformer("t5").net, transformer_batch("t5")
    larger = {name: part.repeat(16, 1) for name, part in batch.items()}
    found = same_split_run(module, [batch], limit="1.5MiB", validation=[larger])
    assert found.module.texts == fit(module, [batch], validation=[larger]).module.texts
