"""The callback ``MixtureOfExperts``, which converts the MLPs before a run and balances them during it."""

import math
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from typing_extensions import override

from lit_efficient.compat import packages
from lit_efficient.core import layers, log, sharding
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied
from lit_efficient.core.technique import Report, Run, Technique, callbacks_of
from lit_efficient.techniques.experts import converting
from lit_efficient.techniques.experts.balancing import Balancer
from lit_efficient.techniques.experts.checking import RoutingCheck
from lit_efficient.techniques.experts.converting import Mixture
from lit_efficient.techniques.experts.finding import find_mlps, holder_of
from lit_efficient.techniques.experts.linear import ExpertLinear

_NONE_FOUND = "no MLP that widens and narrows its tokens was found; name one with `targets`"


class MixtureOfExperts(Technique):
    """Turns each MLP into ``experts`` copies, of which a router picks ``top_k`` for each token.

    The model starts with exactly its dense outputs. It stays changed after ``fit``, and its checkpoints need this
    library to load.

    Example::

        Trainer(callbacks=[MixtureOfExperts(experts=8, top_k=2)])

    Args:
        experts: The copies of each MLP.
        top_k: How many of them each token goes through.
        targets: Class names or name patterns of MLPs, or of what holds them. ``None`` finds them.
        aux_weight: The weight of each MLP's balancing loss.
    """

    _stage = Stage.EXPERTS
    _in_evaluation = True
    _balancer: Balancer | None = None

    def __init__(
        self, *, experts: int = 8, top_k: int = 2, targets: str | list[str] | None = None, aux_weight: float = 0.01
    ) -> None:
        if type(experts) is not int or experts < 2:
            raise SettingsError(f"MixtureOfExperts's `experts` must be a whole number of at least 2, not {experts!r}.")
        if type(top_k) is not int or not 1 <= top_k <= experts:
            raise SettingsError(
                f"MixtureOfExperts's `top_k` must be a whole number from 1 to `experts` ({experts}), not {top_k!r}."
            )
        if type(aux_weight) not in (int, float) or not 0 <= aux_weight < math.inf:
            raise SettingsError(f"MixtureOfExperts's `aux_weight` must be a number of at least 0, not {aux_weight!r}.")
        self._patterns = layers.patterns("MixtureOfExperts's `targets`", targets)
        self.experts, self.top_k, self.targets, self.aux_weight = experts, top_k, targets, aux_weight

    @override
    def _reshape(self, run: Run) -> None:
        present = converting.mixture_in(run.module)
        saved = None if run.checkpoint is None else converting.mixture_of(run.checkpoint["state_dict"])
        for whose, found in (("module already", present), ("checkpoint", saved)):
            if found is not None and (found.experts, found.top_k) != (self.experts, self.top_k):
                raise SettingsError(
                    f"The {whose} has {found}. Set MixtureOfExperts's `experts: {found.experts}` and "
                    f"`top_k: {found.top_k}`, or start from the dense model."
                )
        if present is None:
            mixture = saved or Mixture(find_mlps(run.module, self._patterns), self.experts, self.top_k)
            converting.convert(run.module, mixture)
            for other in callbacks_of(run.trainer) if run.fitting else ():
                if packages.is_a(other, StochasticWeightAveraging, WeightAveraging):  # it has copied the dense module
                    other.setup(run.trainer, run.module, "fit")
        if run.checkpoint is not None and saved is None and converting.routers_in(run.module):
            converting.spread_dense_weights(run.checkpoint["state_dict"], run.module)
            run.attachments.set(run.trainer.strategy, "load_optimizer_state_dict", partial(_restore_rates, run.trainer))

    @override
    def _apply(self, run: Run) -> Report:
        with sharding.whole_weights(run.trainer):
            mixture = converting.mixture_in(run.module)
            rows = [] if mixture is None else _describe(run.module, mixture)
        if mixture is None:
            self._warn_no_effect(_NONE_FOUND)
            return lambda: [("MLPs", f"unchanged: {_NONE_FOUND}")]
        if not run.fitting:
            return lambda: rows
        routers = converting.routers_in(run.module)
        if not any(router.weight.requires_grad for router in routers.values()):
            self._warn_no_effect("its experts and routers are frozen; with LoRA, name the MLPs in `also_train`")
        check = RoutingCheck(run, mixture.mlps)
        run.attachments.set(self, "_balancer", Balancer(run, routers.values(), self.aux_weight))
        return lambda: [*rows, ("routing", check.outcome())]

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, pl_module, *args, **kwargs)
        if self._balancer is not None:
            self._balancer.log()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_balancer": None}


def _describe(module: LightningModule, mixture: Mixture) -> list[tuple[str, str]]:
    experts = [layer for layer in module.modules() if isinstance(layer, ExpertLinear)]
    each = sum(weight.numel() for layer in experts for weight in layer.parameters(recurse=False)) // mixture.experts
    total = sum(weight.numel() for weight in module.parameters())
    active = total - (mixture.experts - mixture.top_k) * each
    first, *others = map(holder_of, mixture.mlps)
    return [
        Applied(f"{first} and {len(others)} more" if others else first, str(mixture)),
        ("parameters", f"{total:,}, of which {active:,} act on a token"),
        Applied("checkpoints", "checkpoints need lit_efficient to load: through this callback, or `EfficientMixin`"),
    ]


def _restore_rates(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """The learning rates are all that a dense model's optimizer can pass on."""
    for optimizer, saved in zip(trainer.optimizers, checkpoint["optimizer_states"], strict=False):
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            if "lr" in saved_group:
                group["lr"] = saved_group["lr"]
    log.warn(
        "MixtureOfExperts starts from a dense checkpoint: weights, step count and schedule go on, and the optimizer's "
        "state starts anew."
    )
