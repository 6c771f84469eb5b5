"""``BatchScaling``: grows the loader's batch."""
