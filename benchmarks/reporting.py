"""Measurements as figures, and figures as a Markdown table."""

import statistics
from dataclasses import asdict
from typing import Any

from benchmarks.comparison import Measurement


def summarize(measurements: list[Measurement], round_tokens: list[int]) -> list[dict[str, Any]]:
    """Add each contender's speed, and its ratio to the first contender.

    Rounds have different batches, so the ratio is taken within each round, where the batches are the same.
    """
    baseline = measurements[0].round_seconds
    return [
        asdict(measurement)
        | {
            "tokens_per_second": _spread_of_ratios(round_tokens, measurement.round_seconds),
            "speedup": _spread_of_ratios(baseline, measurement.round_seconds),
        }
        for measurement in measurements
    ]


def table(results: list[dict[str, Any]], unit: str = "tokens") -> str:
    header = ["Contender", f"{unit.title()}/s (range)", f"× {results[0]['contender']} (range)"]
    header += ["Of the matmul rate", "First step", "Peak memory", "Gradient error"]
    rows = [
        [
            result["contender"],
            "{median:,.0f} ({min:,.0f} to {max:,.0f})".format(**result["tokens_per_second"]),
            "{median:.2f} ({min:.2f} to {max:.2f})".format(**result["speedup"]),
            f"{result['tokens_per_second']['median'] / result['best_tokens_per_second']:.0%}",
            f"{result['first_step_seconds']:.1f} s",
            f"{result['peak_bytes'] / 2**20:,.0f} MiB",
            f"{result['gradient_error']:.1e}",
        ]
        for result in results
    ]
    if results[0]["peak_tokens_per_second"]:
        header.append("MFU")
        for row, result in zip(rows, results, strict=True):
            row.append(f"{result['tokens_per_second']['median'] / result['peak_tokens_per_second']:.0%}")
    return markdown(header, rows)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)


def _spread_of_ratios(numerators: list[float], denominators: list[float]) -> dict[str, float]:
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    return {"median": statistics.median(ratios), "min": min(ratios), "max": max(ratios)}
