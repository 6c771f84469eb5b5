"""Runs a layer on slices of its rows or positions, once a check has shown that those are independent."""
