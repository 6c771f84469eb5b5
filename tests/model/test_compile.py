import copy
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MeanMetric

from lit_efficient import ActivationCheckpointing, ChunkedLoss, Compile, MicroBatching
from lit_efficient.core.errors import DeferredError, SettingsError
from tests.support.meters import peak_bytes
from tests.support.models import (
    class_loss,
    encoded,
    gpt,
    mlp,
    table_batch,
    table_batches,
    text_batch,
    text_batches,
    transformer,
    transformer_batch,
)
from tests.support.stacks import (
    Averages,
    Counting,
    Residual,
    Stack,
    cache_of,
    checkpointed_by_hand,
    decoder,
    image_batches,
    llama,
    resnet,
    stack,
)
from tests.support.training import Task, assert_same_gradients, fit, loader_of, make_trainer

CHECK = 1  # each kind of block runs once more, when it is checked


def compare(module, batches, *callbacks, **options):
    """Fit with and without compiling, and return the backend and the compiled run."""
    backend = Counting()
    found = fit(module, batches, Compile(backend=backend, **options), *callbacks)
    assert_same_gradients(found, fit(module, batches))
    return backend, found


def messages(record):
    return [str(each.message) for each in record.warnings if str(each.message).startswith("Compile")]


class CountsProducts(TorchDispatchMode):
    """Unlike torch's FLOP counter, it leaves compiled code on."""

    count = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.name().startswith(("aten::mm", "aten::addmm"))
        return func(*args, **(kwargs or {}))


def test_inductor_gives_the_eager_gradients_and_dropout_masks(accelerator, caplog):
    module, batches = decoder(8, dropout=0.3), text_batches(lengths=[64] * 8)
    plain, found = (
        fit(module, batches, accelerator=accelerator),
        fit(module, batches, Compile(), accelerator=accelerator),
    )
    assert_same_gradients(found, plain)
    assert "inductor: 1 graph, 0 breaks, 0 recompiles" in caplog.text
    products = {}
    for policy in ("full", "selective"):
        with CountsProducts() as counter:
            found = fit(module, batches, Compile(), ActivationCheckpointing(policy=policy), accelerator=accelerator)
        products[policy] = counter.count
        assert_same_gradients(found, plain)
        assert not found.no_effect
    assert products["selective"] < products["full"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit"])
def test_the_blocks_of_a_transformers_model_share_a_graph(name):
    backend, found = compare(transformer(name, dropout=0.2), [transformer_batch(name, seed) for seed in range(2)])
    assert (len(backend.graphs), backend.runs) == (1, 4 + CHECK)
    assert not messages(found)


def test_torchs_own_layers_compile():
    backend, _ = compare(gpt(), text_batches())
    assert (len(backend.graphs), backend.runs) == (1, 2 + CHECK)


SHAPES = [(4, 9), (4, 12), (5, 5), (2, 16), (1, 7), *((2 + at % 5, 10 + at) for at in range(14)), (1, 30)]


@pytest.mark.parametrize(
    ("others", "parts"),
    [
        ([], 1),
        ([ActivationCheckpointing(), MicroBatching(size=3, trim_padding=False)], 1),
        ([ActivationCheckpointing(), MicroBatching(size=3)], 3),  # packed attention runs between graphs
    ],
)
def test_twenty_shapes_take_at_most_four_graphs_for_each_part_of_a_block(others, parts):
    batches = [encoded([length - row % 3 for row in range(rows)], rows) for rows, length in SHAPES]
    backend, found = compare(llama(3), batches, *others)
    assert 1 <= len(backend.graphs) <= 4 * parts
    assert backend.runs >= 3 * len(SHAPES)
    assert not messages(found)


@settings(max_examples=5)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=8), st.sampled_from(["blocks", "model"]))
def test_any_rows_take_a_static_a_dynamic_and_a_one_row_graph(rows, scope):
    backend, _ = compare(stack(), [table_batch(count) for count in rows], scope=scope)
    assert 1 <= len(backend.graphs) <= 3


