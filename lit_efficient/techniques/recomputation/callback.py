"""Defines ``ActivationCheckpointing``, the callback that chooses which blocks are recomputed in backward, and how."""

from functools import partial
from typing import Literal

from lightning.pytorch import Trainer
from torch import nn
from typing_extensions import override

from lit_efficient.core import layers, log
from lit_efficient.core.blocks import NONE_FOUND, Layers, describe, find_blocks
from lit_efficient.core.errors import NoEffectWarning, SettingsError, one_of, share_or_auto
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, GivenUp
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.batching.retry import Retry
from lit_efficient.techniques.recomputation.block import RecomputedBlock, RecomputedBlocks
from lit_efficient.techniques.recomputation.fitting import Fitting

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
        fraction: The share of the blocks to checkpoint, spread evenly. ``"auto"`` is as few as the memory limit
            needs, with the ``"full"`` policy, and then tiles and slices, as under the strategy.
        blocks: Class names or name patterns of the blocks. ``None`` finds the repeated layers.
        offload: Park what is kept in pinned host memory. Needs CUDA.
        memory_limit: The peak of all tensors on the device: bytes, ``"8GiB"``, ``"8 GB"`` or ``"90%"``. It is kept as
            under ``fraction="auto"``, beyond what the other settings save.
    """

    _stage = Stage.CHECKPOINTING
    _in_evaluation = True

    def __init__(
        self,
        *,
        policy: str = "selective",
        fraction: float | Literal["auto"] = 1.0,
        blocks: str | list[str] | None = None,
        offload: bool = False,
        memory_limit: int | float | str | None = None,
    ) -> None:
        self.policy = one_of("ActivationCheckpointing's `policy`", policy, ("selective", "full", "tiled"))
        share_or_auto("ActivationCheckpointing's `fraction`", fraction)
        if not isinstance(offload, bool):
            raise SettingsError(f"ActivationCheckpointing's `offload` must be true or false, not {offload!r}.")
        self._patterns = layers.patterns(_BLOCKS, blocks)
        self._memory_limit = memory_amount("ActivationCheckpointing's `memory_limit`", memory_limit)
        self.fraction, self.blocks, self.offload, self.memory_limit = fraction, blocks, offload, memory_limit

    def _choose(self, module: nn.Module) -> Layers:
        return spread(find_blocks(_BLOCKS, self._patterns, module), 0 if self.fraction == "auto" else self.fraction)

    @override
    def _brings(self, trainer: Trainer) -> list[Technique]:
        return [Fitting(), Retry()] if self.fraction == "auto" or self._memory_limit is not None else []

    @override
    def _apply(self, run: Run) -> Report:
        every = run.service(RecomputedBlocks)
        if self._patterns is not None:
            run.attachments.set(every, "named", find_blocks(_BLOCKS, self._patterns, run.module))
        if self.fraction == 0:
            run.attachments.set(every, "named", {})
        if not run.fitting or self.fraction == "auto" or (self.fraction == 0 and self._memory_limit is not None):
            return list
        blocks = [every.bound(name) for name in self._choose(run.module)]
        if not blocks:
            return partial(self._nothing, NONE_FOUND if self.fraction else "`fraction` is 0")
        for block in blocks:
            run.attachments.set(block, "policy", self.policy)
            run.attachments.set(block, "parks", self.offload)
        return partial(self._report, blocks, every)

    def _report(self, blocks: list[RecomputedBlock], every: RecomputedBlocks) -> list[tuple[str, str]]:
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
            tiles = max(block.tiles.count for block in blocks)
            outcome += f"; per-token layers in up to {tiles} tiles" if tiles else "; no per-token layer has a long row"
        if self.offload and every.store.link is not None:
            outcome += ", in pinned host memory"
        elif self.offload:
            reason = f"`offload` needs CUDA, and the model is on {every.store.device.type}"
            outcome += f"; not offloaded: {reason}"
            log.warn(f"ActivationCheckpointing recomputes, but offloads nothing: {reason}.", NoEffectWarning)
        return [Applied(describe(active), outcome), *rows]

    def _nothing(self, reason: str) -> list[tuple[str, str]]:
        self._warn_no_effect(reason)
        return [("blocks", f"unchanged: {reason}")]


def spread(blocks: Layers, fraction: float) -> Layers:
    """Choose evenly spaced blocks, starting with the first, since backward needs the last one's activations at once."""
    names = list(blocks)
    count = max(1, int(fraction * len(names) + 0.5)) if fraction and names else 0
    return {name: blocks[name] for name in (names[index * len(names) // count] for index in range(count))}
