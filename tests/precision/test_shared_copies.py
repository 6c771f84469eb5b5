import torch
import torch.nn.functional as F
from torch import nn

from lit_efficient import AutoPrecision
from lit_efficient.techniques.precision import plugin
from lit_efficient.techniques.precision.hardware import Hardware
from tests.support.memory import peak_of_fit
from tests.support.training import Task, assert_same_gradients, fit


def unrolled(task, batch):
    with torch.no_grad():
        task.net(batch[0])
    state = batch[0]
    for _ in range(60):
        state = state + 0.1 * task.net(state).tanh()
    return F.mse_loss(state.float(), batch[1])


def test_a_cell_that_is_called_again_and_again_keeps_one_copy_of_its_weight(monkeypatch):
    monkeypatch.setattr(plugin, "inspect_hardware", lambda device: Hardware("this CPU", "bf16-mixed", "has bf16"))
    module, batches = Task(nn.Linear(256, 256), unrolled), [(torch.randn(2, 256), torch.randn(2, 256))] * 2
    copy = module.net.weight.nbytes // 2
    ours, stock = (
        peak_of_fit(module, batches, plugins=AutoPrecision()),
        peak_of_fit(module, batches, precision="bf16-mixed"),
    )
    assert stock - ours > 50 * copy
    assert_same_gradients(fit(module, batches, plugins=AutoPrecision()), fit(module, batches, precision="bf16-mixed"))
