"""The layer that takes the place of each linear layer of an MLP. The MLP's own ``forward`` stays as it is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_efficient.core.layers import is_transposed
from lit_efficient.techniques.experts.finding import Role
from lit_efficient.techniques.experts.grouped import grouped_product
from lit_efficient.techniques.experts.routing import Router, Routing, compute_type

FORMAT_VERSION = 1


class ExpertLinear(nn.Module):
    """A linear layer for each expert, stacked along a first axis of the same ``weight`` and ``bias``.

    An entry takes tokens (rows, ..., inputs) and gives (k·rows, ..., outputs) in the experts' order, which makes no
    difference to what acts on each token alone. The exit gives the tokens back in their own order.
    """

    is_one_operation = True

    def __init__(self, dense: Any, router: Router, role: Role, number: int, *, owns_router: bool) -> None:
        super().__init__()
        self.role, self.number, self.is_transposed = role, number, is_transposed(dense)
        self.out_features, self.in_features = dense.weight.shape[:: -1 if self.is_transposed else 1]
        self.weight = _copies(dense.weight, router.experts)
        self.bias = None if dense.bias is None else _copies(dense.bias, router.experts)
        self.shared = (router,)  # in a tuple, so that only one layer has it among its parts
        if owns_router:
            self.router = router
        self.train(dense.training)

    def forward(self, input: Tensor) -> Tensor:
        (router,) = self.shared
        if router.probe is not None and router.probe.mode == "dense":
            return self._noted(self._of_first_expert(input))
        routing = router.routing
        if self.role == Role.ENTRY and (routing is None or routing.source is not input):
            routing = router.routing = router(input)
        elif self.role == Role.EXIT:
            router.routing = None
        rows = input.reshape(-1, self.in_features) if routing is None or self.role != Role.ENTRY else routing.rows
        if routing is None or len(rows) != len(routing.rows):
            raise RuntimeError("This linear layer belongs to a mixture of experts, and was called outside its MLP.")
        outputs = self._of_experts(rows, routing) if router.probe is None else self._of_first_expert(rows)
        leading = routing.source.shape[:-1]
        if self.role == Role.EXIT:
            return self._noted(router.combine(outputs, routing).view(*leading, self.out_features))
        return outputs.view(router.top_k * (leading or (1,))[0], *leading[1:], self.out_features)

    def _of_experts(self, rows: Tensor, routing: Routing) -> Tensor:
        dtype = compute_type(rows)
        weights = self.weight.to(dtype)
        outputs = grouped_product(rows.to(dtype), weights if self.is_transposed else weights.mT, routing.ends)
        return outputs if self.bias is None else outputs.addmm_(routing.membership.to(dtype), self.bias.to(dtype))

    def _of_first_expert(self, rows: Tensor) -> Tensor:
        weight = self.weight[0].t() if self.is_transposed else self.weight[0]
        return F.linear(rows, weight, None if self.bias is None else self.bias[0])

    def _noted(self, output: Tensor) -> Tensor:
        probe = self.shared[0].probe
        if probe is not None and probe.output is None and self.role == Role.EXIT:
            probe.output = output.detach().clone()
        return output

    def get_extra_state(self) -> Tensor:
        """In the ``state_dict`` and as a tensor, so that any file of the weights says how to rebuild the layer."""
        return torch.tensor([FORMAT_VERSION, self.number, self.role, self.shared[0].top_k], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing to set: the description is read before the layer is built."""

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, experts={len(self.weight)}"


def _copies(weight: Tensor, count: int) -> nn.Parameter:
    return nn.Parameter(torch.stack([weight.detach()] * count), weight.requires_grad)
