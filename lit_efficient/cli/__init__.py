"""The ``lightning`` command. Only the command is public; these modules are not."""

from lit_efficient.cli.dispatch import main

__all__ = ["main"]
