"""What Compile gains on the ragged LM under `strategy: efficient`, and the step at which it has paid for itself."""

import math
import statistics
import tempfile
from dataclasses import replace
from typing import Any

from benchmarks import techniques
from benchmarks.techniques import WithCallbacks
from benchmarks.workloads import ragged_lm
from lit_efficient import Compile

# Enough rounds that those with a recompile do not move the median.
SCALES = {
    "tiny": replace(ragged_lm.SCALES["tiny"], batch_size=4),
    "cpu": replace(ragged_lm.SCALES["cpu"], rounds=9, steps=1),
    "gpu": replace(ragged_lm.SCALES["gpu"], layers=8, rounds=7, steps=3),
}


def payback(eager: dict[str, Any], compiled: dict[str, Any], steps: int) -> dict[str, float | None]:
    """The cost is all the time, in the first step or later, beyond what the steady speed would have taken."""
    speedup, step_seconds = compiled["speedup"]["median"], statistics.mean(eager["round_seconds"]) / steps
    saving = step_seconds * (1 - 1 / speedup)
    total_eager, total_compiled = (
        each["first_step_seconds"] + sum(each["round_seconds"]) for each in (eager, compiled)
    )
    cost = total_compiled - total_eager + saving * (1 + steps * len(eager["round_seconds"]))
    return {"cost_seconds": cost, "saving_seconds": saving, "step": math.ceil(cost / saving) if saving > 0 else None}


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("compiling", __doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--warm", action="store_true", help="add a contender that finds the compiler's cache filled")
    options = parser.parse_args(argv)
    scale, settings = techniques.choose(parser, options, SCALES)
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache. Whoever meets a graph first compiles it, so a late recompile may fall to the warm contender.
        cache = (("TORCHINDUCTOR_CACHE_DIR", folder), ("TRITON_CACHE_DIR", f"{folder}/triton"))
        cold = WithCallbacks("compiled", (Compile(backend=options.backend),), "efficient", cache)
        contenders = [WithCallbacks("eager", strategy="efficient"), cold]
        contenders += [replace(cold, name="compiled, warm cache")] * options.warm
        report = techniques.measure(contenders, ragged_lm.load(scale), settings)
    eager, *others = report["results"]
    print()
    for result in others:
        found = result["payback"] = payback(eager, result, settings.steps)
        when = "it never pays" if found["step"] is None else f"it has paid for itself at step {found['step']:,}"
        print(
            f"{result['contender']}: costs {found['cost_seconds']:.0f} s and saves "
            f"{found['saving_seconds']:.3f} s a step, so {when}."
        )
    techniques.save(report, options.json)


if __name__ == "__main__":
    main()
