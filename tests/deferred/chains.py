"""Random chains of operations on a layer's result, written as a user's step would write them."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from lit_efficient.core.errors import DeferredError


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 3

    @staticmethod
    def backward(ctx, incoming):
        return incoming * 3


def pattern(*shape):
    return torch.arange(torch.Size(shape).numel()).mul(1.7).cos().view(shape)


def classes(x, n, real, dim):
    """A label for each token, and none for the padding if ``x`` has the batch's shape."""
    shape = x.shape[:dim] + x.shape[dim:][1:]
    labels = (torch.arange(shape.numel()) * 7 + n).view(shape) % x.shape[dim]
    return labels.masked_fill(~real.view(shape), -100) if shape.numel() == real.numel() else labels


def spread(real, x):
    return real[(..., *[None] * (x.ndim - 2))]


def without_gradients(x):
    with torch.no_grad():
        return x.abs() + 1


def filled(x, key, value):
    x[key] = value
    return x


# Each gets two earlier results, a small number, and the mask of the real tokens.
VIEWS = {
    "transpose": lambda x, y, n, real: x.transpose(n % x.ndim, (n // 3) % x.ndim),
    "flatten": lambda x, y, n, real: x.flatten(0, 1),
    "view": lambda x, y, n, real: x.view(-1, x.shape[-1]),
    "reshape": lambda x, y, n, real: x.reshape(len(x), -1, 2),
    "unsqueeze": lambda x, y, n, real: x.unsqueeze(n % (x.ndim + 1)),
    "expand": lambda x, y, n, real: x[None].expand(2, *x.shape),
    "shift": lambda x, y, n, real: x[:, :-1] if n % 2 else x[:, 1:],
    "column": lambda x, y, n, real: x[:, n % 4],
    "row": lambda x, y, n, real: x[n % 3],
    "features": lambda x, y, n, real: x[..., n % 3 :: 1 + n % 2],
    "feature": lambda x, y, n, real: x[..., n % 3],
    "chunk": lambda x, y, n, real: x.chunk(2, n % x.ndim)[-1],
    "detach": lambda x, y, n, real: x.detach(),
    "contiguous": lambda x, y, n, real: x.contiguous(),
    "real tokens": lambda x, y, n, real: x[real],
    "last tokens": lambda x, y, n, real: x[torch.arange(len(real)), real.sum(1) - 1],
    "rows": lambda x, y, n, real: x[torch.tensor([2, 0, 0])],
    "cat": lambda x, y, n, real: torch.cat([x, y], n % 2),
}
BY_TOKEN = {
    "clone": lambda x, y, n, real: x.clone(),
    "scale": lambda x, y, n, real: x / (n + 2),
    "from one": lambda x, y, n, real: 1 - x,
    "tanh": lambda x, y, n, real: x.tanh(),
    "gelu": lambda x, y, n, real: F.gelu(x),
    "sum of two": lambda x, y, n, real: x + y,
    "product": lambda x, y, n, real: x * y.sigmoid(),
    "bias": lambda x, y, n, real: x + pattern(x.shape[-1]),
    "by position": lambda x, y, n, real: x * pattern(*x.shape[:-1], 1),
    "dense": lambda x, y, n, real: pattern(*x.shape) - x,
    "cast": lambda x, y, n, real: x.double() if n % 2 else x.float(),
    "masked": lambda x, y, n, real: x * spread(real, x),
    "masked_fill": lambda x, y, n, real: x.masked_fill(spread(~real if n % 3 else real, x), 0.5),
    "where": lambda x, y, n, real: torch.where(spread(real, x), x, y if n % 2 else -1.0),
    "linear": lambda x, y, n, real: F.linear(x, pattern(4, x.shape[-1]).to(x.dtype)),
    "matmul": lambda x, y, n, real: x @ pattern(x.shape[-1], 6).to(x.dtype),
    "pooled": lambda x, y, n, real: (real if n % 3 else ~real)[:, None].to(x.dtype) @ x,
    "layer_norm": lambda x, y, n, real: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "normalize": lambda x, y, n, real: F.normalize(x, dim=-1, eps=0.1),
    "softmax": lambda x, y, n, real: x.softmax(-1 - n % 2),
    "log_softmax": lambda x, y, n, real: F.log_softmax(x, dim=-1 - (n % 4 == 3)),
    "mean": lambda x, y, n, real: x.mean(n % x.ndim, keepdim=n > 3),
    "sum": lambda x, y, n, real: x.sum(-1, keepdim=n > 3),
    "logsumexp": lambda x, y, n, real: x.logsumexp(-1),
    "top": lambda x, y, n, real: (x + pattern(x.shape[-1])).topk(2).values,
    "gather": lambda x, y, n, real: x.gather(-1, classes(x, n, real, -1).clamp(min=0)[..., None]),
    "no_grad": lambda x, y, n, real: without_gradients(x),
}
LOSSES = {
    "cross_entropy": lambda x, y, n, real: F.cross_entropy(
        x, classes(x, n, real, 1), reduction=("mean", "sum", "none")[n % 3], label_smoothing=0.1 * (n > 3)
    ),
    "flat loss": lambda x, y, n, real: F.cross_entropy(x.flatten(0, -2), classes(x, n, real, -1).flatten()),
    "nll": lambda x, y, n, real: F.nll_loss(x.log_softmax(-1).movedim(-1, 1), classes(x, n, real, -1)),
    "divergence": lambda x, y, n, real: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    "squares": lambda x, y, n, real: F.mse_loss(x, y.expand_as(x), reduction="none"),
}
IN_PLACE = {
    "mul_": lambda x, y, n, real: x.mul_(0.5),
    "add_": lambda x, y, n, real: x.add_(y.clone()),
    "relu_": lambda x, y, n, real: F.relu(x, inplace=True),
    "masked_fill_": lambda x, y, n, real: x.masked_fill_(spread(~real, x), 0.25),
    "set padding": lambda x, y, n, real: filled(x, ~real, 0.0),
    "set a feature": lambda x, y, n, real: filled(x, (..., 0), 2.0),
}
WITHOUT_A_RULE = {
    "cumsum": lambda x, y, n, real: x.cumsum(n % x.ndim),
    "roll": lambda x, y, n, real: x.roll(1, n % x.ndim),
    "stack": lambda x, y, n, real: torch.stack([x, y]),
    "numpy": lambda x, y, n, real: torch.tensor(x.detach().numpy().copy()),
    "autograd function": lambda x, y, n, real: Tripled.apply(x),
    "vmap": lambda x, y, n, real: torch.vmap(torch.sin)(x),
}
OPERATIONS = VIEWS | BY_TOKEN | LOSSES | IN_PLACE | WITHOUT_A_RULE

_BACK = st.sampled_from([1, 1, 1, 2, 2, 3, 5])
chains = st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), _BACK, _BACK, st.integers(0, 7)), min_size=1, max_size=7)


def run(chain, first, real):
    """All results. Also what each link gave: a shape and a type, or nothing if torch refused it."""
    results, trace = [first], []
    for name, back, other, number in chain:
        x, y = results[-min(back, len(results))], results[-min(other, len(results))]
        try:
            result = OPERATIONS[name](x, y, number, real)
        except DeferredError:
            raise
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError, TypeError):
            trace.append(None)
        else:
            results.append(result)
            trace.append((tuple(result.shape), result.dtype, result.requires_grad))
    return results, trace


def read(result, real):
    """A number that depends on each real token, and on the padding too unless the result has the batch's shape."""
    if result.shape[:2] == real.shape:
        result = result * spread(real, result)
    return (result * pattern(*result.shape)).sum()
