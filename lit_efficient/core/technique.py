"""The base of every callback of this library."""

from lightning.pytorch import Callback


class Technique(Callback):
    pass
