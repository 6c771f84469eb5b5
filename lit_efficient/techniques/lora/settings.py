"""LoRA's settings, in the form in which adapted layers and checkpoints keep them."""

from dataclasses import asdict, dataclass

from lit_efficient.core import layers
from lit_efficient.core.errors import SettingsError, one_of, positive_int

TARGETS, ALSO_TRAIN = "LoRA's `targets`", "LoRA's `also_train`"


@dataclass(frozen=True)
class Settings:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...] | None
    also_train: tuple[str, ...] | None
    quantize: str | None

    def differences(self, earlier: dict[str, object]) -> str:
        """Such as ``rank 8, not 4``, with the earlier value first; empty if there are none."""
        return "; ".join(
            f"`{name}` {_shown(earlier[name])}, not {_shown(value)}"
            for name, value in asdict(self).items()
            if name in earlier and earlier[name] != value
        )


def checked(
    rank: int,
    alpha: float,
    dropout: float,
    targets: str | list[str] | None,
    also_train: str | list[str] | None,
    quantize: str | None,
) -> Settings:
    positive_int("LoRA's `rank`", rank, otherwise="left out")
    if not _is_number(alpha) or not 0 < alpha < float("inf"):
        raise SettingsError(f"LoRA's `alpha` must be a number above 0, such as twice the rank, not {alpha!r}.")
    if not _is_number(dropout) or not 0 <= dropout < 1:
        raise SettingsError(f"LoRA's `dropout` must be at least 0 and less than 1, not {dropout!r}.")
    return Settings(
        rank,
        int(alpha) if alpha == int(alpha) else float(alpha),
        float(dropout),
        layers.patterns(TARGETS, targets),
        None if also_train == [] else layers.patterns(ALSO_TRAIN, also_train),
        None if quantize is None else one_of("LoRA's `quantize`", quantize, ("nf4", "int8")),
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _shown(value: object) -> str:
    return "null" if value is None else str(list(value) if isinstance(value, tuple) else value)
