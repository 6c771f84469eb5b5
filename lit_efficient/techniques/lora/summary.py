"""LoRA's rows in the report at the start of a run."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from lit_efficient.core.report import Applied, GivenUp
from lit_efficient.core.sizes import show
from lit_efficient.techniques.lora.settings import Settings
from lit_efficient.techniques.lora.stand_in import stand_ins
from lit_efficient.techniques.lora.surgery import adapters_of

_MOST_KINDS = 8


def rows(module: nn.Module, settings: Settings, passed_over: dict[str, str]) -> Iterator[tuple[str, str]]:
    adapters = adapters_of(module)
    matrices = {matrix for pair in adapters.values() for matrix in pair}
    yield Applied(_kinds(adapters), f"adapters of rank {settings.rank}: {_count(matrices):,} parameters")
    others = {name: weight for name, weight in module.named_parameters() if weight not in matrices}
    trained = {name: weight for name, weight in others.items() if weight.requires_grad}
    if trained:
        owners = (name.replace(".base_layer.", ".").rpartition(".")[0] or name for name in trained)
        yield _kinds(owners), f"trained in full: {_count(trained.values()):,} parameters"
    yield Applied("everything else", "the rest is frozen; a new head has to be named in `also_train`")
    quantized = {layer: parts for _, layer in stand_ins(module) if "codes" in (parts := layer.parts())}
    if quantized:
        before = sum(layer.plain_shape.numel() * parts["scales"].itemsize for layer, parts in quantized.items())
        after = sum(parts["codes"].nbytes + parts["scales"].nbytes for parts in quantized.values())
        yield Applied(
            f"{len(quantized)} frozen linear layer(s)", f"{settings.quantize}: {show(after)}, was {show(before)}"
        )
    for reason in dict.fromkeys(passed_over.values()):
        yield GivenUp(_kinds(name for name in passed_over if passed_over[name] == reason), f"no adapter: {reason}")


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))


def _kinds(names: Iterable[str]) -> str:
    """Such as ``24 layers: q_proj, v_proj``."""
    last_parts = {name: name.rpartition(".")[2] for name in names}
    kinds = list(dict.fromkeys(name if last.isdigit() else last for name, last in last_parts.items()))
    listed = ", ".join(kinds[:_MOST_KINDS] + ["..."] * (len(kinds) > _MOST_KINDS))
    return listed if len(kinds) == len(last_parts) <= _MOST_KINDS else f"{len(last_parts)} layers: {listed}"
