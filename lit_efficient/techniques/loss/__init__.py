"""``ChunkedLoss``: a head and its cross-entropy without the full logits."""
