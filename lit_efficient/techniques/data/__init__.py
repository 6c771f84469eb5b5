"""``DataPreloading``: workers, pinned memory and early copies."""
