"""What checkpointing saves and costs, its settings, and how it fits into a run."""

import copy
import gc
import io
import logging
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lit_efficient import ActivationCheckpointing
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.recomputation.callback import spread
from tests.support.meters import peak_bytes
from tests.support.models import (
    GPT,
    class_loss,
    encoded,
    mlp,
    table_batches,
    text_batch,
    text_batches,
    token_loss,
    transformer,
    transformer_batch,
)
from tests.support.stacks import (
    Residual,
    Stack,
    cache_of,
    checkpointed_by_hand,
    count_runs,
    decoder,
    image_batches,
    llama,
    resnet,
    stack,
)
from tests.support.training import Task, assert_same_gradients, fit

policies = pytest.mark.parametrize("policy", ["full", "selective"])

TWELVE_BLOCKS = {
    "llama with its cache": lambda: (llama(12, 32), encoded([256] * 4)),
    "hand-written": lambda: (decoder(12, 32), text_batch([256] * 4)),
    "nn.TransformerEncoder": lambda: (Task(GPT(width=32, layers=12, positions=256), token_loss), text_batch([256] * 4)),
}


def flops(work):
    # The profiler would also count the products that the selective policy skips.
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", TWELVE_BLOCKS)
def test_memory_and_work_of_each_policy(name):
    module, batch = TWELVE_BLOCKS[name]()
    plain, full, selective = (
        lambda: fit(module, [batch]),
        lambda: fit(module, [batch], ActivationCheckpointing(policy="full")),
        lambda: fit(module, [batch], ActivationCheckpointing(policy="selective")),
    )
    peak = peak_bytes(plain)
    assert peak_bytes(full) <= 0.3 * peak
    assert peak_bytes(selective) <= 0.75 * peak
    assert flops(plain) < flops(selective) < 0.95 * flops(full)


@policies
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "bert", "t5", "vit"])
def test_transformers_models_with_dropout_and_their_caches(name, policy, accelerator):
    module, batches = transformer(name, dropout=0.2), [transformer_batch(name, seed) for seed in range(2)]
    runs = count_runs([layer for layer in module.modules() if type(layer).__name__.endswith("Attention")])
    plain = fit(module, batches, accelerator=accelerator)
    plain_runs = list(runs)
    found = fit(module, batches, ActivationCheckpointing(policy=policy), accelerator=accelerator)
    assert_same_gradients(found, plain)
    assert all(total >= 3 * once for total, once in zip(runs, plain_runs, strict=True))


@policies
def test_batch_norm_and_dropout_are_those_of_the_plain_run(policy, accelerator):
    module = resnet()
    plain = fit(module, image_batches(3), accelerator=accelerator)
    found = fit(module, image_batches(3), ActivationCheckpointing(policy=policy), accelerator=accelerator)
    assert_same_gradients(found, plain, 1e-4)
    torch.testing.assert_close(found.module.state_dict(), plain.module.state_dict())
    assert found.module.net.layer1[0].bn1.num_batches_tracked == 3
    assert not found.no_effect


@policies
@pytest.mark.parametrize("frozen", ["0.", "1.0.", "1."])
def test_frozen_layers_stop_no_gradient(policy, frozen):
    module = decoder()
    for name, weight in module.net.named_parameters():
        weight.requires_grad_(not name.startswith(("0.", frozen)))
    found = fit(module, text_batches(), ActivationCheckpointing(policy=policy))
    assert_same_gradients(found, fit(module, text_batches()))
    assert any("frozen" in message for message in found.no_effect) == (frozen == "1.")


@policies
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(policy, precision, accelerator):
    module, options = decoder(dropout=0.2), {"precision": precision, "accelerator": accelerator}
    found = fit(module, text_batches(), ActivationCheckpointing(policy=policy), **options)
    assert_same_gradients(found, fit(module, text_batches(), **options), 1e-5 if accelerator == "cpu" else 2e-2)
    assert not found.no_effect


@pytest.mark.parametrize("reentrant", [True, False])
def test_it_replaces_the_checkpointing_of_transformers(reentrant):
    module, batches = llama(3), [encoded(seed=seed) for seed in range(2)]
    plain = fit(module, batches)
    module.net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = count_runs([module.net.model.layers[1].mlp])
    found = fit(module, batches, ActivationCheckpointing())
    assert_same_gradients(found, plain)
    assert runs == [4]
    assert not found.no_effect
    assert found.module.net.model.layers[1]._gradient_checkpointing_func.keywords == {"use_reentrant": reentrant}


