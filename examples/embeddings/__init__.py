"""Text embeddings, trained with in-batch negatives."""

from examples.embeddings.data import DocstringPairs
from examples.embeddings.module import TextEncoder

__all__ = ["DocstringPairs", "TextEncoder"]
