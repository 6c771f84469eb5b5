"""The real kernels against the formula in 32 bits. Each version of flash-attn is skipped where it cannot run."""

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_efficient import FlashAttention, MicroBatching
from lit_efficient.core.attention.kernels import FLASH_ATTN
from tests.support.attention import compared, decoder, fit_and_read, stack, three_axes
from tests.support.models import encoded, own_loss, text_batch, transformer, transformer_batch
from tests.support.training import assert_same_gradients, error, fit

pytestmark = pytest.mark.gpu

LENGTHS = [600, 333, 17, 512]
BF16 = {"accelerator": "cuda", "precision": "bf16-mixed"}


@pytest.fixture(params=["sdpa", *FLASH_ATTN])
def backend(request):
    kernel = FLASH_ATTN[request.param](torch.device("cuda")) if request.param in FLASH_ATTN else None
    if kernel is not None and kernel.obstacle is not None:
        pytest.skip(f"{kernel.name} {kernel.obstacle}")
    return request.param


def name_of(backend):
    return "SDPA" if backend == "sdpa" else FLASH_ATTN[backend].name


def wide(family="Llama", **options):
    return decoder(family, head_dim=64, initializer_range=0.05, **options)


def all_positions(task, batch):
    return task.net(**batch).logits.float().square().mean()


CASES = {
    "dense": lambda: (wide(), encoded([600, 600])),
    "right-padded": lambda: (wide(), encoded(LENGTHS)),
    "left-padded": lambda: (wide(), encoded(LENGTHS, left=True)),
    "sliding window": lambda: (wide("Mistral", sliding_window=100), encoded(LENGTHS)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("step", [own_loss, all_positions])
def test_as_close_to_the_formula_as_plain_bf16(backend, case, step):
    module, batch = CASES[case]()
    module.step = step
    with sdpa_kernel(SDPBackend.MATH):
        [exact] = fit(module, [batch], accelerator="cuda").gradients
        [plain] = fit(module, [batch], **BF16).gradients
    found = fit_and_read(module, [batch], FlashAttention(backend=backend), **BF16)
    assert name_of(backend) in found.text
    assert ("variable-length" in found.text) == (case != "dense"), found.text
    assert error(found.gradients[0], exact) < 3 * error(plain, exact)


def test_an_encoder_with_narrow_heads(backend):
    found = compared(transformer("bert"), [transformer_batch("bert")], backend=backend, tolerance=0.03, **BF16)
    assert name_of(backend) in found.text


@pytest.mark.parametrize("case", CASES)
def test_fp32_is_exact_and_fused(case):
    module, batch = CASES[case]()
    found = compared(module, [batch], accelerator="cuda", tolerance=1e-4)
    assert "SDPA memory-efficient" in found.text
    assert "bf16-mixed" in found.text


def test_checkpointing_and_pieces(backend):
    module, batch = CASES["right-padded"]()
    expected = fit(module, [batch], **BF16)
    module.net.gradient_checkpointing_enable({"use_reentrant": False})
    found = fit(module, [batch], FlashAttention(backend=backend), MicroBatching(size=2), **BF16)
    assert_same_gradients(found, expected, 0.03)


def test_dropout_is_the_same_when_recomputed(backend):
    if backend in ("fa3", "fa4"):
        pytest.skip("has no dropout")
    module = wide(attention_dropout=0.3)
    expected = fit(module, [encoded(LENGTHS)], FlashAttention(backend=backend), **BF16)
    module.net.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_gradients(fit(module, [encoded(LENGTHS)], FlashAttention(backend=backend), **BF16), expected, 0.01)


def test_compiled_blocks():
    class Compiles(Callback):
        def on_fit_start(self, trainer, module):
            for block in module.net.blocks:
                block.compile(backend="aot_eager", fullgraph=True)

    found = compared(stack(width=128), [text_batch(LENGTHS)], Compiles(), tolerance=0.03, **BF16)
    assert "compiled code" in found.text
    assert "quadratic" not in found.text


def test_memory_is_linear(backend):
    def peak(length):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fit(stack(three_axes, width=128), [text_batch([length] * 4)], FlashAttention(backend=backend), **BF16)
        return torch.cuda.max_memory_allocated() - before

    peak(1024)  # the libraries' workspaces
    assert peak(10240) < 12 * peak(1024)
