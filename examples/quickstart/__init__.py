"""A small GPT that learns the language of the standard library's docstrings."""

from examples.quickstart.data import DocstringData
from examples.quickstart.gpt import SmallGPT

__all__ = ["DocstringData", "SmallGPT"]
