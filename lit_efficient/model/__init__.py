"""Techniques that change how the model computes."""
