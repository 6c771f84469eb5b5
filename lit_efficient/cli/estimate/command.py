"""Builds the module on fake tensors, prints what each means would need, and writes the first that fits."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import torch
from jsonargparse import Namespace

from lit_efficient.cli import one_batch
from lit_efficient.cli.estimate import display, pretrained
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import limits
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.order import Stage
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.snippets import entry
from lit_efficient.core.technique import Technique
from lit_efficient.planner import overlay
from lit_efficient.planner.estimate import Estimated, Estimating, Means, Row
from lit_efficient.planner.fake import FakeTensors
from lit_efficient.techniques.batching.callbacks import MicroBatching
from lit_efficient.techniques.lora.callback import LoRA
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.precision.plugin import WatchfulPrecision

_DESCRIPTION = "Say how much memory training takes, plain and with each means, without a GPU and without the weights."
_NEED_A_REAL_RUN = (Stage.OFFLOADING, Stage.COMPILE, Stage.SCALING, Stage.BATCHING, Stage.DATA)
_ADAPTERS: dict[str, dict[str, Any]] = {"LoRA": {}, "QLoRA": {"quantize": "nf4"}}


def run(program: str, subcommand: str, arguments: list[str]) -> None:
    output = "write the first choice that fits, as a config to add"
    options, settings = one_batch.parse(f"{program} {subcommand}", arguments, _DESCRIPTION, output)
    with Attachments() as attachments:
        _silence(attachments)
        pretrained.skip_weights(attachments)
        fakes = attachments.enter_context(FakeTensors())
        command = _EstimatingCommand.build(program, settings, fakes, None)
        given = options.memory_limit or command.memory_limit
        limit = _limit(given, for_gpu=command.for_gpu)
        if options.output is not None and limit is None:
            raise SettingsError("--output writes the first choice that fits, so it needs a --memory-limit.")
        command.estimating.room = limit.usable if limit else None
        estimate = command.run_until(Estimated)
        rows = [*estimate.rows, *_with_adapters(program, settings, fakes, command, estimate.rows)]
    fitting = [row for row in rows if limit and row.need and not row.why_not and row.need.total <= limit.usable]
    print(display.describe(rows, fitting, limit, estimate.batch, list(fakes.guessed), for_gpu=command.for_gpu))
    if options.output is not None:
        if not fitting:
            raise SettingsError(f"nothing fits, so {options.output} was not written.")
        text = overlay.as_yaml(_overlay(fitting[0].means, given, command))
        text += f"# {display.RATE_OF_ADAPTERS}\n" * (fitting[0].means.adapters is not None and command.adapters is None)
        one_batch.write_overlay(text, options.output, program, settings, force=options.force)


class _EstimatingCommand(one_batch.OneBatchCommand):
    """The user's ``fit``, on the CPU, with ``Estimating`` in place of the techniques that need a real run."""

    def __init__(self, program: str, arguments: list[str], fakes: FakeTensors, row: Row | None) -> None:
        self._fakes, self._row = fakes, row
        super().__init__(program, arguments)
        self.checkpoint_path = None

    def adjust(self, settings: Namespace) -> None:
        strategy, accelerator = settings["strategy"], settings["accelerator"]
        self.for_gpu = torch.cuda.is_available() if accelerator == "auto" else "cpu" not in str(accelerator).lower()
        listed = [each for each in settings["callbacks"] if getattr(each, "_stage", None) not in _NEED_A_REAL_RUN]
        batching = next((each for each in reversed(settings["callbacks"]) if isinstance(each, MicroBatching)), None)
        given = (getattr(each, "memory_limit", None) for each in (strategy, batching, *listed))
        self.memory_limit = next((each for each in given if each is not None), None)
        own = next((each for each in listed if isinstance(each, LoRA)), None)
        self.adapters = {name: value for name, value in vars(own).items() if name[0] != "_"} if own else None
        if self._row is not None:
            listed = [each for each in listed if each is not own]
            listed.append(LoRA(**(self.adapters or {}) | (self._row.means.adapters or {})))
        self.permissions = {key: list(each) for key in ("allow", "exclude") if (each := getattr(strategy, key, ()))}
        exclude, for_ddp = getattr(strategy, "exclude", ()), one_batch.is_ddp(settings)
        self.estimating = Estimating(self._fakes, exclude, self._row, batching, self.for_gpu, for_ddp)
        listed.append(self.estimating)
        plugins = settings["plugins"] if isinstance(settings["plugins"], list) else [settings["plugins"]]
        if self.for_gpu and any(isinstance(each, WatchfulPrecision) for each in plugins):
            settings["plugins"], settings["precision"] = None, "bf16-mixed"
        settings.update(Namespace(callbacks=listed, strategy="auto", accelerator="cpu", devices=1))


def _with_adapters(
    program: str, settings: list[str], fakes: FakeTensors, first: _EstimatingCommand, rows: list[Row]
) -> list[Row]:
    """Return the rows for LoRA and QLoRA. They keep the user's optimizer, as their state is small anyway."""
    usable = (row.means for row in reversed(rows) if not (row.why_not or row.host))
    means = next(each for each in usable if not each.switches.optimizer)
    found, fused = [], any(row.means.fused for row in rows)
    for name, arguments in _ADAPTERS.items():
        if first.adapters is not None and (first.adapters["quantize"] or not arguments):
            continue
        row = Row(name, replace(means, fused=fused, adapters=arguments))
        try:
            command = _EstimatingCommand.build(program, settings, fakes, row)
            command.estimating.room = first.estimating.room
            with Attachments() as attachments:
                if (data := first.datamodule) is not None:  # it is prepared already
                    command.datamodule = data
                    for hook in ("prepare_data", "setup"):
                        attachments.set(data, hook, lambda *args, **kwargs: None)
                found += command.run_until(Estimated).rows
        except SettingsError as error:
            found.append(replace(row, why_not=str(error).partition(". ")[0]))
    return found


def _limit(given: object, *, for_gpu: bool) -> limits.Limit | None:
    if (amount := memory_amount("--memory-limit", given)) is None:
        return None
    device = torch.device("cuda" if for_gpu else "cpu")
    if amount.is_share and for_gpu and not torch.cuda.is_available():
        raise SettingsError(f"{given} of which card? Give --memory-limit as a size, such as 24GiB.")
    return limits.asked_limit(amount.bytes_of(limits.total_memory(device) if amount.is_share else 0), device)


def _overlay(means: Means, limit: object, command: _EstimatingCommand) -> dict[str, Any]:
    """The strategy finds the exact means by itself, so only what changes the numbers is listed."""
    if means == Means():
        return {}
    switches, entries = means.switches, dict[type[Technique], dict[str, Any]]()
    settings: dict[str, Any] = {"strategy": entry("EfficientStrategy", {"memory_limit": limit} | command.permissions)}
    if means.zero_stage is not None:
        settings["strategy"] = entry("ZeroStrategy", {"stage": means.zero_stage, "offload": True})
        entries = switches.arguments() | {MicroBatching: {"memory_limit": limit}}
    if means.adapters is not None:
        entries[LoRA] = (command.adapters or {}) | means.adapters
    if switches.optimizer:
        entries[LeanOptimizer] = {"name": switches.optimizer}
    return settings | ({"precision": "bf16-mixed"} if switches.mixed else {}) | overlay.callbacks(entries)


def _silence(attachments: Attachments) -> None:
    """Lightning would describe this machine and each run, which are beside the point."""
    attachments.enter_context(warnings.catch_warnings(action="ignore"))
    attachments.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.ERROR)
