"""Implements ``Compile``, which runs blocks, or the whole model, through ``torch.compile``."""
