"""The speed and the peak memory of a 12-block Llama, from keeping all activations to keeping none."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import techniques
from benchmarks.techniques import WithCallbacks
from benchmarks.workloads import ragged_lm
from lit_efficient import ActivationCheckpointing

_CPU = replace(
    ragged_lm.SCALES["cpu"], vocabulary=1024, width=192, mlp_width=512, layers=12, longest_row=256, batch_size=16
)
SCALES = {
    "tiny": replace(ragged_lm.SCALES["tiny"], longest_row=32, batch_size=4, rounds=1),
    "cpu": replace(_CPU, rounds=5, steps=1),
    "gpu": replace(_CPU, width=768, mlp_width=2048, heads=12, kv_heads=4, longest_row=1024, rounds=3, steps=3),
}


def load(scale: ragged_lm.Scale) -> ragged_lm.RaggedLM:
    """The ragged LM's text, cut into rows of one length."""
    text, length = [token for row in ragged_lm.load(scale).rows for token in row], scale.longest_row
    return ragged_lm.RaggedLM(scale, [text[at : at + length] for at in range(0, len(text) - length, length)])


def contenders(device: str, fractions: list[float]) -> list[WithCallbacks]:
    found = [WithCallbacks("plain")]
    for policy in ("selective", "full"):
        for fraction in fractions:
            callback = ActivationCheckpointing(policy=policy, fraction=fraction)
            found.append(WithCallbacks(f"{policy} {fraction:g}", (callback,)))
        if device == "cuda":
            found.append(WithCallbacks(f"{policy} offloaded", (ActivationCheckpointing(policy=policy, offload=True),)))
    return found


def plot(report: dict[str, Any], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    plain, *others = report["results"]
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="peak memory, % of plain", ylabel="speed, % of plain", xlim=(0, 105))
    axes.set_title(report["hardware"], fontsize=9)
    for policy, offset in (("selective", (5, -11)), ("full", (-20, 5))):
        points = [plain, *(result for result in others if result["contender"].startswith(policy))]
        memory = [100 * point["peak_bytes"] / plain["peak_bytes"] for point in points]
        low, speed, high = ([100 * point["speedup"][key] for point in points] for key in ("min", "median", "max"))
        (line,) = axes.plot(memory, speed, marker="o", label=policy)
        axes.vlines(memory, low, high, color=line.get_color(), alpha=0.35)
        for point, *place in list(zip(points, memory, speed, strict=True))[1:]:
            axes.annotate(point["contender"].split()[1], place, xytext=offset, textcoords="offset points", fontsize=8)
    axes.legend(title="policy; points are fractions", loc="upper left")
    file.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file)


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("checkpointing", __doc__)
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.33, 0.67, 1], help="for each policy")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curve here, as .svg or .png")
    options = parser.parse_args(argv)
    if not all(0 < fraction <= 1 for fraction in options.fractions):
        parser.error("--fractions must be above 0 and at most 1")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install matplotlib")
    scale, settings = techniques.choose(parser, options, SCALES)
    report = techniques.measure(contenders(settings.device, sorted(options.fractions)), load(scale), settings)
    techniques.save(report, options.json)
    if options.plot:
        plot(report, options.plot)


if __name__ == "__main__":
    main()
