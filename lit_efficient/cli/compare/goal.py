"""The validation metric that variants are judged by, and the base's best value of it."""

import re
from dataclasses import dataclass

from lit_efficient.cli.compare.outcome import Outcome
from lit_efficient.core.errors import suggestion

# Exact techniques differ from the base by rounding, which must not read as having missed it.
_TOLERANCE = 1e-3
_LOWER_IS_BETTER = re.compile(r"loss|err|perplexity|(?<![a-z])(ppl|r?mse|mae|mape|[wc]er|nll|bpc|fid)(?![a-z])", re.I)
_HIGHER_IS_BETTER = re.compile(r"acc|f1|auc|auroc|precision|recall|iou|dice|bleu|rouge|psnr|ssim|reward|score", re.I)


class NoGoal(Exception):
    """The message says why the variants cannot be judged by a metric."""


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: str

    def best(self, outcome: Outcome) -> float | None:
        values = [value for _, value in outcome.curve(self.metric)]
        return (min if self.mode == "min" else max)(values) if values else None

    def seconds_to_reach(self, target: float, outcome: Outcome) -> float | None:
        sign = 1 if self.mode == "min" else -1
        worst = sign * target + _TOLERANCE * abs(target)
        return next((seconds for seconds, value in outcome.curve(self.metric) if sign * value <= worst), None)


def choose(outcomes: list[Outcome], metric: str | None, mode: str | None) -> Goal:
    """What is not given comes from the first variant that validated, which is the base unless that failed."""
    outcome = next((each for each in outcomes if any(metrics for _, metrics in each.validations)), None)
    if outcome is None:
        raise NoGoal("No run logged a metric in validation.")
    names = list(dict.fromkeys(name for _, metrics in outcome.validations for name in metrics))
    if metric is None:
        metric = min(names, key=lambda name: (name not in outcome.watched, "loss" not in name.lower()))
    elif metric not in names:
        raise NoGoal(f"Validation logs {', '.join(names)}, but not {metric!r}.{suggestion(metric, names)}")
    return Goal(metric, mode or outcome.watched.get(metric) or _direction(metric, outcome))


def _direction(metric: str, outcome: Outcome) -> str:
    if _LOWER_IS_BETTER.search(metric):
        return "min"
    curve = outcome.curve(metric)
    return "max" if _HIGHER_IS_BETTER.search(metric) or curve[-1][1] > curve[0][1] else "min"
