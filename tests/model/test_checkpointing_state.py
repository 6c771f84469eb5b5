"""Blocks and steps that a plain second run of the block would get wrong."""

import random
from collections import OrderedDict, UserDict, defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import AttributeDict
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torchmetrics import SumMetric

from lit_efficient import ActivationCheckpointing
from tests.support.models import class_loss, encoded, own_loss, table_batches, text_batches, token_loss
from tests.support.stacks import Averages, Residual, cache_of, count_runs, decoder, in_turn, llama, stack
from tests.support.training import Notes, Task, assert_same_gradients, fit

pytestmark = pytest.mark.parametrize("policy", ["full", "selective"])


def seeded_fit(module, batches, *callbacks):
    random.seed(0)
    np.random.seed(0)
    return fit(module, batches, *callbacks)


def compare(module, policy, batches=None, obstacle=None):
    """Fit both ways. Without an ``obstacle``, the blocks must really have been run again."""
    batches = batches or table_batches(3)
    runs = count_runs([layer for layer in module.modules() if isinstance(layer, nn.Linear)])
    plain = seeded_fit(module, batches)
    plain_runs = sum(runs)
    found = seeded_fit(module, batches, ActivationCheckpointing(policy=policy))
    assert_same_gradients(found, plain)
    torch.testing.assert_close(found.module.state_dict(), plain.module.state_dict())
    messages = [str(each.message) for each in found.warnings if "ActivationCheckpointing" in str(each.message)]
    if obstacle is None:
        assert not messages
        assert sum(runs) > 2 * plain_runs + len(batches)
    else:
        assert obstacle in messages[0]
    return found, plain


class Spectral(Residual):
    def __init__(self):
        super().__init__()
        self.up = nn.utils.parametrizations.spectral_norm(self.up)
        self.down = nn.utils.spectral_norm(self.down)
        self.down.weight = self.down.weight.detach()


class WarmsUp(Residual):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.branch(x) * self.calls


class Centres(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        out = x + self.branch(x - self.centre)
        self.centre.data.lerp_(x.detach().mean(0), 0.5)
        return out


class Draws(Residual):
    def __init__(self):
        super().__init__()
        self.generator, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, x):
        noise = torch.rand(6, generator=self.generator) + self.numpy.random() + random.random() + np.random.rand()
        return x + self.branch(x * noise)


class WritesItsInput(Residual):
    def forward(self, x):
        return self.branch(F.leaky_relu_(x.mul_(2)))


class WritesAProduct(Residual):
    def forward(self, x):
        return x + self.down(self.up(x).mul_(2).relu_()).sin()


@pytest.mark.parametrize("block", [Spectral, WarmsUp, Centres, Draws, WritesItsInput, WritesAProduct])
def test_a_block_with_state_runs_again_from_the_same_state(block, policy):
    compare(stack(block), policy)


class Scales(Residual):
    def forward(self, x, *, context, use_reentrant=1.0):
        context.history.append(x)
        return self.branch(2 * x) * context.scale * len(context.history) * use_reentrant


@dataclass
class Context:
    scale: torch.Tensor
    history: list


def adds_in_place(net, x):
    context = Context(x.mean(), [])
    x = x.clone()
    for block in net.blocks:
        x += block(x=x, context=context, use_reentrant=0.5)
        context.scale = context.scale + 1
    return x


def test_keyword_arguments_that_the_caller_changes_afterwards(policy):
    compare(stack(Scales, run=adds_in_place), policy)


