"""Shared ground: batches, errors, the order of techniques, and attaching to Lightning."""
