"""The 1,797 digits that ship with scikit-learn, enlarged, and for training bent anew each time."""

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

try:
    from scipy import ndimage
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
except ModuleNotFoundError as error:
    raise MisconfigurationException("The digits example needs scikit-learn. Run: pip install scikit-learn") from error

SIDE = 16
BRIGHTEST = 16


class Digits(Dataset):
    """Each image is drawn `detail` times too large and then shrunk, so that a distortion leaves no jagged edges."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, detail: int, *, distort: bool) -> None:
        self.images, self.labels, self.detail, self.distort = images / BRIGHTEST, labels, detail, distort

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, side = self.images[index], SIDE * self.detail
        places = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij"))
        if self.distort:
            places = distorted(places)
        large = ndimage.map_coordinates(image, (places + 1) * (len(image) - 1) / 2, order=3, mode="nearest")
        small = large.reshape(SIDE, self.detail, SIDE, self.detail).mean((1, 3))
        return torch.from_numpy(small).float()[None], int(self.labels[index])


def distorted(places: np.ndarray) -> np.ndarray:
    """Turn, scale, shift and elastically bend a grid of places shaped `(2, side, side)`."""
    angle, scale = np.random.uniform(-0.2, 0.2), np.random.uniform(0.9, 1.1)
    turn = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    smoothness = places.shape[1] / 8
    bend = ndimage.gaussian_filter(np.random.uniform(-1, 1, places.shape), (0, smoothness, smoothness))
    shift = np.random.uniform(-0.1, 0.1, (2, 1, 1))
    return np.einsum("ij,jyx->iyx", turn, places) + shift + 0.05 * bend / bend.std()


class DigitsData(LightningDataModule):
    """A fifth of the digits is held out for validation. The loaders have no workers.

    Args:
        batch_size: Images in one optimizer step.
        detail: How many times too large a training image is drawn. Loading takes longer the higher it is.
    """

    def __init__(self, batch_size: int = 32, detail: int = 5) -> None:
        super().__init__()
        if min(batch_size, detail) < 1:
            raise MisconfigurationException("`batch_size` and `detail` must be at least 1.")
        self.batch_size, self.detail = batch_size, detail

    def setup(self, stage: str) -> None:
        digits = load_digits()
        images, held_images, labels, held_labels = train_test_split(
            digits.images, digits.target, test_size=0.2, random_state=0, stratify=digits.target
        )
        self.training = Digits(images, labels, self.detail, distort=True)
        self.validation = list(Digits(held_images, held_labels, 2, distort=False))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, 4 * self.batch_size)
