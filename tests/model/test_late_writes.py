"""A block that begins to write to its weights in mid-run writes once a step, compiled or not."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import ActivationCheckpointing, Compile, EfficientStrategy, GradientCaching
from tests.support.same_run import tables, wide
from tests.support.stacks import Counting
from tests.support.training import fit


def decays(layer):
    layer.weight.data.mul_(0.9)


def halves_a_part(layer):
    layer.weight[:100] = layer.weight[:100] / 2


def adds(layer):
    layer.weight += 0.1


def rebinds(layer):
    layer.weight.data = layer.weight.data * 0.9


def changes_one_value(layer):
    layer.weight.data[5] += 0.5


def decays_after_a_break(layer):
    for weight in (layer.weight, layer.bias):
        torch._dynamo.graph_break()
        weight.mul_(0.9)


class WritesLate(nn.LayerNorm):
    def __init__(self, write, start):
        super().__init__(512)
        self.write, self.start, self.now = write, start, 1

    def forward(self, x):
        if self.now >= self.start:
            with torch.no_grad():
                self.write(self)
        return super().forward(x)


class Counts(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.net[1].middle.now = trainer.global_step + 1


class Compiles(Callback):
    def __init__(self, **options):
        self.options = options

    def setup(self, trainer, module, stage):
        torch.compiler.reset()
        module.net[1].compile(**self.options)


def assert_written_once(start, module, *callbacks):
    """Under a limit that has the blocks recomputed."""
    batches = tables(start + 1)
    found = fit(module, batches, Counts(), *callbacks, strategy=EfficientStrategy(memory_limit="2.5MiB"))
    torch.testing.assert_close(found.module.state_dict(), fit(module, batches, Counts()).module.state_dict())


WRITES = [decays, halves_a_part, adds, rebinds, changes_one_value, decays_after_a_break]


@pytest.mark.parametrize(("write", "start"), [*((each, 3) for each in WRITES), (decays, 12)])
def test_under_compile(write, start):
    """By the twelfth step, the counter has used up the recompiles."""
    module, backend = wide(middle=lambda: WritesLate(write, start)), Counting()
    assert_written_once(start, module, Compile(backend=backend))
    assert backend.runs


@pytest.mark.parametrize(
    ("write", "options"), [*((each, {}) for each in (decays, rebinds)), (adds, {"fullgraph": True})]
)
def test_under_the_users_own_compiler(write, options):
    module, backend = wide(middle=lambda: WritesLate(write, 3)), Counting()
    assert_written_once(3, module, Compiles(backend=backend, **options))
    assert backend.runs


@pytest.mark.parametrize(("write", "compiler"), [(adds, None), (decays, Compile), (rebinds, Compiles)])
def test_in_slices(write, compiler, caplog):
    module, batches = wide(middle=lambda: WritesLate(write, 3)), tables(4)
    compilers = [compiler(backend="aot_eager")] if compiler else []
    found = fit(module, batches, Counts(), *compilers, GradientCaching(size=64), strategy="efficient")
    torch.testing.assert_close(found.module.state_dict(), fit(module, batches, Counts()).module.state_dict())
    assert "in slices of 64" in caplog.text


@pytest.mark.parametrize("write", WRITES[:5])
def test_in_eager_mode(write, caplog):
    assert_written_once(3, wide(middle=lambda: WritesLate(write, 3)))
    assert "Fitting: " in caplog.text


def test_a_write_that_nothing_in_the_block_announces_is_not_repeated():
    """The step number comes from outside the block, so that its fingerprint stays the same."""
    now = [0]

    class Writes(nn.LayerNorm):
        def forward(self, x):
            if now[0] >= 2:
                changes_one_value(self)
            return super().forward(x)

    class Tells(Callback):
        def on_train_batch_start(self, trainer, *_):
            now[0] = trainer.global_step

    module, batches = wide(middle=lambda: Writes(512)), tables(4)
    found = fit(module, batches, Tells(), ActivationCheckpointing(policy="full"))
    torch.testing.assert_close(found.module.state_dict(), fit(module, batches, Tells()).module.state_dict())
    with pytest.raises(RuntimeError, match=r"writes to a weight.*exclude: \[GradientCaching\]"):
        fit(module, batches, Tells(), GradientCaching(size=64), strategy="efficient")
