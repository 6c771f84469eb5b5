"""``lightning estimate``."""
