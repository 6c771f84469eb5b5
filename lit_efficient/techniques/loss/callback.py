"""Defines the callback ``ChunkedLoss``, which puts a ``Head`` in front of each linear layer that may feed the loss."""

from functools import partial

from torch import Tensor, nn
from torch.nn.utils import parametrize
from typing_extensions import override

from lit_efficient.core import layers
from lit_efficient.core.errors import SettingsError, positive_int
from lit_efficient.core.interception import has_own_forward, intercept
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, GivenUp, Row
from lit_efficient.core.steps import TRAINING
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.deferred.lifetime import Lifetime
from lit_efficient.techniques.loss.head import Head


class ChunkedLoss(Technique):
    """Computes a linear head and its loss a few tokens at a time, and skips the ignored positions.

    The loss may be a cross-entropy, log-probabilities of labels, or a divergence from a teacher. The full logits never
    exist, unless the step uses them in another way, which then still works. It applies to every kind of step.

    Example::

        Trainer(callbacks=[ChunkedLoss()])

    Args:
        head: Class names or name patterns of the head. ``None`` finds the linear layer that feeds the loss.
        chunk_tokens: The tokens in a chunk. ``None`` chooses by device, vocabulary and memory limit.
    """

    _stage = Stage.LOSS
    _in_evaluation = True

    def __init__(self, *, head: str | list[str] | None = None, chunk_tokens: int | None = None) -> None:
        self._patterns = layers.patterns("ChunkedLoss's `head`", head)
        self.head = head
        if chunk_tokens is not None:
            positive_int("ChunkedLoss's `chunk_tokens`", chunk_tokens, otherwise="null")
        self.chunk_tokens = chunk_tokens

    @override
    def _apply(self, run: Run) -> Report:
        is_asked = self._origin != "strategy"
        heads = [Head(name, layer, self.chunk_tokens, is_asked) for name, layer in self._candidates(run.module).items()]
        run.services[Head] = heads
        run.attachments.callback(run.services.pop, Head)
        for head in heads:
            run.service(Lifetime)
            intercept(run.attachments, head.layer, Stage.LOSS, head.call)
        return partial(self._report, heads)

    def _candidates(self, module: nn.Module) -> dict[str, nn.Linear]:
        """Layers that may be the head. The first steps show which of them feed the loss."""
        linear = {name: layer for name, layer in module.named_modules() if _is_plain_linear(layer)}
        if self._patterns is not None:
            named = layers.matching("ChunkedLoss's `head`", self._patterns, module, dict(linear))
            # A head may be a small stack of layers that ends in the linear one.
            inside = [[name for name in linear if f"{name}.".startswith(f"{outer}.")] for outer in named]
            if not any(inside):
                raise SettingsError(
                    f"ChunkedLoss's `head` must name a plain nn.Linear or a layer with one, which {', '.join(named)} "
                    f"is not. Candidates: {', '.join(list(linear)[-8:]) or 'none'}."
                )
            return {names[-1]: linear[names[-1]] for names in inside if names}
        vocabularies = {layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)}
        widths = [layer.out_features for layer in linear.values()]
        likely = {
            name: layer
            for index, (name, layer) in enumerate(linear.items())
            if layer.out_features in vocabularies
            or index == len(widths) - 1
            or name.endswith(("head", "classifier"))
            or (layer.out_features == max(widths) and widths.count(max(widths)) == 1)
        }
        # As a default of the strategy, it takes only layers whose output is wider than their input.
        return {
            name: layer
            for name, layer in likely.items()
            if self._origin != "strategy" or layer.out_features > layer.in_features
        }

    def _report(self, heads: list[Head]) -> list[tuple[str, str]]:
        rows: list[tuple[str, str]] = [
            Applied(head.name, f"{head.layer.out_features:,} classes, {head.tokens_in_a_chunk:,} tokens at a time")
            for head in heads
            if head.tokens_in_a_chunk and TRAINING not in head.reads
        ]
        if rows:  # a teacher's head is as large as its student's, and a hidden layer that was a candidate is not
            classes = min(head.layer.out_features for head in heads if head.tokens_in_a_chunk)
            whole = [head for head in heads if TRAINING in head.reads and head.layer.out_features >= classes]
            return rows + [GivenUp(head.name, f"needed in full, for {head.reads[TRAINING]}") for head in whole]
        read = next((head for head in reversed(heads) if TRAINING in head.reads), None)
        if read is not None:
            reason = f"the output of {read.name} is needed in full, for {read.reads[TRAINING]}"
        elif heads:
            reason = f"{heads[-1].name} {heads[-1].why_plain}"
        else:
            reason = "no linear layer with many classes was found"
        self._warn_no_effect(reason)
        return [(Row if read is None else GivenUp)("chunked loss", f"unchanged: {reason}")]


def _is_plain_linear(layer: nn.Module) -> bool:
    if type(layer).forward is not nn.Linear.forward or has_own_forward(layer):
        return False
    if parametrize.is_parametrized(layer):  # reading its weight would run code, such as a power iteration
        return False
    return type(layer.weight) in (nn.Parameter, Tensor) and layer.weight.is_floating_point()  # type: ignore[operator]
