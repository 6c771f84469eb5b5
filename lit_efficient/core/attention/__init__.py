"""Attention on the best exact kernel: one form of a call, the reading of masks, and the kernels."""