@pytest.mark.parametrize(("decay", "float_inputs"), [(1.0, [0]), (0.9, [0, 1])])
def test_a_float_is_a_constant_of_the_graph_until_it_changes(decay, float_inputs):
    class Scaled(Residual):
        scale = 0.5

        def forward(self, x):
            return x + self.branch(x) * self.scale

    def step(task, batch):
        for layer in task.modules():
            layer.scale = 0.5 * decay**task.global_step
        return class_loss(task, batch)

    backend, _ = compare(stack(Scaled, step=step), table_batches(12), dynamic=True)
    inputs = [[node.name for node in each.graph.find_nodes(op="placeholder")] for each in backend.graphs]
    assert [sum("scale" in name for name in names) for names in inputs] == float_inputs


def test_a_stream_of_recompiles_is_stopped_and_reported(caplog):
    backend, found = compare(stack(), [table_batch(rows) for rows in (*range(2, 14), 2)], dynamic=False)
    assert (len(backend.graphs), backend.runs) == (8, 3 * 9 + CHECK)
    assert ["dynamic: null" in message for message in messages(found)] == [True]
    assert "Compile: 8 graphs, 0 breaks, 7 recompiles" in caplog.text


def test_a_step_that_continues_from_its_cache_finds_it_filled():
    def step(task, batch):
        prefix = task.net(input_ids=batch["input_ids"][:, :3])
        assert [layer.keys.shape[2] for cache in cache_of(prefix).values() for layer in cache.layers] == [3, 3]
        return task.net(input_ids=batch["input_ids"][:, 3:], labels=batch["labels"][:, 3:], **cache_of(prefix)).loss

    backend, _ = compare(llama(step=step), [encoded()])
    assert (len(backend.graphs), backend.runs) == (1, 2 + CHECK)


def test_an_encoder_decoder_cache_is_reported():
    backend, found = compare(transformer("t5"), [transformer_batch("t5")])
    assert backend.runs == 1 + CHECK
    assert ["use_cache=False" in message for message in messages(found)] == [True]


@pytest.mark.parametrize("policy", ["full", "selective"])
def test_checkpointing_saves_memory_around_compiled_blocks(policy):
    module, batches = decoder(12, 32), [text_batch([128] * 4)]
    backend = Counting()
    both = peak_bytes(lambda: fit(module, batches, Compile(backend=backend), ActivationCheckpointing(policy=policy)))
    assert len(backend.graphs) == 1
    assert both < {"full": 0.3, "selective": 0.75}[policy] * peak_bytes(lambda: fit(module, batches))


def test_batch_norm_with_checkpointing_is_updated_once():
    module = resnet(depths=(2, 1))
    found = fit(module, image_batches(), Compile(backend="aot_eager"), ActivationCheckpointing())
    torch.testing.assert_close(found.module.state_dict(), fit(module, image_batches()).module.state_dict())
    assert not found.no_effect


def test_a_recomputation_gets_the_graph_of_its_forward():
    def step(task, batch):
        return class_loss(task, batch) + class_loss(task, (batch[0][:3], batch[1][:3]))

    for module, batches in ((stack(step=step), table_batches()), (resnet(depths=(1, 1)), image_batches(2))):
        module.step = step
        found = fit(module, batches, Compile(backend="aot_eager"), ActivationCheckpointing())
        assert_same_gradients(found, fit(module, batches))
        assert not found.no_effect


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_model_that_checkpoints_by_itself(reentrant):
    run = partial(checkpointed_by_hand, reentrant=reentrant)
    by_flag = llama(attention_dropout=0.2)
    by_flag.net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for module, batches, blocks in ((stack(run=run), table_batches(1), 3), (by_flag, [encoded()], 2)):
        backend, _ = compare(module, batches)
        assert backend.runs >= 2 * blocks


def test_a_model_that_checkpoints_its_blocks_is_not_checkpointed_whole():
    """A reentrant checkpoint around a model whose inputs are token ids would cut off all its gradients."""
    module = llama()
    module.net.gradient_checkpointing_enable({"use_reentrant": True})
    backend, _ = compare(module, [encoded()], ChunkedLoss(chunk_tokens=4), scope="model")
    assert backend.runs >= 4


def test_code_that_assigns_to_data_stays_eager():
    module = stack(partial(Averages, in_place=False))
    found = fit(module, table_batches(), Compile(backend="aot_eager"))
    assert_same_gradients(found, fit(module, table_batches()))
    assert "`.data`" in messages(found)[0]


def test_a_hook_in_one_block_is_not_lost_to_a_shared_graph():
    module = stack()
    module.net.blocks[1].up.register_forward_hook(lambda layer, args, output: 3 * output)
    backend, _ = compare(module, table_batches())
    assert len(backend.graphs) == 2


