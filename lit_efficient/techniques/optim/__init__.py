"""Techniques that change how the optimizer computes."""
