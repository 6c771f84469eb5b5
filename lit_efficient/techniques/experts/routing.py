"""Sends each token to its experts, joins their outputs, and pushes the router toward an even load.

For N tokens and k experts each, the MLP runs on k·N rows that are sorted by expert.
"""

from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_efficient.core import randomness

_INITIAL_SPREAD = 0.02


@dataclass(frozen=True)
class Routing:
    source: Tensor
    """The MLP's input."""
    rows: Tensor
    """(k·N, width): the tokens in the experts' order."""
    order: Tensor
    """(k·N,): for each row, its place among the (k, N) choices."""
    places: Tensor
    """(k, N): for each choice, its row."""
    membership: Tensor
    """(k·N, experts): one-hot."""
    ends: Tensor
    """(experts,): where each expert's rows end."""
    gates: Tensor
    """(k, N): each choice's share of the token's output."""
    probabilities: Tensor
    """(N, experts): the router's probability of each expert for each token."""


class Balance:
    """What one run of training knows about one router."""

    def __init__(self, weight: float) -> None:
        self.weight, self.key = weight, torch.tensor(id(self), device="cpu")
        """A graph takes the key as an input, and so serves every block."""
        _balances[id(self)] = self
        self.loss_scale: Tensor | None = None
        """The gradient of the loss whose backward is running, with its weight and the scaler's factor in it."""
        self.seen: list[Tensor] = []
        """For each backward pass: by expert, the choices and the summed probabilities of the tokens that count."""


_balances: WeakValueDictionary[int, Balance] = WeakValueDictionary()


class Router(nn.Module):
    """Chooses ``top_k`` experts for each token, and holds that choice while the MLP runs."""

    def __init__(self, width: int, experts: int, top_k: int, like: Tensor, seed: int) -> None:
        super().__init__()
        self.experts, self.top_k = experts, top_k
        # Its own generator leaves the model's random numbers alone, and gives all ranks the same router.
        weight = torch.randn(experts, width, generator=torch.Generator().manual_seed(seed), device="cpu")
        self.weight = nn.Parameter((_INITIAL_SPREAD * weight).to(like), like.requires_grad)
        self.routing: Routing | None = None
        self.balance: Balance | None = None
        self.probe: Probe | None = None

    @property
    def balances_rows(self) -> bool:
        return self.balance is not None and self.balance.weight > 0

    def forward(self, source: Tensor) -> Routing:
        tokens = source.reshape(-1, source.shape[-1])
        with torch.autocast(source.device.type, enabled=False):  # close scores need all bits
            precise = torch.promote_types(tokens.dtype, torch.float32)
            probabilities = F.linear(tokens.to(precise), self.weight.to(precise)).softmax(-1)
        chosen = self._choose(probabilities)
        gates = probabilities.t().gather(0, chosen)
        # A lone gate is 1 too, but keeps a gradient.
        gates = gates / (gates.sum(0) if self.top_k > 1 else gates.detach())
        experts, order = chosen.flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        membership = experts[:, None] == torch.arange(self.experts, device=order.device)
        ends = membership.sum(0).cumsum(0, dtype=torch.int32)
        rows = _Dispatch.apply(tokens.to(compute_type(tokens)), order, places.view(chosen.shape))
        return Routing(source, rows, order, places.view(chosen.shape), membership, ends, gates, probabilities)

    def _choose(self, probabilities: Tensor) -> Tensor:
        """Return the (k, N) experts that the tokens go to."""
        if self.probe is None and (torch.compiler.is_compiling() or not randomness.is_off(probabilities)):
            return probabilities.topk(self.top_k).indices.t()
        # Rounding can tip a near tie, which a comparison of gradients would take for a fault of the model.
        first = torch.arange(self.top_k, device=probabilities.device)[:, None]
        turn = torch.arange(len(probabilities), device=probabilities.device) * (self.probe is not None)
        return (first + turn) % self.experts

    def combine(self, outputs: Tensor, routing: Routing) -> Tensor:
        """Sum the experts' (k·N, width) outputs to the tokens' (N, width)."""
        parts = (routing.order, routing.places, routing.membership)
        return _Combine.apply(outputs, routing.gates, routing.probabilities, *parts, self.balance and self.balance.key)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "routing": None, "balance": None, "probe": None}

    def extra_repr(self) -> str:
        return f"experts={self.experts}, top_k={self.top_k}"


@dataclass
class Probe:
    """Makes every expert act as the first, so that routing them or not must give the same outputs."""

    mode: Literal["routed", "dense"]
    output: Tensor | None = None


def compute_type(tensor: Tensor) -> torch.dtype:
    """What autocast would give a linear layer. It passes grouped products by."""
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def _by_choice(rows: Tensor, places: Tensor) -> Tensor:
    """Rearrange the experts' rows to (k, N, width)."""
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape)


class _Dispatch(torch.autograd.Function):
    """Indexing whose backward is indexing too, where torch's would add atomically, in no fixed order."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return tokens.index_select(0, order % max(1, len(tokens)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _by_choice(gradient, *ctx.saved_tensors).sum(0), None, None


class _Combine(torch.autograd.Function):
    """The gated sum of each token's outputs. Its backward adds the gradient of the balancing loss.

    That loss is ``experts · Σ (share of choices) · (mean probability)`` (Fedus et al., 2021). Backward is where padding
    shows in any model: as the tokens whose output has no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        gates: Tensor,
        probabilities: Tensor,
        order: Tensor,
        places: Tensor,
        membership: Tensor,
        balance: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(outputs, gates, probabilities, order, places, membership, balance)
        first, *others = (outputs.index_select(0, each) for each in places)
        # Gates sum to 1, so equal experts give exactly the dense output in this form.
        differences = [other.sub_(first) for other in others]
        for difference, gate in zip(differences, gates[1:].to(outputs.dtype), strict=True):
            first.addcmul_(difference, gate[:, None])
        # torch 2.11's compiler loses the gradient of a result that was made in place.
        return first.clone() if torch.compiler.is_compiling() else first

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        outputs, gates, probabilities, order, places, membership, balance = ctx.saved_tensors
        by_row = gradient.index_select(0, order % max(1, gradient.shape[0]))
        of_gates = (by_row * outputs).sum(-1, dtype=gates.dtype)[places]
        of_outputs = by_row * gates.flatten()[order, None].to(by_row.dtype)
        of_probabilities = None
        if balance is not None:
            with torch.no_grad(), torch.autocast(gradient.device.type, enabled=False):
                counts = gradient.ne(0).any(-1).to(probabilities.dtype)
                of_probabilities = _balancing(balance, counts, probabilities, membership[places].sum(0))
        return of_outputs, of_gates, of_probabilities, None, None, None, None


# An operator, so that compiled code too runs it in backward, when the scale is known.
@torch.library.custom_op("lit_efficient::balancing", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _balancing(key: Tensor, counts: Tensor, probabilities: Tensor, choices: Tensor) -> Tensor:
    """``counts`` is (N,), 1 for a token that counts. ``choices`` is (N, experts), 1 for each choice."""
    balance = _balances.get(int(key))
    if balance is None or balance.loss_scale is None:
        return torch.zeros_like(probabilities)
    load = (counts[:, None] * choices).sum(0)
    balance.seen.append(torch.stack([load, (counts[:, None] * probabilities).sum(0)]))
    factor = balance.weight * len(load) * balance.loss_scale / (load.sum() * counts.sum()).clamp(min=1)
    return counts[:, None] * (factor * load)


_balancing.register_fake(lambda key, counts, probabilities, choices: torch.empty_like(probabilities))
