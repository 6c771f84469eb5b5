"""This package weights, splits and resizes batches. It holds the only code that calls a step of its own accord."""
