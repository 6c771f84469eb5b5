"""The command line of ``compare``."""

import argparse
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lit_efficient.cli.parser import OptionParser, nearest_file
from lit_efficient.core.errors import SettingsError, suggestion

_OWN_FLAGS = ("--config", "-c", "--metric", "--mode", "--price_per_hour", "--out", "--help", "-h")
_SETTINGS_OF_FIT = ("model", "data", "trainer", "optimizer", "lr_scheduler", "seed_everything", "ckpt_path")


def parse(program: str, arguments: list[str]) -> argparse.Namespace:
    """Return the options. Their ``settings`` holds the flags of ``fit``, which go to every variant."""
    parser = OptionParser(
        "--config base.yaml a.yaml b.yaml",
        prog=f"{program} compare",
        allow_abbrev=False,
        description="Train the base, and the base with each overlay on top, each in a new process with the same seed.",
        epilog="A setting of `fit`, such as `--trainer.max_epochs 2`, changes the base, and so every variant.",
    )
    parser.add_argument("--config", "-c", action="append", required=True, metavar="BASE", help="may be repeated")
    parser.add_argument("overlays", nargs="+", metavar="OVERLAY", help="a config with what one variant changes")
    parser.add_argument("--metric", help="logged in validation (default: what checkpoints watch, or a loss)")
    parser.add_argument("--mode", choices=["min", "max"], help="which way is better (default: inferred)")
    parser.add_argument("--price_per_hour", type=_price, help="default: that of the config's EfficiencyMonitor")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where a new folder is made (default: runs)")
    own, settings = _split(iter(arguments))
    options = parser.parse_intermixed_args(own, argparse.Namespace(settings=settings))
    for file in (*options.config, *options.overlays):
        if "://" not in file and not Path(file).is_file():
            problem = "is not a plain file" if Path(file).exists() else f"does not exist.{nearest_file(file)}"
            raise SettingsError(f"the config file {file} {problem}")
    return options


def _split(arguments: Iterator[str]) -> tuple[list[str], list[str]]:
    own, settings = [], []
    for argument in arguments:
        flag, has_value, _ = argument.partition("=")
        if not flag.startswith("--") or flag in _OWN_FLAGS:
            own.append(argument)
        elif flag[2:].partition(".")[0] not in _SETTINGS_OF_FIT:
            known = [*_OWN_FLAGS, *(f"--{name}" for name in _SETTINGS_OF_FIT)]
            raise SettingsError(f"unknown option {flag}.{suggestion(flag.partition('.')[0], known)}")
        elif has_value:
            settings.append(argument)
        elif (value := next(arguments, None)) is None:
            raise SettingsError(f"{flag} needs a value.")
        else:
            settings.append(f"{flag}={value}")
    return own, settings


def _price(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number such as 2.5, without a currency, not {text!r}")
