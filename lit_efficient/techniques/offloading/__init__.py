"""Keeps the weights of some layers in host memory, and sends each layer a copy when it runs."""
