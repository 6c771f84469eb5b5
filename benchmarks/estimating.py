"""Each row of `lightning estimate` against the peak of a real run with the same means."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.environment import describe_hardware, silence, versions
from benchmarks.measuring.memory import peak_tensor_bytes, start_peak_again
from benchmarks.reporting import markdown
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.base import Workload
from lit_efficient import GradientCaching, LeanOptimizer, LoRA, SequencePacking
from lit_efficient.planner.estimate import SLICES, Estimated, Estimating, Means, Row
from lit_efficient.planner.fake import FakeTensors
from lit_efficient.techniques.precision.hardware import inspect_hardware


class SecondStep(Callback):
    """The first has no optimizer state yet, and has the techniques' checks."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 1:
            start_peak_again(trainer.strategy.root_device.type)


def fit(workload: Workload, device: str, precision: str, callbacks: list[Callback]) -> None:
    def collate(rows: list[Any]) -> dict[str, torch.Tensor]:
        return {name: each.clone() for name, each in workload.collate(rows).items()}  # the meter does not see NumPy's

    (batch,) = workload.batches(1)
    loader = DataLoader(workload.dataset([batch, batch]), len(batch), collate_fn=collate)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator=device, devices=1, precision=precision, max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(LanguageModel(workload.build_model()), loader)


def estimates(workload: Workload, device: str, precision: str) -> Iterator[Row]:
    too_slow = ["mixed_precision"] * (inspect_hardware(torch.device(device)).mode == "32-true")

    def rows(row: Row | None, *callbacks: Callback) -> list[Row]:
        with FakeTensors() as fakes:
            estimating = Estimating(fakes, too_slow, row, for_gpu=device == "cuda")
            try:
                fit(workload, "cpu", precision, [*callbacks, estimating])
            except Estimated as estimated:
                return [each for each in estimated.rows if each.need and not each.host]
        return []

    yield from (own := rows(None))
    means = next(row.means for row in reversed(own) if not (row.why_not or row.means.switches.optimizer))
    for name, arguments in (("LoRA", {}), ("QLoRA", {"quantize": "nf4"})):
        yield from rows(Row(name, replace(means, adapters=arguments)), LoRA(**arguments))


def measure(workload: Workload, means: Means, device: str, precision: str) -> int:
    switches = means.switches
    callbacks = [SecondStep(), *(kind(**arguments) for kind, arguments in switches.arguments().items())]
    callbacks += [LeanOptimizer(name=switches.optimizer or "fused")] * means.fused
    callbacks += [SequencePacking()] * means.packed
    callbacks += [GradientCaching(size=max(1, workload.scale.batch_size // SLICES))] * switches.sliced
    callbacks += [] if means.adapters is None else [LoRA(**means.adapters)]
    return peak_tensor_bytes(
        lambda: fit(workload, device, "bf16-mixed" if switches.mixed else precision, callbacks), device
    )


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("estimating", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["ragged-lm", "bert", "vit", "resnet"])
    options = parser.parse_args(argv)
    device, on_gpu = options.device, options.device == "cuda"
    scale, precision = options.scale or ("gpu" if on_gpu else "cpu"), options.precision or "32-true"
    report: dict[str, Any] = {"hardware": describe_hardware(device), "versions": versions()}
    for name in options.workloads:
        workload, lines = WORKLOADS[name].load(WORKLOADS[name].SCALES[scale]), []
        with silence():
            for row in list(estimates(workload, device, precision)):
                estimate, peak = row.need.total, measure(workload, row.means, device, precision)
                report.setdefault(name, {})[row.name] = {"estimate": estimate, "peak_bytes": peak}
                lines.append(
                    [row.name, f"{estimate / 2**20:,.1f}", f"{peak / 2**20:,.1f}", f"{estimate / peak - 1:+.1%}"]
                )
                techniques.save(report, options.json)
        print(markdown([name, "Estimate, MiB", "Measured, MiB", "Error"], lines), flush=True)


if __name__ == "__main__":
    main()