def test_graph_breaks_are_reported(caplog):
    class Branches(Residual):
        def forward(self, x):
            x = self.branch(x)
            return x.sin() if x.sum() > 0 else x.cos()

    backend, _ = compare(stack(Branches), table_batches(), ActivationCheckpointing())
    assert len(backend.graphs) > 1
    assert "graph break" in caplog.text
    assert "branching" in caplog.text


def test_a_frame_that_the_backend_cannot_take_does_not_switch_the_compiler_off():
    class Routes(Residual):
        def forward(self, x):
            chosen, out = x[:, 0] > 0, x.clone()
            out[chosen] = self.branch(x[chosen])
            return out

    module = stack(Routes)
    found = fit(module, table_batches(), Compile(backend="aot_eager"), ActivationCheckpointing())
    assert_same_gradients(found, fit(module, table_batches()))
    assert not messages(found)


class Logs(Task):
    def __init__(self, with_metric):
        super().__init__(Stack(), None, mean=MeanMetric() if with_metric else None)

    def forward(self, inputs):
        logits = self.net(inputs)
        self.log(f"largest {self.training}", logits.max())
        return logits.tanh()

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log_dict({f"loss {self.training}": loss if self.mean is None else self.mean(loss)})
        return loss

    validation_step = test_step = training_step


@pytest.mark.parametrize("with_metric", [False, True])
@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_logging_gives_the_eager_values(scope, with_metric):
    module, batches, backend = Logs(with_metric), table_batches(3), Counting()
    callbacks = [Compile(scope=scope, backend=backend), ActivationCheckpointing()][: 1 + with_metric]
    found, plain = fit(module, batches, *callbacks, validation=batches), fit(module, batches, validation=batches)
    assert found.logged == [pytest.approx(row) for row in plain.logged]
    assert 1 <= len(backend.graphs) <= 2 + CHECK  # which logs nothing
    for evaluate in ("validate", "test"):
        with_them, without = (getattr(make_trainer(*each), evaluate) for each in (callbacks, []))
        assert with_them(module, loader_of(batches), verbose=False) == without(
            module, loader_of(batches), verbose=False
        )


def test_the_whole_model_is_one_graph_though_the_step_never_calls_the_module(caplog):
    backend, _ = compare(llama(), [encoded(seed=seed) for seed in range(3)], scope="model")
    assert (len(backend.graphs), backend.runs) == (1, 3 + CHECK)
    assert "1 × LlamaForCausalLM " in caplog.text


def test_the_whole_model_leaves_the_head_to_the_chunked_loss(caplog):
    backend, found = compare(llama(), [encoded()], ChunkedLoss(), scope="model")
    assert backend.runs == 1 + CHECK
    assert "1 × LlamaModel in net" in caplog.text
    assert not found.no_effect


def test_a_step_that_calls_the_parts_of_a_model_gets_those_compiled():
    def step(task, batch):
        return task.net.blocks[0](batch[0]).square().mean()

    backend, _ = compare(stack(step=step), table_batches(), scope="model")
    assert (len(backend.graphs), backend.runs) == (1, 2 + CHECK)


@pytest.mark.parametrize("others", [[], [ActivationCheckpointing()]])
def test_with_no_compiler_it_warns_and_trains_eagerly(others, caplog):
    module = stack()
    with torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",), "force_disable_caches": True}):
        found = fit(module, table_batches(), Compile(), *others)
    assert_same_gradients(found, fit(module, table_batches()))
    assert ["C++ compiler" in message for message in found.no_effect] == [True]
    assert "eager: the compiler failed" in caplog.text


@pytest.mark.parametrize("where", ["compiling", "running"])
def test_running_out_of_memory_is_not_a_compiler_failure(where):
    failures, backend = [], Counting()

    def fail_once():
        if failures:
            raise failures.pop()

    def fails(graph, inputs):
        if where == "compiling":
            fail_once()
        run = backend(graph, inputs)
        return lambda *args: fail_once() or run(*args)

    def step(task, batch):
        class_loss(task, (batch[0][:1], batch[1][:1]))  # the check, on a graph for one row
        failures.append(torch.OutOfMemoryError("out of memory"))
        with pytest.raises(torch.OutOfMemoryError):
            class_loss(task, batch)
        return class_loss(task, batch)

    module = stack(step=step)
    found = fit(module, table_batches(1), Compile(backend=fails), ActivationCheckpointing())
    module.step = class_loss
    assert_same_gradients(found, fit(module, table_batches(1)))
    assert backend.runs >= 6
    assert not messages(found)


