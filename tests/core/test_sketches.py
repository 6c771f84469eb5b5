import torch
from torch import nn

from lit_efficient.core.gradients import relative_error, sketch


def test_sparse_gradients_are_sketched_like_dense_ones():
    table = nn.Embedding(10_000, 8, sparse=True)
    table(torch.tensor([3, 3, 5000, 9999])).square().sum().backward()
    assert relative_error(sketch({"": table.weight.grad}), sketch({"": table.weight.grad.to_dense()})) < 1e-6
