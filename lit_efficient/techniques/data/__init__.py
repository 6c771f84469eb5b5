"""``DataPreloading``: workers, pinned memory and early copies, with the samples and their order unchanged."""
