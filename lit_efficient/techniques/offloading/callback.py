"""Defines ``Offloading``, the callback that checks its settings, hands the run to ``placement``, and reports."""

from functools import partial
from typing import Any, Literal

from lightning.pytorch import Trainer
from typing_extensions import override

from lit_efficient.core import layers
from lit_efficient.core.blocks import describe
from lit_efficient.core.errors import SettingsError, share_or_auto
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, GivenUp
from lit_efficient.core.sizes import show
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.batching.retry import Retry
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.offloading.candidates import Candidate, find_candidates, layers_of
from lit_efficient.techniques.offloading.placement import Placement
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.optim.recipes import FUSED
from lit_efficient.techniques.recomputation.fitting import Fitting
from lit_efficient.techniques.recomputation.store import can_offload


class Offloading(Technique):
    """Keeps the weights of some layers in host memory, with their gradients and optimizer state.

    A layer gets a copy of its weights when it runs, and is recomputed in backward. The offloaded weights stay ordinary
    parameters on the CPU, so your own optimizer updates them, and results and checkpoints are those of the plain run.

    Example::

        Trainer(accelerator="gpu", devices=1, callbacks=[Offloading()])

    Args:
        fraction: The share of the layers to offload, frozen ones first. ``"auto"`` is as few as the limit needs.
        targets: Class names or name patterns of the layers that may be offloaded. ``None`` is the repeated blocks,
            and all other layers with weights, such as embeddings and heads.
    """

    _stage = Stage.OFFLOADING
    _in_evaluation = True

    def __init__(self, *, fraction: float | Literal["auto"] = "auto", targets: str | list[str] | None = None) -> None:
        self.fraction = share_or_auto("Offloading's `fraction`", fraction)
        self._patterns = layers.patterns("Offloading's `targets`", targets)
        self.targets = targets

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        if run.trainer.world_size > 1 and self._origin != "strategy":
            raise SettingsError(
                "Offloading works on one device. On several, use `ZeroStrategy`, which shares weights and optimizer "
                "state out among them, and has `offload: true`."
            )
        super()._refuse_unsupported(run)

    @override
    def _brings(self, trainer: Trainer) -> list[Technique]:
        return [Fitting(), Retry()]

    def _candidates(self, run: Run) -> list[Candidate]:
        loss = run.find(ChunkedLoss)
        return find_candidates(run.module, self._patterns, set(loss._candidates(run.module).values() if loss else ()))

    @override
    def _prepare(self, run: Run) -> None:
        if can_offload(run.trainer.strategy.root_device) and run.trainer.world_size == 1:
            find, share = partial(self._candidates, run), None if self.fraction == "auto" else float(self.fraction)
            run.services[Placement] = Placement(run, find, share, is_asked=self._origin != "strategy")

    @override
    def _apply(self, run: Run) -> Report:
        if Placement not in run.services:
            self._candidates(run) if self._patterns else None  # a wrong pattern is an error on any device
            return partial(self._report_nothing, run)
        lean, allowed = run.find(LeanOptimizer), getattr(run.trainer.strategy, "allow", ())
        may_shrink_state = lean is not None and (lean.name != FUSED or "lean_optimizer" in allowed)
        run.services[Placement].settle(may_shrink_state=may_shrink_state)
        return partial(self._report, run.services[Placement])

    def _report_nothing(self, run: Run) -> list[Any]:
        if self._origin == "strategy":
            return []
        reason = f"the model is on {run.trainer.strategy.root_device.type}, so there is nothing to offload to"
        self._warn_no_effect(reason)
        return [GivenUp("offloading", reason)]

    def _report(self, placement: Placement) -> list[tuple[str, str]]:
        if placement.streamer is None:
            is_asked = self._origin != "strategy"
            return [("offloading", "not needed: weights, gradients and optimizer state fit")] * is_asked
        bound, weights = placement.streamer.bound, placement.on_host
        traffic = sum(each.bytes * (1 + each.is_recomputed) for each in bound)
        traffic += sum(each.nbytes for each in weights if each.requires_grad)
        update = ", and updates on the CPU" * any(each.requires_grad for each in weights)
        outcome = (
            f"{len(bound)} of {len(placement.candidates)} layers in {show(placement.bytes_of(weights))} of host "
            f"memory; each step moves up to {show(traffic)}, recomputes them{update}"
        )
        return [Applied(describe(layers_of(bound)), outcome)]
