"""Checks, at an MLP's first real call, that what lies between its linear layers acts on each token alone.

The layer that holds the MLP is called alone with equal experts, routed and dense, and has to give the same outputs.
Where the user's step calls the linear layers itself there is no such layer, and the autograd graph is read instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log, tree
from lit_efficient.core.blocks import find_blocks
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.interception import Forward, intercept, is_cache
from lit_efficient.core.isolation import isolated
from lit_efficient.core.order import Stage
from lit_efficient.core.randomness import NoRandomness
from lit_efficient.core.steps import Step
from lit_efficient.core.technique import Run
from lit_efficient.techniques.experts.finding import Mlp, Role, holder_of
from lit_efficient.techniques.experts.routing import Probe, Router

# Tokens that mix give differences near 1, and 16 bits round far below this.
_TOLERANCE = 0.1
_FIX = "Name the model's true MLPs with `targets`."
# Behind packing, so that the arguments are plain tensors, and in front of recomputation and compiled code.
_PLACE = Stage.ADAPTERS


class RoutingCheck:
    """Raises ``SettingsError`` from the call that shows an MLP's tokens to interact. MLPs go by their first layer."""

    def __init__(self, run: Run, mlps: list[Mlp]) -> None:
        module, self._device = run.module, run.trainer.strategy.root_device
        self._unchecked: dict[str, Any] = {name: module.get_submodule(name).router for name, *_ in mlps}
        self._errors: list[float] = []
        self._obstacle = "they did not run outside compiled code"
        self._widened: dict[str, list[Tensor]] = {}
        blocks, by_owner = find_blocks("", None, module), dict[nn.Module, list[str]]()
        for mlp in mlps:
            name, holder = next(iter(mlp)), holder_of(mlp)
            block = next((block for path, block in blocks.items() if f"{holder}.".startswith(f"{path}.")), None)
            owner = module.get_submodule(holder) if block is None else block
            by_owner.setdefault(owner, []).append(name)
            if owner is module or type(owner).forward is nn.Module.forward:
                for layer, role in mlp.items():
                    handler = partial(self._follow, name, role)
                    intercept(run.attachments, module.get_submodule(layer), _PLACE, handler)
        for owner, names in by_owner.items():
            intercept(run.attachments, owner, _PLACE, partial(self._call, owner, names))
        run.steps.add(run.attachments, Stage.EXPERTS, self._explain_failure)

    def outcome(self) -> str:
        parts = [f"equal experts give the dense outputs, error {max(self._errors):.1e}"] if self._errors else []
        parts += [f"{len(self._unchecked)} MLP(s) not checked: {self._obstacle}"] * bool(self._unchecked)
        return "; ".join(parts) or "no token reaches another inside an MLP"

    def _call(self, owner: nn.Module, names: list[str], forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling() and names and not ambient.checks:
            routers = {name: self._unchecked[name] for name in names if name in self._unchecked}
            names.clear()
            self._compare(partial(self._outputs, owner, routers, forward, (args, kwargs)))
        return forward(*args, **kwargs)

    def _compare(self, outputs: Callable[[Any], dict[str, Tensor]]) -> None:
        dense = None
        try:
            dense = outputs("dense")
            routed = outputs("routed")
        except Exception as error:
            if dense is not None and not is_out_of_memory(error):
                raise _failure(error) from error
            self._obstacle = f"their layer fails when called alone ({log.summary(error)})"
            return
        for name, expected in dense.items():
            self._errors.append(_error(routed.get(name), expected))
            if self._errors[-1] > _TOLERANCE:
                raise _interaction(name)
            del self._unchecked[name]

    def _outputs(
        self,
        owner: nn.Module,
        routers: dict[str, Router],
        forward: Forward,
        call: Any,
        mode: Literal["routed", "dense"],
    ) -> dict[str, Tensor]:
        probes = {name: Probe(mode) for name in routers}
        with torch.no_grad(), isolated(owner, self._device), NoRandomness(), Attachments() as attachments:
            for name, router in routers.items():
                attachments.set(router, "probe", probes[name])
                attachments.set(router, "routing", None)
            args, kwargs = _own_copy(call)
            forward(*args, **kwargs)
        return {name: probe.output for name, probe in probes.items() if probe.output is not None}

    def _follow(self, name: str, role: Role, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stands in front of each linear layer of an MLP that the step may call layer by layer."""
        if torch.compiler.is_compiling() or name not in self._unchecked or ambient.checks:
            return forward(*args, **kwargs)
        if role == Role.EXIT and (widened := self._widened.pop(name, None)):
            if _rows_interact(widened, (*args, *kwargs.values())[0]):
                raise _interaction(name)
            del self._unchecked[name]
        output = forward(*args, **kwargs)
        if role != Role.ENTRY or not output.requires_grad:
            return output
        self._widened.setdefault(name, []).append(output)
        return output.clone()  # an activation may work in place

    def _explain_failure(self, step: Step, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except RuntimeError as error:
            if self._widened and not is_out_of_memory(error):
                raise _failure(error) from error
            raise
        finally:
            self._widened.clear()


def _failure(error: Exception) -> SettingsError:
    return SettingsError(f"MixtureOfExperts: the step fails when tokens are routed ({log.summary(error)}). {_FIX}")


def _interaction(name: str) -> SettingsError:
    return SettingsError(
        f"MixtureOfExperts cannot route the tokens that enter {name}: they interact before the MLP ends. {_FIX}"
    )


def _own_copy(call: Any) -> Any:
    """A layer may write to its arguments. It gets no key-value cache, which it would fill a second time."""
    leaves = tree.leaves(call)
    copies = {path: each.clone() for path, each in leaves.items() if isinstance(each, Tensor)}
    return tree.replace(call, copies | {path: None for path, each in leaves.items() if is_cache(each)})


def _rows_interact(widened: list[Tensor], narrowing: Tensor) -> bool:
    """Whether a gradient that enters half of the tokens comes out at any of the others."""
    if not narrowing.requires_grad:
        return False
    noise = torch.randn(narrowing.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(narrowing)
    chosen = noise[..., :1] > 0
    gradients = torch.autograd.grad(narrowing, widened, noise * chosen, retain_graph=True, allow_unused=True)
    by_token = (each.reshape(chosen.numel(), -1) for each in gradients if each is not None)
    return any(each[~chosen.flatten()].nan_to_num().any() for each in by_token)


def _error(found: Tensor | None, expected: Tensor) -> float:
    if found is None or found.shape != expected.shape:
        return torch.inf
    found, expected = found.float().nan_to_num(), expected.float().nan_to_num()
    # Against how tokens differ, since what they all share would hide that they have changed places.
    rows = expected.reshape(-1, expected.shape[-1])
    spread = (rows - rows.mean(0)).norm() + _TOLERANCE * expected.norm()
    return float((found - expected).norm() / spread.clamp(min=1e-30))
