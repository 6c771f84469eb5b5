"""The "starved" workload: a small ViT whose images come from slow storage."""

import time
from dataclasses import replace

from torch.utils.data import Dataset

from benchmarks.workloads import vit
from benchmarks.workloads.base import Batch, Row, Scale

SECONDS_AN_IMAGE = 0.005
_CONTENDERS = ("stock:16", "stock-tuned:16", "trainer:16", "trainer-tuned:16", "hand-written:16", "efficient-workers")
# Long rounds, since workers go on loading between them.
_SMALL = {"width": 48, "mlp_width": 96, "layers": 2, "longest_row": 24, "batch_size": 16, "steps": 100}
SCALES = {"tiny": vit.SCALES["tiny"]} | {
    name: replace(vit.SCALES["cpu"], contenders=_CONTENDERS, **_SMALL) for name in ("cpu", "gpu")
}


class SlowStorage(Dataset):
    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        time.sleep(SECONDS_AN_IMAGE)
        return self.rows[index]


class Starved(vit.ViT):
    best_workers = 4

    def dataset(self, batches: list[Batch]) -> Dataset:
        return SlowStorage(super().dataset(batches))

    def describe(self) -> str:
        return f"{super().describe()}; reading an image takes {1000 * SECONDS_AN_IMAGE:.0f} ms"


def load(scale: Scale) -> Starved:
    return Starved(scale, vit.images(scale))
