"""``lightning compare``."""
