import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lit_efficient.core.blocks import describe, find_blocks
from lit_efficient.core.errors import SettingsError
from tests.support.models import GPT, transformer
from tests.support.stacks import DecoderBlock, Residual, ResNet, Stack, decoder


class Holder(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        raise NotImplementedError


class WithExperts(Holder):
    def __init__(self):
        super().__init__(norm=nn.LayerNorm(6), experts=nn.ModuleList(Residual() for _ in range(8)))


def many(make, count=2):
    return nn.ModuleList(make() for _ in range(count))


def dense():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU())


def found(module, *patterns):
    return describe(find_blocks("`blocks`", patterns or None, module))


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 2]}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: transformer("llama"), "2 × LlamaDecoderLayer in net.model.layers"),
        (lambda: transformer("gpt2"), "2 × GPT2Block in net.transformer.h"),
        (lambda: transformer("bert"), "2 × BertLayer in net.bert.encoder.layer"),
        (lambda: transformer("t5"), "1 × T5Block in net.encoder.block, 1 × T5Block in net.decoder.block"),
        (lambda: hf.ViTModel(hf.ViTConfig(**SMALL)), "2 × ViTLayer in "),
        (
            lambda: hf.MixtralModel(hf.MixtralConfig(num_key_value_heads=1, **SMALL)),
            "2 × MixtralDecoderLayer in layers",
        ),
        (
            lambda: hf.ResNetModel(hf.ResNetConfig(**STAGES)),
            "1 × ResNetBottleNeckLayer in encoder.stages.0.layers, 2 ×",
        ),
        (lambda: hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, **STAGES)), "1 × ConvNextLayer in"),
        (lambda: hf.SwinModel(hf.SwinConfig(embed_dim=8, depths=[2, 2], num_heads=[1, 1])), "2 × SwinLayer in"),
        (lambda: GPT(layers=3), "3 × TransformerEncoderLayer in blocks.layers"),
        (
            lambda: nn.Transformer(8, 2, 2, 1, 8, batch_first=True),
            "2 × TransformerEncoderLayer in encoder.layers, 1 × TransformerDecoderLayer in decoder.layers",
        ),
        (ResNet, "2 × BasicBlock in layer1, 2 × BasicBlock in layer2"),
        (lambda: ResNet(depths=(1, 1)), "1 × BasicBlock in layer1, 1 × BasicBlock in layer2"),
        (decoder, "2 × DecoderBlock in net.1"),
        (lambda: nn.Sequential(nn.Linear(6, 6), Residual(), nn.ReLU(), Residual()), "2 × Residual"),
        (lambda: nn.Sequential(dense(), dense(), nn.Linear(4, 2)), "2 × Sequential"),
        (lambda: Holder(block1=WithExperts(), block2=WithExperts()), "2 × WithExperts"),
        (lambda: Holder(layers=many(WithExperts)), "2 × WithExperts in layers"),
        (
            lambda: Holder(layers=many(lambda: nn.ModuleList([Residual(), dense()]))),
            "1 × Residual in layers.0, 1 × Seq",
        ),
        (lambda: Holder(student=Stack(), teacher=Stack()), "3 × Residual in student.blocks, 3 × Residual in teacher"),
        (lambda: nn.ModuleDict({"wte": nn.Embedding(4, 6), "h": many(Residual)}), "2 × Residual in h"),
        (lambda: Holder(shared=nn.ModuleList([Residual()] * 4)), "1 × Residual in shared"),
    ],
)
def test_finds_the_repeated_layers(build, expected):
    model = build()
    assert (plain := found(model)).startswith(expected)
    for layer in list(model.modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.utils.parametrizations.weight_norm(layer)
    assert found(model) == plain


def test_single_operations_are_no_blocks():
    normed = nn.utils.parametrizations.weight_norm
    assert not found(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)))
    assert not found(many(lambda: normed(nn.Linear(4, 4))))


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3).filter(lambda depths: max(depths) > 1), st.data())
def test_stages_of_any_build_give_their_blocks(depths, data):
    container = data.draw(st.sampled_from([nn.ModuleList, lambda layers: nn.Sequential(*layers)]))
    stage = data.draw(st.sampled_from([container, lambda layers: Holder(blocks=container(layers), down=dense())]))
    blocks = [[DecoderBlock(4, 0.0) for _ in range(depth)] for depth in depths]
    model = Holder(stem=dense(), stages=nn.ModuleList(map(stage, blocks)), head=nn.Linear(4, 4))
    found = [layer for layer in find_blocks("", None, model).values() if type(layer) is not nn.Sequential]
    assert found == [block for each in blocks for block in each]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["LlamaMLP"], "1 × LlamaMLP in net.model.layers.0, 1 × LlamaMLP in net.model.layers.1"),
        (["layers.1"], "1 × LlamaDecoderLayer in net.model.layers"),
        (["layers"], "2 × LlamaDecoderLayer in net.model.layers"),
        (["layers.*"], "2 × LlamaDecoderLayer in net.model.layers"),
        (["*DecoderLayer", "mlp"], "2 × LlamaDecoderLayer in net.model.layers"),
    ],
)
def test_patterns_name_the_outermost_layers_that_run(patterns, expected):
    assert found(transformer("llama"), *patterns) == expected


def test_a_pattern_that_matches_nothing_lists_candidates():
    with pytest.raises(SettingsError, match=r"Did you mean 'LlamaDecoderLayer'\? Candidates: .*LlamaMLP.*layers\.1 "):
        found(transformer("llama"), "LlamaDecoder")
    with pytest.raises(SettingsError, match="no layer with a Python `forward`"):
        found(Holder(empty=nn.ModuleList()), "empty")
