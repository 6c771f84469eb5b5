"""``compare``: runs the variants one after the other, and reports on those that ran, however they ended."""

import itertools
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from lit_efficient.cli.compare.options import parse
from lit_efficient.cli.compare.outcome import Outcome
from lit_efficient.cli.compare.report import Comparison
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log, pages
from lit_efficient.core.errors import SettingsError

_INTERRUPTED = "interrupted"
_SECONDS_TO_END = 20
_NO_RESULT, _STOPPED = 1, 130


def run(program: str, subcommand: str, arguments: list[str]) -> None:
    options = parse(program, arguments)
    folder = _new_folder(options.out)
    base = [*(f"--config={file}" for file in options.config), *options.settings]
    layers = [[], *([f"--config={file}"] for file in options.overlays)]
    names = [" + ".join(options.config), *options.overlays]
    outcomes: dict[str, Outcome] = {}
    for number, (name, overlay) in enumerate(zip(names, layers, strict=True)):
        if repeats := names[:number].count(name):  # the same overlay twice is a way to see the noise
            name = f"{name} ({repeats + 1})"
        own_folder = folder / f"{number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', Path(name).stem)[:40]}"
        news = f"Running {name} ({number + 1} of {len(names)}); its output goes to {own_folder / 'output.txt'}"
        print(log.printable(news), file=sys.stderr, flush=True)
        seeds = [f"--seed_everything={each.seed}" for each in outcomes.values() if each.seed is not None]
        outcomes[name] = _run_variant(own_folder, [*base, *overlay, *seeds[:1]])
        if outcomes[name].failure == _INTERRUPTED:
            break
    comparison = Comparison(outcomes, options.metric, options.mode, options.price_per_hour)
    print(comparison.as_text(), flush=True)
    print(log.printable(f"The plots are in {pages.save(comparison.as_page(), str(folder), 'comparison')}"))
    failures = [outcome.failure for outcome in outcomes.values()]
    if _INTERRUPTED in failures or all(failures):
        raise SystemExit(_STOPPED if _INTERRUPTED in failures else _NO_RESULT)


def _run_variant(folder: Path, arguments: list[str]) -> Outcome:
    folder.mkdir()
    command = [sys.executable, "-m", "lit_efficient.cli.compare.variant", str(folder.absolute()), *arguments]
    with (folder / "output.txt").open("wb") as output, Attachments() as attachments:
        # A request to terminate has to end the variant too.
        attachments.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)
        try:
            failure = _describe_exit(process.wait())
        except KeyboardInterrupt:
            failure = _INTERRUPTED
            _end(process)
    outcome = Outcome.load(folder)
    outcome.failure = failure if failure == _INTERRUPTED else outcome.failure or failure
    if outcome.failure is None and outcome.seconds is None:
        outcome.failure = "it exited before the end of training"
    return outcome


def _end(process: psutil.Popen) -> None:
    """Give the variant time to write its own report, and then kill all of its processes."""
    family: list[psutil.Process] = [process]
    with suppress(psutil.Error, KeyboardInterrupt):
        family += process.children(recursive=True)
        process.terminate()
        process.wait(_SECONDS_TO_END)
    for member in family:
        with suppress(psutil.Error):
            member.kill()


def _describe_exit(code: int | None) -> str | None:
    if code is None or code >= 0:
        return f"it exited with code {code}" if code else None
    name = signal.Signals(-code).name
    return f"it was ended by {name}" + (", as when the machine runs out of memory" if name == "SIGKILL" else "")


def _new_folder(parent: Path) -> Path:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (folder := parent / f"compare-{number}").mkdir()
                break
    except OSError as error:
        raise SettingsError(f"cannot make a folder in {parent}: {error.strerror}. Choose another --out.") from None
    return folder
