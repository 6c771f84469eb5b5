"""Speed, memory and gradient error of lit_efficient next to the alternatives. Run `python -m benchmarks`."""

import os

os.environ["LIT_EFFICIENT_CACHE"] = ""  # every run plans for itself
