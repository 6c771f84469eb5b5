"""Checks on real rows that what lies between an MLP's linear layers acts on each token alone."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_efficient.core import rows, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.experts.routing import Probe, Router
from lit_efficient.core.randomness import NoRandomness
from lit_efficient.techniques.batching.trial_steps import Failure, Step, attempt
from lit_efficient.techniques.batching.trial import CommunicatesError, trial

_ROWS = 2
# Tokens that mix give differences near 1, and 16 bits round far below this.
_TOLERANCE = 0.1
_FIX = "Name the model's true MLPs with `targets`."


def check_routing(module: LightningModule, routers: Mapping[str, Router], step: Step, batch: Any) -> str:
    """Return the outcome in words, or raise if routing tokens changes what equal experts compute."""
    if not module.automatic_optimization:
        return "not checked: a trial of a manual step would run the optimizer"
    sample = _first_rows(batch, module.device)

    def outputs(mode: Literal["routed", "dense"]) -> dict[str, Tensor | None]:
        probes = {name: Probe(mode) for name in routers}
        with trial(module.trainer, module), NoRandomness(), Attachments() as attachments:
            for name, router in routers.items():
                attachments.set(router, "probe", probes[name])
                attachments.set(router, "routing", None)
            step(tree.fresh(sample))
        return {name: probe.output for name, probe in probes.items()}

    try:
        dense, routed = attempt(lambda: outputs("dense")), attempt(lambda: outputs("routed"))
    except CommunicatesError:
        return "not checked: the step exchanges data with other ranks"
    for outcome in (dense, routed):
        if isinstance(outcome, Failure) and (outcome is dense or outcome.out_of_memory):
            return f"not checked: the step fails on {_ROWS} rows ({outcome.summary})"
    if isinstance(routed, Failure):
        raise SettingsError(f"MixtureOfExperts: the step fails when tokens are routed ({routed.summary}). {_FIX}")
    assert not isinstance(dense, Failure)
    errors = {name: _error(routed[name], expected) for name, expected in dense.items() if expected is not None}
    for name, error in errors.items():
        if error > _TOLERANCE:
            raise SettingsError(
                f"MixtureOfExperts cannot route the tokens that enter {name}: they interact before the MLP ends. {_FIX}"
            )
    idle = len(dense) - len(errors)
    return f"equal experts give the dense outputs, error {max(errors.values(), default=0):.1e}" + (
        f"; {idle} MLP(s) did not run" if idle else ""
    )


def _first_rows(batch: Any, device: torch.device) -> Any:
    found = rows.RowFinder().find(batch)
    if found is None or found.count <= _ROWS:
        return batch
    index = torch.arange(_ROWS, device=device)
    return tree.replace(batch, {path: rows.select(part, range(_ROWS), index) for path, part in found.parts.items()})


def _error(found: Tensor | None, expected: Tensor) -> float:
    if found is None or found.shape != expected.shape:
        return torch.inf
    found, expected = found.float().nan_to_num(), expected.float().nan_to_num()
    # Against how tokens differ, since what they all share would hide that they have changed places.
    rows = expected.reshape(-1, expected.shape[-1])
    spread = (rows - rows.mean(0)).norm() + _TOLERANCE * expected.norm()
    return float((found - expected).norm() / spread.clamp(min=1e-30))
