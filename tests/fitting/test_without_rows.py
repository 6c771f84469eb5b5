"""Batches whose parts do not share a first axis."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.memory import MIB, peak_of_fit
from tests.support.same_run import Wide, assert_fits_exactly
from tests.support.training import Task


class Graphs:
    def __init__(self, nodes, edges, owners, labels):
        self.nodes, self.edges, self.owners, self.labels = nodes, edges, owners, labels

    def to(self, *args, **kwargs):
        return self


def graphs(kind, seed):
    generator = torch.Generator().manual_seed(seed)
    nodes, edges = torch.randn(600, 6, generator=generator), torch.randint(600, (2, 900), generator=generator)
    return kind(nodes=nodes, edges=edges, owners=torch.arange(600) // 75, labels=torch.arange(8) % 4)


def graph_loss(task, batch):
    nodes, edges, owners, labels = (batch if isinstance(batch, dict) else vars(batch)).values()
    hidden = task.net[0](nodes)
    for block in task.net[1]:
        hidden = block(hidden.index_add(0, edges[1], 0.1 * hidden[edges[0]]))
    return F.cross_entropy(task.net[2](torch.zeros(len(labels), 16).index_add(0, owners, hidden) / 75), labels)


def images(seed):
    """Rows have one to three images each."""
    generator, owners = torch.Generator().manual_seed(seed), torch.tensor([0, 0, 1, 2, 2, 2, 3, 4, 4, 5])
    return {"labels": torch.arange(6) % 4, "patches": torch.randn(10, 60, 6, generator=generator), "owners": owners}


def image_loss(task, batch):
    hidden = task.net[0](batch["patches"])
    for block in task.net[1]:
        hidden = block(hidden)
    pooled = torch.zeros(len(batch["labels"]), 16).index_add(0, batch["owners"], hidden.mean(1))
    return F.cross_entropy(task.net[2](pooled), batch["labels"])


@pytest.mark.parametrize(
    ("step", "batches"),
    [
        (graph_loss, [graphs(dict, seed) for seed in range(2)]),
        (graph_loss, [graphs(Graphs, seed) for seed in range(2)]),
        (image_loss, [images(seed) for seed in range(2)]),
    ],
    ids=["graphs in a dict", "graphs in an object", "images by image"],
)
def test_they_keep_the_limit_with_the_same_gradients(step, batches):
    blocks = nn.ModuleList(Wide(nn.GELU) for _ in range(6))
    module = Task(nn.ModuleList([nn.Linear(6, 16), blocks, nn.Linear(16, 4)]), step)
    limit = peak_of_fit(module, batches) // 2
    assert limit > MIB
    assert_fits_exactly(module, batches, limit)
