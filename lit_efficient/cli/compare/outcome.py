"""What one variant's process hands back, as a file that is rewritten while it runs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

_VERSION = 1
_FILE = "outcome.json"


@dataclass
class Outcome:
    seed: int | None = None
    price_per_hour: float | None = None
    watched: dict[str, str] = field(default_factory=dict)
    """The metrics that the config's checkpointing or early stopping watches, each with ``min`` or ``max``."""
    validations: list[tuple[float, dict[str, float]]] = field(default_factory=list)
    """The seconds since training was set up, and the metrics then."""
    seconds: float | None = None
    efficiency: dict[str, float] = field(default_factory=dict)
    failure: str | None = None

    def save(self, folder: Path) -> None:
        draft = folder / f"{_FILE}.part"
        draft.write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=1))
        draft.replace(folder / _FILE)  # a process that is killed leaves the last whole one

    @classmethod
    def load(cls, folder: Path) -> "Outcome":
        if not (folder / _FILE).exists():
            return cls()
        stored = json.loads((folder / _FILE).read_text())
        del stored["version"]
        return cls(**stored)

    def curve(self, metric: str) -> list[tuple[float, float]]:
        return [(seconds, metrics[metric]) for seconds, metrics in self.validations if metric in metrics]
