"""Train one workload in several ways, in turns, and compare speed, peak memory and gradient error."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.comparison import compare, tokens_by_round
from benchmarks.contenders import CONTENDERS, parse_contender
from benchmarks.environment import describe_hardware, versions
from benchmarks.measuring.worker import ContenderFailed
from benchmarks.reporting import summarize, table
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    if "CUDA_VISIBLE_DEVICES" not in os.environ or "," in os.environ["CUDA_VISIBLE_DEVICES"]:
        # transformers' Trainer would spread each batch over every card that it sees.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    device = options.device or ("cuda" if torch.cuda.is_available() or options.scale == "gpu" else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; use --device cpu with --scale cpu")
    scale_name = options.scale or ("gpu" if device == "cuda" else "cpu")
    if (scale := WORKLOADS[options.workload].SCALES.get(scale_name)) is None:
        parser.error(f"{options.workload} has no scale {scale_name}")
    try:
        names = options.contenders or scale.contenders
        contenders = [parse_contender(name, scale.contenders, scale.batch_size) for name in names]
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.open("a").close()  # fail now, not after the run
    except (ValueError, OSError) as error:
        parser.error(str(error))

    settings = Settings(device, options.precision, options.rounds or scale.rounds, options.steps or scale.steps)
    workload = WORKLOADS[options.workload].load(scale)
    round_tokens = tokens_by_round(workload, settings)
    report = {
        "workload": options.workload,
        "scale": scale_name,
        "description": workload.describe(),
        **asdict(settings),
        "round_tokens": round_tokens,
        "hardware": describe_hardware(device),
        "versions": versions(),
    }
    print(
        "Workload: {workload}, {description}\n"
        "Timed: {rounds} rounds of {steps} steps in {precision}\n"
        "Hardware: {hardware}".format(**report)
    )
    print("Versions:", ", ".join(f"{name} {version}" for name, version in report["versions"].items()), flush=True)

    try:
        report["results"] = summarize(compare(contenders, workload, settings), round_tokens)
    except ContenderFailed as error:
        parser.exit(1, f"{error}\n")
    print(f"\n{table(report['results'], workload.unit)}")
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


def _parser() -> argparse.ArgumentParser:
    sizes = ", ".join(name + (f"[:{unit.upper()}]" if unit else "") for name, (_, unit) in CONTENDERS.items())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="ragged-lm")
    parser.add_argument("--scale", choices=["tiny", "cpu", "gpu"], help="default: the one for the device")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true")
    parser.add_argument(
        "--contenders",
        nargs="+",
        metavar="NAME[:SIZE]",
        help=f"any of {sizes}, where the size is that of one forward pass, or a limit; the first is the baseline",
    )
    parser.add_argument("--rounds", type=_positive, help="turns that each contender is timed for")
    parser.add_argument("--steps", type=_positive, help="optimizer steps in one turn")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)