class Doubles(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is F.linear else result


def under(context):
    def step(task, batch):
        with context():
            return token_loss(task, batch)

    return step


def twice_in_other_modes(task, batch):
    first = token_loss(task, batch)
    task.eval().requires_grad_(False)
    task.net[0].requires_grad_(True)
    second = token_loss(task, batch)
    task.train().requires_grad_(True)
    return first + second


def with_other_weights(task, batch):
    weights = {name: 0.9 * weight for name, weight in task.net.named_parameters()}
    logits = torch.func.functional_call(task.net, weights, batch[0])
    return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


def with_a_passing_hook(task, batch):
    with task.net[1][1].qkv.register_forward_hook(lambda layer, args, output: 3 * output):
        return token_loss(task, batch)


@pytest.mark.parametrize(
    "step",
    [
        under(Doubles),
        under(partial(sdpa_kernel, SDPBackend.MATH)),
        under(torch.autograd.graph.save_on_cpu),
        twice_in_other_modes,
        with_other_weights,
        with_a_passing_hook,
    ],
)
def test_what_surrounded_the_forward_is_brought_back(step, policy):
    compare(decoder(dropout=0.3, step=step), policy, text_batches())


def test_a_gradient_penalty(policy):
    def step(task, batch):
        inputs = batch[0].requires_grad_()
        loss = class_loss(task, batch)
        return loss + 10 * torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()

    compare(stack(step=step), policy)


def test_a_step_that_continues_from_its_cache(policy):
    def step(task, batch):
        prefix = task.net(input_ids=batch["input_ids"][:, :3])
        return task.net(input_ids=batch["input_ids"][:, 3:], labels=batch["labels"][:, 3:], **cache_of(prefix)).loss

    compare(llama(step=step), policy, [encoded(seed=seed) for seed in range(2)])


def test_what_blocks_report_is_counted_once(policy):
    class Reports(Residual):
        def __init__(self):
            super().__init__()
            self.rows = SumMetric()

        def forward(self, x):
            self.penalty = self.up(x).square().mean()
            self.rows.update(len(x))
            self.owner[0].penalties.append(self.penalty)
            self.owner[0].log("rows", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
            return super().forward(x)

    def step(task, batch):
        loss = class_loss(task, batch) + sum(task.penalties) + task.net.blocks[0].penalty
        task.penalties.clear()
        return loss

    module = stack(Reports, step=step, penalties=[])
    for block in module.net.blocks:
        block.owner = [module]
    found, plain = compare(module, policy)
    assert found.logged == plain.logged
    assert found.module.net.blocks[0].rows.compute() == 30


def test_a_block_that_writes_its_weights_is_left_alone(policy):
    class Decays(Residual):
        def forward(self, x):
            self.up.bias.data.mul_(0.5)
            return super().forward(x)

    compare(stack(Decays), policy, obstacle="writes to a weight")


def test_a_block_that_takes_gradients_itself(policy):
    class Descends(Residual):
        def forward(self, x):
            return x - torch.autograd.grad(self.branch(x).sum(), x, create_graph=True)[0]

    compare(stack(Descends), policy)


def test_a_block_with_randomness_from_outside_stops_the_run(policy):
    outside = random.SystemRandom()

    class Noisy(Residual):
        def forward(self, x):
            return x + self.branch(x * outside.random())

    with pytest.raises(RuntimeError, match="would give wrong gradients"):
        fit(stack(Noisy), table_batches(1), ActivationCheckpointing(policy=policy))


def test_a_loss_from_what_hooks_collect(policy):
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.MixtralConfig(vocab_size=97, num_hidden_layers=2, output_router_logits=True, **sizes)
    compare(Task(hf.MixtralForCausalLM(config), own_loss), policy, [encoded(seed=seed) for seed in range(2)])


def test_a_hook_that_only_looks_runs_once(policy):
    outside = Notes()

    def step(task, batch):
        loss = class_loss(task, batch) + sum(each.mean() for each in outside)
        outside.clear()
        return loss

    module = stack(step=step)
    module.net.blocks[1].up.register_forward_hook(lambda layer, args, output: outside.append(output))
    compare(module, policy)
    assert not outside


def test_a_hook_that_sets_a_weight_runs_again(policy):
    module = stack()
    layer = module.net.blocks[1].up
    layer.raw = layer._parameters.pop("weight")
    layer.register_forward_pre_hook(lambda layer, args: setattr(layer, "weight", layer.raw.tanh()))
    compare(module, policy)


def test_a_global_that_changes_before_backward_stops_the_run(policy):
    outside = {}

    class Reads(Residual):
        def forward(self, x):
            return x + self.branch(x * outside["scale"])

    def run(net, x):
        for outside["scale"] in (1, 2):
            x = in_turn(net, x)
        return x

    with pytest.raises(RuntimeError, match="would give wrong gradients"):
        compare(stack(Reads, run=run), policy)


@pytest.mark.parametrize("change", ["weight", "activation"])
def test_changes_in_place_that_autograd_refuses_are_still_refused(change, policy):
    class Squashes(Residual):
        def forward(self, x):
            out = self.branch(x).sigmoid()
            return out.mul_(2) if change == "activation" else out

    def step(task, batch):
        loss = class_loss(task, batch)
        if change == "weight":
            task.net.blocks[1].up.weight.detach().add_(1)
        return loss

    for callbacks in ([], [ActivationCheckpointing(policy=policy)]):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            fit(stack(Squashes, step=step), table_batches(), *callbacks)


def test_a_check_that_a_failed_step_took_with_it_is_made_again(policy):
    outside = UserDict()

    class Reads(Residual):
        def forward(self, x):
            return x + self.branch(x * outside["scale"])

    def step(task, batch):
        outside["scale"] = 1
        class_loss(task, batch)  # never reaches backward
        loss = class_loss(task, batch)
        outside["scale"] = 2
        return loss

    with pytest.raises(RuntimeError, match="would give wrong gradients"):
        fit(stack(Reads, step=step), table_batches(1), ActivationCheckpointing(policy=policy))


@pytest.mark.parametrize("block", [Residual, WarmsUp, WritesItsInput])
def test_inside_the_users_own_compiled_model(block, policy):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    module = stack(block)
    plain = fit(module, table_batches(3))
    module.step = lambda task, batch: F.cross_entropy(torch.compile(task.net, backend=backend)(batch[0]), batch[1])
    assert_same_gradients(fit(module, table_batches(3), ActivationCheckpointing(policy=policy)), plain)
    if block is Residual:
        assert [code.count("tag_activation_checkpoint(") for code in graphs] == [3]


def drifting():
    """From the third step on, a global changes between forward and backward."""
    outside = UserDict()

    class Reads(Residual):
        def forward(self, x):
            return x + self.branch(x * outside["scale"])

    def step(task, batch):
        outside["scale"] = 1.0
        loss = class_loss(task, batch)
        outside["scale"] = 1.0 + (task.global_step > 1)
        return loss

    return stack(Reads, step=step)


def test_a_later_mismatch_never_reaches_the_weights(policy):
    for strategy in ("auto", "efficient"):
        with pytest.raises(RuntimeError, match="would give wrong gradients"):
            fit(drifting(), table_batches(4), ActivationCheckpointing(policy=policy), strategy=strategy)


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Ordered(OrderedDict):
    __getattr__, __setattr__ = OrderedDict.get, OrderedDict.__setitem__


class WithDefault(defaultdict):
    __getattr__, __setattr__ = defaultdict.__getitem__, defaultdict.__setitem__

    def __init__(self, x):
        super().__init__(lambda: 2.0, x=x)


class Pile(list):
    x = property(lambda self: self[-1], list.append)

    def __init__(self, x):
        super().__init__([x])


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor


@pytest.mark.parametrize("holder", [AttributeDict, OwnAttributes, Ordered, WithDefault, Pile, Slotted])
def test_blocks_that_pass_on_their_results_in_a_container_of_any_class(holder, policy):
    class Updates(Residual):
        def forward(self, state):
            state.x = state.x + self.branch(state.x) * (state.absent if holder is WithDefault else 1)
            return state

    compare(stack(Updates, run=lambda net, x: in_turn(net, holder(x=x)).x), policy)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_buffer_whose_data_is_written_after_its_use(in_place, policy):
    compare(stack(partial(Averages, in_place)), policy)


def test_cached_parametrizations_are_left_alone(policy):
    def run(net, x):
        with nn.utils.parametrize.cached():
            return in_turn(net, in_turn(net, x))

    module = stack(run=run)
    for block in module.net.blocks:
        nn.utils.parametrizations.weight_norm(block.up)
    compare(module, policy, obstacle="parametrize.cached")


def test_a_later_block_that_alone_writes_its_weights_is_noticed(policy):
    def decay(layer, args, output):
        layer.weight.data.mul_(0.9)

    module = stack()
    module.net.blocks[1].up.register_forward_hook(decay)
    compare(module, policy, obstacle="writes to a weight")


def test_a_later_block_that_alone_reads_a_changing_global_stops_the_run(policy):
    def run(net, x):
        scale[0] = 2.0
        x = in_turn(net, x)
        scale[0] = 1.0
        return x

    scale, module = Notes([1.0]), stack(run=run)
    module.net.blocks[1].up.register_forward_hook(lambda layer, args, output: output * scale[0])
    with pytest.raises(RuntimeError, match=r"wrong gradients for net\.blocks\.1"):
        fit(module, table_batches(), ActivationCheckpointing(policy=policy))
