"""Chooses among the techniques by short trials on the user's model and data."""
