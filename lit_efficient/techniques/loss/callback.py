"""``ChunkedLoss``."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from typing_extensions import override

from lit_efficient.core import layers
from lit_efficient.core.attach import Attachments
from lit_efficient.core.errors import SettingsError, positive_int
from lit_efficient.core.interception import intercept
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, GivenUp, Row
from lit_efficient.core.technique import STEPS, Report, Run, Technique
from lit_efficient.techniques.loss.lazy_head import LazyHead
from lit_efficient.techniques.loss.lazy_logits import with_real_logits


class ChunkedLoss(Technique):
    """Computes a linear head and its loss a few tokens at a time, and skips the ignored positions.

    The loss may be a cross-entropy, log-probabilities of labels, or a divergence from a teacher. The full logits never
    exist, unless the step uses them in another way, which then still works. It applies to every kind of step.

    Example::

        Trainer(callbacks=[ChunkedLoss()])

    Args:
        head: Class names or name patterns of the head. ``None`` finds the linear layer that feeds the loss.
        chunk_tokens: The tokens in a chunk. ``None`` chooses by device and vocabulary.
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
        make = partial(
            LazyHead, chunk_tokens=self.chunk_tokens, is_updated_in_step=not run.module.automatic_optimization
        )
        heads = [make(name, layer) for name, layer in self._candidates(run.module).items()]
        steps = _LazySteps(heads)
        for name in STEPS:
            run.attachments.wrap(run.trainer.strategy, name, partial(steps.run, name == "training_step"))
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
        # Unasked, only where the logits are larger than what they are made from.
        return {
            name: layer
            for name, layer in likely.items()
            if self._origin != "strategy" or layer.out_features > layer.in_features
        }

    def _report(self, heads: list[LazyHead]) -> list[tuple[str, str]]:
        rows: list[tuple[str, str]] = []
        for head in (head for head in heads if head.reached_loss):
            checked = "" if head.error is None else f"; gradient error {head.error:.1e}"
            outcome = f"{head.layer.out_features:,} classes, {head.chunk_tokens:,} tokens at a time{checked}"
            if head.other_use is not None:
                outcome += f"; the step's other use of the logits ({head.other_use}) needs them in full"
            rows.append(Applied(head.name, outcome))
        if rows:
            return rows
        reason = "no linear layer with many classes was found" if not heads else _why_unused(heads[-1])
        self._warn_no_effect(reason)
        is_event = any(head.obstacle or head.other_use for head in heads)
        return [(GivenUp if is_event else Row)("chunked loss", f"unchanged: {reason}")]


class _LazySteps:
    """Makes heads lazy for the length of a step, so that between steps the module is just as its author wrote it."""

    def __init__(self, heads: list[LazyHead]) -> None:
        self._heads = {True: list(heads), False: list(heads)}

    def run(self, in_training: bool, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (heads := self._heads[in_training]):
            return step(*args, **kwargs)
        with Attachments() as attachments:
            for head in heads:
                head.in_training = in_training
                attachments.callback(head.families.clear)
                intercept(attachments, head.layer, Stage.LOSS, head.call)
            output = with_real_logits(step(*args, **kwargs), "returning them")
            for head in heads:
                for family in head.families:  # the weights will change, so what is kept cannot wait
                    family.compute("keeping them")
        if in_training:
            self._heads[True] = [head for head in heads if head.reached_loss or head.other_use is None]
        return output


def _is_plain_linear(layer: nn.Module) -> bool:
    if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer):
        return False
    if parametrize.is_parametrized(layer):  # reading its weight would run code, such as a power iteration
        return False
    return type(layer.weight) in (nn.Parameter, Tensor) and layer.weight.is_floating_point()  # type: ignore[operator]


def _why_unused(head: LazyHead) -> str:
    if head.obstacle is not None:
        return f"{head.name} is left alone, as {head.obstacle}"
    if head.other_use is not None:
        return f"the output of {head.name} goes to {head.other_use}, which needs it in full"
    return f"{head.name} did not run, or ran in compiled code; name the head with `head`"