@pytest.mark.parametrize("reentrant", [True, False])
def test_blocks_that_the_model_checkpoints_by_hand_are_left_to_it(reentrant):
    run = partial(checkpointed_by_hand, reentrant=reentrant)
    module = stack(run=run)
    found = fit(module, table_batches(), ActivationCheckpointing())
    assert_same_gradients(found, fit(module, table_batches()))
    assert found.no_effect


def test_a_fraction_is_spread_over_the_blocks():
    module = stack(count=6)
    runs = count_runs([block.up for block in module.net.blocks])
    fit(module, table_batches(1), ActivationCheckpointing(fraction=0.5))
    assert [count > 1 for count in runs] == [True, False, True, False, True, False]


@given(st.integers(1, 100), st.floats(0.001, 1))
def test_any_fraction_gives_even_gaps(count, fraction):
    chosen = list(spread(dict.fromkeys(range(count)), fraction))
    gaps = torch.tensor([*chosen, count]).diff()
    assert len(chosen) == 1 or abs(len(chosen) - fraction * count) <= 0.5
    assert gaps.max() - gaps.min() <= 1


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.sampled_from(["full", "selective"]),
    st.floats(0.1, 1),
    st.sampled_from([None, "mlp", ["qkv", "out", "mlp.*"]]),
    st.sampled_from([0.0, 0.5]),
)
def test_any_settings_give_the_plain_gradients(lengths, policy, fraction, blocks, dropout):
    module, batches = decoder(3, dropout=dropout), text_batches(lengths=lengths)
    found = fit(module, batches, ActivationCheckpointing(policy=policy, fraction=fraction, blocks=blocks))
    assert_same_gradients(found, fit(module, batches))
    assert not found.no_effect


def test_blocks_built_in_configure_model_or_at_their_first_call(caplog):
    class Lazy(Residual):
        def __init__(self):
            super().__init__()
            self.up = nn.LazyLinear(12)

    class Late(Task):
        def configure_model(self):
            self.net = Stack(Lazy)

    with caplog.at_level(logging.DEBUG, "lit_efficient"):
        found = fit(Late(None, class_loss), table_batches(), ActivationCheckpointing())
    assert_same_gradients(found, fit(Late(None, class_loss), table_batches()))
    assert "3 × Lazy in net.blocks" in caplog.text
    assert not found.no_effect


def test_a_copy_made_at_any_time_uses_its_own_weights():
    copies = []

    def step(task, batch):
        file = io.BytesIO()
        torch.save(task.net, file)
        file.seek(0)
        copies.extend([copy.deepcopy(task.net), torch.load(file, weights_only=False)])
        return class_loss(task, batch)

    class Copies(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            copies.append(copy.deepcopy(module.net))

    found = fit(stack(step=step), table_batches(1), ActivationCheckpointing(), Copies())
    assert len(copies) == 3
    for net in copies:
        net(torch.ones(1, 6)).sum().backward()
        assert net.blocks[0].up.weight.grad is not None
        assert net.blocks[0].forward.__self__ is net.blocks[0]
    assert not any("forward" in vars(layer) for layer in found.module.modules())


@policies
def test_a_step_that_never_reaches_backward_frees_its_graph_without_the_collector(policy):
    kept = []

    def step(task, batch):
        (cache,) = cache_of(task.net(**batch)).values()
        kept.append(weakref.ref(cache.layers[0].keys.untyped_storage()))

    gc.disable()
    try:
        fit(llama(step=step), [encoded(), encoded()], ActivationCheckpointing(policy=policy))
        assert [each() for each in kept] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("module", "options", "reason"),
    [
        (mlp, {}, "no repeated blocks"),
        (stack, {"fraction": 0}, "`fraction` is 0"),
        (stack, {"offload": True}, "`offload` needs CUDA"),
        (lambda: stack(run=lambda net, x: x), {}, "did not run"),
    ],
)
def test_it_warns_when_it_can_do_nothing(module, options, reason):
    (message,) = fit(module(), table_batches(), ActivationCheckpointing(**options)).no_effect
    assert reason in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "selectve"}, "Did you mean 'selective'"),
        ({"fraction": 50}, "from 0 to 1"),
        ({"fraction": float("nan")}, "from 0 to 1"),
        ({"fraction": True}, "from 0 to 1"),
        ({"offload": "cpu"}, "true or false"),
        ({"blocks": []}, "class name"),
        ({"blocks": "Residul"}, "Did you mean 'Residual'"),
    ],
)
def test_bad_settings_name_the_fix(options, message):
    with pytest.raises(SettingsError, match=message):
        fit(stack(), table_batches(), ActivationCheckpointing(**options))
