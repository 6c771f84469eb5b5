"""Pick the subcommand, and show a user's mistake without a traceback."""

import io
import os
import sys
from importlib import import_module, metadata
from pathlib import Path

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_efficient.compat import packages
from lit_efficient.core import log
from lit_efficient.core.errors import SettingsError, suggestion

# Each subcommand's module, which defines ``run(program, subcommand, arguments)``, and its line in the help.
SUBCOMMANDS = {
    "fit": ("trainer_command", "Train a model."),
    "validate": ("trainer_command", "Evaluate a model on the validation set."),
    "test": ("trainer_command", "Evaluate a model on the test set."),
    "predict": ("trainer_command", "Run a model on the prediction set."),
    "estimate": ("estimate.command", "Say whether training will fit, without a GPU."),
    "tune": ("tune", "Plan without training, and write the plan as a config."),
    "compare": ("compare.command", "Train a config and variants of it, and compare them."),
    "export": ("export", "Write a checkpoint's weights or LoRA adapters."),
}
USAGE_ERROR = 2


def main() -> int:
    """Run the command line in ``sys.argv`` and return the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the letters of a user's names
    script = Path(sys.argv[0]).stem
    program = "python -m lit_efficient" if script == "__main__" else script
    name, *arguments = sys.argv[1:] or ["--help"]
    sdk = _sdk_script() if program == "lightning" and name not in SUBCOMMANDS else None

    # The SDK's shell completion calls the script with no arguments and this variable set.
    if name in ("-h", "--help") and not (sdk and "_LIGHTNING_COMPLETE" in os.environ):
        print(_overview(program, with_sdk=sdk is not None))
        return 0
    if sdk:
        return sdk.load()()
    try:
        if name not in SUBCOMMANDS:
            raise SettingsError(
                f"Expected a subcommand ({', '.join(SUBCOMMANDS)}) first, not {name!r}.{suggestion(name, SUBCOMMANDS)}"
            )
        # Unlike `python -m`, a console script does not look for modules in the current folder.
        if sys.path[:1] != [os.getcwd()]:
            sys.path.insert(0, os.getcwd())
        module, _ = SUBCOMMANDS[name]
        import_module(f"lit_efficient.cli.{module}").run(program, name, arguments)
    except packages.both(MisconfigurationException) as mistake:
        print(f"error: {log.printable(str(mistake))}", file=sys.stderr)
        return USAGE_ERROR
    return 0


def _sdk_script() -> metadata.EntryPoint | None:
    """Return lightning-sdk's own ``lightning`` script, which installing ours overwrites."""
    try:
        entry_points = metadata.distribution("lightning-sdk").entry_points
    except metadata.PackageNotFoundError:
        return None
    return next(iter(entry_points.select(group="console_scripts", name="lightning")), None)


def _overview(program: str, *, with_sdk: bool) -> str:
    lines = [f"usage: {program} SUBCOMMAND --config FILE [--config FILE ...] [--KEY VALUE ...]", ""]
    lines += [f"  {name:<10}{summary}" for name, (_, summary) in SUBCOMMANDS.items()]
    lines += ["", f"`{program} SUBCOMMAND --help` lists the settings."]
    if with_sdk:
        lines.append("Other subcommands go to lightning-sdk; `lightning-sdk --help` lists them.")
    return "\n".join(lines)
