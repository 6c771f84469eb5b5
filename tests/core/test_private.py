"""Fails when a private API that the library uses has moved."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.nn.attention import SDPBackend
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torchmetrics import SumMetric

import lit_efficient
from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.randomness import NoRandomness
from lit_efficient.techniques.batching.denominators import read_loss
from tests.support.models import class_loss, mlp, table_batches, transformer
from tests.support.training import fit, loader_of, make_trainer


def test_no_technique_misses_a_name():
    assert not private.missing_names(make_trainer())


def test_compiling_is_not_exporting():
    class Asks(nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    zero = torch.zeros(1)
    assert Asks()(zero) == torch.compile(Asks(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Asks(), (zero,)).module()(zero) == 1


def test_cached_parametrizations_are_noticed():
    assert not private.parametrizations_are_cached()
    with nn.utils.parametrize.cached():
        assert private.parametrizations_are_cached()


def test_the_position_in_the_window():
    seen = []

    class Watches(Callback):
        def on_before_backward(self, trainer, module, loss):
            seen.append((private.batch_index(trainer), private.optimizer_steps_now(trainer)))

    fit(mlp(), table_batches(3), Watches(), accumulate_grad_batches=2)
    assert seen == [(0, False), (1, True), (2, True)]


@pytest.mark.parametrize(
    ("loss", "denominators"),
    [
        (lambda x: F.cross_entropy(x, torch.tensor([0, 1, -100])), [2]),
        (lambda x: F.cross_entropy(x[..., None], torch.tensor([[0], [1], [-100]]), torch.full((4,), 1.5)), [3]),
        (lambda x: F.mse_loss(x, torch.zeros(3, 4)), [12]),
        (lambda x: x.sum(1).mean() + x.sum() / 7, [3, 7]),
        (lambda x: F.mse_loss(x, torch.zeros(3, 4), reduction="sum"), []),
    ],
)
def test_what_autograd_nodes_save(loss, denominators):
    assert read_loss(loss(torch.randn(3, 4, requires_grad=True))).denominators == denominators


def test_the_loaders_and_the_transfer_of_a_batch():
    class Looks(Callback):
        def on_train_start(self, trainer, module):
            assert private.request_loader(private.training_source(trainer)) is trainer.train_dataloader
            assert private.transferred(trainer, [torch.zeros(1)])[0].dtype == torch.float64
            assert trainer._accelerator_connector.use_distributed_sampler  # what `keep_samplers` sets

    trainer = fit(mlp(), table_batches(), Looks(), precision="64-true").trainer
    private.forget_training_loader(trainer)
    assert trainer.train_dataloader is None


def test_persistent_workers_are_kept_in_one_attribute():
    loader = DataLoader([1], num_workers=1, persistent_workers=True)
    first = iter(loader)
    private.forget_workers(loader)
    assert iter(loader) is not first


def test_knowing_that_backward_runs():
    weight, seen = torch.zeros((), requires_grad=True), [private.in_backward()]
    weight.register_hook(lambda _: seen.append(private.in_backward()))
    weight.exp().backward()
    assert seen == [False, True]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks(register):
    weight = nn.Parameter(torch.zeros(1))
    assert not private.has_gradient_hooks(weight)
    getattr(weight, register)(print)
    assert private.has_gradient_hooks(weight)


def test_saved_tensor_hooks():
    assert not private.saved_tensors_are_hooked()
    with torch.autograd.graph.save_on_cpu():
        assert private.saved_tensors_are_hooked()


def test_custom_functions_differ_from_no_grad():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return torch.tensor(private.is_transformed())

    assert Asks.apply()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not private.is_transformed()


def test_a_metrics_step_value_and_sync_switch():
    metric = SumMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda value, group: [value, value])
    value = metric(torch.tensor(2.0))
    assert value is metric._forward_cache
    assert private.compute(metric.clone(), across_ranks=False) == 2
    assert private.compute(metric.clone(), across_ranks=True) == 4


def test_scaling_many_tensors():
    tensors = [torch.ones(2), torch.ones(2).to_sparse(), torch.ones(2, dtype=torch.bfloat16)]
    private.scale_all(tensors, torch.tensor(3.0))
    assert [tensor.to_dense().tolist() for tensor in tensors] == [[3, 3]] * 3


def test_the_indices_and_the_fetcher_of_an_iterator():
    iterator = private.new_iterator(loader := DataLoader(range(10, 16), 2))
    assert next(iterator).tolist() == [10, 11]
    indices = private.swap_indices(iterator)
    assert private.fetcher(loader)(next(indices)).tolist() == [12, 13]
    assert list(iterator) == []


def test_compiled_code_stays_compiled_under_a_passive_mode():
    class Passes(private.PassiveMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passes():
        assert not private.compiler_is_off()
        assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(1)) == 1
    assert private.peak_flops_of(torch.device("cpu"), torch.float32) is None


def test_no_other_file_reaches_into_torch():
    package = Path(lit_efficient.__file__).parent
    reaching = [
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if re.search(r"\b(torch|trainer|Tensor)\._[a-zA-Z]", path.read_text())
    ]
    assert not [path for path in reaching if not path.startswith(("compat/private/", "cli/internals.py"))]


def test_work_that_modes_do_not_see():
    with NoRandomness(), FlopCounterMode(display=False) as counter, private.unseen_by_modes():
        dropped = F.dropout(torch.ones(8, 8) @ torch.ones(8, 8))
    assert counter.get_total_flops() == 0
    assert (dropped == 0).any()


def test_the_kernel_that_sdpa_chooses():
    tensors = torch.ones(3, 1, 2, 4, 8)
    assert private.sdpa_backend(*tensors, None, 0.0, True, enable_gqa=False) == SDPBackend.FLASH_ATTENTION
    assert private.sdpa_backend(*tensors, None, 0.5, True, enable_gqa=False) == SDPBackend.MATH


def test_writes_are_counted_across_views():
    tensor = torch.zeros(2)
    before = private.version(tensor)
    tensor[:1].add_(1)
    assert private.version(tensor) > before


def test_function_transforms():
    assert not private.inside_function_transform()
    assert torch.vmap(lambda x: x * private.inside_function_transform())(torch.ones(1))


def test_forward_hooks():
    layer = nn.Identity()
    assert not private.has_forward_hooks(layer)
    layer.register_forward_hook(print)
    assert private.has_forward_hooks(layer)


def test_the_attention_settings_of_transformers():
    model = transformer("llama").net
    assert private.attention_implementation(model) == "sdpa"
    assert private.works_without_attention_weights(model.model)
    assert not private.works_without_attention_weights(nn.Identity())


def test_versions_and_views():
    tensor = torch.zeros(2)
    before = private.version(tensor)
    assert private.version(tensor.add_(1)) > before
    assert private.is_view(tensor[None])
    assert not private.is_view(tensor[None].detach())
    with torch.inference_mode():
        assert private.version(torch.zeros(1)) == 0


def test_where_a_block_is_running():
    seen = []

    def note(tensor):
        seen.append((private.in_backward(), private.inside_torch_checkpoint(), not private.inside_function_transform()))
        return tensor.sin()

    with torch.autograd.graph.save_on_cpu():
        note(torch.ones(1))
    torch.utils.checkpoint.checkpoint(note, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    torch.vmap(note)(torch.ones(1))
    assert seen == [(False, False, True), (False, True, True), (True, True, True), (False, False, False)]


def test_function_modes_and_the_order_of_attention_kernels():
    with torch.device("meta"):
        modes = private.function_modes()
        private.set_function_modes([])
        assert not torch.empty(1).is_meta
        private.set_function_modes(modes)
        assert torch.empty(1).is_meta
    order = private.attention_priority()
    private.set_attention_priority(order[::-1])
    assert private.attention_priority() == order[::-1]
    private.set_attention_priority(order)


def test_operators_that_write():
    assert private.writes_to_arguments(torch.ops.aten.mm.out)
    assert not private.writes_to_arguments(torch.ops.aten.mm.default)


def test_what_switches_the_compiler_off():
    assert not private.compiler_is_off()
    for context in (lambda: torch.compiler.set_stance("force_eager"), private.DispatchMode):
        with context():
            assert private.compiler_is_off()


def test_the_compilers_settings_counters_and_backends():
    for settings in (private.compiler_settings(fixes_floats=True), private.second_backward_allowed()):
        with settings:  # raises for a name that has gone
            pass
    private.try_newest_graph_first(True)
    outside = private.never_compiled(lambda tensor: tensor + torch.compiler.is_compiling())
    frames, breaks = private.compiler_counters()
    breaks = sum(breaks.values())
    compiled = torch.compile(lambda tensor: outside(tensor.cos()), backend=private.compiler_backend("eager", None))
    assert compiled(torch.zeros(1)) == 1
    assert private.compiler_counters()[0] > frames
    assert sum(private.compiler_counters()[1].values()) > breaks
    assert private.compiler_backend("inductor", "reduce-overhead").keywords["config_patches"]["triton.cudagraphs"]
    assert private.is_compiler_signal(torch._dynamo.exc.TensorifyScalarRestartAnalysis())


def test_an_optimizer_becomes_another_under_its_scheduler():
    weights = [nn.Parameter(torch.ones(2))]
    optimizer = torch.optim.AdamW(weights, fused=True)
    steps = [torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0) for _ in range(2)]
    scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, steps, [1])
    with Attachments() as attachments:
        assert optimizer._step_supports_amp_scaling
        private.leave_unscaling_to_the_scaler(optimizer, attachments)
        assert not optimizer._step_supports_amp_scaling
    assert private.inner_schedulers(scheduler) == steps
    private.scale_last_rates(scheduler, 2)
    assert scheduler.get_last_lr() == [2e-3]
    private.become(optimizer, torch.optim.SGD(weights, 1.0))
    weights[0].grad = torch.ones(2)
    optimizer.step()
    assert not weights[0].any()
    assert optimizer._opt_called


def test_what_a_node_keeps():
    weight = torch.ones(3, requires_grad=True)
    assert [each.data_ptr() for each in private.kept_for_backward(weight.sin().grad_fn)] == [weight.data_ptr()]


def test_a_precision_plugin_is_told_from_the_flag():
    assert private.has_users_precision_plugin(make_trainer(plugins=[lit_efficient.AutoPrecision()]))
    assert not private.has_users_precision_plugin(make_trainer(precision="bf16-mixed"))


def test_the_tables_of_a_layer():
    layer = nn.BatchNorm1d(2)
    assert private.buffer_table(layer) == dict(layer.named_buffers())
    assert private.weight_table(layer) == dict(layer.named_parameters())
    assert vars(layer).keys() >= {*private.TABLES_OF_A_CALL, *private.CALL_HOOKS}
    with layer.register_forward_pre_hook(print), nn.modules.module.register_module_forward_hook(repr):
        assert private.call_hooks([layer]) == [print, repr]
    assert not any(private.hook_tables([layer]))


def test_the_hooks_through_which_transformers_collects_outputs():
    model, seen = transformer("llama").net, []
    assert private.install_collecting_hooks(model)
    assert not private.install_collecting_hooks(model)
    model.model.norm.register_forward_hook(lambda *_: seen.append(private.outputs_being_collected()))
    states = model(torch.ones(1, 2, dtype=torch.long), output_hidden_states=True).hidden_states
    assert len(states) == len(model.model.layers) + 1
    assert seen == [{"hidden_states"}]


def test_lightnings_own_closure_and_what_it_has_logged():
    seen = []

    def step(task, batch):
        task.log("rows", 1.0)
        assert list(private.logged_results(task.trainer)) == ["training_step.rows"]
        return class_loss(task, batch)

    def note(closure, batch, clears_gradients):
        seen.append((len(batch), clears_gradients))
        return closure()

    with Attachments() as attachments:
        trainer = make_trainer(accumulate_grad_batches=2)
        private.around_stock_closures(trainer, attachments, note)
        trainer.fit(mlp(step), loader_of(table_batches(3)))
    assert seen == [(2, True), (2, False), (2, True)]


def test_the_shape_and_the_function_of_a_node():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return tensor.clone()

    sines = torch.ones(2, 3, requires_grad=True).sin()
    assert private.result_shape(sines.grad_fn) == (2, 3)
    assert private.function_of(sines.grad_fn) is None
    assert private.function_of(Same.apply(sines).grad_fn) is Same


def test_leaving_dispatch_modes_and_saved_tensor_hooks():
    with FlopCounterMode(display=False), torch.autograd.graph.saved_tensors_hooks(repr, print):
        with private.without_dispatch_modes(), private.without_saved_tensor_hooks():
            assert not private.has_dispatch_modes()
            assert private.top_pack_hook() is None
        assert private.has_dispatch_modes()
        assert private.top_pack_hook() is repr


def test_leaving_a_function_transform():
    keys, weight = private.excluded_dispatch_keys(), torch.ones(1, requires_grad=True)

    def leaves(tensor):
        assert private.is_transformed()
        with private.as_ordinary_code(keys):
            assert not private.is_transformed()
            weight.square().backward()
        return tensor

    torch.vmap(leaves)(torch.ones(1))
    assert weight.grad == 2


def test_writes_that_count_and_writes_that_do_not():
    weight = nn.Parameter(torch.zeros(2))
    assert private.gradient_marks([weight]) == [None]
    weight.grad = gradient = torch.zeros(2)
    before = private.versions([gradient]), private.gradient_marks([weight])
    with private.keeping_version(gradient):
        gradient.add_(1)
    assert (private.versions([gradient]), private.gradient_marks([weight])) == before
    gradient.add_(1)
    assert private.versions([gradient]) != before[0]
    assert private.gradient_marks([weight]) != before[1]


def test_a_tensor_without_storage():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError

    like = private.meta_tensor((2, 3), (1, 2), torch.bfloat16)
    hollow = private.tensor_without_storage(Hollow, like, torch.device("cpu"))
    assert (hollow.shape, hollow.stride(), hollow.dtype, hollow.is_cpu) == ((2, 3), (1, 2), torch.bfloat16, True)


@pytest.mark.parametrize("count", [1, 2])
def test_a_joined_copy_shares_no_memory(count):
    tensors = [torch.ones(1, 2) for _ in range(count)]
    assert private.joined_copy(tensors).add_(1).tolist() == [2, 2] * count
    assert tensors[0].sum() == 2
