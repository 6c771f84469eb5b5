"""``Compile``: runs blocks, or the whole model, through ``torch.compile``."""
