"""A quantized layer is the plain layer on its dequantized weight, and keeps no such weight."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lit_efficient.techniques.lora.quantized import QuantizedLinear
from tests.support.training import error


def quantized(plain, form):
    return QuantizedLinear(plain, form, plain.weight.device)


@pytest.mark.parametrize(("form", "rounding"), [("nf4", 0.16), ("int8", 0.005)])
@settings(max_examples=20)
@given(inputs=st.integers(1, 150), outputs=st.integers(1, 70), rows=st.lists(st.integers(1, 3), max_size=2))
def test_any_shape_gives_the_outputs_and_gradients_of_its_weight(form, rounding, accelerator, inputs, outputs, rows):
    plain = nn.Linear(inputs, outputs, device=accelerator)
    plain.weight.data[1:3] = 0
    layer = quantized(plain, form)
    assert (layer.weight - plain.weight).abs().max() <= rounding * plain.weight.abs().max()
    x = torch.randn(*rows, inputs, device=accelerator, requires_grad=True)
    found, expected = layer(x), F.linear(x, layer.weight, plain.bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), (x, plain.bias)) for each in (found, expected))
    )


def test_nf4_is_that_of_bitsandbytes_own_layers(accelerator):
    from bitsandbytes import functional

    plain = nn.Linear(128, 32, device=accelerator)
    expected = functional.dequantize_4bit(*functional.quantize_4bit(plain.weight.data, blocksize=64, quant_type="nf4"))
    assert error(quantized(plain, "nf4").weight, expected) < 1e-6


@pytest.mark.parametrize("form", ["nf4", "int8"])
def test_backward_keeps_only_the_codes_and_the_output_may_be_changed_in_place(form, accelerator):
    layer, kept = quantized(nn.Linear(128, 64, bias=False, device=accelerator), form), []
    x = torch.randn(2, 3, 128, device=accelerator, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        with torch.autocast(accelerator, torch.bfloat16):
            output = layer(x)
        assert {each.data_ptr() for each in kept} == {each.data_ptr() for each in layer.parameters()}
    output.mul_(2).sum().backward()
    assert output.dtype == torch.bfloat16
    assert error(x.grad, 2 * layer.weight.sum(0).expand_as(x)) < 0.01
