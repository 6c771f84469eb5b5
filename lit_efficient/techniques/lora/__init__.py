"""Low-rank adapters on a frozen, perhaps quantized, model."""
