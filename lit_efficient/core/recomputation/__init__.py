"""Running a layer again in backward, as checkpointing and gradient caching do."""
