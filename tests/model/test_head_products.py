import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_efficient import ChunkedLoss
from lit_efficient.compat import private
from lit_efficient.monitor.flops import FlopCounter
from lit_efficient.techniques.loss import head_products
from tests.support.training import Task, assert_same_gradients, fit

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def loss(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1])


@pytest.mark.parametrize("bias", [False, True])
def test_onednn_gives_the_same_gradients_for_the_same_flops(bias, monkeypatch):
    calls, linear = [], private.onednn_linear
    monkeypatch.setattr(private, "onednn_linear", lambda *tensors: calls.append(1) or linear(*tensors))
    module = Task(nn.Sequential(nn.Linear(8, 130), nn.Linear(130, 33_001, bias=bias)), loss)
    batches = [(torch.randn(101, 8), torch.randint(33_001, (101,))) for _ in range(2)]
    flops, plain = {}, fit(module, batches)
    for is_faster in (False, True):
        monkeypatch.setattr(head_products, "onednn_is_faster", lambda answer=is_faster: answer)
        with FlopCounter() as counter:
            assert_same_gradients(fit(module, batches, ChunkedLoss(chunk_tokens=40)), plain)
        assert bool(calls) == is_faster
        flops[is_faster] = counter.flops
    assert flops[True] == flops[False]
