"""Speed, memory and gradient error of lit_efficient next to the alternatives. Run `python -m benchmarks`."""
