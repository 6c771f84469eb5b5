"""``ActivationCheckpointing``."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import nn
from typing_extensions import override

from lit_efficient.core import layers, log
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import NONE_FOUND, Layers, describe, find_blocks, kind_of
from lit_efficient.core.errors import NoEffectWarning, SettingsError, one_of
from lit_efficient.core.order import Stage
from lit_efficient.techniques.recomputation.store import Store, can_offload
from lit_efficient.core.report import Applied, GivenUp
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.recomputation.block import CheckpointedBlock, Kind

_BLOCKS = "ActivationCheckpointing's `blocks`"


class ActivationCheckpointing(Technique):
    """Trades time for memory: what the model's blocks would keep for backward is computed again there.

    Gradients, dropout masks and buffers are those of the plain run.

    Example::

        Trainer(callbacks=[ActivationCheckpointing(policy="full", fraction=0.5)])

    Args:
        policy: ``"full"`` keeps only a block's inputs. ``"selective"`` also keeps the results that cost most to
            compute for their size, up to 40% of what the block would have kept. ``"tiled"`` is ``"full"``, and
            also runs the layers that treat each token alone in tiles of positions, for very long rows.
        fraction: The share of the blocks to checkpoint, spread evenly.
        blocks: Class names or name patterns of the blocks. ``None`` finds the repeated layers.
        offload: Park what is kept in pinned host memory. Needs CUDA.
    """

    _stage = Stage.CHECKPOINTING

    def __init__(
        self,
        *,
        policy: str = "selective",
        fraction: float = 1.0,
        blocks: str | list[str] | None = None,
        offload: bool = False,
    ) -> None:
        self.policy = one_of("ActivationCheckpointing's `policy`", policy, ("selective", "full", "tiled"))
        if isinstance(fraction, bool) or not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
            raise SettingsError(
                f"ActivationCheckpointing's `fraction` must be from 0 to 1, such as 0.5 for half, not {fraction!r}."
            )
        if not isinstance(offload, bool):
            raise SettingsError(f"ActivationCheckpointing's `offload` must be true or false, not {offload!r}.")
        self._patterns = layers.patterns(_BLOCKS, blocks)
        self.fraction, self.blocks, self.offload = fraction, blocks, offload

    def _choose(self, module: nn.Module) -> Layers:
        return spread(find_blocks(_BLOCKS, self._patterns, module), self.fraction)

    @override
    def _apply(self, run: Run) -> Report:
        chosen, device = self._choose(run.module), run.trainer.strategy.root_device
        if not chosen:
            return partial(self._nothing, NONE_FOUND if self.fraction else "`fraction` is 0")
        store = Store(device, offload=self.offload and can_offload(device))
        kinds: dict[Hashable, Kind] = {}
        blocks = [
            CheckpointedBlock(run, name, kinds.setdefault(kind_of(layer), Kind()), store, self.policy)
            for name, layer in chosen.items()
        ]
        run.attachments.wrap(run.trainer.strategy, "training_step", partial(_step, blocks))
        return partial(self._report, blocks, store)

    def _report(self, blocks: list[CheckpointedBlock], store: Store) -> list[tuple[str, str]]:
        by_reason: dict[str | None, Layers] = {}
        for block in blocks:
            by_reason.setdefault(block.why_unchanged, {})[block.name] = block.layer
        active = by_reason.pop(None, {})
        rows: list[tuple[str, str]] = [
            GivenUp(describe(group), f"unchanged: {reason}") for reason, group in by_reason.items()
        ]
        if not active:
            self._warn_no_effect(str(next(iter(by_reason))))
            return rows
        saved, kept = (sum(sizes) for sizes in zip(*(block.sizes for block in blocks), strict=True))
        outcome = f"{self.policy}: keeps {kept / saved:.0%} of their activations" if saved else self.policy
        if self.policy == "tiled":
            tiles = max(block.tiles.count for block in blocks if block.tiles)
            outcome += f"; per-token layers in up to {tiles} tiles" if tiles else "; no per-token layer has a long row"
        if store.offloads:
            outcome += ", in pinned host memory"
        elif self.offload:
            reason = f"`offload` needs CUDA, and the model is on {store.device.type}"
            outcome += f"; not offloaded: {reason}"
            log.warn(f"ActivationCheckpointing recomputes, but offloads nothing: {reason}.", NoEffectWarning)
        return [Applied(describe(active), outcome), *rows]

    def _nothing(self, reason: str) -> list[tuple[str, str]]:
        self._warn_no_effect(reason)
        return [("blocks", f"unchanged: {reason}")]


def spread(blocks: Layers, fraction: float) -> Layers:
    """Evenly spaced blocks, from the first: the last one's activations are needed again at once."""
    names = list(blocks)
    count = max(1, int(fraction * len(names) + 0.5)) if fraction and names else 0
    return {name: blocks[name] for name in (names[index * len(names) // count] for index in range(count))}


def _step(blocks: list[CheckpointedBlock], step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Attaches for the length of a step, so that between steps the module is just as its author wrote it."""
    with Attachments() as attachments:
        for block in blocks:
            block.attach(attachments)
        return step(*args, **kwargs)
