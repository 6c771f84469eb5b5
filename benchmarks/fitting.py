"""One line trains a Llama on long rows under ever lower limits: the peak by the allocator, and the gradient's error."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.environment import describe_hardware, silence, versions
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.reporting import markdown
from benchmarks.workloads import ragged_lm
from lit_efficient import EfficientStrategy, MemoryLimitError
from lit_efficient.core.report import Applied
from lit_efficient.planner.callback import Planner
from lit_efficient.techniques.recomputation.fitting import Fitter

SCALE = replace(ragged_lm.SCALES["cpu"], vocabulary=8000, width=128, mlp_width=384, heads=4, batch_size=8)
LIMITS = ("400MiB", "160MiB", "90MiB", "64MiB+lean_optimizer", "50MiB")


class FirstGradient(Callback):
    """Kept in NumPy, which the meter does not count."""

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if not trainer.global_step:
            self.parts = [weight.grad.cpu().numpy().copy() for weight in module.parameters()]

    def error_against(self, other: "FirstGradient") -> float:
        distance = sum(((ours - theirs) ** 2).sum() for ours, theirs in zip(self.parts, other.parts, strict=True))
        return float(distance / sum((part**2).sum() for part in other.parts)) ** 0.5


class Means(Callback):
    """How the last step has kept to the limit, in the report's words."""

    text = ""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        for planner in (each for each in trainer.callbacks if isinstance(each, Planner)):
            applied = [row.outcome for row in planner._planned_run.service(Fitter).rows() if isinstance(row, Applied)]
            self.text = "; ".join([str(planner._plan.setup), *applied])


def train(scale: ragged_lm.Scale, strategy: Any) -> tuple[int, FirstGradient, str]:
    """Two steps, since the optimizer's state exists only from the second."""
    generator, longest = torch.Generator().manual_seed(0), scale.longest_row
    lengths = torch.randint(longest * 400 // 512, longest + 1, (2 * scale.batch_size,), generator=generator).tolist()
    rows = [
        torch.randint(1, scale.vocabulary, (length,), generator=generator).tolist()
        for length in [longest, *lengths[1:]]
    ]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    gradient, means, workload = FirstGradient(), Means(), ragged_lm.RaggedLM(scale, rows)
    trainer = Trainer(strategy=strategy, accelerator="cpu", callbacks=[gradient, means], max_epochs=1, **quiet)
    loader = DataLoader(rows, scale.batch_size, collate_fn=ragged_lm.pad_rows)
    peak = peak_tensor_bytes(lambda: trainer.fit(LanguageModel(workload.build_model(tied=False)), loader), "cpu")
    return peak, gradient, means.text


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("fitting", __doc__)
    parser.add_argument("--limits", nargs="+", default=LIMITS, help="each may end in +ENTRY, for `allow`")
    options = parser.parse_args(argv)
    scale = replace(ragged_lm.SCALES["tiny"], batch_size=4) if options.scale == "tiny" else SCALE
    with silence():
        peak, plain, _ = train(scale, "auto")
        rows = [["plain", f"{peak / 2**20:.1f} MiB", "", ""]]
        for setting in options.limits:
            limit, *allow = setting.split("+")
            try:
                peak, gradient, means = train(scale, EfficientStrategy(memory_limit=limit, allow=allow))
                rows.append([setting, f"{peak / 2**20:.1f} MiB", f"{gradient.error_against(plain):.0e}", means])
            except MemoryLimitError as error:
                rows.append([setting, "", "", " ".join(str(error).split())])
    print(markdown(["Limit", "Peak", "Gradient error", "Means"], rows))
    techniques.save({"hardware": describe_hardware("cpu"), "versions": versions(), "rows": rows}, options.json)


if __name__ == "__main__":
    main()