def test_a_fault_of_the_model_is_raised_as_in_eager_mode():
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes cannot be multiplied"):
        fit(stack(lambda: Residual(5)), table_batches(), Compile(backend="eager"))


def test_the_module_and_the_compilers_settings_are_as_before():
    def compiler_settings():
        configs = (torch._dynamo.config, torch._functorch.config, torch.fx.experimental._config, torch._inductor.config)
        return [config.get_config_copy() for config in configs]

    class Copies(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            for net in (copy.deepcopy(module.net), pickle.loads(pickle.dumps(module.net))):
                net.requires_grad_(False)
                assert not net(table_batch()[0]).requires_grad

    before, callback = compiler_settings(), Compile(backend="eager")
    found = fit(stack(), table_batches(), callback, Copies())
    assert compiler_settings() == before
    assert not {"log", "log_dict", "forward"} & vars(found.module).keys()
    assert not fit(stack(), table_batches(), callback).no_effect


def test_the_mode_holds_under_accumulation():
    modes = []

    def backend(graph, inputs, mode):
        modes.append(mode)
        return graph

    for accumulate in (1, 2):
        fit(stack(), table_batches(), Compile(backend=backend, mode="max-autotune"), accumulate_grad_batches=accumulate)
    assert modes == ["max-autotune"] * 2


@pytest.mark.parametrize(
    ("module", "reason"), [(mlp, "`scope: model`"), (lambda: stack(run=lambda net, x: x), "did not run")]
)
def test_it_warns_when_it_can_do_nothing(module, reason):
    (message,) = fit(module(), table_batches(), Compile(backend="eager")).no_effect
    assert reason in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scope": "block"}, "Did you mean 'blocks'"),
        ({"mode": "max_autotune"}, "Did you mean 'max-autotune'"),
        ({"backend": "inducter"}, "Did you mean 'inductor'"),
        ({"dynamic": "yes"}, "true, false or null"),
        ({"scope": "model", "blocks": "Residual"}, "Remove one"),
        ({"blocks": "Residul"}, "Did you mean 'Residual'"),
    ],
)
def test_bad_settings_name_the_fix(options, message):
    with pytest.raises(SettingsError, match=message):
        fit(stack(), table_batches(), Compile(**options))


def test_what_a_block_writes_to_its_arguments_reaches_the_caller():
    class Writes(Residual):
        def forward(self, x, skips):
            skips.append(x[:, :3] * 2)
            x += self.branch(x.clone())

    def run(net, x):
        wide, skips = torch.cat([x, x], 1), [x[:, 3:]]
        for block in net.blocks:
            block(wide[:, 3:9], skips)
        return wide[:, :6] + sum(skips).repeat(1, 2)

    backend, _ = compare(stack(Writes, run=run), table_batches())
    assert backend.runs == 6 + CHECK


def test_a_second_backward_works_and_a_second_derivative_is_refused():
    def step(task, batch, create_graph):
        inputs = batch[0].requires_grad_()
        loss = class_loss(task, batch)
        return loss * torch.autograd.grad(loss, inputs, retain_graph=True, create_graph=create_graph)[0].norm()

    module, callbacks = stack(step=partial(step, create_graph=False)), [Compile(backend="aot_eager")]
    assert_same_gradients(fit(module, table_batches(), *callbacks), fit(module, table_batches()))
    for others in ([], [ActivationCheckpointing()]):
        with pytest.raises(RuntimeError, match="double backward"):
            fit(stack(step=partial(step, create_graph=True)), table_batches(), *callbacks, *others)


def test_a_second_derivative_in_mid_run_names_the_way_out_of_compiling_that_nobody_asked_for():
    def step(task, batch):
        loss = class_loss(task, (inputs := batch[0].requires_grad_(), batch[1]))
        return (
            loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum() if task.global_step else loss
        )

    module, batches, planned = stack(step=step), [table_batch()] * 3, Compile(backend="aot_eager")
    planned._origin = "strategy"
    with pytest.raises(DeferredError, match=r"exclude: \[Compile\]"):
        fit(module, batches, planned)
