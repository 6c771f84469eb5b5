"""Measurements on a live module that leave no trace."""
