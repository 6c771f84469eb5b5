"""``ActivationCheckpointing``: drops what blocks save for backward, and computes it again there."""
