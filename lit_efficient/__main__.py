"""``python -m lit_efficient``."""

import sys

from lit_efficient.cli import main

if __name__ == "__main__":
    sys.exit(main())
