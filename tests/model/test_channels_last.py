import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lit_efficient import ActivationCheckpointing, ChannelsLast, Compile, LeanOptimizer
from tests.support.models import adamw, class_loss, mlp, table_batches
from tests.support.stacks import ConvNet, flatten, image_batches, resnet
from tests.support.training import Task, assert_same_gradients, fit


class Layouts(TorchDispatchMode):
    """Notes whether each convolution gives channels-last."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen += [result.stride(1) == 1] if func is torch.ops.aten.convolution.default else []
        return result


@pytest.mark.parametrize(
    "others",
    [[], [ActivationCheckpointing()], [Compile(backend="aot_eager")]],
    ids=["alone", "checkpointed", "compiled"],
)
def test_a_resnet(others, accelerator, caplog):
    module = resnet(dropout=0.0)
    with Layouts() as layouts:
        record = fit(module, image_batches(), ChannelsLast(), *others, accelerator=accelerator)
    assert layouts.seen[-1]
    plain = fit(module, image_batches(), accelerator=accelerator)
    assert_same_gradients(record, plain, 1e-4)
    torch.testing.assert_close(record.module.state_dict(), plain.module.state_dict())
    assert "against the usual one" in caplog.text
    assert not record.no_effect


@pytest.mark.parametrize(("kind", "shape"), [(nn.Conv2d, (1, 8, 8)), (nn.Conv3d, (3, 4, 4, 4))])
def test_grey_images_and_volumes(kind, shape):
    module, batches = (
        Task(ConvNet(flatten, kind, shape[0]), class_loss),
        [(torch.randn(6, *shape), torch.arange(6) % 4)],
    )
    with Layouts() as layouts:
        record = fit(module, batches, ChannelsLast())
    assert layouts.seen[-1]
    assert_same_gradients(record, fit(module, batches))


def test_weights_state_and_outputs_keep_their_layout(tmp_path):
    def step(task, batch):
        return {"loss": class_loss(task, batch), "features": task.net.first(batch[0]).detach()}

    record = fit(Task(ConvNet(flatten), step, adamw), image_batches(), ChannelsLast(), LeanOptimizer())
    record.trainer.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)
    state = [each for entry in saved["optimizer_states"][0]["state"].values() for each in entry.values()]
    assert all(each.is_contiguous() for each in (*saved["state_dict"].values(), *state, record.outputs[0]["features"]))


@pytest.mark.parametrize("start", [0, 1])
def test_a_layer_that_takes_a_view_keeps_the_usual_layout(start, caplog):
    def step(task, batch):
        task.calls += 1
        task.net.flatten = (lambda x: x.view(len(x), -1)) if task.global_step >= start else flatten
        return class_loss(task, batch)

    module = Task(ConvNet(flatten), step, calls=0)
    record = fit(module, image_batches(), ChannelsLast())
    assert_same_gradients(record, fit(module, image_batches()))
    assert record.module.calls == 3
    assert ("net keeps the usual layout" in caplog.text) == (start == 0)  # the report comes after one step


def test_a_write_through_what_is_no_longer_a_view_keeps_the_usual_layout(caplog):
    def halved(x):
        x = x.clone()
        x.reshape(len(x), -1).mul_(0.5)
        return x.flatten(1)

    record = fit(module := Task(ConvNet(halved), class_loss), image_batches(), ChannelsLast())
    assert_same_gradients(record, fit(module, image_batches()))
    assert "net keeps the usual layout, as that would change its results" in caplog.text


def test_no_convolution():
    assert "no 2-D or 3-D convolution" in fit(mlp(), table_batches(), ChannelsLast()).no_effect[0]
