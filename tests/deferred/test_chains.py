"""Whatever a step does with packed hidden states or deferred logits, it gets the plain values and gradients."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from lit_efficient import ChunkedLoss, SequencePacking
from lit_efficient.core.errors import DeferredError
from tests.deferred.chains import IN_PLACE, chains, read, run
from tests.packing.test_hand_written import Block, Net
from tests.support.models import text_batch
from tests.support.training import Notes, Task, fit

LENGTHS = [5, 2, 6, 3]
SOURCES = {
    "hidden states": (lambda net, tokens: net.hidden(tokens), lambda: [SequencePacking()]),
    "logits": (lambda net, tokens: net(tokens), lambda: [ChunkedLoss(chunk_tokens=8)]),
    "logits of packed blocks": (lambda net, tokens: net(tokens), lambda: [SequencePacking(), ChunkedLoss()]),
}


def outcome(source, chain, kept, with_gradients, callbacks):
    """The chain runs in the second step, since the first without gradients only learns what is read."""
    seen = Notes()

    def step(task, batch):
        real, values = batch[0] != 0, []
        with torch.set_grad_enabled(with_gradients):
            first = SOURCES[source][0](task.net, batch[0])
            if task.global_step:
                results, trace = run(chain, first, real)
                values = [read(results[-min(back, len(results))], real) for back in kept]
                seen.extend([type(first), trace, [each.detach() for each in values]])
        return sum(values, 0 * task.net.head.bias.sum())

    torch.manual_seed(0)
    net = Net(Block)
    net.head = nn.Linear(16, 18)
    record = fit(Task(net, step), [text_batch(LENGTHS, seed) for seed in range(2)], *callbacks)
    return *seen, record.gradients[-1]


@pytest.mark.parametrize("with_gradients", [True, False])
@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=40)
@given(chain=chains, kept=st.lists(st.integers(1, 8), max_size=2).map(lambda more: [1, *more]))
def test_any_chain_of_operations(source, with_gradients, chain, kept):
    names = {link[0] for link in chain}
    assume(not ("chunk" in names and names & IN_PLACE.keys()))  # torch refuses that, and a deferred tensor does not
    try:
        _, *plain = outcome(source, chain, kept, with_gradients, [])
    except RuntimeError:  # the chain has changed in place what backward needs
        assume(False)
    try:
        kind, *found = outcome(source, chain, kept, with_gradients, SOURCES[source][1]())
    except DeferredError:
        assert names & IN_PLACE.keys()
        assert names & {"autograd function", "vmap"}
        return
    assert kind is not torch.Tensor
    assert found[0] == plain[0]
    torch.testing.assert_close(found[1], plain[1], rtol=1e-4, atol=1e-4, equal_nan=True)
    assert (found[2] - plain[2]).nan_to_num().norm() <= 1e-4 * plain[2].nan_to_num().norm() + 1e-4
