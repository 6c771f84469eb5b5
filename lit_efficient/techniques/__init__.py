"""The techniques. Each is plain PyTorch functions and a thin callback."""
