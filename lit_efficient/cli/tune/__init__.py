"""``lightning tune``."""
