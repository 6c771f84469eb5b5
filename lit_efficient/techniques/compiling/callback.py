"""Defines ``Compile``, the callback that chooses the layers to compile, hands them to ``regions``, and reports."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.core import layers, log
from lit_efficient.core.blocks import NONE_FOUND, Layers, describe, find_blocks
from lit_efficient.core.errors import SettingsError, one_of
from lit_efficient.core.interception import checkpoints_whole_call
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, Checked, GivenUp
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.compiling import cuda_graphs
from lit_efficient.techniques.compiling.compiler import Compiler
from lit_efficient.techniques.compiling.regions import Regions, largest_parts
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.packing.packer import Packer
from lit_efficient.techniques.recomputation.callback import ActivationCheckpointing
from lit_efficient.techniques.recomputation.room import means
from lit_efficient.techniques.recomputation.slicer import Slicer

_BLOCKS = "Compile's `blocks`"
_MODES = (*cuda_graphs.MODES.values(), *cuda_graphs.MODES)


class Compile(Technique):
    """Compiles the model's repeated blocks, which share their graphs, or the whole model, for the training step.

    The module keeps its classes and its ``state_dict``. If the compiler does not work, training goes on eagerly.

    Example::

        Trainer(callbacks=[Compile()])

    Args:
        scope: ``"blocks"``, or ``"model"``, which takes longer to compile and also covers what lies between blocks.
        blocks: Class names or name patterns of the blocks. ``None`` finds the repeated layers.
        mode: The ``mode`` of ``torch.compile``. ``"reduce-overhead"`` adds CUDA graphs.
        backend: The ``backend`` of ``torch.compile``. ``"cudagraphs"`` only captures, and starts sooner.
        dynamic: Whether one graph serves all shapes. ``None`` starts with fixed shapes, unless packing or
            micro-batches make them vary.
    """

    _stage = Stage.COMPILE
    _compiler: Compiler | None = None

    def __init__(
        self,
        *,
        scope: str = "blocks",
        blocks: str | list[str] | None = None,
        mode: str | None = None,
        backend: str | Callable[..., Any] = "inductor",
        dynamic: bool | None = None,
    ) -> None:
        self.scope = one_of("Compile's `scope`", scope, ("blocks", "model"))
        self._patterns = layers.patterns(_BLOCKS, blocks)
        if blocks is not None and self.scope == "model":
            raise SettingsError("Compile's `blocks` has no use with `scope: model`. Remove one of the two.")
        self.mode = None if mode is None else one_of("Compile's `mode`", mode, _MODES)
        if not callable(backend) and backend != "inductor":
            backend = one_of("Compile's `backend`", backend, torch.compiler.list_backends(exclude_tags=()))
        if dynamic is not None and not isinstance(dynamic, bool):
            raise SettingsError(f"Compile's `dynamic` must be true, false or null, not {dynamic!r}.")
        self.blocks, self.backend, self.dynamic = blocks, backend, dynamic

    @override
    def _apply(self, run: Run) -> Report:
        parts = self._parts(run)
        stages = {technique._stage for technique in run.techniques}
        shapes_vary = Stage.PACKING in stages or any(type(each).__name__ == "MicroBatching" for each in run.techniques)
        compiler = Compiler(self.backend, self.mode, self.dynamic, shapes_vary=shapes_vary)
        regions = run.services[self] = Regions(
            run, parts, compiler, partial(_is_divided, run), self._origin == "strategy"
        )
        if parts:
            compiler.set_up(run.attachments)
            run.attachments.set(self, "_compiler", compiler)
            regions.attach()
        return partial(self._report, regions, compiler, run.trainer.strategy.root_device, private.skipped_cuda_graphs())

    def _parts(self, run: Run) -> Layers:
        if self.scope == "blocks":
            return find_blocks(_BLOCKS, self._patterns, run.module)
        checkpointing, loss = run.find(ActivationCheckpointing), run.find(ChunkedLoss)
        intercepted = list(filter(checkpoints_whole_call, run.module.modules()))
        intercepted += checkpointing._choose(run.module).values() if checkpointing else ()
        intercepted += loss._candidates(run.module).values() if loss else ()
        return largest_parts(run.module, set(intercepted))

    def _report(self, regions: Regions, compiler: Compiler, device: torch.device, skips: int) -> list[tuple[str, str]]:
        compiled, eager = regions.outcomes()
        rows = [(describe(group), f"eager: {reason}") for reason, group in eager.items()]
        if compiler.failure is not None:
            return [GivenUp(self.scope, f"eager: the compiler failed ({compiler.failure})")]
        if not compiler.graphs:
            unfound = (
                f"{NONE_FOUND}, or set `scope: model`"
                if self.scope == "blocks"
                else "the model has no part with several layers"
            )
            reason = "the compiler could capture no graph" if compiled else next(iter(eager), unfound)
            self._warn_no_effect(reason)
            return [(self.scope, f"eager: {reason}")]
        rows.insert(0, Applied(describe(compiled), f"{compiler.name}: {compiler.summary()} so far"))
        rows.append(Checked("compiled blocks", f"gradient error {regions.error:.1e} against eager ones"))
        rows += [("graph break", reason) for reason in compiler.break_reasons()]
        if cuda_graphs.are_asked(self.backend, self.mode):
            skips = private.skipped_cuda_graphs() - skips
            obstacle = compiler.why_not_captured or (None if device.type == "cuda" else "they need CUDA")
            outcome = f"on, apart from {skips} graph(s) that torch cannot capture" if skips else "on"
            rows.append(GivenUp("CUDA graphs", f"not used: {obstacle}") if obstacle else ("CUDA graphs", outcome))
        return rows

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._compiler is not None and self._compiler.graphs:
            log.info(f"Compile: {self._compiler.summary()} in all.")

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compiler": None}


def _is_divided(run: Run) -> bool:
    """Whether packing, slices or recomputation will act on the layers inside a large part of the model."""
    packer, slicer = run.services.get(Packer), run.services.get(Slicer)
    return bool((packer and packer.has_padding) or (slicer and slicer.is_asked) or (means and run.memory_limits))
