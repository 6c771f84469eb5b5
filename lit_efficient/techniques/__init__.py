"""Holds the techniques that save time or memory. Each consists of plain PyTorch functions and a thin callback."""
