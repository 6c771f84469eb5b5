"""Trades time for memory by running layers again in backward: whole blocks, slices of rows, or tiles of positions."""
