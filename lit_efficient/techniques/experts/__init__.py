"""``MixtureOfExperts``."""
