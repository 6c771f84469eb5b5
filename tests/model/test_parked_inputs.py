"""Parking in host memory: its order of events against a strict double, and the real transfers on a GPU."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_efficient import ActivationCheckpointing
from lit_efficient.techniques.recomputation import store
from tests.support.meters import peak_bytes
from tests.support.models import encoded, text_batch
from tests.support.stacks import decoder, llama
from tests.support.training import assert_same_gradients, fit

policies = pytest.mark.parametrize("policy", ["full", "selective"])


class LateLink:
    """Copies only when it is waited for, and spoils what is read too early. Its host memory is not torch's."""

    def __init__(self):
        self.events = []

    def to_host(self, source):
        self.events.append("park")
        return self._start(torch.from_numpy(np.empty(source.nbytes, np.uint8)).view(source.dtype), source)

    def to_device(self, source):
        self.events.append("fetch")
        return self._start(torch.empty_like(source), source)

    def _start(self, target, source):
        target.view(torch.uint8).fill_(255)
        return target, [(target, source)]

    def wait_on_host(self, done):
        assert not done

    def wait(self, done):
        self.events.append("wait")
        while done:
            torch.Tensor.copy_(*done.pop())


@pytest.fixture
def link(monkeypatch):
    double = LateLink()
    monkeypatch.setattr(store, "Link", lambda device: double)
    monkeypatch.setattr(store, "can_offload", lambda device: True)
    return double


@policies
def test_parked_tensors_leave_the_device_and_come_back_whole(policy, link):
    module, batches = decoder(16, 16, dropout=0.1), [text_batch([64] * 16)]
    parked, kept = (ActivationCheckpointing(policy=policy, offload=offload) for offload in (True, False))
    assert peak_bytes(lambda: fit(module, batches, parked)) < 0.85 * peak_bytes(lambda: fit(module, batches, kept))
    found = fit(module, batches * 2, parked)
    assert_same_gradients(found, fit(module, batches * 2))
    assert not found.no_effect


def test_each_copy_has_a_block_to_hide_behind(link):
    fit(decoder(3, 32), [text_batch([128] * 4)], ActivationCheckpointing(policy="full", offload=True))
    forward, backward = link.events[:5], link.events[5:]
    assert forward == ["park", "park", "wait", "park", "wait"]
    assert backward == ["fetch", "wait", "fetch", "wait", "wait"]


def test_a_mask_that_all_blocks_get_is_parked_once(link):
    module, batches = llama(3, 32), [encoded([128, 100, 90, 128])]
    found = fit(module, batches, ActivationCheckpointing(policy="full", offload=True))
    assert_same_gradients(found, fit(module, batches))
    assert link.events.count("park") == 3 + 1


def test_no_more_is_parked_than_the_host_can_hold(link, monkeypatch):
    module, batches, one_input = decoder(6, 32), [text_batch([128] * 4)] * 2, 4 * 128 * 32 * 4
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3 * one_input, total=2**40))
    found = fit(module, batches, ActivationCheckpointing(policy="full", offload=True))
    assert_same_gradients(found, fit(module, batches))
    assert link.events.count("park") == 2 * len(batches)


@given(st.lists(st.integers(0, 4), max_size=3), st.data())
def test_a_kept_tensor_has_the_values_and_strides_of_any_view(shape, data):
    strides = [data.draw(st.integers(0, 7)) for _ in shape]
    tensor = torch.randn(100).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    expected, kept = tensor.clone(), store.Kept(tensor)
    tensor.untyped_storage().fill_(0)
    assert torch.equal(kept.get(), expected)
    assert kept.get().stride() == tensor.stride()


@pytest.mark.gpu
@policies
def test_offloading_on_a_gpu(policy):
    module, batches = decoder(24, 128, dropout=0.1), [text_batch([512] * 32, seed) for seed in range(3)]
    plain, peaks = fit(module, batches, accelerator="cuda"), []
    for offload in (False, True):
        torch.cuda.reset_peak_memory_stats()
        found = fit(module, batches, ActivationCheckpointing(policy=policy, offload=offload), accelerator="cuda")
        peaks.append(torch.cuda.max_memory_allocated())
        assert_same_gradients(found, plain, 1e-4)
        assert not found.no_effect
    assert peaks[1] < 0.8 * peaks[0]
