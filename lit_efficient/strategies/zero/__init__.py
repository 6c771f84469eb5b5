"""ZeRO on existing engines."""
