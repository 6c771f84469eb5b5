"""Accumulation, micro-batches and ``BatchScaling``: the only code that calls the step, and its trials."""
