"""``Plan`` and its executor: micro-batches, the retry, accumulation and the reduction across ranks."""
