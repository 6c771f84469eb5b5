"""Implements ``LeanOptimizer``, which fuses the user's optimizer or replaces it by one with less state."""
