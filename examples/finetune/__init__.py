"""Fine-tuning of a pretrained language model on a text or JSON Lines file."""

from examples.finetune.data import TextFileData
from examples.finetune.module import PretrainedLM

__all__ = ["PretrainedLM", "TextFileData"]
